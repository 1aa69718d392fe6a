"""The explained variance score."""

from fractions import Fraction
from typing import Any

from ..core import Data
from ._shared.moments import Moments, output_moments
from ._shared.variance import FractionExplained


class ExplainedVariance(FractionExplained):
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
        return output.preds_variation - 2 * output.joint_variation + output.target_variation

    def finish(self, data: Data) -> Any:
        return self._scores(output_moments(data), data)
