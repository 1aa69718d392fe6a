# Written by `python -m tests.stubs.make`.
# mypy: ignore-errors
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false
from exactmetrics.regression.concordance import ConcordanceCorrCoef as ConcordanceCorrCoef
from exactmetrics.regression.cosine_similarity import CosineSimilarity as CosineSimilarity
from exactmetrics.regression.csi import CriticalSuccessIndex as CriticalSuccessIndex
from exactmetrics.regression.explained_variance import ExplainedVariance as ExplainedVariance
from exactmetrics.regression.js_divergence import JensenShannonDivergence as JensenShannonDivergence
from exactmetrics.regression.kl_divergence import KLDivergence as KLDivergence
from exactmetrics.regression.log_cosh import LogCoshError as LogCoshError
from exactmetrics.regression.log_mse import MeanSquaredLogError as MeanSquaredLogError
from exactmetrics.regression.mae import MeanAbsoluteError as MeanAbsoluteError
from exactmetrics.regression.mape import MeanAbsolutePercentageError as MeanAbsolutePercentageError
from exactmetrics.regression.minkowski import MinkowskiDistance as MinkowskiDistance
from exactmetrics.regression.mse import MeanSquaredError as MeanSquaredError
from exactmetrics.regression.nrmse import NormalizedRootMeanSquaredError as NormalizedRootMeanSquaredError
from exactmetrics.regression.pearson import PearsonCorrCoef as PearsonCorrCoef
from exactmetrics.regression.r2 import R2Score as R2Score
from exactmetrics.regression.rse import RelativeSquaredError as RelativeSquaredError
from exactmetrics.regression.spearman import SpearmanCorrCoef as SpearmanCorrCoef
from exactmetrics.regression.symmetric_mape import SymmetricMeanAbsolutePercentageError as SymmetricMeanAbsolutePercentageError
from exactmetrics.regression.tweedie_deviance import TweedieDevianceScore as TweedieDevianceScore
from exactmetrics.regression.wmape import WeightedMeanAbsolutePercentageError as WeightedMeanAbsolutePercentageError
import torchmetrics.regression as stock
from exactmetrics._stub_bases import ExactCalls, StockMetric
class ContinuousRankedProbabilityScore(ExactCalls, stock.ContinuousRankedProbabilityScore, StockMetric): ...
class KendallRankCorrCoef(ExactCalls, stock.KendallRankCorrCoef, StockMetric): ...
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...
