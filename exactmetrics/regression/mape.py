"""The mean absolute percentage error."""

from typing import Any

from torch import Tensor

from ._shared.deviations import TINY_TARGET, MeanDeviation


class MeanAbsolutePercentageError(MeanDeviation):
    """The mean of |pred - target| / max(|target|, 1.17e-6) over all elements: a fraction, not a percentage.

    Args:
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanAbsolutePercentageError()([1.5, 3.0], [1.0, 4.0])
        tensor(0.3750, dtype=torch.float64)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        return (preds - target).abs_().div_(target.abs().clamp_(min=TINY_TARGET))
