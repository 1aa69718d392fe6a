"""The symmetric mean absolute percentage error."""

from typing import Any

from torch import Tensor

from ._shared.deviations import TINY_TARGET, MeanDeviation


class SymmetricMeanAbsolutePercentageError(MeanDeviation):
    """The mean of 2 |pred - target| / max(|pred| + |target|, 1.17e-6) over all elements: from 0 to 2.

    Args:
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SymmetricMeanAbsolutePercentageError()([1.0, 3.0], [1.0, 1.0])
        tensor(0.5000, dtype=torch.float64)
    """

    plot_upper_bound = 2.0
    _strict = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        half = (preds - target).abs_().div_(preds.abs().add_(target.abs()).clamp_(min=TINY_TARGET))
        return half.add_(half)
