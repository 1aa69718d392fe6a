"""Average precision."""

from typing import Any

import numpy as np

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide
from ._shared.curves import Area, BinaryRanked, MulticlassArea, MultilabelArea
from ._shared.options import Average, Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _AveragePrecision(Area):
    _area_name = "average precision"

    def finish(self, data: Data) -> np.ndarray:
        absent = np.nan if self.task == "multiclass" and self.thresholds is None else 0.0
        return self._summarised(data, _area, ("positives",), absent)

    def _entry_values(self, counts: ThresholdCounts) -> tuple[np.ndarray, ...]:
        """A positive has the precision at its score, and a negative has no value."""
        return _precision(counts), np.full(len(counts.tp), np.nan), np.full(len(counts.tp) + 1, np.nan)


def _area(counts: ThresholdCounts) -> float:
    precision = _precision(counts)
    precision *= counts.gained()
    return precision.sum() / counts.positives


def _precision(counts: ThresholdCounts) -> np.ndarray:
    predicted = np.add(counts.tp, counts.fp, dtype=np.float64)
    if counts.tied is None:
        return divide(counts.tp, predicted)
    return np.divide(counts.tp, predicted, out=predicted)  # a positive is among them


class BinaryAveragePrecision(_AveragePrecision, BinaryRanked):
    """`AveragePrecision` of scores of shape (N, ...), against targets of that shape."""


class MulticlassAveragePrecision(_AveragePrecision, MulticlassArea):
    """`AveragePrecision` of each class against the rest, from scores of shape (N, C, ...)."""


class MultilabelAveragePrecision(_AveragePrecision, MultilabelArea):
    """`AveragePrecision` of each label, from scores of shape (N, L, ...)."""


class AveragePrecision(TaskWrapper):
    """The sum over thresholds of the precision times the recall gained, without interpolation.

    Equal scores form one threshold, as in scikit-learn's `average_precision_score`. Without a positive the
    value is 0, with a warning; an exact multiclass metric gives such a class NaN and averages the others.
    With `skip_absent=True`, every multiclass and multilabel metric does that, without a warning.

    Examples:
        >>> metric = AveragePrecision(task="binary")
        >>> metric([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        tensor(0.5833, dtype=torch.float64)
    """

    variants = (BinaryAveragePrecision, MulticlassAveragePrecision, MultilabelAveragePrecision)

    def __new__(
        cls,
        task: Task,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
