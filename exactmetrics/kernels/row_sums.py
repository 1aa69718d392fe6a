"""Float sums of rows in a fixed order, which have the same bits on every device."""

import functools

import numpy as np
import torch
from torch import Tensor

from . import extension
from .arrays import has_array
from .dispatch import kernel, send

_LANES, _LONGEST_RUN = 8, 128  # of NumPy's pairwise summation
# Before 2.3, NumPy adds up a long row in pieces of the size of its buffer, one after another.
_LONGEST_PIECE = 8192 if np.lib.NumpyVersion(np.__version__) < "2.3.0" else 2**62
_WORTH_THREADS = 2**19  # entries; torch shares more than these among its threads


def _row_sums_compiled(rows: Tensor) -> Tensor:
    if not has_array(rows) or (rows.numel() > _WORTH_THREADS and torch.get_num_threads() > 2):
        return NotImplemented
    if rows.dtype is not torch.float64 or rows.ndim != 2 or not rows.is_contiguous():
        return NotImplemented
    extension.functions.fold_rows(rows.numpy())
    return rows[:, 0]


@kernel(compiled=_row_sums_compiled)
def row_sums(rows: Tensor) -> Tensor:
    """The sum of each row of a matrix, which it overwrites. The result is a view of the first column.

    The right half of each row is added to the left half until one column remains. So the order of additions depends on
    the width alone, whereas `Tensor.sum` chooses its order by the shape, the layout, the threads and the device.
    """
    width = rows.shape[1]
    while width > 1:
        half = width // 2
        rows[:, :half].add_(rows[:, width - half : width])
        width -= half
    return rows[:, 0]


def _pairwise_sum_on_device(values: Tensor) -> Tensor:
    """NumPy halves a row until the runs are short. It adds a run up in eight lanes, joins those, and adds the rest."""
    if values.shape[-1] > _LONGEST_PIECE:
        return functools.reduce(torch.add, map(_pairwise_sum_on_device, values.split(_LONGEST_PIECE, -1)))
    padded = torch.nn.functional.pad(values, (0, 1))
    in_lanes, rest = (padded[..., places] for places in _pairwise_order(values.shape[-1], values.device))
    runs = functools.reduce(torch.add, rest.unbind(-1), _in_pairs(functools.reduce(torch.add, in_lanes.unbind(-2))))
    return _in_pairs(runs)


def _in_pairs(values: Tensor) -> Tensor:
    while values.shape[-1] > 1:
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]


@functools.lru_cache(maxsize=64)
def _pairwise_order(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Places in the row, of shapes (runs, steps, lanes) and (runs, rest). `length` stands for a zero."""
    runs = [np.arange(length)]
    while max(map(len, runs)) > _LONGEST_RUN:
        cuts = [len(run) // 2 // _LANES * _LANES if len(run) > _LONGEST_RUN else len(run) for run in runs]
        runs = [half for run, cut in zip(runs, cuts, strict=True) for half in np.split(run, [cut])]
    steps, left = zip(*(divmod(len(run), _LANES) for run in runs), strict=True)
    in_lanes, rest = np.full((len(runs), max(1, *steps), _LANES), length), np.full((len(runs), max(left)), length)
    for number, run in enumerate(runs):
        whole, rest[number, : left[number]] = np.split(run, [steps[number] * _LANES])
        in_lanes[number, : steps[number]] = whole.reshape(-1, _LANES)
    return send(torch.from_numpy(in_lanes), device), send(torch.from_numpy(rest), device)


@kernel(device=_pairwise_sum_on_device)
def pairwise_sum(values: Tensor) -> Tensor:
    """Float64 sums along the last axis, in the order in which NumPy adds up a contiguous row."""
    return torch.from_numpy(np.asarray(values.numpy().sum(-1)))
