"""Calibration error.

"as_probabilities" and "as_logits" sum confidence minus outcome in each bin of confidence: see `_shared/confidences.py`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Data, Job
from ..core.checks import ValidateArgs
from ..core.terms import Term
from ._shared.base import ClassificationMetric, TaskWrapper, divide
from ._shared.confidences import binned_gaps
from ._shared.options import Norm, Task


class _CalibrationError(ClassificationMetric):
    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _scalar = True
    n_bins: int
    norm: Norm

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), self.n_bins, self.from_logits

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Term]:
        return binned_gaps(preds, target, self)

    def _count_outside(self, job: Job, rows: Mapping[str, Any]) -> tuple[int, int]:
        counts = job.count("as_probabilities").tolist() if "as_probabilities" in job else [0]
        return counts[-1], sum(counts)

    def finish(self, data: Data) -> float:
        name = "as_logits" if self._are_logits(data) else "as_probabilities"
        counts, sums = data.count(name).copy(), data.exact(name)
        last = self.n_bins - 1
        for totals in counts, sums:  # a confidence of exactly 1 belongs to the last bin
            totals[last], totals[last + 1] = totals[last] + totals[last + 1], 0
        gaps, shares = divide(abs(sums.astype(np.float64)), counts), divide(counts, counts.sum())
        if not counts.any():
            return data.undefined(0.0)
        if self.norm == "max":
            return gaps.max()
        return math.fsum(gaps * shares) if self.norm == "l1" else math.sqrt(math.fsum(gaps * gaps * shares))


class BinaryCalibrationError(_CalibrationError, task="binary"):
    """`CalibrationError` of the probability of class 1, from scores of shape (N, ...)."""

    def __init__(
        self,
        n_bins: int = 15,
        norm: Norm = "l1",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassCalibrationError(_CalibrationError, task="multiclass"):
    """`CalibrationError` of the probability of the predicted class, from scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        n_bins: int = 15,
        norm: Norm = "l1",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class CalibrationError(TaskWrapper):
    """How far the mean confidence lies from the share of positive outcomes, in `n_bins` bins of equal width.

    `norm` takes the mean of these gaps, weighted by the bins' sizes (`"l1"`, the expected calibration error), their
    root mean square (`"l2"`) or the largest (`"max"`). A bin holds its lower edge, and the last bin
    also holds 1. The state has constant size.

    Examples:
        >>> CalibrationError(task="binary", n_bins=2)([0.25, 0.25, 0.55, 0.75, 0.75], [0, 0, 1, 1, 1])
        tensor(0.2900, dtype=torch.float64)
    """

    variants = (BinaryCalibrationError, MulticlassCalibrationError)

    def __new__(
        cls,
        task: Task,
        n_bins: int = 15,
        norm: Norm = "l1",
        num_classes: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
