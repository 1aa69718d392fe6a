"""The perplexity of a language model."""

import math
import numbers
from typing import Any

import torch

from ..core import Data, ExactMetric, Sum
from ..core.checks import ValidateArgs, check
from ..core.inputs import as_integers, as_tensor
from ..errors import InputError
from ..kernels.cross_entropy import token_losses
from ..kernels.dispatch import can_read, where_float64_works


class Perplexity(ExactMetric):
    """exp of the mean over tokens of -log softmax(preds)[target]; NaN if every token is ignored.

    `update` takes logits or log-probabilities of shape (B, T, V) and targets of shape (B, T). It works through
    them a few tokens at a time, in float64, and never copies them whole.

    Args:
        ignore_index: a target that marks tokens to leave out.
        validate_args: check that targets lie in the vocabulary and that no logit is NaN, which waits for the device.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> Perplexity(ignore_index=-100)(torch.zeros(1, 3, 8), [[1, 5, -100]])
        tensor(8.0000, dtype=torch.float64)
    """

    higher_is_better = False

    def __init__(self, ignore_index: int | None = None, *, validate_args: ValidateArgs = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if ignore_index is not None and not isinstance(ignore_index, numbers.Integral):
            raise InputError(f"`ignore_index` must be an integer or None, got {ignore_index!r}.")
        self.ignore_index = None if ignore_index is None else int(ignore_index)
        self.validate_args = validate_args

    def contribute(self, preds: Any, target: Any) -> dict[str, Sum]:
        preds, target = as_tensor(preds, "preds"), as_integers(target, "target", self.validate_args)
        if not len(target):
            return {"loss": Sum(torch.zeros(0, dtype=torch.float64, device="cpu"))}
        if preds.ndim != 3 or preds.shape[:2] != target.shape or not preds.shape[2]:
            fix = "Keep the vocabulary last, and do not flatten the tokens."
            if preds.ndim == 3 and target.ndim == 2 and abs(preds.shape[1] - target.shape[1]) == 1:
                fix += " To predict the next token, shift both: logits[:, :-1] and tokens[:, 1:]."
            raise InputError(
                f"Perplexity takes `preds` of shape (B, T, V) and `target` of shape (B, T), got {tuple(preds.shape)} "
                f"and {tuple(target.shape)}. {fix}"
            )
        preds = where_float64_works(preds)
        target, vocabulary = target.to(preds.device), preds.shape[2]
        counted = (
            torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        )
        if self.validate_args or can_read(target):
            given, target = target, target.clamp(0, vocabulary - 1)
            expected = f"`target` must lie in 0 to {vocabulary - 1}"
            fix = "If that marks padding, build the metric with it as ignore_index=."
            check(self.validate_args, counted & (given != target), given, expected, fix)
        loss = token_losses(preds, target, counted)
        if self.validate_args:
            check(
                self.validate_args,
                counted & loss.isnan(),
                loss,
                "The softmax of `preds` must not be NaN",
                "Look for a diverged model, a logit of +inf, or a token whose logits are all -inf.",
            )
        return {"loss": Sum(loss, where=counted)}

    def finish(self, data: Data) -> float:
        try:
            return math.exp(data.mean("loss"))
        except OverflowError:
            return math.inf
