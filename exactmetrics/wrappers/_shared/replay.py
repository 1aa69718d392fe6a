"""Brings all rows to rank 0, and cuts them into chunks that do not depend on the original batches or shards."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...core import Job
from ...core.state import columns
from ...core.state.columns import Chunk, Column
from ...distributed.gather import common_dtype


def all_rows(job: Job, names: list[str]) -> tuple[Chunk, np.ndarray] | None:
    """Collective. On rank 0, the named columns of the whole job, and their row numbers in id order."""
    keys = job.keys
    pieces = job.peers.on_first_rank(columns.moved(job.local(*names, *keys), "cpu"))
    if not pieces:
        return None
    whole = columns.join_all([piece for piece in pieces if piece])
    return {name: whole[name] for name in names}, columns.id_order(whole) if keys else np.arange(job.samples)


def of_one_dtype(column: Column) -> Column:
    """Ragged rows in the dtype that `columns.join` would have given them if they all had one shape."""
    if isinstance(column, Tensor):
        return column
    dtype = common_dtype({row.dtype for row in column})
    return [row.to(dtype) for row in column]


def runs_of_one_shape(tensors: list[Column], order: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts `order` wherever a ragged column changes its shape, so that the rows of each run can be stacked."""
    ragged = [column for column in tensors if isinstance(column, list)]
    if not ragged:
        yield order
        return
    for _, run in itertools.groupby(order.tolist(), lambda row: [column[row].shape for column in ragged]):
        yield np.array(list(run))


def stacked(column: Column, rows: np.ndarray) -> Tensor:
    taken = columns.take(column, rows)
    return taken if isinstance(taken, Tensor) else torch.stack(taken)
