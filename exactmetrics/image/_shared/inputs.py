"""Checks for the metrics that compare an image with its reference."""

import math
from typing import Any

import torch
from torch import Tensor

from ...core.inputs import as_tensor
from ...core.options import positive_number
from ...errors import InputError, ShapeError

DataRange = float | tuple[float, float]


def as_images(preds: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Two tensors of one shape, each in its own dtype."""
    preds, target = torch.atleast_1d(as_tensor(preds, "preds"), as_tensor(target, "target"))
    if preds.shape != target.shape:
        raise ShapeError(
            f"`preds` has shape {tuple(preds.shape)} but `target` has shape {tuple(target.shape)}. "
            "They must have the same shape: nothing is broadcast."
        )
    return preds, target


def checked_range(data_range: Any) -> DataRange:
    if not isinstance(data_range, (tuple, list)):
        is_scalar = isinstance(data_range, Tensor) and data_range.numel() == 1
        return positive_number(data_range.item() if is_scalar else data_range, "data_range")
    if len(data_range) != 2 or not -math.inf < data_range[0] < data_range[1] < math.inf:
        raise InputError(f"`data_range` must be a number or a pair (least, greatest), got {data_range!r}.")
    return float(data_range[0]), float(data_range[1])


def width(data_range: DataRange) -> float:
    """The distance from the least possible value to the greatest."""
    return data_range[1] - data_range[0] if isinstance(data_range, tuple) else data_range
