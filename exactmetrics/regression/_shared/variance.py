"""Scores of the form 1 - unexplained / total variation."""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from ...core import Data
from ...core.inputs import one_of
from ...kernels.floats import rounded
from .moments import MomentMetric, Moments

Multioutput = Literal["raw_values", "uniform_average", "variance_weighted"]


class FractionExplained(MomentMetric):
    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, multioutput: Multioutput = "uniform_average", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.multioutput = one_of(multioutput, ("raw_values", "uniform_average", "variance_weighted"), "multioutput")

    def _unexplained(self, output: Moments) -> Fraction:
        raise NotImplementedError

    def _score(self, output: Moments) -> Fraction | float:
        if not output.finite:
            return math.nan
        unexplained, total = self._unexplained(output), output.target_spread
        return 1 - unexplained / total if total else Fraction(not unexplained)

    def _scores(self, data: Data, penalty: Fraction = Fraction(1)) -> Any:
        """The score by `multioutput`, its distance from 1 multiplied by `penalty`."""
        outputs = self._moments(data)
        scores = [rounded(1 - (1 - self._score(output)) * penalty) for output in outputs]
        if self.multioutput == "raw_values":
            return np.reshape(scores, data.facts["shape of a row"])
        if self.multioutput == "uniform_average":
            # Fractions with unrelated denominators grow without bound, so the rounded scores are averaged.
            finite = all(map(math.isfinite, scores))
            return sum(map(Fraction, scores)) / len(scores) if finite else sum(scores)
        varying = [output for output in outputs if not output.finite or output.target_spread]
        if not varying or not all(output.finite for output in varying):
            return math.nan
        return 1 - penalty * sum(map(self._unexplained, varying)) / sum(output.target_spread for output in varying)
