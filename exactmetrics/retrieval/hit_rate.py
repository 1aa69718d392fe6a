"""Hit rate at k, from given scores."""

from ._engine import formulas
from .base import ScoreMetric


class RetrievalHitRate(ScoreMetric):
    """Whether any relevant row is in the top k (`hit_rate@k`)."""

    _formula = formulas.hit
