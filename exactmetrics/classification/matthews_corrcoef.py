"""Matthews' correlation coefficient."""

import math
from typing import Any

from ..core import Data
from ._shared.base import TaskWrapper
from ._shared.counting import Counting
from ._shared.options import Task

_EPSILON = 2.0**-23


class _MatthewsCorrCoef(Counting):
    higher_is_better = True
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0
    _scalar = True

    def finish(self, data: Data) -> float:
        margins = (counts.sum(0) if self.task == "multilabel" else counts for counts in self._margins(data))
        # Python's integers, since products of pixel counts pass 2**63.
        hits, support, predicted = (counts.astype(object) for counts in margins)
        right, total = hits.sum(), support.sum()
        covariance = right * total - (support * predicted).sum()
        variances = (total**2 - (support**2).sum()) * (total**2 - (predicted**2).sum())
        if variances:
            return math.copysign(math.sqrt(covariance**2 / variances), covariance)
        if len(hits) > 2 or not total:
            return 0.0
        if right in (0, total):
            return 1.0 if right else -1.0
        return (2 * right - total) * math.sqrt(_EPSILON / math.prod(n + _EPSILON for n in (*support, *predicted)))


class BinaryMatthewsCorrCoef(_MatthewsCorrCoef, task="binary"):
    """`MatthewsCorrCoef` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: bool = True,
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
        validate_args: bool = True,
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
        validate_args: bool = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MatthewsCorrCoef(TaskWrapper):
    """The correlation between one-hot targets and one-hot predictions.

    Where either is constant, the rule is TorchMetrics': 0 with more than two classes. With two it is 1 if all
    decisions are right, -1 if all are wrong, and otherwise (right - wrong) over the root of the product of the
    three margins that are not 0. Ties are as in `Accuracy`.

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
        validate_args: bool = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
