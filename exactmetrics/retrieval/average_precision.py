"""Mean average precision, from given scores."""

from ._engine import formulas
from .base import ScoreMetric


class RetrievalMAP(ScoreMetric):
    """Mean average precision: the mean precision at the relevant rows in the top k (`map_found@k`).

    Examples:
        >>> RetrievalMAP()([-0.5, -2.0, -3.0], [1, 0, 1], indexes=[7, 7, 7])
        tensor(0.8333, dtype=torch.float64)
    """

    _formula = formulas.average_precision_found
