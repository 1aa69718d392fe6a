"""The relative squared error."""

import math
from typing import Any

from ..core import Data
from ..core.options import whole_number
from ..kernels.floats import rounded
from ._shared.moments import ColumnMoments, Moments, output_moments


class RelativeSquaredError(ColumnMoments):
    """sum((target - pred)**2) / sum((target - mean target)**2), averaged over the outputs.

    A constant target gives 0 if it is predicted exactly, else infinity.

    Args:
        num_outputs: the number of columns of inputs of shape (N, num_outputs).
        squared: if False, the average of the outputs' square roots.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> RelativeSquaredError()([1e9 + 1, 1e9 + 2, 1e9 + 4], [1e9 + 1, 1e9 + 2, 1e9 + 3])
        tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = False
    _strict = True

    def __init__(self, num_outputs: int = 1, squared: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_outputs, self.squared = whole_number(num_outputs, "num_outputs"), bool(squared)

    def finish(self, data: Data) -> float:
        ratios = [_ratio(output, data) for output in output_moments(data)]
        return math.fsum(ratios if self.squared else map(math.sqrt, ratios)) / len(ratios)


def _ratio(output: Moments, data: Data) -> float:
    error = output.squared_error
    if not output.defined:
        return float(error)
    if not (variation := output.target_variation):
        return data.undefined(math.inf if error else 0.0)
    return rounded(error / variation)
