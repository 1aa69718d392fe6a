"""The form in which a result reaches the user."""

from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels import floats
from ...kernels.dispatch import widest_float


def delivered(value: Any, device: torch.device) -> Any:
    """Numbers as float64 or int64 tensors on `device`; one element makes a scalar, as in TorchMetrics."""
    if isinstance(value, dict):
        return {key: delivered(item, device) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(delivered(item, device) for item in value)
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(floats.rounded(value) if isinstance(value, Fraction) else value))
    if value.is_floating_point():
        value = value.to(widest_float(device))
    elif not value.is_complex():
        value = value.to(torch.int64)
    value = value.to(device)
    return value.squeeze() if value.ndim and value.numel() == 1 else value
