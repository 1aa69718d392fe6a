"""Lets one piece of code run on NumPy arrays on the host, where they are several times faster, and else on tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .dispatch import can_read, is_host, send

Array = Any  # an ndarray or a Tensor; use only the operators and methods that they share

HALVES = (torch.float16, torch.bfloat16)
_REAL = {
    *HALVES,
    torch.float32,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
}
SMALL = 2**14  # entries; below this, calls cost more than arithmetic


def native(values: Tensor) -> Array:
    """A NumPy view of a tensor on the host, else the tensor. Half precision becomes float32, without rounding."""
    if values.dtype in HALVES:
        values = values.float()
    return values.numpy() if can_read(values) else values


def has_array(values: Tensor) -> bool:
    """Whether `native` gives a NumPy array of real numbers. It fails on a few tensors that torch computes with."""
    return can_read(values) and values.dtype in _REAL and not (values.requires_grad or values.is_neg())


def tensor(values: Array) -> Tensor:
    return torch.from_numpy(values) if type(values) is np.ndarray else values


def beside(array: np.ndarray, other: Array) -> Array:
    """The array itself or, if `other` is a tensor, a copy on its device."""
    return send(torch.from_numpy(array), other.device) if isinstance(other, Tensor) else array


def where(mask: Array, chosen: Any, other: Any) -> Array:
    return (torch.where if isinstance(mask, Tensor) else np.where)(mask, chosen, other)


def bits(*masks: Array) -> Array:
    """The uint8 numbers whose binary digits, from the highest down, are the masks."""
    number, *digits = (mask.view(np.uint8 if type(mask) is np.ndarray else torch.uint8) for mask in masks)
    for digit in digits:
        number = number + number + digit
    return number


def winners(scores: Array) -> Array:
    """The argmax along the second axis; of tied scores, the first."""
    if scores.ndim == 2 or type(scores) is not np.ndarray:
        return (scores.view(torch.uint8) if scores.dtype is torch.bool else scores).argmax(1)
    # An argmax would first transpose the whole array. Maxima along an outer axis run at the speed of memory.
    last = scores.shape[1] - 1
    countdown = np.arange(last, -1, -1, dtype=np.min_scalar_type(last)).reshape(-1, *[1] * (scores.ndim - 2))
    return last - ((scores == scores.max(1, keepdims=True)) * countdown).max(1).astype(np.int64)


def largest(values: Array) -> Any:
    """The largest entry as a Python number, NaN if there is one, and 0 if there is none. It waits for a device."""
    if type(values) is not np.ndarray:
        return values.max().item() if values.numel() else 0
    if 0 < values.size < SMALL:
        return values.item(values.argmax())  # a third of the overhead of a reduction
    return values.max().item() if values.size else 0


def is_large(values: Tensor) -> bool:
    """Whether these are so many plain floats that a copy which is kept should come from `allocate`."""
    return values.numel() >= SMALL and type(values) is Tensor and values.is_floating_point() and values.is_contiguous()


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but on the host with memory from NumPy, for large tensors.

    Torch asks for aligned memory, for which glibc cannot reuse a freed block of the same size. A loop that keeps one
    such tensor from each batch can therefore take twice the memory that it keeps. NumPy also asks for huge pages.
    """
    if not is_host(device) or not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def host(tensor: Any) -> np.ndarray:
    """A tensor's values in NumPy, sharing memory where possible. NumPy has no bfloat16: that becomes float32."""
    tensor = tensor.cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
