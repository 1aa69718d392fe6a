"""Mean reciprocal rank, from given scores."""

from ._engine import formulas
from .base import ScoreMetric


class RetrievalMRR(ScoreMetric):
    """Mean reciprocal rank: 1 / the position of the first relevant row, or 0 beyond k (`mrr@k`)."""

    _formula = formulas.reciprocal_rank
