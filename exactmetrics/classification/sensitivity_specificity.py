"""The best sensitivity at a given specificity."""

from typing import Any, ClassVar

import numpy as np

from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide, reaches
from ._shared.curves import OperatingPoint
from ._shared.options import Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _SensitivityAtSpecificity(OperatingPoint):
    min_specificity: float
    _needs: ClassVar = {"positives": "the sensitivity is 0"}

    def _best(self, counts: ThresholdCounts) -> int | None:
        allowed = reaches(divide(counts.negatives - counts.fp, counts.negatives, 1.0), self.min_specificity, counts.fp)
        return np.flatnonzero(counts.tp == counts.tp[allowed].max())[-1] if allowed.any() else None

    def _no_threshold(self) -> float:
        return 1.0 if self.thresholds is None else 1e6


class BinarySensitivityAtSpecificity(_SensitivityAtSpecificity, task="binary"):
    """`SensitivityAtSpecificity` of scores of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        min_specificity: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassSensitivityAtSpecificity(_SensitivityAtSpecificity, task="multiclass"):
    """`SensitivityAtSpecificity` of each class against the rest, from scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        min_specificity: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelSensitivityAtSpecificity(_SensitivityAtSpecificity, task="multilabel"):
    """`SensitivityAtSpecificity` of each label, from scores of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        min_specificity: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class SensitivityAtSpecificity(TaskWrapper):
    """`(sensitivity, threshold)`: the highest recall among the thresholds that keep `min_specificity`.

    Of thresholds with that recall, the highest is given, as a probability. If no positive can be let in, the
    result is `(0, 1)`; if none of the given `thresholds` is specific enough, `(0, 1e6)`, as in TorchMetrics.

    Examples:
        >>> SensitivityAtSpecificity(task="binary", min_specificity=0.6)([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        (tensor(1., dtype=torch.float64), tensor(0.7000, dtype=torch.float64))
    """

    variants = (BinarySensitivityAtSpecificity, MulticlassSensitivityAtSpecificity, MultilabelSensitivityAtSpecificity)

    def __new__(
        cls,
        task: Task,
        min_specificity: float,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
