"""The hinge loss.

"as_probabilities" and "as_logits" sum the loss under each reading of the scores. "outside" counts the scores that can
be probabilities, and those that cannot.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core import Count, Data, Job, Sum
from ..core.checks import ValidateArgs
from ..core.terms import Term
from ..kernels.arrays import bits, native, tensor
from ..kernels.dispatch import send, where_float64_works
from ._shared import batches, logit_rules
from ._shared.base import ClassificationMetric, TaskWrapper
from ._shared.options import HingeMode, Task


class _HingeLoss(ClassificationMetric):
    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    squared: bool
    multiclass_mode: HingeMode | None = None
    _strict = _needs_scores = True

    @property
    def _per_class(self) -> bool:
        return self.multiclass_mode == "one-vs-all"

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), self.squared, self.multiclass_mode, self.from_logits

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Term]:
        batch, multiclass = self._read(preds, target), self.task == "multiclass"
        scores = where_float64_works(
            (batches.class_scores if multiclass else batches.scores)(batch, self.validate_args)
        )
        target = send(tensor(batch.target), scores.device)
        where = None if batch.where is None else send(batch.where, scores.device)
        if multiclass:  # both get an axis for the classes
            target = (target if where is None else target * where).unsqueeze(1)
            where = None if where is None else where.unsqueeze(1)
        terms: dict[str, Term] = {}
        if self.from_logits is None:
            terms["outside"] = Count(tensor(bits(logit_rules.outside(native(scores)))), 2, where=where)
        if self.from_logits is not True:
            terms["as_probabilities"] = self._losses(logit_rules.widened(scores), target, where)
        if self.from_logits is not False:
            squashed = logit_rules.softmax(scores) if multiclass else logit_rules.sigmoid(scores)
            terms["as_logits"] = self._losses(squashed, target, where)
        return terms

    def _losses(self, scores: Tensor, target: Tensor, where: Tensor | None) -> Sum:
        """It overwrites the scores."""
        if self.task == "binary":
            shortfall = torch.where(target == 1, -scores, scores)
        elif self._per_class:
            shortfall = scores.scatter_(1, target, scores.gather(1, target).neg_())
        else:
            own = scores.gather(1, target)
            shortfall = scores.scatter_(1, target, -math.inf).amax(1, keepdim=True).sub_(own)
        losses = shortfall.add_(1.0).clamp_(min=0.0)
        return Sum(losses * losses if self.squared else losses, where=where, per_column=self._per_class)

    def _count_outside(self, job: Job, rows: Mapping[str, Any]) -> tuple[int, int]:
        inside, outside = job["outside"].tolist() if "outside" in job else (0, 0)
        return outside, inside + outside

    def finish(self, data: Data) -> Tensor:
        return data.mean("as_logits" if self._are_logits(data) else "as_probabilities")


class BinaryHingeLoss(_HingeLoss, task="binary"):
    """`HingeLoss` of scores of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        squared: bool = False,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassHingeLoss(_HingeLoss, task="multiclass"):
    """`HingeLoss` of scores of shape (N, C, ...)."""

    def __init__(
        self,
        num_classes: int,
        squared: bool = False,
        multiclass_mode: HingeMode = "crammer-singer",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class HingeLoss(TaskWrapper):
    """The mean of max(0, 1 - margin), or with `squared` of its square.

    A binary margin is the score of a positive, and minus that of a negative. `"one-vs-all"` gives this loss for each
    class. With `"crammer-singer"`, the margin is the target's score minus the highest other score.

    As in TorchMetrics, logits first become probabilities. For the loss of raw margins, pass `from_logits=False`.

    Examples:
        >>> HingeLoss(task="binary", from_logits=False)([2.0, 0.5, -0.5, 1.0], [1, 1, 0, 0])
        tensor(0.7500, dtype=torch.float64)
    """

    variants = (BinaryHingeLoss, MulticlassHingeLoss)

    def __new__(
        cls,
        task: Task,
        num_classes: int | None = None,
        squared: bool = False,
        multiclass_mode: HingeMode = "crammer-singer",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
