"""The concordance correlation coefficient."""

import math

import numpy as np

from ..core import Data
from ..errors import InputError
from ._shared.moments import Moments, output_moments
from .pearson import PearsonCorrCoef


class ConcordanceCorrCoef(PearsonCorrCoef):
    """2 Cov(preds, target) / (Var(preds) + Var(target) + (mean pred - mean target)**2).

    As in TorchMetrics, variances and the covariance divide by n - 1, and a constant side gives NaN with a warning.

    Args:
        num_outputs: as for `PearsonCorrCoef`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> ConcordanceCorrCoef()([2.0, 3.0, 4.0], [1.0, 2.0, 3.0])
        tensor(0.6667, dtype=torch.float64)
    """

    higher_is_better = True
    _strict = True

    def finish(self, data: Data) -> np.ndarray:
        if not data.whole_weights:
            raise InputError(
                "ConcordanceCorrCoef counts the samples, which real weights leave open. Pass whole numbers as "
                "`sample_weight`."
            )
        pairs = zip(super().finish(data), output_moments(data), strict=True)
        return np.array([pearson if math.isnan(pearson) else _concordance(output) for pearson, output in pairs])


def _concordance(output: Moments) -> float:
    shift = (output.n - 1) * ((output.preds - output.target) / output.n) ** 2
    return float(2 * output.joint_variation / (output.preds_variation + output.target_variation + shift))
