"""Absolute and squared differences in float64, on the host."""

import numpy as np
import torch
from torch import Tensor

from . import extension
from .arrays import native
from .compiled_sums import readable
from .dispatch import kernel


def _errors_compiled(preds: Tensor, target: Tensor, squared: bool) -> Tensor:
    first, second = readable(native(preds)), readable(native(target))
    result = np.empty(first.shape)
    extension.functions.write_errors(result.reshape(1, -1), first.reshape(1, -1), second.reshape(1, -1), squared)
    return torch.from_numpy(result)


@kernel(compiled=_errors_compiled)
def errors(preds: Tensor, target: Tensor, squared: bool) -> Tensor:
    """|preds - target| or its square, for two tensors of one shape."""
    wide = preds.double()
    difference = wide - target.double() if wide is preds else wide.sub_(target.double())
    return difference.mul_(difference) if squared else difference.abs_()
