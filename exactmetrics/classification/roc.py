"""Receiver operating characteristics."""

from typing import Any

import numpy as np

from ..core import Data
from ._shared.base import divide
from ._shared.curves import BinaryRanked, Curve, CurveTask, MulticlassRanked, MultilabelRanked, Points
from ._shared.threshold_counts import ThresholdCounts


class _ROC(Curve):
    _axes = ("False positive rate", "True positive rate")
    _descends = True

    def finish(self, data: Data) -> Any:
        classes = self._class_counts(data)
        self._warn_of_absent(data, classes, "positives", "the true positive rate is 0")
        self._warn_of_absent(data, classes, "negatives", "the false positive rate is 0")
        return self._curves(data, classes)

    def _curve(self, counts: ThresholdCounts) -> Points:
        fp, tp, thresholds = counts.fp, counts.tp, counts.thresholds
        if self.thresholds is None:
            fp, tp, thresholds = np.append(fp, 0), np.append(tp, 0), np.append(thresholds, 1.0)
        return divide(fp[::-1], counts.negatives), divide(tp[::-1], counts.positives), thresholds[::-1]


class BinaryROC(_ROC, BinaryRanked):
    """The `ROC` of scores of shape (N, ...), against targets of that shape."""


class MulticlassROC(_ROC, MulticlassRanked):
    """The `ROC` of each class against the rest, from scores of shape (N, C, ...)."""


class MultilabelROC(_ROC, MultilabelRanked):
    """The `ROC` of each label, from scores of shape (N, L, ...)."""


class ROC(CurveTask):
    """`(fpr, tpr, thresholds)`, where a score that reaches a threshold is a positive, from the highest down.

    The thresholds are the distinct scores, as probabilities, after a first point (0, 0) whose threshold is 1.
    Several classes give lists, or matrices with `thresholds=`. A rate with nothing to divide by is 0.

    Examples:
        >>> fpr, tpr, thresholds = ROC(task="binary")([0.25, 0.5, 0.5, 0.75], [0, 0, 1, 1])
        >>> fpr.tolist(), tpr.tolist(), thresholds.tolist()
        ([0.0, 0.0, 0.5, 1.0], [0.0, 0.5, 1.0, 1.0], [1.0, 0.75, 0.5, 0.25])
    """

    variants = (BinaryROC, MulticlassROC, MultilabelROC)
