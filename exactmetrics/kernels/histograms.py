"""Counting how many elements fall in each bin, and adding up integers by bin."""

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .dispatch import adds_int64_by_index, can_read, kernel, tuned

_CROWD = 2**14  # fewer atomic adds than this are quick even if all go to one address


def add_by_bin(totals: Tensor, bins: Tensor, *amounts: Tensor) -> Tensor:
    """Adds each vector of `amounts` to its row of `totals`, at the columns that `bins` names. Returns `totals`.

    An accelerator makes atomic adds to one address wait for each other. So where there are many elements for each
    bin, neighbouring elements go to different copies of the totals, which are then summed.
    """
    if not adds_int64_by_index(bins.device):
        return totals.copy_(add_by_bin(totals.cpu(), bins.cpu(), *(each.cpu() for each in amounts)))
    elements, size = len(bins), totals.shape[1]
    copies = tuned(bins.device, host=1, accelerator=min(elements // 4, 2**20) // size if elements >= _CROWD else 1)
    spread = totals
    if copies > 1:
        spread = totals.new_zeros(len(totals), copies * size)
        starts = torch.arange(0, copies * size, size, device=bins.device)
        bins = starts.repeat(-(-elements // copies))[:elements].add_(bins)
    for row, each in zip(spread, amounts, strict=True):
        row.index_add_(0, bins, each)
    return totals if spread is totals else totals.add_(spread.view(len(totals), copies, size).sum(1))


def _histogram_on_device(bins: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    # torch.bincount would wait for the device, to learn the largest bin.
    flat = bins.reshape(-1).long()
    return add_by_bin(flat.new_zeros(1, size), flat, flat.new_ones(1).expand_as(flat)).view(shape)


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
