"""Feeds a job's rows to a stock metric on rank 0, in updates that do not depend on the original batches or shards.

The ranks first share where each row lies and what form it has, and all work out the same updates from that. The rows
themselves then travel a piece at a time, so rank 0 never holds more than one piece of the others' rows.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._nested import leaves
from ...core import Job
from ...core.identity.hashing import digest
from ...core.state import columns
from ...core.state.columns import Chunk, Column
from ...distributed import codec
from ...distributed.gather import common_dtype
from ...kernels.dispatch import dtype_on
from .arguments import Arguments, as_facts, kinds_in, path_of, plain_copy, spelt, update_with

_SETTINGS = "settings"  # a column: each row's per-call arguments, encoded
_TENSOR, _LIST, _PER_CALL = "a tensor", "a list", "set of per-call arguments"  # in facts
_FORM = ("settings", "shapes", "elements")
_PIECE_ELEMENTS = 2**23


class Chunking(NamedTuple):
    """The size of one replayed update: `rows`, or if that is None, as many rows as hold about `elements` elements."""

    rows: int | None
    elements: int


def kept(call: Arguments) -> tuple[Chunk, dict[str, str]]:
    """The columns that a replay needs of one update, and the facts that all updates must share."""
    chunk = call.chunk()
    facts = as_facts({name: _TENSOR if isinstance(column, Tensor) else _LIST for name, column in chunk.items()})
    if call.settings:
        chunk[_SETTINGS] = [codec.encode(call.settings).tobytes()] * call.size
        facts[_PER_CALL] = ", ".join(map(spelt, call.settings))
    return chunk, facts


def feed(worker: Any, job: Job, chunking: Chunking, device: torch.device) -> None:
    """Collective. `worker` is the metric on rank 0, and None on the others."""
    peers, kinds, chunks = job.peers, kinds_in(job.facts), job.chunks()
    names, tensors = list(kinds), [name for name, kind in kinds.items() if kind == _TENSOR]
    settings, dtypes = _settings_and_dtypes(job, tensors)
    forms = [_forms(chunk, names, tensors) for chunk in chunks]
    where = job._whereabouts(columns.join_all(forms) if forms else dict.fromkeys(_FORM, torch.empty(0)))
    starts = np.cumsum([0, *map(columns.length, chunks)])

    def own_part(update: np.ndarray) -> Chunk:
        part = _taken(chunks, starts, names, where["row"][update[where["rank"][update] == peers.rank]])
        return columns.moved(part, "cpu") if peers.rank else part

    for piece in _pieces(_updates(where, chunking), where["elements"]):
        received = peers.on_first_rank([own_part(update) for update in piece])
        with peers.uneven_work():
            for update, parts in zip(piece, zip(*received, strict=True), strict=False):
                rows = _in_order([part for part in parts if part], where["rank"][update])
                values = {path_of(name): _argument(rows[name], dtypes.get(name), device) for name in names}
                update_with(worker, {**values, **plain_copy(settings[where["settings"][update[0]]], _SETTINGS, device)})
        del received


def data_range(job: Job) -> float:
    """Collective. The largest distance between two values of any one argument."""
    chunks: list[Any] = job.chunks()
    ranges = []
    for name in kinds_in(job.facts):
        ends = [torch.stack(chunk[name].flatten(1).aminmax(dim=1), 1).cpu().double() for chunk in chunks]
        ranges.append(np.ptp(job._whereabouts({"ends": torch.cat(ends) if ends else torch.empty(0, 2)})["ends"]))
    return float(max(ranges))


def _argument(column: Column, dtype: torch.dtype | None, device: torch.device) -> Column:
    """A column as the metric gets it. A list's items are copied, since they belong to the state and may be changed."""
    if isinstance(column, Tensor):
        return column.to(device, dtype_on(device, dtype or column.dtype))
    return plain_copy(column, "an argument", device)


