"""Keeps a metric that is updated inside another's `compute` from syncing rows that every rank already has.

What matters is where the rows came from. A metric that each rank has updated with its own samples syncs as usual, even
if it is computed inside another's `compute`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .compat.eager import without_compile_or_autocast
from .identity.cursor import Pass


class Computing:
    """Encloses user code that runs as part of `metric.compute`.

    Args:
        metric: the outer metric.
        has_merged: whether the ranks' rows have been merged yet. Until then the code can have only this rank's.

    Attributes:
        is_local: whether the outer value is this rank's own, as in `forward`. The inner metrics then keep to this rank
            only until the code ends.
        fed: the inner metrics that have been updated.
    """

    def __init__(self, metric: Any, has_merged: bool) -> None:
        self.metric, self.has_merged = metric, has_merged
        attributes, outer = vars(metric), computing.get()
        within = getattr(attributes.get("_exact_recorder"), "within", None)
        in_forward = attributes.get("_captured") is not None or within == "update"
        self.is_local: bool = in_forward or not metric.sync_on_compute or (outer is not None and outer.is_local)
        self.fed: list[Any] = []

    def __enter__(self) -> None:
        self.began_at = Pass().began_at
        self._token = computing.set(self)

    def __exit__(self, *error: object) -> None:
        computing.reset(self._token)
        for metric in self.fed if self.is_local else ():
            forget_merged_rows(metric)


computing: ContextVar[Computing | None] = ContextVar("computing", default=None)


def own_compute(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the `compute` of a subclass, which has the whole job's value once it has called that of its base."""

    @functools.wraps(compute)
    def call(metric: Any, *args: Any, **kwargs: Any) -> Any:
        if (outer := computing.get()) is not None and outer.metric is metric:
            return compute(metric, *args, **kwargs)
        with Computing(metric, has_merged=False):
            return compute(metric, *args, **kwargs)

    return without_compile_or_autocast(call)


def note_merged(metric: Any) -> None:
    if (outer := computing.get()) is not None and outer.metric is metric:
        outer.has_merged = True


def gets_merged_rows(metric: Any) -> bool:
    """Whether an update now would bring rows that an outer metric has merged, to a metric that holds no other rows."""
    if (outer := computing.get()) is None or not outer.has_merged or outer.metric is metric:
        return False
    cursor = metric._cursor
    if cursor is not None and cursor.draw is not None and cursor.origin.began_at > outer.began_at:
        return False  # a tracked loop within `compute`
    return metric._state.mode is None or holds_merged_rows(metric)


@contextmanager
def taking_merged_rows(metric: Any) -> Iterator[None]:
    """Encloses an update for which `gets_merged_rows` holds. Tracking is off, since its rows are not from a loader."""
    cursor, outer = metric._cursor, computing.get()
    metric._set(_cursor=None)
    try:
        yield
    finally:
        metric._set(_cursor=cursor)
    if outer is not None and metric._state.mode == "anonymous":  # rows with ids count once in any case
        metric._compute_group.merged_state = metric._state
        if outer.is_local and not any(each is metric for each in outer.fed):
            outer.fed.append(metric)


def forget_merged_rows(metric: Any) -> None:
    metric._compute_group.merged_state = None


def holds_merged_rows(metric: Any) -> bool:
    """Whether all its rows came in `taking_merged_rows`. Any other update replaces the state, and makes this False."""
    return metric._compute_group.merged_state is metric._state
