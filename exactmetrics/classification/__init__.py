"""Classification metrics, with the names and arguments of `torchmetrics.classification`."""

from .accuracy import Accuracy, BinaryAccuracy, MulticlassAccuracy, MultilabelAccuracy
from .average_precision import (
    AveragePrecision,
    BinaryAveragePrecision,
    MulticlassAveragePrecision,
    MultilabelAveragePrecision,
)

__all__ = [
    "Accuracy",
    "AveragePrecision",
    "BinaryAccuracy",
    "BinaryAveragePrecision",
    "MulticlassAccuracy",
    "MulticlassAveragePrecision",
    "MultilabelAccuracy",
    "MultilabelAveragePrecision",
]
