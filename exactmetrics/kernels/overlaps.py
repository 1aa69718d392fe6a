"""Counts the pixels of binary masks, and those that two masks share."""

import numpy as np
import torch
from torch import Tensor

from .dispatch import kernel

_BLOCK = 2**25  # elements that are held in float32 at a time
_EXACT_IN_FLOAT32 = 2**24


def _by_matrix_products(first: Tensor, second: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sums of zeros and ones are exact in any order, also in TF32, as long as float32 can hold them."""
    count = len(first)
    step = max(1, min(_BLOCK // max(1, count + len(second)), _EXACT_IN_FLOAT32))
    shared = torch.zeros_like(wanted, dtype=torch.int64)
    areas = shared.new_zeros(count + len(second))
    for pieces in zip(first.flatten(1).split(step, 1), second.flatten(1).split(step, 1), strict=True):
        block = torch.cat([piece.bool() for piece in pieces]).float()
        shared += (block[:count] @ block[count:].T).long()
        areas += block.sum(1).long()
    return shared * wanted, areas[:count], areas[count:]


@kernel(device=_by_matrix_products)
def mask_overlaps(first: Tensor, second: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels that each pair of masks shares, then the pixels of each mask in `first` and in `second`.

    Args:
        first: masks of shape (N, height, width). Any value but 0 is part of a mask.
        second: masks of shape (M, height, width).
        wanted: a bool matrix of shape (N, M). The other pairs get 0.
    """
    left, right, pairs = first.numpy(), second.numpy(), wanted.numpy()
    shared = np.zeros(pairs.shape, np.int64)
    for column in np.flatnonzero(pairs.any(0)):
        rows = _span(right[column].any(1))
        window = rows, _span(right[column][rows].any(0))
        crop = right[column][window].astype(bool)
        for row in np.flatnonzero(pairs[:, column]):
            shared[row, column] = np.count_nonzero(np.logical_and(left[row][window], crop))
    return torch.from_numpy(shared), _areas(left), _areas(right)


def _span(flags: np.ndarray) -> slice:
    """From the first true entry to the last."""
    places = np.flatnonzero(flags)
    return slice(places[0], places[-1] + 1) if len(places) else slice(0)


def _areas(masks: np.ndarray) -> Tensor:
    """One mask at a time: with an axis, `count_nonzero` is ten times slower."""
    return torch.from_numpy(np.fromiter(map(np.count_nonzero, masks), np.int64, len(masks)))
