"""What Pearson's and Spearman's correlation coefficients have in common."""

import math
from typing import Any

import numpy as np

from ...core.options import whole_number
from .base import Regression


class Correlation(Regression):
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0
    _pools_maps = True

    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_outputs = whole_number(num_outputs, "num_outputs")

    def undefined_value(self) -> np.ndarray:
        return np.full(self.num_outputs, math.nan)
