"""The coefficient of determination."""

import math
from fractions import Fraction
from typing import Any

from ..core import Data
from ..core.options import whole_number
from ..errors import InputError
from ._shared.moments import Moments, output_moments
from ._shared.variance import FractionExplained, Multioutput


class R2Score(FractionExplained):
    """The coefficient of determination, 1 - sum((target - pred)**2) / sum((target - mean target)**2).

    A constant target scores 1 if it is predicted exactly, else 0. No tolerance is applied, so the score does not
    depend on the data's scale. With only one sample `compute` raises `InputError`, and `forward` gives NaN.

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

    def _score(self, output: Moments, data: Data) -> Fraction | float:
        if output.n < 2 and data.whole_weights:
            return math.nan
        if output.preds_squared == math.inf and isinstance(output.target, Fraction):
            return -math.inf
        return super()._score(output, data)

    def _penalty(self, output: Moments) -> Fraction:
        n = output.n
        return Fraction(n - 1, n - 1 - self.adjusted) if self.adjusted < n - 1 else Fraction(1)

    def finish(self, data: Data) -> Any:
        outputs = output_moments(data)
        counts = [output.n for output in outputs]
        if not data.whole_weights:
            if self.adjusted:
                raise InputError(
                    "R2Score(adjusted=...) counts the samples, which real weights leave open. Pass whole numbers as "
                    "`sample_weight`, or leave out `adjusted`."
                )
            return self._scores(outputs, data)
        if max(counts, default=0) == 1 and not data.is_batch:
            raise InputError("R2Score needs at least two samples, but only one has arrived since the last reset().")
        if too_few := [n for n in counts if 1 < n <= self.adjusted + 1]:
            data.warn(
                f"R2Score(adjusted={self.adjusted}) needs more than {self.adjusted + 1} samples, got {min(too_few)}. "
                "This is the score without adjustment."
            )
        return self._scores(outputs, data)
