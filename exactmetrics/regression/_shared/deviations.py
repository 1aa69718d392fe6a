"""Means of an elementwise error, which is computed in float64 and added up exactly."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import Unpack

from ...core import Data, RowKeywords, Sum
from ...core.overrides import overrides_unknown_to
from ...core.state.totalling import Errors, Spec
from ...core.terms import Term
from ...kernels.arrays import has_array, host
from .base import Regression, in_columns, in_float64

TINY_TARGET = 1.17e-6  # TorchMetrics' floor under the denominator of a percentage error
_ONE_SUM = Spec("float", None, None)


class MeanDeviation(Regression):
    """The mean of `_deviation` over all elements, or over each of `num_outputs` columns."""

    higher_is_better = False
    plot_lower_bound = 0.0

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        """The error of each element, from float64 inputs that it must not write to."""
        raise NotImplementedError

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Sum]:
        error = self._deviation(in_float64(preds), in_float64(target))
        if self.num_outputs == 1:
            return {"error": Sum(error)}
        return {"error": Sum(in_columns(error, self.num_outputs), per_column=True)}

    def finish(self, data: Data) -> Tensor:
        return data.mean("error")

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        error = terms["error"]
        values = host(error.elements).ravel()
        return values if error.bins is None else np.where(host(error.bins).ravel(), math.nan, values)

    def undefined_value(self) -> np.ndarray:
        return np.full(self.num_outputs, math.nan)

    def update_key(self) -> tuple[Any, ...]:
        return type(self)._deviation.__qualname__, self.num_outputs


class MeanDifference(MeanDeviation):
    """The mean of |pred - target| or of its square, which the host can add up straight from the inputs."""

    _squares_differences: bool

    def _contribute_lazily(self, preds: Tensor, target: Tensor) -> Mapping[str, Any]:
        if not (has_array(preds) and has_array(target) and _contributes_as_built(type(self))):
            return self.contribute(preds, target)
        if (outputs := self.num_outputs) == 1:
            return {"error": Errors(_ONE_SUM, preds, target, self._squares_differences)}
        columns = in_columns(preds, outputs), in_columns(target, outputs)
        return {"error": Errors(Spec("float", outputs, None), *columns, self._squares_differences)}


@functools.lru_cache(maxsize=1024)
def _contributes_as_built(cls: type) -> bool:
    return not overrides_unknown_to(cls, "_contribute_lazily", ("contribute", "accumulate", "_deviation"))


class DeviationFromTargets(MeanDeviation):
    """For the metrics whose second input TorchMetrics calls `targets`."""

    def update(self, preds: Any, targets: Any, *, mask: Any = None, **rows: Unpack[RowKeywords]) -> None:
        """Adds predictions and targets of one shape, (N, ...). `mask` is True for the elements that count."""
        super().update(preds, targets, mask=mask, **rows)
