"""The area under the ROC curve."""

from typing import Any

import numpy as np

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide
from ._shared.curves import Area, MulticlassArea, MultilabelArea
from ._shared.options import Average, Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _AUROC(Area):
    max_fpr: float | None = None
    _area_name = "area"

    def finish(self, data: Data) -> np.ndarray:
        return self._summarised(data, self._area, ("positives", "negatives"), absent=0.0)

    @property
    def _counts_pairs(self) -> bool:
        return self.thresholds is None and self.max_fpr in (None, 1)

    def _closed_form(self) -> str | None:
        return "delong" if self.task == "binary" and self._counts_pairs else None

    def _entry_values(self, counts: ThresholdCounts) -> tuple[np.ndarray, ...] | None:
        """DeLong's placement values: the share of the other class that a sample is rightly ordered against."""
        if not self._counts_pairs or counts.tied is None:
            return None
        of_positives = divide(counts.negatives - counts.fp + counts.tied / 2, counts.negatives, np.nan)
        of_tied = divide(counts.tp - counts.gained() / 2, counts.positives, np.nan)
        return of_positives, of_tied, divide(np.append(counts.tp, 0), counts.positives, np.nan)

    def _area(self, counts: ThresholdCounts) -> float:
        limit = self.max_fpr or 1.0
        if counts.tp.dtype.kind == "f":
            counts = counts.as_rates()  # tiny weights would underflow in the products
        if limit == 1 and counts.tied is not None:
            beaten = np.subtract(counts.negatives, counts.fp, dtype=np.float64)
            beaten *= 2
            beaten += counts.tied
            beaten *= counts.gained()
            return beaten.sum() / (2 * counts.positives * counts.negatives)
        fp, tp = counts.corners()
        area = _trapezoids(fp / counts.negatives, tp / counts.positives, limit)
        if limit == 1 or not (fp.any() and tp.any()):
            return area
        chance = limit * limit / 2
        return (1 + (area - chance) / (limit - chance)) / 2


def _trapezoids(x: np.ndarray, y: np.ndarray, limit: float) -> float:
    """The area under a polyline, left of `limit`."""
    widths = np.diff(np.minimum(x, limit))
    rises = np.diff(y) * divide(widths, np.diff(x))
    return (widths * (y[:-1] + rises / 2)).sum()


class BinaryAUROC(_AUROC, task="binary"):
    """`AUROC` of scores of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        max_fpr: float | None = None,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassAUROC(_AUROC, MulticlassArea):
    """`AUROC` of each class against the rest, from scores of shape (N, C, ...)."""


class MultilabelAUROC(_AUROC, MultilabelArea):
    """`AUROC` of each label, from scores of shape (N, L, ...)."""


class AUROC(TaskWrapper):
    """The chance that a positive scores above a negative; a tie counts half.

    A class without positives or without negatives has 0, also in averages, with a warning. With `skip_absent=True`
    such a class or label has NaN, and averages leave it out. For a binary task, `max_fpr` gives the area up to that
    false positive rate, scaled so that chance is 0.5 and the best is 1.

    Examples:
        >>> AUROC(task="binary")([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        tensor(0.6667, dtype=torch.float64)
    """

    variants = (BinaryAUROC, MulticlassAUROC, MultilabelAUROC)

    def __new__(
        cls,
        task: Task,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "macro",
        max_fpr: float | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
