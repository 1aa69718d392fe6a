"""The normalised root mean squared error."""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ..core import Data
from ..core.options import one_of, whole_number
from ..core.terms import Max, Term, moments
from ..kernels.floats import rounded
from ._shared.base import Regression, in_columns, in_float64
from ._shared.moments import Moments, output_moments


class NormalizedRootMeanSquaredError(Regression):
    """sqrt(mean((pred - target)**2)), divided by a measure of the targets' size.

    If that is 0, the result is infinite, or NaN if there is no error either. A negative mean gives a negative result.

    Args:
        normalization: divide by the targets' `"mean"`, their `"range"`, their standard deviation (`"std"`, without
            Bessel's correction), or the root of the sum of their squares (`"l2"`).
        num_outputs: as for `MeanSquaredError`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> NormalizedRootMeanSquaredError("range")([2.0, 4.0], [1.0, 5.0])
        tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    _strict = True

    def __init__(
        self, normalization: Literal["mean", "range", "std", "l2"] = "mean", num_outputs: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.normalization = one_of(normalization, ("mean", "range", "std", "l2"), "normalization")
        self.num_outputs = whole_number(num_outputs, "num_outputs")

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Term]:
        preds, target = (
            each.unsqueeze(1) if self.num_outputs == 1 else in_columns(each, self.num_outputs)
            for each in (preds, target)
        )
        terms = {"moments": moments(preds, target)}
        if self.normalization == "range":
            target = in_float64(target)
            terms.update(highest=Max(target, per_column=True), negated_lowest=Max(-target, per_column=True))
        return terms

    def finish(self, data: Data) -> np.ndarray:
        return np.array([self._value(output, column, data) for column, output in enumerate(output_moments(data))])

    def _value(self, output: Moments, column: int, data: Data) -> float:
        error = output.squared_error
        if not output.defined:
            return float(error)
        if self.normalization == "range":
            scale = sum(Fraction(data[name][column].item()) for name in ("highest", "negated_lowest")) ** 2
        elif self.normalization == "mean":
            scale = (output.target / output.n) ** 2
        else:
            scale = output.target_squared if self.normalization == "l2" else output.target_variation / output.n
        if not scale:
            return data.undefined(math.inf if error else math.nan)
        size = math.sqrt(rounded(error / output.n / scale))
        return -size if self.normalization == "mean" and output.target < 0 else size

    def undefined_value(self) -> np.ndarray:
        return np.full(self.num_outputs, math.nan)

    def update_key(self) -> tuple[Any, ...]:
        return self.num_outputs, self.normalization == "range"

    def _why_no_interval(self) -> str | None:
        reason = "it divides by the targets' maximum minus their minimum, which no resample can exceed"
        return reason if self.normalization == "range" else None
