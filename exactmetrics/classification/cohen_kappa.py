"""Cohen's kappa."""

from typing import Any

import numpy as np

from ..core import Data
from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, as_rationals, divide
from ._shared.counting import Counting
from ._shared.options import Task, Weights


class _CohenKappa(Counting):
    higher_is_better = True
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0
    _scalar = True
    weights: Weights

    def _needs_matrix(self) -> bool:
        return self.weights not in (None, "none")

    def finish(self, data: Data) -> Any:
        if self.weights in (None, "none"):
            hits, support, predicted = map(as_rationals, self._margins(data))
            total, chance = support.sum(), (support * predicted).sum()
            return (total * hits.sum() - chance) / (total**2 - chance) if total**2 != chance else np.nan
        matrix = self._matrix(data).astype(np.float64)
        if not data.whole_weights:  # tiny weights would underflow in the products
            matrix = divide(matrix, matrix.sum())
        classes = np.arange(len(matrix))
        costs = abs(classes[:, None] - classes) ** (1 if self.weights == "linear" else 2)
        by_chance = (costs * np.outer(matrix.sum(1), matrix.sum(0))).sum()
        return 1 - divide(matrix.sum() * (costs * matrix).sum(), by_chance, np.nan)


class BinaryCohenKappa(_CohenKappa, task="binary"):
    """`CohenKappa` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        weights: Weights = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassCohenKappa(_CohenKappa, task="multiclass"):
    """`CohenKappa` of scores of shape (N, C, ...) or labels of shape (N, ...)."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        weights: Weights = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class CohenKappa(TaskWrapper):
    """Agreement beyond chance: 1 minus the cost of the errors over their cost if predictions were independent.

    An error costs 1, or with `weights` the distance between the two classes (`"linear"`) or its square
    (`"quadratic"`). NaN if all targets and predictions are of one class. Ties are as in `Accuracy`.

    Examples:
        >>> CohenKappa(task="binary")([0, 1, 0, 0], [1, 1, 0, 0])
        tensor(0.5000, dtype=torch.float64)
    """

    variants = (BinaryCohenKappa, MulticlassCohenKappa)

    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        weights: Weights = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
