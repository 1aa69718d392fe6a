"""Tschuprow's T."""

import math

from ._shared.association import ScaledPhi


class TschuprowsT(ScaledPhi):
    """sqrt(chi2 / n / sqrt((r - 1) (k - 1))). The symbols, inputs and arguments are those of `CramersV`.

    Examples:
        >>> TschuprowsT(3, bias_correction=False)([0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 1, 1])
        tensor(0.8409, dtype=torch.float64)
    """

    def _scale(self, rows: float, columns: float) -> float:
        return math.sqrt(rows * columns)
