"""Errors, explained variance and correlations of real-valued predictions."""

from .._mirror import mirror
from .explained_variance import ExplainedVariance
from .mae import MeanAbsoluteError
from .mape import MeanAbsolutePercentageError
from .mse import MeanSquaredError
from .pearson import PearsonCorrCoef
from .r2 import R2Score
from .spearman import SpearmanCorrCoef

__all__ = [
    "ExplainedVariance",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "PearsonCorrCoef",
    "R2Score",
    "SpearmanCorrCoef",
]

mirror(globals())
