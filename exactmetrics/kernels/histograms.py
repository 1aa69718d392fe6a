"""Counting how many elements fall in each bin."""

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .dispatch import can_read, kernel


def _histogram_on_device(bins: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    # torch.bincount would wait for the device, to learn the largest bin.
    flat = bins.reshape(-1).long()
    return flat.new_zeros(size).index_add_(0, flat, flat.new_ones(1).expand_as(flat)).view(shape)


@kernel(device=_histogram_on_device)
def histogram(bins: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    """How often each of 0 to `size - 1` occurs in `bins`, as int64 in the given `shape` of `size` entries."""
    flat = bins.numpy().ravel()
    try:
        return torch.from_numpy(np.bincount(flat, minlength=size).reshape(shape))
    except (ValueError, MemoryError):
        if flat.size and (flat.min() < 0 or flat.max() >= size):
            raise _out_of_range(shape[-1] - 1) from None
        raise


def check_bins(bins: Tensor, size: int) -> None:
    """Refuses bins outside 0 to `size`, the bin of elements that are left out. Skipped where it would have to wait."""
    if can_read(bins) and bins.dtype != torch.bool and bins.numel():
        array = bins.numpy()
        if array.item(array.argmin()) < 0 or array.item(array.argmax()) > size:
            raise _out_of_range(size)


def _out_of_range(size: int) -> InputError:
    return InputError(
        f"Bins must lie in 0 to {size - 1}, but some lie outside. For a classification metric this is "
        "a label outside the classes: validate_args=True names it."
    )
