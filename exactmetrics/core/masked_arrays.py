"""NumPy's masked arrays. Converting one to a tensor or a plain array silently drops its mask."""

from typing import Any

import numpy as np
from torch import Tensor

from .._nested import map_leaves
from ..errors import warn

_WITHOUT_MASK = frozenset([int, float, bool, str, Tensor])


def has_masked_entries(value: Any) -> bool:
    """Whether `value` is a masked array that hides something, or a list with one in it, at any depth."""
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            return bool(np.ma.flatten_mask(value.mask).any() if value.dtype.names else value.mask.any())
        return value.dtype.hasobject and has_masked_entries(value.tolist())
    if not isinstance(value, (list, tuple)) or _WITHOUT_MASK.issuperset(map(type, value)):
        return False
    return any(map(has_masked_entries, value))


def data_and_mask(value: Any) -> tuple[Any, Any]:
    """Two copies of `value`'s lists: with plain arrays, and with masks that are True for the hidden entries."""
    if type(value) is np.ndarray:  # of objects
        value = value.tolist()
    return map_leaves(np.ma.getdata, value), map_leaves(np.ma.getmaskarray, value)


def warn_if_masked(value: Any, name: str) -> None:
    if has_masked_entries(value):
        warn(
            f"`{name}` is a NumPy masked array, but only aggregators and regression metrics apply such a mask, and "
            "only to their values. Here the masked entries count. Drop their rows from every input first or, for "
            "targets, pass target.filled(-1) to a metric with ignore_index=-1.",
            UserWarning,
        )
