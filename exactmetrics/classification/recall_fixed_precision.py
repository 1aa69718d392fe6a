"""The best recall at a given precision."""

from typing import Any

import numpy as np

from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide, reaches
from ._shared.curves import OperatingPoint
from ._shared.options import Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _RecallAtFixedPrecision(OperatingPoint):
    min_precision: float

    def _best(self, counts: ThresholdCounts) -> int | None:
        found = counts.tp * reaches(divide(counts.tp, counts.tp + counts.fp), self.min_precision, counts.tp)
        return np.flatnonzero(found == found.max())[-1] if found.any() else None


class BinaryRecallAtFixedPrecision(_RecallAtFixedPrecision, task="binary"):
    """`RecallAtFixedPrecision` of scores of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        min_precision: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassRecallAtFixedPrecision(_RecallAtFixedPrecision, task="multiclass"):
    """`RecallAtFixedPrecision` of each class against the rest, from scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        min_precision: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelRecallAtFixedPrecision(_RecallAtFixedPrecision, task="multilabel"):
    """`RecallAtFixedPrecision` of each label, from scores of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        min_precision: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class RecallAtFixedPrecision(TaskWrapper):
    """`(recall, threshold)`: the highest recall among the thresholds whose precision is at least `min_precision`.

    Of thresholds with that recall, the highest is given, as a probability. `(0, NaN)` if none finds a positive.

    Examples:
        >>> RecallAtFixedPrecision(task="binary", min_precision=0.6)([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        (tensor(1., dtype=torch.float64), tensor(0.7000, dtype=torch.float64))
    """

    variants = (BinaryRecallAtFixedPrecision, MulticlassRecallAtFixedPrecision, MultilabelRecallAtFixedPrecision)

    def __new__(
        cls,
        task: Task,
        min_precision: float,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
