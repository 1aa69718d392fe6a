"""Matthews' correlation coefficient."""

import math
from typing import Any

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, as_rationals
from ._shared.counting import Counting
from ._shared.options import Task


class _MatthewsCorrCoef(Counting):
    higher_is_better = True
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0
    _scalar = True

    def finish(self, data: Data) -> float:
        margins = (counts.sum(0) if self.task == "multilabel" else counts for counts in self._margins(data))
        hits, support, predicted = map(as_rationals, margins)
        right, total = hits.sum(), support.sum()
        covariance = right * total - (support * predicted).sum()
        variances = (total**2 - (support**2).sum()) * (predicted.sum() ** 2 - (predicted**2).sum())
        if not variances:
            return data.undefined(0.0)
        return math.sqrt(covariance**2 / variances) * (-1 if covariance < 0 else 1)


class BinaryMatthewsCorrCoef(_MatthewsCorrCoef, task="binary"):
    """`MatthewsCorrCoef` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassMatthewsCorrCoef(_MatthewsCorrCoef, task="multiclass"):
    """`MatthewsCorrCoef` of scores of shape (N, C, ...) or labels of shape (N, ...)."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelMatthewsCorrCoef(_MatthewsCorrCoef, task="multilabel"):
    """`MatthewsCorrCoef` of all labels' decisions together, from scores or 0/1 predictions of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MatthewsCorrCoef(TaskWrapper):
    """The correlation between one-hot targets and one-hot predictions.

    It is 0 if all targets or all predictions are of one class, as in scikit-learn. Ties are as in `Accuracy`.

    Examples:
        >>> MatthewsCorrCoef(task="binary")([0, 1, 0, 0], [1, 1, 0, 0])
        tensor(0.5774, dtype=torch.float64)
    """

    variants = (BinaryMatthewsCorrCoef, MulticlassMatthewsCorrCoef, MultilabelMatthewsCorrCoef)

    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
