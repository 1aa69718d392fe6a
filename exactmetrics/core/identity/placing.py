"""The rules for one tracked update: which of its rows are padding, and which samples the others belong to.

An update *lines up* if it has one row for each sample of the batch in hand, or gives each row's sample in `owner=`.
Its rows then have ids, and its padding is dropped row by row. Any other update is taken whole, without ids, or
ignored whole if the batch is all padding. That is right unless a batch can be partly padding, and then it is refused.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ...distributed.transport import world_size
from ...errors import InputError
from ...kernels.arrays import host
from ..state import columns
from ..state.batch import Batch
from ..state.columns import ID, POSITION, ROLE
from ..state.state import State
from ..state.streams import NO_IDS, Stream, StreamState
from .cursor import Cursor, Pass, Placement
from .fingerprints import evidence_of
from .marks import Mark
from .probes import FIRST_ROWS, NO_ID, Probe, rows_to_note
from .reordering import is_shuffled_field
from .scalars import Scalars

USE_TRIM = "Pass trim=True to track() or ExactEvaluation(), which takes the padding out before a batch is loaded"


def tracked_stream(
    state: State, batch: Batch, cursor: Cursor, needs_ids: bool, metric: int
) -> tuple[State, StreamState | None]:
    """The state with this pass registered, and a stream of only this update's rows; None for an empty update."""
    placement, step = cursor.placement(), cursor.step
    if not batch.size:
        cursor.origin.filtered = True
        cursor.lag.follows_gap(metric, step)  # an empty update is no gap
        return state, None
    owner = _owners(batch, cursor, placement, needs_ids)
    state, number, marks = _in_its_pass(state.admit("tracked", batch.specs, batch.facts), cursor)
    feed = [stream for key, stream in state.live.items() if key[:2] == (number, batch.part)]
    view, fed = (NO_IDS, None) if owner is None else _view(feed, step, batch.owner)
    key = (number, batch.part, view)
    if (held := state.live.get(key)) is None:
        marks |= _first_marks(state, batch, cursor, key, metric)
    if batch.given is not None and not _is_scalar(batch):
        marks.add(Mark.VECTORS)
    elif batch.given == "number" and owner is None:
        marks.add(Mark.NUMBERS)
    if owner is not None and batch.owner is None and (needs_ids or batch.keeps_samples):
        marks |= _order_marks(batch, cursor, needs_ids)
    if placement.real is not None and batch.owner is None and 0 < view == batch.size - 1 and _is_one_of_a_stack(batch):
        marks.add(Mark.SAMPLE_BY_SAMPLE)

    real, samples, padding = _real_rows(batch, placement, owner)
    if owner is None and held is not None and held.step == step:
        padding = 0  # the batch's first update has counted it
    covered = step not in [stream.step for stream in feed]  # whether this is the first update of its batch
    marks |= _timing_marks(batch, cursor, placement, owner, not covered, metric)
    counts = (len(placement.positions), placement.checksum) if covered else (0, 0)
    place, notes = (*counts, step, "tracked", key, padding, ()), (frozenset(marks), "", cursor.origin, fed)
    if not samples:
        return state, StreamState._make((0, 0, {}, *place, (), *notes, None, (), None))
    evidence = scalars = None
    if cursor.replicated:
        ids = np.zeros(batch.size, np.int64) if owner is None else placement.indices[owner]
        evidence = evidence_of(batch.fingerprints(real), ids if real is None else ids[real])
    if owner is None and _is_scalar(batch):
        scalars = ((held and held.scalars) or Scalars()).plus_one(
            step, len(placement.indices), placement.real is not None
        )
    rows = batch.size if real is None else len(real)
    fresh = (_kept(batch, placement, owner, real),) if batch.keeps_rows else ()
    probes = _probes(batch, cursor, placement, owner, held)
    return state, StreamState._make(
        (rows, samples, batch.totals(real), *place, fresh, *notes, evidence, probes, scalars)
    )


def _is_one_of_a_stack(batch: Batch) -> bool:
    """Whether the target is `x[i]` of a tensor with as many entries as the update has rows.

    Three images of three channels, fed one by one, would otherwise pass for three views of their batch.
    """
    inputs = batch.preds if batch.target is None else batch.target
    if type(inputs) is not Tensor or inputs.layout != torch.strided:
        return False
    return inputs.untyped_storage().nbytes() == batch.size * inputs.nbytes


def _order_marks(batch: Batch, cursor: Cursor, needs_ids: bool) -> set[str]:
    """Signs that the rows of an update that lines up are in another order than the samples of its batch."""
    if needs_ids:
        return {Mark.SHUFFLED} if is_shuffled_field(batch.columns.values(), cursor.batch) else set()
    fields = [each for each in (batch.preds, batch.target, *batch.annotations.values()) if each is not None]
    return {Mark.SHUFFLED_SAMPLES} if is_shuffled_field(fields, cursor.batch) else set()


