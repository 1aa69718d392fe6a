"""Retrieval: from embeddings, which are searched, and from scores, as in TorchMetrics."""

from .knn import KNNAccuracy, nearest_neighbors
from .metrics import RecallAtK, RetrievalMetrics
from .scores import (
    RetrievalHitRate,
    RetrievalMAP,
    RetrievalMRR,
    RetrievalNormalizedDCG,
    RetrievalPrecision,
    RetrievalRecall,
    RetrievalRPrecision,
)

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
    "nearest_neighbors",
]
