"""Converts what `finish` returns into the tensors that `compute` returns."""

from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nested import map_leaves
from ...kernels import floats
from ...kernels.dispatch import send, widest_float


def delivered(value: Any, device: torch.device, squeeze: bool = True) -> Any:
    """Turns each number in a result into a float64 or int64 tensor on `device`.

    With `squeeze`, a tensor of one element becomes a scalar, as in TorchMetrics' classes.
    """
    return map_leaves(lambda leaf: _as_result(leaf, device, squeeze), value)


def _as_result(value: Any, device: torch.device, squeeze: bool) -> Any:
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(floats.rounded(value) if isinstance(value, Fraction) else value))
    if value.is_floating_point():
        value = value.to(widest_float(device))
    elif not value.is_complex():
        value = value.to(torch.int64)
    value = send(value, device)
    return value.squeeze() if squeeze and value.ndim and value.numel() == 1 else value