def _timing_marks(
    batch: Batch, cursor: Cursor, placement: Placement, owner: np.ndarray | None, is_repeat: bool, metric: int
) -> set[str]:
    """Signs that an update holds the rows of an earlier batch than the current one."""
    lag, step, marks = cursor.lag, cursor.step, set()
    place_matters = cursor.plan.padded or (batch.keeps_rows and owner is not None)
    if lag.is_shown_by(step, is_repeat, cursor.origin.status == "finished", place_matters):
        marks.add(Mark.READ_AHEAD)
    if lag.follows_gap(metric, step) and is_repeat and batch.owner is None:
        marks.add(Mark.BURST)
    if (
        not len(placement.positions)
        and lag.last_missed == step - 1
        and owner is None
        and batch.size > len(placement.indices)
    ):
        marks.add(Mark.BUFFERED)
    return marks


def _in_its_pass(state: State, cursor: Cursor) -> tuple[State, int, set[str]]:
    """The state with the cursor's pass in it, the number of that pass, and the marks of its rows."""
    origin = cursor.origin
    marks: set[str] = {Mark.PARTIAL} if origin.partial else set()
    if not origin.start and state.passes and state.passes[-1][1] is origin:
        return state, state.passes[-1][0], marks
    if state.number_of(origin) is None:  # reset within the loop: the rows before are gone on purpose
        state = state.begin(origin)
        marks |= {Mark.PARTIAL, Mark.WINDOW} if cursor.step else set()
    if origin.start and not any(stream.origin is origin for stream in state.live.values()):
        state = state.resume(origin)
    number = state.number_of(origin)
    assert number is not None
    return state, number, marks


def _real_rows(batch: Batch, placement: Placement, owner: np.ndarray | None) -> tuple[np.ndarray | None, int, int]:
    """The rows that count, or None for all; how many samples those are; and how many samples are padding."""
    if owner is None:
        return None, batch.size if len(placement.positions) else 0, len(placement.indices) - len(placement.positions)
    if placement.real is None:
        return None, batch.samples(), 0
    real = np.flatnonzero(np.isin(owner, placement.real))
    samples = len(np.unique(owner[real]))
    return real, samples, batch.samples() - samples


def _is_scalar(batch: Batch) -> bool:
    return (
        batch.given is not None
        and batch.owner is None
        and batch.size == next(iter(batch.terms.values())).elements.numel() == 1
    )


def _owners(batch: Batch, cursor: Cursor, placement: Placement, needs_ids: bool) -> np.ndarray | None:
    """For each row, the position of its sample in the batch; None if the update does not line up but is taken."""
    plan, size = cursor.plan, len(placement.indices)
    if plan.source.presharded:
        if needs_ids and world_size() > 1:
            raise InputError(
                "This metric lists its samples in id order, and with presharded=True no sample has an id that holds "
                "across the ranks. Pass index= to update."
            )
        return None
    drops_by_row = plan.padded and not plan.trimmed
    lines_up = batch.owner is not None or batch.size == size
    order_matters = drops_by_row or batch.keeps_rows or cursor.replicated
    fault = cursor.collate_fault() if order_matters and (lines_up or drops_by_row or needs_ids) else None
    if lines_up and fault is None:
        if batch.owner is not None and batch.owner[-1] >= size:
            raise InputError(
                f"`owner` holds {batch.owner[-1]}, but the tracked batch has {size} samples. Pass each row's position "
                f"in the batch, from 0 to {size - 1}, not its sample's id; ids go in index=."
            )
        return _in_order(size) if batch.owner is None else batch.owner
    if needs_ids or (drops_by_row and not _is_scalar(batch)):
        raise _refusal(batch.size, size, fault, needs_ids, cursor.lag.has_missed_a_batch)
    return None


@functools.lru_cache(maxsize=4)
def _in_order(size: int) -> np.ndarray:
    """The owners of an update with one row for each sample. Do not write to them."""
    return np.arange(size)


def _refusal(rows: int, size: int, fault: str | None, needs_ids: bool, missed_batch: bool) -> InputError:
    owner = "pass owner=, the position in the batch of each row's sample"
    if fault is not None:
        cause, fix = f"The rows of this loader cannot be tracked: {fault}", "pass index= with ids from the batch itself"
    else:
        cause, fix = f"This update has {rows} rows, but the tracked batch has {size}", f"{owner}, or index="
    if fault is None and rows > size and rows == size * world_size():
        cause += (
            ", as if they were gathered from all ranks. Do not gather other ranks' rows first: compute() combines the "
            "ranks. If you do not gather, the rows are not one for each sample"
        )
    if needs_ids:
        message = (
            f"{cause}. This metric lists its samples in id order, so it must know which sample each row belongs to: "
            f"{fix}."
        )
    else:
        message = f"{cause}, so the sampler's padding cannot be told from the samples. {USE_TRIM}; or {fix}."
    if fault is None and missed_batch:
        message += " A batch got no update: if a prefetcher is reading ahead of the loop, remove that instead."
    return InputError(message)


