"""The mean squared error and its root."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Data
from ..core.options import flag, whole_number
from ..core.terms import Term
from ._shared.deviations import MeanDifference


class MeanSquaredError(MeanDifference):
    """The mean of (pred - target)**2. NaN in an input gives NaN.

    Args:
        squared: if False, the square root of that mean.
        num_outputs: with 1, the mean over all elements of any shape; else one value per column of (N, num_outputs).
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanSquaredError()([2.5, 0.0, 2.0, 8.0], [3.0, -0.5, 2.0, 7.0])
        tensor(0.3750, dtype=torch.float64)
    """

    _squares_differences = True

    def __init__(self, squared: bool = True, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.squared, self.num_outputs = flag(squared, "squared"), whole_number(num_outputs, "num_outputs")

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        difference = preds - target
        return difference.mul_(difference)

    def finish(self, data: Data) -> Any:
        return data.mean("error") if self.squared else np.sqrt(data.mean("error").numpy())

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        errors = super()._element_values(terms)
        return errors if self.squared else np.sqrt(errors)
