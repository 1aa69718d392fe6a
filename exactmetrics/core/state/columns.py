"""Rows in columns. A column is a tensor with a row per sample, or a list with an item per sample."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nested import map_leaves
from ...distributed.gather import common_dtype
from ...kernels.arrays import allocate, host, is_large
from ...kernels.dispatch import moved_exactly, send, where_float64_works
from ..identity.ids import numbered

Column = Tensor | list[Any]
Chunk = dict[str, Column]

# Columns that the core keeps beside a metric's own.
ID = "#id"
POSITION = "#position"  # in the order in which the sampler would feed one process; tells its repeats apart
ROLE = "#role"  # rows of different roles are never copies of each other
DIGEST = "#digest"  # of the target
STREAM = "#stream"  # which pass, part and view the row came in, numbered alike on every rank
SUBROW = "#subrow"  # a row's number within its sample, where `owner=` was given; else absent, and 0
WEIGHT = "#weight"  # float64; the rows of a chunk without it weigh 1
CLUSTER = "#cluster"
SLICE = "#slice "  # followed by the name that `slices=` gave
KEYS = (ID, STREAM, ROLE, POSITION)  # what rows are ordered by; those of one sample stay as they arrived

_SMALL = 2**18  # bytes; joining larger chunks would cost more than it saves


def is_bookkeeping(name: str, terms: Container[str]) -> bool:
    """Whether a column is the core's own, or holds one of the `terms` of kept samples."""
    return (
        name in (*KEYS, DIGEST, SUBROW, WEIGHT, CLUSTER) or name.startswith(SLICE) or name.rpartition(".")[0] in terms
    )


def weights(chunk: Chunk) -> np.ndarray:
    return host(chunk[WEIGHT]) if WEIGHT in chunk else np.ones(length(chunk))


def without_weights(chunk: Chunk) -> Chunk:
    return {name: column for name, column in chunk.items() if name != WEIGHT}


def length(chunk: Chunk) -> int:
    return len(next(iter(chunk.values())))


def take(column: Column, rows: np.ndarray) -> Column:
    """A copy of the rows with the given numbers."""
    if isinstance(column, Tensor):
        return column.index_select(0, send(torch.from_numpy(rows), column.device))
    return [column[row] for row in rows.tolist()]


def take_all(chunk: Chunk, rows: np.ndarray) -> Chunk:
    return {name: take(column, rows) for name, column in chunk.items()}


def join(pieces: Sequence[Column]) -> Column:
    """Concatenates on the first piece's device. Tensors whose rows differ in shape become a list of rows."""
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
    if len(tensors) < len(pieces) or len({tensor.shape[1:] for tensor in tensors}) != 1:
        return [row for piece in pieces for row in piece]
    dtype = common_dtype({tensor.dtype for tensor in tensors})
    device = (where_float64_works(tensors[0]) if dtype == torch.float64 else tensors[0]).device
    return torch.cat([tensor.to(device).to(dtype) for tensor in tensors])


def join_all(chunks: Sequence[Chunk]) -> Chunk:
    return {name: join([chunk[name] for chunk in chunks]) for name in chunks[0]}


def pack(chunks: Iterable[Chunk], largest: int = _SMALL) -> tuple[Chunk, ...]:
    """Joins runs of small chunks that are alike, so that tiny batches cost no more than large ones."""

    def form(chunk: Chunk) -> Any:
        described: list[Any] = []
        for name, column in chunk.items():
            if isinstance(column, list):
                described.append(name)
            elif column.nbytes > largest:
                return object()
            else:
                described.append((name, column.dtype, column.device, column.ndim == 1 or column.shape[1:]))
        return described

    def joined(pieces: list[Any]) -> Column:
        if len(pieces) == 1:
            return pieces[0]
        if isinstance(first := pieces[0], list):
            return list(itertools.chain.from_iterable(pieces))
        shape = sum(piece.shape[0] for piece in pieces), *first.shape[1:]
        return torch.cat(pieces, out=allocate(shape, first.dtype, first.device) if is_large(first) else None)

    runs = [list(run) for _, run in itertools.groupby(chunks, form)]
    return tuple({name: joined([chunk[name] for chunk in run]) for name in run[0]} for run in runs)


def moved(value: Any, device: torch.device | str) -> Any:
    """`value` with every tensor in it on `device`. Named tuples are left as they are."""
    return map_leaves(
        lambda leaf: moved_exactly(leaf, device) if isinstance(leaf, Tensor) else leaf,
        value,
        is_leaf=lambda container: not (isinstance(container, dict) or type(container) in (list, tuple)),
    )


def as_column(values: Any) -> Column:
    """A tensor in place of an array."""
    return torch.from_numpy(np.require(values, requirements="W")) if isinstance(values, np.ndarray) else values


def on_host(total: Any) -> Any:
    """A tensor, or a dict of them, in NumPy."""
    return {place: host(each) for place, each in total.items()} if type(total) is dict else host(total)


def codes(column: Column) -> np.ndarray:
    """Integers that sort and compare as the ids or labels of a column do."""
    return host(column) if isinstance(column, Tensor) else numbered(column)[1]


def distinct(column: Column) -> tuple[list[Any], np.ndarray]:
    """The distinct ids or labels of a column in order, and each row's position among them."""
    if isinstance(column, list):
        return numbered(column)
    values, places = np.unique(host(column), return_inverse=True)
    return values.tolist(), places


def id_order(chunk: Chunk) -> np.ndarray:
    """The one order of rows that every split of a job agrees on: by id, then stream, role and position."""
    keys = [codes(chunk[name]) for name in (POSITION, ROLE, STREAM, ID) if name in chunk]
    order = np.argsort(keys[-1])
    ids = keys[-1][order]
    return order if (ids[1:] != ids[:-1]).all() else np.lexsort(keys)
