"""Reading and counting 0/1 masks of shape (samples, classes, pixels), in any memory layout."""

import numpy as np
import torch
from torch import Tensor

from .dispatch import kernel

_CACHED = 2**19  # bytes
_FOLDS = 128  # a byte holds the sum of so many ones


def _as_mask_on_device(values: Tensor) -> tuple[Tensor, Tensor]:
    mask = values == 1
    return mask, (mask != (values != 0)).any(2).any(1)


@kernel(device=_as_mask_on_device)
def as_mask(values: Tensor) -> tuple[Tensor, Tensor]:
    """Where the values are 1, and for each sample whether it has any value other than 0 and 1."""
    if values.dtype == torch.bool:
        return values, values.new_zeros(len(values))
    if values.is_floating_point():
        return _as_mask_on_device(values)
    array = values.numpy()
    mask, invalid = np.empty_like(array, bool), np.zeros(len(array), bool)
    unsigned, outer = array.view(f"u{array.itemsize}"), int(np.argmax(array.strides[1:])) + 1
    step = max(1, _CACHED * array.shape[outer] // max(array.nbytes, 1))
    for start in range(0, array.shape[outer], step):  # so that the two passes read memory only once
        block = (*[slice(None)] * outer, slice(start, start + step))
        if unsigned[block].max(initial=0) > 1:
            invalid |= unsigned[block].max((1, 2)) > 1
        np.equal(unsigned[block], 1, out=mask[block])
    return torch.from_numpy(mask), torch.from_numpy(invalid)


@kernel(device=lambda mask: mask.sum(2, dtype=torch.int32).long())
def mask_areas(mask: Tensor) -> Tensor:
    """How many of fewer than 2**31 pixels each sample and class of a bool mask has, as int64."""
    ones = mask.numpy().view(np.uint8)
    narrow, length = np.min_scalar_type(ones.shape[2]), ones.shape[2] // _FOLDS
    if length and ones.strides[1] < ones.strides[2]:  # with the classes innermost, NumPy needs longer runs to be fast
        folded = ones[:, :, : _FOLDS * length].reshape(*ones.shape[:2], _FOLDS, length).sum(2, dtype=np.uint8)
        ones = np.ascontiguousarray(np.concatenate([folded, ones[:, :, _FOLDS * length :]], 2))
    return torch.from_numpy(ones.sum(2, dtype=narrow).astype(np.int64))  # several times as fast as adding in int64
