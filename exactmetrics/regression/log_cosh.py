"""The log-cosh error."""

from typing import Any

from torch import Tensor

from ..core.options import whole_number
from ._shared.base import in_columns
from ._shared.deviations import MeanDeviation

_STRAIGHT = 40.0  # from here on, log(cosh(x)) has slope 1 to the last bit


class LogCoshError(MeanDeviation):
    """The mean of log(cosh(pred - target)). It neither overflows for large errors nor rounds small ones to 0.

    Args:
        num_outputs: the number of columns of inputs of shape (N, num_outputs); each gets its own value.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> LogCoshError()([1000.0, 2.0], [0.0, 2.0])
        tensor(499.6534, dtype=torch.float64)
    """

    _pools_maps = True
    _strict = True

    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_outputs = whole_number(num_outputs, "num_outputs")

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        size = in_columns(preds - target, self.num_outputs).abs_()
        curved = size.clamp(max=_STRAIGHT)
        rise = curved.expm1()  # cosh(x) - 1 = rise**2 / (2 rise + 2)
        return (rise * rise).div_((rise + rise).add_(2.0)).log1p_().add_(size.sub_(curved))
