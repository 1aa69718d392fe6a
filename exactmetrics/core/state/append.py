"""Adds one update to a state, as anonymous, indexed or tracked rows."""

from typing import Any

import torch

from ...distributed.transport import has_process_group
from ..identity.cursor import Cursor
from ..identity.ids import ID_KIND, id_kind
from ..identity.marks import Mark
from ..identity.placing import tracked_stream
from . import columns
from .batch import Batch
from .state import State
from .streams import Mode, StreamState

_UNMARKED, _PARTIAL, _TRAINING = frozenset[str](), frozenset([Mark.PARTIAL]), frozenset([Mark.TRAINING])
LARGE_BATCH = 2**16  # bytes


def appended(state: State, batch: Batch, cursor: Cursor | None, on_cpu: bool, needs_ids: bool, metric: int) -> State:
    """The state with the batch's rows in it. `metric` is the `id` of the metric that is being updated."""
    stream: StreamState | None
    if batch.ids is None and cursor is not None and cursor.draw is not None:
        state, stream = tracked_stream(state, batch, cursor, needs_ids, metric)
        if stream is None:
            return state
    elif not batch.size:
        return state
    elif batch.ids is not None:
        state = state.admit("indexed", batch.specs, {**batch.facts, ID_KIND: id_kind(batch.ids)})
        stream = _indexed(batch, _PARTIAL if cursor is not None and cursor.origin.partial else _UNMARKED)
    else:
        state = state.admit("anonymous", batch.specs, batch.facts)
        fresh = (batch.kept(),) if batch.keeps_rows else ()
        marks = _UNMARKED if cursor is None else _TRAINING
        stream = StreamState(
            batch.size, batch.samples(), batch.totals(), 0, 0, -1, "anonymous", (), 0, (), fresh, marks
        )
    if batch.annotations:
        stream = stream._replace(marks=stream.marks | batch.marks)
    if on_cpu:
        stream = stream._replace(fresh=columns.moved(stream.fresh, "cpu"))
    if (held := state.live.get(stream.key)) is not None:
        if stream.fresh and _keeps_little_of_much(batch, stream.fresh[0]):
            held = held._replace(fresh=columns.pack(held.fresh))
        # No sampler pads by more than a batch on each rank.
        stream = held.plus(stream, batch.specs, max(held.padding, stream.padding) if batch.ids is not None else None)
    elif has_process_group() and Mark.TRAINING not in stream.marks:
        stream = stream._replace(marks=stream.marks | {Mark.DISTRIBUTED})
    return state.with_stream(stream)


def appended_in_forward(state: State, batch: Batch, cursor: Cursor | None, *options: Any) -> State:
    """As `appended`, but rows of another mode are left out, and `compute` reports that."""
    is_tracked = cursor is not None and cursor.draw is not None
    mode: Mode = "indexed" if batch.ids is not None else "tracked" if is_tracked else "anonymous"
    if state.has_no_value():
        return state
    if batch.size and state.mode not in (None, mode) and not state.lags_behind(mode):
        return state.marked(Mark.MIXED)
    return appended(state, batch, cursor, *options)


def _keeps_little_of_much(batch: Batch, kept: columns.Chunk) -> bool:
    """Whether a large batch, such as one of masks, leaves only small arrays. Those must be joined without delay.

    They lie between the batch's large temporaries on the heap, and glibc cannot reuse such gaps for torch's aligned
    blocks. Each array that stays would cost megabytes of resident memory.
    """
    if not isinstance(batch.target, torch.Tensor) or batch.target.nbytes < LARGE_BATCH:
        return False
    return 4 * sum(getattr(column, "nbytes", 0) for column in kept.values()) < batch.target.nbytes


def _indexed(batch: Batch, marks: frozenset[str]) -> StreamState:
    assert batch.ids is not None
    chunk = {**batch.keys(), **batch.kept()}
    key = (batch.part,)
    samples, ids = (batch.size, batch.size) if batch.owner is None else (batch.samples(), len(batch.ids))
    return StreamState(batch.size, samples, {}, 0, 0, -1, "indexed", key, ids, (), (chunk,), marks)
