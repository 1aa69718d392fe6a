# Written by `python -m tests.stubs.make`.
# mypy: ignore-errors
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false
from exactmetrics.retrieval.average_precision import RetrievalMAP as RetrievalMAP
from exactmetrics.retrieval.hit_rate import RetrievalHitRate as RetrievalHitRate
from exactmetrics.retrieval.knn import KNNAccuracy as KNNAccuracy, nearest_neighbors as nearest_neighbors
from exactmetrics.retrieval.metrics import RecallAtK as RecallAtK, RetrievalMetrics as RetrievalMetrics
from exactmetrics.retrieval.ndcg import RetrievalNormalizedDCG as RetrievalNormalizedDCG
from exactmetrics.retrieval.precision import RetrievalPrecision as RetrievalPrecision
from exactmetrics.retrieval.r_precision import RetrievalRPrecision as RetrievalRPrecision
from exactmetrics.retrieval.recall import RetrievalRecall as RetrievalRecall
from exactmetrics.retrieval.reciprocal_rank import RetrievalMRR as RetrievalMRR
from exactmetrics.retrieval.run_files import read_qrels as read_qrels, read_run as read_run, write_run as write_run
from exactmetrics.retrieval.runs import RunMetrics as RunMetrics
from exactmetrics.retrieval.verification import VerificationMetrics as VerificationMetrics
import torchmetrics.retrieval as stock
from exactmetrics._stub_bases import ExactCalls, StockMetric
class RetrievalAUROC(ExactCalls, stock.RetrievalAUROC, StockMetric): ...
class RetrievalFallOut(ExactCalls, stock.RetrievalFallOut, StockMetric): ...
class RetrievalPrecisionRecallCurve(ExactCalls, stock.RetrievalPrecisionRecallCurve, StockMetric): ...
class RetrievalRecallAtFixedPrecision(ExactCalls, stock.RetrievalRecallAtFixedPrecision, StockMetric): ...
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...