def _view(feed: list[StreamState], step: int, owner: np.ndarray | None) -> tuple[int, frozenset[int] | None]:
    """The first view that has none of these samples yet, and the samples of the batch that it will then have."""
    samples = None if owner is None else frozenset(np.unique(owner).tolist())
    taken = {stream.key[2]: stream.fed for stream in feed if stream.step == step}
    view = 0
    while view in taken:
        if samples is not None and (fed := taken[view]) is not None and samples.isdisjoint(fed):
            return view, samples | fed
        view += 1
    return view, samples


def _first_marks(state: State, batch: Batch, cursor: Cursor, key: Stream, metric: int) -> set[str]:
    """The marks of a stream that begins with these rows."""
    origin, roles, streams = cursor.origin, _roles(batch), state.streams
    earlier = [
        stream
        for stream in streams
        if stream.key[0] != key[0]
        and stream.key[1] == key[1]
        and Mark.WINDOW not in stream.marks
        and not (roles and stream.probes and roles.isdisjoint(stream.probes[0].roles))
    ]
    found = {
        Mark.PARTIAL: any(stream.origin is origin and Mark.PARTIAL in stream.marks for stream in streams),
        Mark.WINDOW: any(stream.origin is origin and Mark.WINDOW in stream.marks for stream in streams),
        Mark.ANY_ORDER: cursor.replicated and cursor.plan.trimmed and cursor.plan.source.random,
        Mark.CARRIED_OVER: any(_carries_over(origin, stream.origin, metric) for stream in earlier),
        Mark.REPEATED: any(origin.repeats(stream.origin, metric) for stream in earlier),
    }
    return {mark for mark, holds in found.items() if holds}


def _carries_over(origin: Pass, earlier: Pass | None, metric: int) -> bool:
    """Whether rows that Lightning has reported on, or those of another stage, are still there. Plain loops may pool."""
    if earlier is None or earlier.stage is None or origin.stage is None or origin.repeats(earlier, metric):
        return False
    same_call = earlier.stage == origin.stage
    return earlier.stage[0] != origin.stage[0] or (same_call and origin.follows_result(earlier, metric))


def _roles(batch: Batch) -> frozenset[int]:
    roles = batch.columns.get(ROLE)
    return frozenset(np.unique(host(roles)).tolist()) if isinstance(roles, Tensor) else frozenset()


def _kept(batch: Batch, placement: Placement, owner: np.ndarray | None, real: np.ndarray | None) -> columns.Chunk:
    """The real rows of the batch's columns, with those that order them. Rows without ids take the batch's position."""
    if owner is None:
        return {**batch.kept(), POSITION: torch.from_numpy(np.full(batch.size, placement.positions[0]))}
    positions = placement.positions
    if placement.real is not None:
        positions = np.zeros(len(placement.indices), np.int64)
        positions[placement.real] = placement.positions
    chunk = batch.kept()
    chunk[ID], chunk[POSITION] = torch.from_numpy(placement.indices[owner]), torch.from_numpy(positions[owner])
    return chunk if real is None else columns.take_all(chunk, real)


def _probes(
    batch: Batch, cursor: Cursor, placement: Placement, owner: np.ndarray | None, held: StreamState | None
) -> tuple[Probe, ...]:
    rows_before, probes_before = (0, 0) if held is None else (held.rows, len(held.probes))
    if rows_before >= FIRST_ROWS and not cursor.has_landmark and placement.real is None:
        return ()
    ids = np.full(batch.size, NO_ID) if owner is None else placement.indices[owner]
    if cursor.plan.source.presharded and batch.size == len(placement.indices) and batch.owner is None:
        ids = placement.indices  # they hold on this rank only
    elif owner is not None and batch.owner is not None:
        ids = np.where(batch.subrows() == 0, ids, NO_ID)
    by_position = cursor.plan.padded and not cursor.plan.trimmed and owner is not None and batch.owner is None
    padding = 0 if placement.real is None else int(np.setdiff1d(np.arange(len(placement.indices)), placement.real)[0])
    about = (int(placement.indices[0]), len(placement.indices)), batch.size, padding, _roles(batch)
    chosen = rows_to_note(cursor, placement, ids, rows_before, probes_before, by_position)
    return tuple(Probe(kind, ids[rows], batch.fingerprints(rows), *about) for kind, rows in chosen)
