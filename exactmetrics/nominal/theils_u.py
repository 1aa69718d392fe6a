"""Theil's U, or the uncertainty coefficient."""

import numpy as np

from ..core import Data
from ._shared.association import Association, if_independent


class TheilsU(Association):
    """1 - H(preds | target) / H(preds): the share of the predictions' entropy that the targets account for.

    It is 0 if the predictions are constant. The inputs and arguments are as for `CramersV`.

    Examples:
        >>> TheilsU(3)([0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 1, 1])
        tensor(0.5794, dtype=torch.float64)
    """

    def _strength(self, shares: np.ndarray, samples: float, data: Data) -> float:
        if len(predicted := shares.sum(0)) == 1:
            return data.undefined(0.0)
        seen = shares > 0
        information = (shares[seen] * np.log(shares[seen] / if_independent(shares)[seen])).sum()
        return information / -(predicted * np.log(predicted)).sum()
