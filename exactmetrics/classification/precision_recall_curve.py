"""Precision-recall curves."""

from typing import Any

import numpy as np

from ..core import Data
from ._shared.base import divide
from ._shared.curves import BinaryRanked, Curve, CurveTask, MulticlassRanked, MultilabelRanked, Points
from ._shared.threshold_counts import ThresholdCounts


class _PrecisionRecallCurve(Curve):
    _axes = ("Precision", "Recall")
    _descends = False

    @property
    def _recall_without_positives(self) -> float:
        return 1.0 if self.thresholds is None and self.task != "multiclass" else np.nan

    def finish(self, data: Data) -> Any:
        classes = self._class_counts(data)
        self._warn_of_absent(data, classes, "positives", f"the recall is {self._recall_without_positives}")
        return self._curves(data, classes)

    def _curve(self, counts: ThresholdCounts) -> Points:
        precision = divide(counts.tp, counts.tp + counts.fp, np.nan)
        recall = divide(counts.tp, counts.positives, self._recall_without_positives)
        return np.append(precision, 1.0), np.append(recall, 0.0), counts.thresholds


class BinaryPrecisionRecallCurve(_PrecisionRecallCurve, BinaryRanked):
    """The `PrecisionRecallCurve` of scores of shape (N, ...), against targets of that shape."""


class MulticlassPrecisionRecallCurve(_PrecisionRecallCurve, MulticlassRanked):
    """The `PrecisionRecallCurve` of each class against the rest, from scores of shape (N, C, ...)."""


class MultilabelPrecisionRecallCurve(_PrecisionRecallCurve, MultilabelRanked):
    """The `PrecisionRecallCurve` of each label, from scores of shape (N, L, ...)."""


class PrecisionRecallCurve(CurveTask):
    """`(precision, recall, thresholds)`, where a score that reaches a threshold is a positive, from the lowest up.

    The thresholds are the distinct scores, as probabilities; a last point, precision 1 at recall 0, has none.
    Several classes give lists, or matrices with `thresholds=`. A ratio with nothing to divide by is NaN, except
    that an exact binary or multilabel curve without positives has recall 1.

    Examples:
        >>> precision, recall, thresholds = PrecisionRecallCurve(task="binary")([0.25, 0.25, 0.75, 0.25], [0, 0, 1, 1])
        >>> precision.tolist(), recall.tolist(), thresholds.tolist()
        ([0.5, 1.0, 1.0], [1.0, 0.5, 0.0], [0.25, 0.75])
    """

    variants = (BinaryPrecisionRecallCurve, MulticlassPrecisionRecallCurve, MultilabelPrecisionRecallCurve)
