"""Errors, explained variance and correlations of real-valued predictions."""

from .._mirror import mirror
from .concordance import ConcordanceCorrCoef
from .cosine_similarity import CosineSimilarity
from .csi import CriticalSuccessIndex
from .explained_variance import ExplainedVariance
from .js_divergence import JensenShannonDivergence
from .kl_divergence import KLDivergence
from .log_cosh import LogCoshError
from .log_mse import MeanSquaredLogError
from .mae import MeanAbsoluteError
from .mape import MeanAbsolutePercentageError
from .minkowski import MinkowskiDistance
from .mse import MeanSquaredError
from .nrmse import NormalizedRootMeanSquaredError
from .pearson import PearsonCorrCoef
from .r2 import R2Score
from .rse import RelativeSquaredError
from .spearman import SpearmanCorrCoef
from .symmetric_mape import SymmetricMeanAbsolutePercentageError
from .tweedie_deviance import TweedieDevianceScore
from .wmape import WeightedMeanAbsolutePercentageError

__all__ = [
    "ConcordanceCorrCoef",
    "CosineSimilarity",
    "CriticalSuccessIndex",
    "ExplainedVariance",
    "JensenShannonDivergence",
    "KLDivergence",
    "LogCoshError",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogError",
    "MinkowskiDistance",
    "NormalizedRootMeanSquaredError",
    "PearsonCorrCoef",
    "R2Score",
    "RelativeSquaredError",
    "SpearmanCorrCoef",
    "SymmetricMeanAbsolutePercentageError",
    "TweedieDevianceScore",
    "WeightedMeanAbsolutePercentageError",
]

mirror(globals())
