"""Normalised discounted cumulative gain, from given scores."""

from ._engine import formulas
from .base import ScoreMetric


class RetrievalNormalizedDCG(ScoreMetric):
    """Normalised discounted cumulative gain (`ndcg@k`). Tied rows share their discounts, as in TorchMetrics."""

    _formula = formulas.ndcg
    _graded = True
