"""One body of code for two kinds of array: NumPy's on a CPU, where they are several times faster, else torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # an ndarray or a Tensor; use only the operators and methods that they share

HALVES = (torch.float16, torch.bfloat16)


def native(values: Tensor) -> Array:
    """The array to work on. Half precision becomes float32, which holds the same values."""
    if values.dtype in HALVES:
        values = values.float()
    return values.numpy() if values.is_cpu else values


def tensor(values: Array) -> Tensor:
    return torch.from_numpy(values) if type(values) is np.ndarray else values


def bits(*masks: Array) -> Array:
    """The uint8 numbers whose binary digits, from the highest down, are the masks."""
    number, *digits = (mask.view(np.uint8 if type(mask) is np.ndarray else torch.uint8) for mask in masks)
    for digit in digits:
        number = number + number + digit
    return number


def best(scores: Array) -> tuple[Array, Array]:
    """The highest score along the second axis and its first place. NaN wins."""
    if type(scores) is not np.ndarray:
        return scores.max(1)
    if scores.ndim == 2:
        places = scores.argmax(1)
        return scores[np.arange(len(places)), places], places
    # An argmax would first transpose the whole array. Maxima along an outer axis run at the speed of memory.
    top, last = scores.max(1), scores.shape[1] - 1
    countdown = np.arange(last, -1, -1, dtype=np.min_scalar_type(last)).reshape(-1, *[1] * (scores.ndim - 2))
    return top, last - ((scores == top[:, None]) * countdown).max(1).astype(np.int64)
