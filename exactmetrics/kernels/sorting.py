"""Sorting and selecting. On the host, NumPy does these up to ten times as fast as torch."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import extension, threads
from .dispatch import kernel
from .threads import in_threads

_LONG = 2**12  # scores; shorter arrays do not repay the comparison of the two sorts


def sort_scores(scores: np.ndarray) -> np.ndarray:
    """Sorts a contiguous vector of floats without NaN in place, and returns it. Zeros may change their sign."""
    slow = len(scores) > _LONG and extension.level and _numpy_is_slow(scores.dtype, extension.level)
    return quicksort(scores) if slow else threads.sort(scores)


@functools.cache
def _numpy_is_slow(dtype: np.dtype, level: str) -> bool:
    """Times both sorts. NumPy's is the faster one on most processors, but several times slower on AMD's Zen 4."""
    scores = np.random.default_rng(0).random(2**14).astype(dtype)

    def seconds(sort: Callable[[np.ndarray], Any]) -> float:
        return min(timeit.repeat(lambda: sort(scores.copy()), number=1, repeat=4))

    return seconds(np.ndarray.sort) > 1.5 * seconds(quicksort)


def _quicksort_compiled(scores: np.ndarray) -> np.ndarray:
    if not extension.functions.sort_scores(scores, np.empty_like(scores)):
        scores.sort()
    return scores


@kernel(compiled=_quicksort_compiled)
def quicksort(scores: np.ndarray) -> np.ndarray:
    """As `sort_scores`, on one thread, and with the extension's own sort where there is AVX-512."""
    scores.sort()
    return scores


@kernel(device=lambda rows: rows.sort(dim=1).values)
def sort_rows(rows: Tensor) -> Tensor:
    """A matrix of integers with each row in ascending order. It may sort `rows` in place."""
    in_threads(np.ndarray.sort, np.array_split(rows.numpy(), 1 + rows.numel() // 2**17))
    return rows


# The device version uses `topk`, since `kthvalue` is not deterministic.
@kernel(device=lambda rows, k: rows.topk(k, largest=False, sorted=False).values.amax(1) + 0)
def kth_smallest(rows: Tensor, k: int) -> Tensor:
    """The k-th smallest value of each row, counting from 1. Adding 0 gives zeros one sign, whichever was picked."""
    return torch.from_numpy(np.partition(rows.contiguous().numpy(), k - 1)[:, k - 1] + 0)


@kernel(device=lambda mask: mask.nonzero(as_tuple=True))
def nonzero(mask: Tensor) -> tuple[Tensor, ...]:
    """The row and column numbers of the true entries of a bool matrix, row by row. It waits for a device."""
    if mask.stride(0) >= mask.stride(1):
        return tuple(map(torch.from_numpy, np.divmod(np.flatnonzero(mask.numpy()), mask.shape[1])))
    # The mask is stored column by column. Sorting its few true entries is faster than transposing it.
    j, i = np.divmod(np.flatnonzero(mask.T.numpy()), mask.shape[0])
    order = np.argsort(i.astype(np.min_scalar_type(mask.shape[0])), kind="stable")
    return torch.from_numpy(i[order]), torch.from_numpy(j[order])


def _flat_nonzero_on_device(mask: Tensor) -> np.ndarray:
    """One bit for each entry goes to the host, which unpacks only the bytes that have one set."""
    words = torch.nn.functional.pad(mask.reshape(-1), (0, -mask.numel() % 8)).view(torch.int64)
    packed = (words * 0x0102040810204080 >> 56).byte().cpu().numpy()  # the product's top byte has the eight flags
    used = np.flatnonzero(packed != 0)
    places = np.flatnonzero(np.unpackbits(packed[used], bitorder="little").view(bool))
    return used[places >> 3] << 3 | places & 7


@kernel(device=_flat_nonzero_on_device)
def flat_nonzero(mask: Tensor) -> np.ndarray:
    """The places of the true entries in the flattened mask, on the host. It waits for a device."""
    return np.flatnonzero(mask.numpy())


def _counted_nonzero_on_device(mask: Tensor, count: int) -> Tensor:
    numbers = torch.arange(1, count + 1, dtype=torch.int32, device=mask.device)
    return torch.searchsorted(mask.reshape(-1).cumsum(0, dtype=torch.int32), numbers)


@kernel(device=_counted_nonzero_on_device)
def counted_nonzero(mask: Tensor, count: int) -> Tensor:
    """The places of the true entries in the flattened mask. Knowing their `count` spares a device the wait."""
    return torch.from_numpy(np.flatnonzero(mask.numpy()))