def _forms(chunk: Chunk, names: list[str], tensors: list[str]) -> Chunk:
    """For each row, digests of its per-call arguments and of its tensors' shapes, and its number of elements."""
    rows = columns.length(chunk)
    shapes = [chunk[name].shape[1:] for name in tensors]  # type: ignore[union-attr]
    elements = np.full(rows, sum(shape.numel() for shape in shapes))
    for name in set(names) - set(tensors):
        elements += np.fromiter(map(_elements, chunk[name]), np.int64, rows)
    settings = np.zeros(rows, np.int64)
    if _SETTINGS in chunk:
        codes = {encoded: _code(encoded) for encoded in set(chunk[_SETTINGS])}
        settings = np.fromiter(map(codes.__getitem__, chunk[_SETTINGS]), np.int64, rows)
    return dict(zip(_FORM, map(torch.from_numpy, (settings, np.full(rows, _code(str(shapes))), elements)), strict=True))


def _code(value: Any) -> int:
    return int(digest([value]))


def _elements(value: Any) -> int:
    return sum(
        leaf.numel() if isinstance(leaf, Tensor) else len(leaf) if isinstance(leaf, str) else 1
        for _, leaf in leaves(value)
    )


def _settings_and_dtypes(job: Job, tensors: list[str]) -> tuple[dict[int, Any], dict[str, torch.dtype]]:
    """Collective. The per-call arguments by their digests, and the dtype that holds all rows of each tensor."""
    chunks: list[Any] = job.chunks()
    encoded = list({each for chunk in chunks for each in chunk.get(_SETTINGS, ())})
    used = list({(name, codec.dtype_name(chunk[name].dtype)) for chunk in chunks for name in tensors})
    ranks = job.gather([encoded, used])
    settings = {_code(each): codec.decode(np.frombuffer(each, np.uint8).copy()) for rank, _ in ranks for each in rank}
    found = {name: {getattr(torch, dtype) for _, rank in ranks for of, dtype in rank if of == name} for name in tensors}
    return {0: {}, **settings}, {name: common_dtype(dtypes) for name, dtypes in found.items()}


def _updates(where: dict[str, np.ndarray], chunking: Chunking) -> Iterator[np.ndarray]:
    """The positions in id order of each update's rows, which share their per-call arguments and their shapes.

    Updates are large by default, so that a metric that looks at its whole batch sees a small dataset as one.
    """
    _, firsts, groups = np.unique(where["settings"], return_index=True, return_inverse=True)
    order = np.argsort(firsts[groups], kind="stable")
    changes = (np.diff(where["settings"][order]) != 0) | (np.diff(where["shapes"][order]) != 0)
    for run in np.split(order, np.flatnonzero(changes) + 1):
        size = chunking.rows or max(1, chunking.elements // max(1, where["elements"][run[0]]))
        yield from np.split(run, range(size, len(run), size))


def _pieces(updates: Iterator[np.ndarray], elements: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Consecutive updates that travel together."""
    piece, size = list[np.ndarray](), 0
    for update in updates:
        more = int(elements[update].sum())
        if piece and size + more > _PIECE_ELEMENTS:
            yield piece
            piece, size = [], 0
        piece.append(update)
        size += more
    yield piece


def _taken(chunks: list[Chunk], starts: np.ndarray, names: list[str], rows: np.ndarray) -> Chunk:
    """A copy of the rows with these numbers, counted through all chunks; empty if there are none."""
    holders = np.searchsorted(starts, rows, "right") - 1
    order = np.argsort(holders, kind="stable")
    cuts = [0, *np.flatnonzero(np.diff(holders[order])) + 1, len(rows)] if len(rows) else []
    parts = []
    for start, end in itertools.pairwise(cuts):
        holder = holders[order[start]]
        parts.append(
            {name: columns.take(chunks[holder][name], rows[order[start:end]] - starts[holder]) for name in names}
        )
    return _in_order(parts, holders) if parts else {}


def _in_order(parts: list[Chunk], sources: np.ndarray) -> Chunk:
    """Interleaves the parts. Row i comes from `sources[i]`, and there is a part for each source, in ascending order."""
    whole = columns.join_all(parts)
    if (np.diff(sources) >= 0).all():
        return whole
    return columns.take_all(whole, np.argsort(np.argsort(sources, kind="stable")))
