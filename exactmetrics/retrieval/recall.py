"""Recall at k, from given scores."""

from ._engine import formulas
from .base import ScoreMetric


class RetrievalRecall(ScoreMetric):
    """The fraction of a query's relevant rows that are in the top k (`ir_recall@k`)."""

    _formula = formulas.recall
