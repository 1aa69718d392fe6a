"""The two sets of rows of a metric such as FID, which compares generated samples with a reference set.

The two may be fed in different ways, say one under `track` and the other with `index=`. So each has a state of its
own and is reconciled alone, and only then are they joined.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..distributed import Peers
from .identity.ids import ID_KIND
from .identity.marks import Mark
from .identity.reconcile import Coverage, Ledger, Reconciled
from .inputs import as_part
from .state import columns
from .state.columns import ID, KEYS, SUBROW
from .state.reduction import reduced
from .state.state import State
from .state.streams import StreamState
from .units import Job

_ONLY_REFERENCE = "This is about the real images. With reset_real_features=False they outlast reset(): feed them once."


@contextmanager
def updating_reference(metric: Any) -> Iterator[None]:
    """Within an `update`, sends what the `ExactMetric` accumulates to the reference of its state.

    A reference that came in Lightning's sanity check is replaced by the first rows that come after it.
    """
    state, origin = metric._state, metric._cursor and metric._cursor.origin
    reference, in_sanity_check = state.reference or State(), origin is not None and origin.is_sanity_check
    is_provisional = not reference.streams or _has_mark(reference, Mark.SANITY_CHECK)
    metric._set(_state=State() if is_provisional and reference.streams and not in_sanity_check else reference)
    try:
        yield
    finally:
        reference = metric._state
        if is_provisional and in_sanity_check:
            reference = reference.marked(Mark.SANITY_CHECK)
            reference = reference if origin.is_whole else reference.marked(Mark.SHORT_SANITY_CHECK)
        metric._set(_state=state._replace(reference=reference))


def outlasts_reset(reference: State) -> bool:
    """False for the few batches of a sanity check, which must not stand in for the whole set."""
    return not _has_mark(reference, Mark.SHORT_SANITY_CHECK)


def _has_mark(state: State, mark: str) -> bool:
    return any(mark in stream.marks for stream in state.streams)


def part_with_roles(part: Any, roles: dict[str, bool | str]) -> str:
    """A `part=` that keeps apart, say, a real and a generated image with one id. Stored states hold this spelling."""
    return f"{as_part(part)!r} {roles}"


def together(reference: Reconciled, rest: Reconciled, peers: Peers, holds_rows: bool) -> Reconciled:
    """Collective. Joins the two reconciled sets, as if all rows had been in one state."""
    if not (reference.ledger.rows and rest.ledger.rows):
        return reference if reference.ledger.rows else rest
    first, second = reference.ledger, rest.ledger
    if holds_rows and len({(each.mode, each.has_ids, each.facts.get(ID_KIND)) for each in (first, second)}) > 1:
        first, second = _numbered(first, "reference", peers), _numbered(second, "rest", peers)
    owned, marks = first.owned + second.owned, reference.marks | rest.marks
    ledger = second._replace(
        streams={key: number for number, key in enumerate({**second.streams, **first.streams})},
        owned=owned,
        totals=reduced(owned, second.specs, Mark.WEIGHTED in marks, [0], peers)[0],
        rows=first.rows + second.rows,
        samples=first.samples + second.samples,
    )
    counts = (None if a is None or b is None else a + b for a, b in zip(reference.coverage, rest.coverage, strict=True))
    own = [each for each in reference.warnings if each not in rest.warnings]
    warnings = [f"{each} {_ONLY_REFERENCE}" for each in own] + rest.warnings
    return Reconciled(rest.summary, ledger, Coverage._make(counts), marks, warnings)


def _numbered(ledger: Ledger, part: str, peers: Peers) -> Ledger:
    """The same rows, as if `index=` had given each its place in their order."""
    where = Job(ledger, peers, []).with_weights()._whereabouts()
    places = np.flatnonzero(where["rank"] == peers.rank)
    ids, owned = torch.from_numpy(places[np.argsort(where["row"][places])]), list[StreamState]()
    for stream in ledger.owned:
        chunks = []
        for chunk in stream.chunks:
            own, ids = ids[: columns.length(chunk)], ids[columns.length(chunk) :]
            chunks.append({**{name: each for name, each in chunk.items() if name not in (*KEYS, SUBROW)}, ID: own})
        owned.append(stream.holding(chunks)._replace(mode="indexed", key=(part,)))
    return ledger._replace(mode="indexed", streams={(part,): 0}, owned=owned)
