"""Notices that a loop has put the rows of its batch in another order, by finding them again in the batch itself."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nested import leaves
from ...kernels.arrays import host
from ...kernels.dispatch import can_read
from ..state.columns import Column
from .hashing import digest

_FEWEST_INTEGERS = 8  # with fewer distinct values, a column may be a permutation of an unrelated field by chance
_LARGEST = 2**16  # elements; the smaller fields of a batch tell as much


def is_shuffled_field(kept: Iterable[Column], batch: Any) -> bool:
    """Whether a kept column is a permutation of a field of `batch`, and equals no field row for row."""
    fields = [field for _, field in leaves(batch, _is_strings) if _is_telling(field)]
    for column in filter(_is_telling, kept):
        if not (alike := [host(digest(field)) for field in fields if _form(field) == _form(column)]):
            continue
        rows = host(digest(column))
        few = len(np.unique(rows)) < (_FEWEST_INTEGERS if _is_whole(column) else 2)
        matches = [] if few else [field for field in alike if np.array_equal(np.sort(field), np.sort(rows))]
        if matches and not any(np.array_equal(field, rows) for field in matches):
            return True
    return False


def _form(column: Column) -> tuple[int, int]:
    return len(column), column.numel() if isinstance(column, Tensor) else -1


def _is_whole(column: Column) -> bool:
    return isinstance(column, Tensor) and not (column.is_floating_point() and bool((column != column.round()).any()))


def _is_strings(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and all(isinstance(item, str) for item in value)


def _is_telling(field: Any) -> bool:
    if not isinstance(field, Tensor):
        return _is_strings(field)
    dense = field.layout == torch.strided and not field.is_nested and can_read(field)  # an update never waits
    return dense and field.ndim > 0 and field.numel() <= _LARGEST
