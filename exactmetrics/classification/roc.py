"""Receiver operating characteristics."""

from typing import Any

import numpy as np

from ..core import Data
from ._shared.base import divide
from ._shared.curves import BinaryRanked, Curve, CurveTask, MulticlassCurve, MultilabelCurve, Points
from ._shared.threshold_counts import ThresholdCounts


class _ROC(Curve):
    _axes = ("False positive rate", "True positive rate")
    _descends = True

    def finish(self, data: Data) -> Any:
        tallies = self._tallies(data, "all")
        self._warn_of_gaps(data, tallies, "positives", "the true positive rate is 0")
        self._warn_of_gaps(data, tallies, "negatives", "the false positive rate is 0")
        return self._curves(tallies)

    def _curve(self, tally: ThresholdCounts) -> Points:
        fp, tp, cuts = tally.fp, tally.tp, tally.cuts
        if self.thresholds is None:
            fp, tp, cuts = np.append(fp, 0), np.append(tp, 0), np.append(cuts, 1.0)
        return divide(fp[::-1], tally.negatives), divide(tp[::-1], tally.positives), cuts[::-1]


class BinaryROC(_ROC, BinaryRanked):
    """The `ROC` of scores of shape (N, ...), against targets of that shape."""


class MulticlassROC(_ROC, MulticlassCurve):
    """The `ROC` of each class against the rest, from scores of shape (N, C, ...)."""


class MultilabelROC(_ROC, MultilabelCurve):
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
