"""Retrieval: from embeddings, which are searched, and from scores, as in TorchMetrics."""

from .._mirror import mirror
from .average_precision import RetrievalMAP
from .hit_rate import RetrievalHitRate
from .knn import KNNAccuracy, nearest_neighbors
from .metrics import RecallAtK, RetrievalMetrics
from .ndcg import RetrievalNormalizedDCG
from .precision import RetrievalPrecision
from .r_precision import RetrievalRPrecision
from .recall import RetrievalRecall
from .reciprocal_rank import RetrievalMRR
from .run_files import read_qrels, read_run, write_run
from .runs import RunMetrics
from .verification import VerificationMetrics

__all__ = [
    "KNNAccuracy",
    "RecallAtK",
    "RetrievalHitRate",
    "RetrievalMAP",
    "RetrievalMRR",
    "RetrievalMetrics",
    "RetrievalNormalizedDCG",
    "RetrievalPrecision",
    "RetrievalRPrecision",
    "RetrievalRecall",
    "RunMetrics",
    "VerificationMetrics",
    "nearest_neighbors",
    "read_qrels",
    "read_run",
    "write_run",
]

mirror(globals())
