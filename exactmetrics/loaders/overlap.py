"""Two tracked loops that are open at once and were given the same metric, as in `zip(track(a, m), track(b, m))`.

Nothing says which loop's batch an update is from. That is accepted only where the answer makes no difference.
"""

import numpy as np

from ..core import ExactMetric
from ..core.identity.cursor import Cursor
from ..errors import InputError


def settle_overlap(metric: ExactMetric, cursor: Cursor) -> None:
    """Call it when the loop of `cursor` is about to take its next batch, and the metric no longer follows it."""
    other = metric._cursor
    if other is None or other.draw is None:  # the other loop has ended
        metric._follow(cursor)
        return
    if metric._state.mode != "tracked" or _same_batch(cursor, other):
        return
    if _every_row_counts(cursor) and _every_row_counts(other) and not _uses_ids(metric):
        metric._follow(cursor)
        return
    raise InputError(
        "Two tracked loops were given one metric and run in turns, so it is not known whose batch an update is from. "
        "Give each track() only the metrics that its own batches feed. If both feed one metric, run them one after "
        "the other, or pass index= and part= to update."
    )


def _same_batch(first: Cursor, second: Cursor) -> bool:
    source = first.plan.source
    if source.presharded or (source, first.step) != (second.plan.source, second.step):
        return False
    ours, theirs = first.plan[first.step], second.plan[second.step]
    return np.array_equal(ours.indices, theirs.indices) and np.array_equal(ours.ids, theirs.ids)


def _every_row_counts(cursor: Cursor) -> bool:
    return not cursor.plan.padded and not cursor.replicated


def _uses_ids(metric: ExactMetric) -> bool:
    depends = metric.depends_on_order()
    return any(stream.chunks for stream in metric._state.streams) if depends is None else depends
