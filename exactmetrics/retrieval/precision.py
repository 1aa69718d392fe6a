"""Precision at k, from given scores."""

from typing import Any

import numpy as np

from ..core.options import one_of
from ._engine import formulas
from .base import Aggregation, ScoreMetric


class RetrievalPrecision(ScoreMetric):
    """The relevant rows in the top k, over k (`precision@k`). `adaptive_k` cuts k to a query's number of rows."""

    _formula = formulas.precision

    def __init__(
        self,
        empty_target_action: str = "neg",
        ignore_index: int | None = None,
        top_k: int | None = None,
        adaptive_k: bool = False,
        aggregation: Aggregation = "mean",
        **kwargs: Any,
    ) -> None:
        super().__init__(empty_target_action, ignore_index, top_k, aggregation, **kwargs)
        self.adaptive_k = one_of(adaptive_k, (False, True), "adaptive_k")

    def _depth(self, sizes: np.ndarray, positives: np.ndarray) -> Any:
        return sizes if self.top_k is None else np.minimum(sizes, self.top_k) if self.adaptive_k else self.top_k
