"""The equal error rate."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide
from ._shared.curves import BinaryRanked, MulticlassRanked, MultilabelRanked, mean_curve
from ._shared.options import Task, ThresholdsArgument
from ._shared.ranked import Ranked
from ._shared.threshold_counts import ThresholdCounts

_TIED = 1e-13  # gaps between the two rates that differ by no more than this are equal but for rounding


class _EER(Ranked):
    _strict = True
    _counts_at = "every score"
    _returns_thresholds = False

    def finish(self, data: Data) -> Any:
        classes = self._class_counts(data)
        self._warn_of_absent(data, classes, "positives", "the false negative rate is 1")
        self._warn_of_absent(data, classes, "negatives", "the false positive rate is 0")
        curves = [self._roc(counts if self.average == "macro" else _near_crossing(counts)) for counts in classes]
        defined = np.array([bool(counts.positives and counts.negatives) for counts in classes])
        if self.average == "macro":
            counted = self._not_ignored()
            curves, defined = [mean_curve(list(itertools.compress(curves, counted)))], defined[counted].all()
        values = np.array([_where_rates_meet(*curve) for curve in curves])
        return np.where(defined, values, values + data.undefined(0.0))

    def _roc(self, counts: ThresholdCounts) -> tuple[np.ndarray, np.ndarray]:
        fp, tp = (np.append(0, each) if self.thresholds is None else each for each in counts.corners())
        return divide(fp, counts.negatives), divide(tp, counts.positives)


def _near_crossing(counts: ThresholdCounts) -> ThresholdCounts:
    """A few of the thresholds, with all at which the rates are closest. The gap grows with the threshold."""
    step = math.isqrt(len(counts.tp)) or 1
    gaps = 1 - divide(counts.tp[::step], counts.positives) - divide(counts.fp[::step], counts.negatives)
    bound = abs(gaps).min(initial=1) + 2 * _TIED
    near = slice(max(gaps.searchsorted(-bound) - 1, 0) * step, gaps.searchsorted(bound, "right") * step)
    return counts._replace(thresholds=counts.thresholds[near], tp=counts.tp[near], fp=counts.fp[near])


def _where_rates_meet(fpr: np.ndarray, tpr: np.ndarray) -> float:
    gaps = abs(fpr - (1 - tpr))
    tied = np.flatnonzero(gaps <= gaps.min() + _TIED)
    closest = tied[abs(fpr[tied].astype(np.float32) - (1 - tpr[tied].astype(np.float32))).argmin()]
    return (fpr[closest] + (1 - tpr[closest])) / 2


class BinaryEER(_EER, BinaryRanked):
    """The `EER` of scores of shape (N, ...), against targets of that shape."""


class MulticlassEER(_EER, MulticlassRanked):
    """The `EER` of each class against the rest, from scores of shape (N, C, ...)."""


class MultilabelEER(_EER, MultilabelRanked):
    """The `EER` of each label, from scores of shape (N, L, ...)."""


class EER(TaskWrapper):
    """(fpr + fnr) / 2 at the threshold where the false positive and false negative rates are closest.

    Of equally close thresholds, the one counts that is closer in float32, as in TorchMetrics, and then the highest.
    `average` is that of `MulticlassROC`: it averages the curves, not their error rates. Without positives the false
    negative rate is 1, and without negatives the false positive rate is 0.

    Examples:
        >>> EER(task="binary")([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        tensor(0.4167, dtype=torch.float64)
    """

    variants = (BinaryEER, MulticlassEER, MultilabelEER)

    def __new__(
        cls,
        task: Task,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Literal["macro", "micro"] | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
