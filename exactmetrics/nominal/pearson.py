"""Pearson's contingency coefficient."""

import math

import numpy as np

from ..core import Data
from ._shared.association import Association, phi_squared


class PearsonsContingencyCoefficient(Association):
    """sqrt(chi2 / (chi2 + n)); 0 if an input is constant. The inputs and arguments are as for `CramersV`.

    Examples:
        >>> PearsonsContingencyCoefficient(3)([0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 1, 1])
        tensor(0.7071, dtype=torch.float64)
    """

    def _strength(self, shares: np.ndarray, samples: float, data: Data) -> float:
        if min(shares.shape) == 1:
            return data.undefined(0.0)
        phi = phi_squared(shares)
        return math.sqrt(phi / (1 + phi))
