"""The best precision at a given recall."""

from typing import Any, ClassVar

import numpy as np

from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide, reaches
from ._shared.curves import OperatingPoint
from ._shared.options import Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _PrecisionAtFixedRecall(OperatingPoint):
    min_recall: float
    _strict = True
    _needs: ClassVar = {"positives": "the precision is 0"}

    def _best(self, counts: ThresholdCounts) -> int | None:
        allowed = reaches(divide(counts.tp, counts.positives), self.min_recall, counts.tp)
        precisions = divide(counts.tp, counts.tp + counts.fp) * allowed
        if not precisions.any():
            return None
        found = counts.tp * (allowed & reaches(precisions / precisions.max(), 1.0, counts.tp))
        return np.flatnonzero(found == found.max())[-1]

    def _rate(self, counts: ThresholdCounts, best: int | None) -> float:
        return 0.0 if best is None else counts.tp[best] / (counts.tp[best] + counts.fp[best])


class BinaryPrecisionAtFixedRecall(_PrecisionAtFixedRecall, task="binary"):
    """`PrecisionAtFixedRecall` of scores of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        min_recall: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassPrecisionAtFixedRecall(_PrecisionAtFixedRecall, task="multiclass"):
    """`PrecisionAtFixedRecall` of each class against the rest, from scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        min_recall: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelPrecisionAtFixedRecall(_PrecisionAtFixedRecall, task="multilabel"):
    """`PrecisionAtFixedRecall` of each label, from scores of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        min_recall: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class PrecisionAtFixedRecall(TaskWrapper):
    """`(precision, threshold)`: the highest precision among the thresholds whose recall is at least `min_recall`.

    Ties go to the higher recall, then to the higher threshold, which is given as a probability. `(0, NaN)` if no such
    threshold finds a positive.

    Examples:
        >>> PrecisionAtFixedRecall(task="binary", min_recall=0.5)([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        (tensor(0.6667, dtype=torch.float64), tensor(0.7000, dtype=torch.float64))
    """

    variants = (BinaryPrecisionAtFixedRecall, MulticlassPrecisionAtFixedRecall, MultilabelPrecisionAtFixedRecall)

    def __new__(
        cls,
        task: Task,
        min_recall: float,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
