"""Means of an error that each element has by itself. It is computed in float64 and added up exactly."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ...core import Data, Sum
from .base import Regression, in_columns


class MeanDeviation(Regression):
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

    def undefined_value(self) -> np.ndarray:
        return np.full(self.num_outputs, math.nan)

    def update_key(self) -> tuple[Any, ...]:
        return type(self)._deviation.__qualname__, self.num_outputs
