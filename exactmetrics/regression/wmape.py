"""The weighted mean absolute percentage error."""

from typing import Any

from torch import Tensor

from ..core import Data, Sum
from ._shared.base import Regression, in_float64
from ._shared.deviations import TINY_TARGET


class WeightedMeanAbsolutePercentageError(Regression):
    """sum(|pred - target|) / sum(|target|) over all elements. If all targets are 0, the denominator is 1.17e-6.

    Args:
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> WeightedMeanAbsolutePercentageError()([2.0, 6.0], [1.0, 7.0])
        tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    _strict = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Sum]:
        target = in_float64(target)
        return {"error": Sum((in_float64(preds) - target).abs_()), "scale": Sum(target.abs())}

    def finish(self, data: Data) -> Any:
        if (scale := data.mean("scale")) == 0:
            return data.undefined(data["error"].item() / TINY_TARGET)
        return data.mean("error") / scale
