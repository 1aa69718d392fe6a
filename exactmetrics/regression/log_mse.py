"""The mean squared logarithmic error."""

from typing import Any

from torch import Tensor

from ._shared.deviations import MeanDeviation


class MeanSquaredLogError(MeanDeviation):
    """The mean of (log(1 + pred) - log(1 + target))**2 over all elements. A value below -1 gives NaN.

    Args:
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanSquaredLogError()([1.0, 3.0], [1.0, 1.0])
        tensor(0.2402, dtype=torch.float64)
    """

    _strict = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        difference = preds.log1p().sub_(target.log1p())
        return difference.mul_(difference)
