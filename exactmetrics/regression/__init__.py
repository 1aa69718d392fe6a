"""Errors, explained variance and correlations of real-valued predictions."""

from .correlation import PearsonCorrCoef, SpearmanCorrCoef
from .deviations import MeanAbsoluteError, MeanAbsolutePercentageError, MeanSquaredError
from .variance import ExplainedVariance, R2Score

__all__ = [
    "ExplainedVariance",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "PearsonCorrCoef",
    "R2Score",
    "SpearmanCorrCoef",
]
