"""Maxima of floats as int64 *keys*, which sort as the floats do, with NaN highest.

Integer keys can be merged in any order, here and between ranks. Adding 0.0 first turns -0.0 into 0.0, so that the sign
of a zero maximum does not depend on that order either.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import host
from .dispatch import kernel

EMPTY = -(2**63)  # the key of the maximum of no values
_NAN = 2**63 - 1


def _max_keys_on_device(values: Tensor, cells: Tensor | None, size: int) -> Tensor:
    wide = values.double() + 0.0
    keys = torch.where(wide.isnan(), _NAN, _flip(wide.view(torch.int64)))
    maxima = keys.new_full((*values.shape[:-1], size), EMPTY)
    if values.numel():  # a reduction for each of the few cells, where a scatter would queue at their addresses
        for cell in range(1 if cells is None else size):
            own = keys if cells is None else keys.masked_fill(cells.to(keys.device) != cell, EMPTY)
            maxima[..., cell] = own.amax(-1)
    return maxima


@kernel(device=_max_keys_on_device, needs_float64=True)
def max_keys(values: Tensor, cells: Tensor | None, size: int) -> Tensor:
    """The keys of the maxima along the last axis, of shape (..., size).

    Each value belongs to the maximum that `cells` numbers, or to the first if `cells` is None.
    """
    if cells is not None or not values.numel():
        return _max_keys_on_device(values, cells, size)
    top, keys = np.add(host(values).max(-1), 0.0, dtype=np.float64), np.full((*values.shape[:-1], size), EMPTY)
    keys[..., 0] = np.where(top != top, _NAN, _flip(top.view(np.int64)))
    return torch.from_numpy(keys)


def from_keys(keys: np.ndarray) -> np.ndarray:
    """The float64 maxima that the keys stand for; minus infinity where there was no value."""
    return np.where(keys == EMPTY, -np.inf, np.asarray(_flip(keys)).view(np.float64))


def _flip(bits: Any) -> Any:
    """Maps the bits of floats to integers of the same order, and back."""
    return bits ^ ((bits >> 63) & (2**63 - 1))
