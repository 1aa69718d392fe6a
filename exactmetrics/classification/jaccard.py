"""The Jaccard index, or intersection over union."""

from typing import Any

import numpy as np

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide
from ._shared.counting import Outcomes, Rate
from ._shared.options import Average, Task


class _JaccardIndex(Rate):
    higher_is_better = True
    _empty_average = np.nan

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return divide(tp, tp + fp + fn, undefined)

    def _finishes_on_device(self) -> bool:
        return self.average != "micro" and super()._finishes_on_device()

    def _value(self, outcomes: Outcomes, data: Data) -> np.ndarray:
        if self.average == "micro":
            outcomes = Outcomes(*(counts.compress(self._not_ignored(), -1) for counts in outcomes))
        return super()._value(outcomes, data)


class BinaryJaccardIndex(_JaccardIndex, task="binary"):
    """`JaccardIndex` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassJaccardIndex(_JaccardIndex, task="multiclass"):
    """`JaccardIndex` of scores of shape (N, C, ...) or labels of shape (N, ...). Its default average is the mIoU."""

    def __init__(
        self,
        num_classes: int,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelJaccardIndex(_JaccardIndex, task="multilabel"):
    """`JaccardIndex` of scores or 0/1 predictions of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class JaccardIndex(TaskWrapper):
    """Intersection over union, tp / (tp + fp + fn), with the counts of the whole dataset.

    A class that is neither a target nor predicted has `zero_division`. A multiclass average leaves such
    classes out, and the class `ignore_index` too. Ties are as in `Accuracy`.

    Examples:
        >>> predicted, mask = [[[0, 1], [1, 1]]], [[[0, 0], [1, 255]]]
        >>> JaccardIndex(task="multiclass", num_classes=19, ignore_index=255)(predicted, mask)
        tensor(0.5000, dtype=torch.float64)
    """

    variants = (BinaryJaccardIndex, MulticlassJaccardIndex, MultilabelJaccardIndex)

    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
