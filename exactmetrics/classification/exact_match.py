"""Exact match, or subset accuracy."""

from typing import Any

import numpy as np

from ..core import Count, Data
from ..core.checks import ValidateArgs
from ..kernels.arrays import Array, bits, tensor
from ._shared import batches
from ._shared.base import TaskWrapper, divide
from ._shared.counting import Counting
from ._shared.options import Multidim, Task


class _ExactMatch(Counting):
    """Keeps "misses", which counts the units by whether any of their entries is wrong.

    A multilabel unit has three binary digits: a score outside [0, 1], a miss as logits, a miss as probabilities.
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _scalar = True
    _decisions_term = "misses"

    def _starts_matrix(self) -> bool:
        return False

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), "misses"

    def finish(self, data: Data) -> np.ndarray:
        counts = self._decided(data)[..., 0, :] if self.task == "multilabel" else self._counts(data, "misses")
        return divide(counts[..., 0], counts.sum(-1), data.undefined(0.0))

    def _closed_form(self) -> str:
        return "wilson"


class MulticlassExactMatch(_ExactMatch, task="multiclass"):
    """`ExactMatch` of whole samples, from scores of shape (N, C, ...) or labels of shape (N, ...)."""

    def __init__(
        self,
        num_classes: int,
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())

    def _terms(self, batch: batches.Labelled) -> dict[str, Count]:
        wrong = tensor(_counted(self._predicted(batch) != batch.target, batch))
        return {"misses": Count(bits(wrong.reshape(len(wrong), wrong.shape[1:].numel()).any(1)), 2)}


class MultilabelExactMatch(_ExactMatch, task="multilabel"):
    """`ExactMatch` of sets of labels, from scores or 0/1 predictions of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())

    def _terms(self, batch: batches.Labelled) -> dict[str, Count]:
        outside, *decisions = self._decisions(batch)
        masks = [outside, *(decision != (batch.target == 1) for decision in decisions)]
        return {"misses": Count(tensor(bits(*(_counted(mask, batch).any(1) for mask in masks))), 8)}


def _counted(mask: Array, batch: batches.Labelled) -> Array:
    return mask if batch.counted is None else mask & batch.counted


class ExactMatch(TaskWrapper):
    """The share of units in which every entry is right; an ignored entry is right.

    A multiclass unit is a sample with all its tokens. A multilabel unit is the set of labels of one sample,
    or of one of its pixels or tokens. Ties are as in `Accuracy`.

    Examples:
        >>> ExactMatch(task="multiclass", num_classes=3)([[0, 1], [2, 2]], [[0, 1], [2, 0]])
        tensor(0.5000, dtype=torch.float64)
    """

    variants = (MulticlassExactMatch, MultilabelExactMatch)

    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
