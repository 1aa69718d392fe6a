"""Scores of the form 1 - unexplained / total variation."""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from ..core import Data
from ..core.floats import rounded
from ..core.inputs import one_of, whole_number
from ..errors import InputError, warn
from .moments import MomentMetric, Moments

Multioutput = Literal["raw_values", "uniform_average", "variance_weighted"]


class _ShareExplained(MomentMetric):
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


class R2Score(_ShareExplained):
    """The coefficient of determination, 1 - sum((target - pred)**2) / sum((target - mean target)**2).

    A constant target scores 1 if it is predicted exactly, else 0. No tolerance is applied, so the score does not
    depend on the data's scale. With fewer than two samples `compute` raises `InputError`, and `forward` gives NaN.

    Args:
        adjusted: the number k of regressors, for the adjusted score 1 - (1 - R2) (n - 1) / (n - k - 1). Unless
            k < n - 1, the plain score is returned with a warning.
        multioutput: for inputs of shape (N, M): `"raw_values"`, their `"uniform_average"`, or their average
            `"variance_weighted"` by the targets, which is NaN if all of those are constant.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> R2Score()([1e9 + 1, 1e9 + 2, 1e9 + 4], [1e9 + 1, 1e9 + 2, 1e9 + 3])
        tensor(0.5000, dtype=torch.float64)
    """

    def __init__(self, adjusted: int = 0, multioutput: Multioutput = "uniform_average", **kwargs: Any) -> None:
        super().__init__(multioutput, **kwargs)
        self.adjusted = whole_number(adjusted, "adjusted", 0)

    def _unexplained(self, output: Moments) -> Fraction:
        return output.preds_squared - 2 * output.products + output.target_squared

    def _score(self, output: Moments) -> Fraction | float:
        if output.n < 2:
            return math.nan
        if output.preds_squared == math.inf and isinstance(output.target, Fraction):
            return -math.inf
        return super()._score(output)

    def finish(self, data: Data) -> Any:
        n = data.samples
        if n < 2 and not data.is_batch:
            raise InputError("R2Score needs at least two samples, but only one has arrived since the last reset().")
        if self.adjusted < n - 1:
            return self._scores(data, Fraction(n - 1, n - 1 - self.adjusted))
        if not data.is_batch:
            warn(
                f"R2Score(adjusted={self.adjusted}) needs more than {self.adjusted + 1} samples, got {n}. "
                "This is the score without adjustment.",
                UserWarning,
            )
        return self._scores(data)


class ExplainedVariance(_ShareExplained):
    """1 - Var(target - pred) / Var(target). A constant target scores 1 if the error is constant too, else 0.

    Args:
        multioutput: as for `R2Score`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> ExplainedVariance()([11.0, 12.0, 13.0], [1.0, 2.0, 3.0])
        tensor(1., dtype=torch.float64)
    """

    plot_lower_bound = 0.0

    def _unexplained(self, output: Moments) -> Fraction:
        return output.preds_spread - 2 * output.joint_spread + output.target_spread

    def finish(self, data: Data) -> Any:
        return self._scores(data)
