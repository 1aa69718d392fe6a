"""Pearson's correlation coefficient."""

import math

import numpy as np

from ..core import Data
from ._shared.correlation import Correlation
from ._shared.moments import ColumnMoments, output_moments


class PearsonCorrCoef(Correlation, ColumnMoments):
    """Cov(preds, target) / sqrt(Var(preds) Var(target)). If either is constant, it is NaN, with a warning.

    Args:
        num_outputs: the number of columns of inputs of shape (N, num_outputs); each gets its own value.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> PearsonCorrCoef()([1e9 + 1, 1e9 + 2, 1e9 + 3], [1.0, 3.0, 2.0])
        tensor(0.5000, dtype=torch.float64)
    """

    def finish(self, data: Data) -> np.ndarray:
        values = [output.correlation() for output in output_moments(data)]
        if None in values:
            data.warn(
                "The variance of predictions or target is zero, so their Pearson correlation is NaN. "
                "Look for a model that has collapsed to a constant."
            )
        return np.array([math.nan if value is None else value for value in values])
