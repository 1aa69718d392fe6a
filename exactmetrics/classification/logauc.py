"""The area under the ROC curve on a logarithmic axis."""

from typing import Any, Literal

import numpy as np

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper
from ._shared.curves import Area
from ._shared.options import Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _LogAUC(Area):
    fpr_range: tuple[float, float]
    _strict = True
    _area_name = "area"
    _averages = ("macro", "none", None)

    def finish(self, data: Data) -> np.ndarray:
        return self._summarised(data, self._area, ("positives", "negatives"), absent=0.0)

    def _area(self, counts: ThresholdCounts) -> float:
        fp, tp = counts.corners()
        x, y = (np.concatenate([[0.0], rates, [1.0]]) for rates in (fp / counts.negatives, tp / counts.positives))
        clipped = x.clip(*self.fpr_range)
        starts = np.flatnonzero(np.diff(clipped) > 0)  # of the segments that have some width within the range
        left, right = clipped[starts], clipped[starts + 1]
        middle = ((left - x[starts]) + (right - x[starts])) / 2 / np.diff(x)[starts]
        widths = np.log(right / left)
        return (widths * (y[starts] + middle * np.diff(y)[starts])).sum() / widths.sum()


class BinaryLogAUC(_LogAUC, task="binary"):
    """`LogAUC` of scores of shape (N, ...). As in TorchMetrics, this class checks no values unless it is asked to."""

    def __init__(
        self,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = False,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassLogAUC(_LogAUC, task="multiclass"):
    """`LogAUC` of each class against the rest, from scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        average: Literal["macro", "none"] | None = None,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelLogAUC(_LogAUC, task="multilabel"):
    """`LogAUC` of each label, from scores of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        average: Literal["macro", "none"] | None = None,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class LogAUC(TaskWrapper):
    """The mean true positive rate over the logarithm of the false positive rates within `fpr_range`, by trapezoids.

    The curve runs from (0, 0) to (1, 1), also with `thresholds=`. Absent classes are treated as in `AUROC`.

    Examples:
        >>> LogAUC(task="binary", fpr_range=(0.25, 1.0))([0.9, 0.8, 0.7, 0.2], [1, 0, 1, 0])
        tensor(0.7500, dtype=torch.float64)
    """

    variants = (BinaryLogAUC, MulticlassLogAUC, MultilabelLogAUC)

    def __new__(
        cls,
        task: Task,
        thresholds: ThresholdsArgument = None,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
