"""R-precision, from given scores."""

from typing import Any

import numpy as np

from ._engine import formulas
from .base import Aggregation, ScoreMetric


class RetrievalRPrecision(ScoreMetric):
    """The precision in the top R, where R is a query's number of relevant rows (`r_precision`)."""

    _formula = formulas.precision

    def __init__(
        self,
        empty_target_action: str = "neg",
        ignore_index: int | None = None,
        aggregation: Aggregation = "mean",
        **kwargs: Any,
    ) -> None:
        super().__init__(empty_target_action, ignore_index, None, aggregation, **kwargs)

    def _depth(self, sizes: np.ndarray, positives: np.ndarray) -> Any:
        return positives
