"""Means of an error that each element has by itself. It is computed in float64 and added up exactly."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Data, Sum
from ..core.inputs import whole_number
from ..errors import InputError
from .base import Regression, in_columns

_TINY_TARGET = 1.17e-6  # TorchMetrics' floor


class _MeanDeviation(Regression):
    higher_is_better = False
    plot_lower_bound = 0.0
    num_outputs = 1

    def _deviation(self, difference: Tensor, target: Tensor) -> Tensor:
        """May overwrite `difference`."""
        raise NotImplementedError

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Sum]:
        if preds.is_mps:  # it has no float64
            preds, target = preds.cpu(), target.cpu()
        target = target.double()
        error = self._deviation(preds.double() - target, target)
        if self.num_outputs == 1:
            return {"error": Sum(error)}
        return {"error": Sum(in_columns(error, self.num_outputs), per_column=True)}

    def finish(self, data: Data) -> Tensor:
        return data.mean("error")

    def _undefined(self) -> np.ndarray:
        return np.full(self.num_outputs, math.nan)

    def _statistics(self) -> tuple[Any, ...]:
        return type(self)._deviation.__qualname__, self.num_outputs


class MeanSquaredError(_MeanDeviation):
    """The mean of (pred - target)**2. NaN in an input gives NaN.

    Args:
        squared: if False, the square root of that mean.
        num_outputs: with 1, the mean over all elements of any shape; else one value per column of (N, num_outputs).
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanSquaredError()([2.5, 0.0, 2.0, 8.0], [3.0, -0.5, 2.0, 7.0])
        tensor(0.3750, dtype=torch.float64)
    """

    def __init__(self, squared: bool = True, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(squared, bool):
            raise InputError(f"`squared` must be True or False, got {squared!r}.")
        self.squared, self.num_outputs = squared, whole_number(num_outputs, "num_outputs")

    def _deviation(self, difference: Tensor, target: Tensor) -> Tensor:
        return difference.mul_(difference)

    def finish(self, data: Data) -> Any:
        return data.mean("error") if self.squared else np.sqrt(data.mean("error").numpy())


class MeanAbsoluteError(_MeanDeviation):
    """The mean of |pred - target|. NaN in an input gives NaN.

    Args:
        num_outputs: as for `MeanSquaredError`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanAbsoluteError()([2.5, 0.0, 2.0, 8.0], [3.0, -0.5, 2.0, 7.0])
        tensor(0.5000, dtype=torch.float64)
    """

    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_outputs = whole_number(num_outputs, "num_outputs")

    def _deviation(self, difference: Tensor, target: Tensor) -> Tensor:
        return difference.abs_()


class MeanAbsolutePercentageError(_MeanDeviation):
    """The mean of |pred - target| / max(|target|, 1.17e-6) over all elements: a fraction, not a percentage.

    Args:
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanAbsolutePercentageError()([1.5, 3.0], [1.0, 4.0])
        tensor(0.3750, dtype=torch.float64)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def _deviation(self, difference: Tensor, target: Tensor) -> Tensor:
        return difference.abs_().div_(target.abs().clamp_(min=_TINY_TARGET))
