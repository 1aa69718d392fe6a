"""What one evaluation step leaves for the metrics and the loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100  # the label that transformers' losses leave out


class Step(NamedTuple):
    """One batch and what the model made of it.

    Attributes:
        outputs: what the model returned.
        loss: the model's own, for the whole batch; None without labels.
        labels: the batch's entry under the trainer's `label_names`, or a tuple of several; None without labels.
        predictions: the logits or generated tokens, after `preprocess_logits_for_metrics`.
        generated: the tokens of `predict_with_generate`, or None.
        divisor: the Trainer's `num_items_in_batch`, by which a model may have divided its summed loss.
    """

    batch: Mapping[str, Any]
    outputs: Any
    loss: Tensor | None
    labels: Any
    predictions: Any = None
    generated: Tensor | None = None
    divisor: Any = None

    @property
    def logits(self) -> Tensor | None:
        """The output of that name, or else the first after the loss."""
        found = self.outputs
        if isinstance(found, Mapping):
            found = found.get("logits", next((value for key, value in found.items() if key != "loss"), None))
        elif isinstance(found, (tuple, list)):
            found = next((value for value in found if getattr(value, "ndim", 0)), None)
        return found if isinstance(found, Tensor) and found.ndim and found.is_floating_point() else None

    @property
    def has_token_labels(self) -> bool:
        """Whether there is an integer label for each position, and logits, if any, for the same positions."""
        labels, logits = self.labels, self.logits
        if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
            return False
        return logits is None or logits.shape[:-1] == labels.shape

    def for_next_token(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """A causal model's scores or predictions, each beside the token that follows it."""
        if (shifted := self.batch.get("shift_labels")) is not None:
            return scores, shifted
        return scores[:, : self.labels.shape[1] - 1], self.labels[:, 1:]

    def looks_causal(self, declared: bool | None) -> bool:
        """Whether position t predicts label t + 1, judged by the labels, and else by what the model's class says."""
        if declared is False or not self.has_token_labels:
            return False
        labels, tokens = self.labels, self.batch.get("input_ids")
        if isinstance(tokens, Tensor) and tokens.shape == labels.shape:
            if _repeats(labels, tokens):
                return True
            if _repeats(labels[:, :-1], tokens[:, 1:]):  # the dataset has shifted them
                return False
        return bool(declared)


def _repeats(labels: Tensor, tokens: Tensor) -> bool:
    counted = labels != IGNORED
    return bool(counted.any()) and torch.equal(labels[counted].long(), tokens[counted].long())
