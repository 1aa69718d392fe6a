"""Scores of the form 1 - unexplained / total variation."""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from ...core import Data
from ...core.options import one_of
from ...kernels.floats import rounded
from .moments import ROW_SHAPE, MomentMetric, Moments

Multioutput = Literal["raw_values", "uniform_average", "variance_weighted"]


class FractionExplained(MomentMetric):
    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, multioutput: Multioutput = "uniform_average", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.multioutput = one_of(multioutput, ("raw_values", "uniform_average", "variance_weighted"), "multioutput")

    def _unexplained(self, output: Moments) -> Fraction:
        """The sum of squares that the predictions do not account for."""
        raise NotImplementedError

    def _penalty(self, output: Moments) -> Fraction:
        """The factor on the score's distance from 1."""
        return Fraction(1)

    def _score(self, output: Moments, data: Data) -> Fraction | float:
        if not output.defined:
            return math.nan
        unexplained, total = self._unexplained(output), output.target_variation
        if total:
            return 1 - unexplained / total
        return rule if math.isnan(rule := data.undefined(float(not unexplained))) else Fraction(rule)

    def _scores(self, outputs: list[Moments], data: Data) -> Any:
        """The outputs' scores, combined as `multioutput` says."""
        scores = [rounded(1 - (1 - self._score(output, data)) * self._penalty(output)) for output in outputs]
        if self.multioutput == "raw_values":
            return np.reshape(scores, data.facts[ROW_SHAPE])
        if self.multioutput == "uniform_average":
            # Fractions with unrelated denominators grow without bound, so the rounded scores are averaged.
            finite = all(map(math.isfinite, scores))
            return sum(map(Fraction, scores)) / len(scores) if finite else sum(scores)
        varying = [output for output in outputs if output.n and (not output.defined or output.target_variation)]
        if not varying or not all(output.defined for output in varying):
            return math.nan
        unexplained = sum(self._penalty(output) * self._unexplained(output) / output.n for output in varying)
        return 1 - unexplained / sum(output.target_variation / output.n for output in varying)
