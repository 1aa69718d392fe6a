"""The mean absolute error."""

from typing import Any

from torch import Tensor

from ..core.options import whole_number
from ._shared.deviations import MeanDifference


class MeanAbsoluteError(MeanDifference):
    """The mean of |pred - target|. NaN in an input gives NaN.

    Args:
        num_outputs: as for `MeanSquaredError`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanAbsoluteError()([2.5, 0.0, 2.0, 8.0], [3.0, -0.5, 2.0, 7.0])
        tensor(0.5000, dtype=torch.float64)
    """

    _squares_differences = False

    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_outputs = whole_number(num_outputs, "num_outputs")

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        return (preds - target).abs_()
