"""The best specificity at a given sensitivity."""

from typing import Any, ClassVar

import numpy as np

from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide, reaches
from ._shared.curves import OperatingPoint
from ._shared.options import Task, ThresholdsArgument
from ._shared.threshold_counts import ThresholdCounts


class _SpecificityAtSensitivity(OperatingPoint):
    min_sensitivity: float
    _strict = True
    _needs: ClassVar = {
        "positives": "the sensitivity is 0 at every threshold",
        "negatives": "the specificity is 1 at every threshold",
    }

    @property
    def _rejects_all(self) -> bool:
        """Whether the first point of the exact curve, where nothing is a positive, is sensitive enough."""
        return self.thresholds is None and not self.min_sensitivity

    def _best(self, counts: ThresholdCounts) -> int | None:
        allowed = reaches(divide(counts.tp, counts.positives), self.min_sensitivity, counts.tp)
        return np.flatnonzero(allowed)[-1] if allowed.any() and not self._rejects_all else None

    def _rate(self, counts: ThresholdCounts, best: int | None) -> float:
        if best is None:
            return float(self._rejects_all)
        return float(divide(counts.negatives - counts.fp[best], counts.negatives, 1.0))

    def _no_threshold(self) -> float:
        return 1.0 if self._rejects_all else 1e6


class BinarySpecificityAtSensitivity(_SpecificityAtSensitivity, task="binary"):
    """`SpecificityAtSensitivity` of scores of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        min_sensitivity: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassSpecificityAtSensitivity(_SpecificityAtSensitivity, task="multiclass"):
    """`SpecificityAtSensitivity` of each class against the rest, from scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        min_sensitivity: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelSpecificityAtSensitivity(_SpecificityAtSensitivity, task="multilabel"):
    """`SpecificityAtSensitivity` of each label, from scores of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        min_sensitivity: float,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class SpecificityAtSensitivity(TaskWrapper):
    """`(specificity, threshold)`, at the highest threshold whose recall is at least `min_sensitivity`.

    The threshold is given as a probability. If none is sensitive enough, the result is `(0, 1e6)`, as in TorchMetrics.

    Examples:
        >>> SpecificityAtSensitivity(task="binary", min_sensitivity=0.6)([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        (tensor(0.6667, dtype=torch.float64), tensor(0.7000, dtype=torch.float64))
    """

    variants = (BinarySpecificityAtSensitivity, MulticlassSpecificityAtSensitivity, MultilabelSpecificityAtSensitivity)

    def __new__(
        cls,
        task: Task,
        min_sensitivity: float,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
