"""An exact `eval_loss`.

A model returns only its batch's mean loss, already rounded. So the usual losses are worked out again from the logits,
term by term, and a formula is trusted only as long as it reproduces the model's own loss on every batch.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import Data, ExactMetric, Sum
from ..core.inputs import as_tensor
from ..distributed import Peers
from ..errors import InputError, warn
from ..kernels.cross_entropy import token_losses
from ..kernels.dispatch import where_float64_works
from ..kernels.row_sums import row_sums
from .step import IGNORED, Step

_OWN = "a loss of its own"
_NEXT_TOKEN, _SAME_TOKEN = "cross-entropy of the next token", "cross-entropy"


class Terms(NamedTuple):
    """The loss of a batch is the weighted mean of `values`. Both tensors are float64, of one shape (samples, ...)."""

    values: Tensor
    weights: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> "Terms":
        weights = torch.ones_like(values) if weights is None else weights.to(values).expand_as(values)
        return cls(values, weights)

    def products(self) -> Tensor:
        return torch.where(self.weights == 0, 0, self.values * self.weights)


class MeanLoss(ExactMetric):
    """The weighted mean of all terms."""

    def update(self, terms: Terms) -> None:
        self.accumulate({"total": Sum(terms.products()), "weight": Sum(terms.weights)})

    def finish(self, data: Data) -> float:
        total, weight = data.exact("total"), data.exact("weight")
        return float(total / weight) if weight else math.nan


class Loss(torch.nn.Module):
    """The loss of one evaluation.

    Args:
        exact: the trainer's `exact_loss`.
        smoothing: the trainer's label smoothing.
        causal: whether the model's class is that of a causal language model; None if that is not known.
    """

    def __init__(self, exact: bool | Callable[..., Any], smoothing: float, causal: bool | None) -> None:
        super().__init__()
        self.of_terms, self.of_batches = MeanLoss(name="loss"), MeanLoss(name="mean of the batches' losses")
        self._exact, self._smoothing, self._causal = exact, smoothing, causal
        self._formulas: set[str] = set()  # those that have reproduced the model's loss on a batch
        self._shifts: set[bool] = set()  # whether labels were shifted, in the batches that had any
        self._most_rows = 0
        self.shifts_vary = False  # whether the labels were shifted in some batches and not in others; see `settle`

    def read(self, step: Step) -> tuple[Terms | None, bool]:
        """The terms of the step's loss, if they are known, and whether position t predicts label t + 1."""
        shifts = next(iter(self._shifts)) if self._shifts else step.looks_causal(self._causal)
        terms = None
        wanted = self._exact is True or (step.has_token_labels and not self._shifts)
        if step.loss is not None and wanted and _OWN not in self._formulas:
            name, terms = self._recognised(step, shifts)
            if terms is None or terms.weights.any():
                self._formulas.add(name)
            shifts = name == _NEXT_TOKEN if name in (_NEXT_TOKEN, _SAME_TOKEN) else shifts
        if step.has_token_labels and (step.labels[:, 1:] != IGNORED).any():
            self._shifts.add(shifts)
        if self._exact is True:
            return terms, shifts
        labelled = step.loss is not None or step.labels is not None
        return _given(self._exact(step.outputs, step.batch)) if self._exact and labelled else None, shifts

    def _recognised(self, step: Step, shifts: bool) -> tuple[str, Terms | None]:
        assert step.loss is not None
        formulas: dict[str, Callable[[], Terms | None]] = {
            _NEXT_TOKEN: lambda: _next_token(step, self._smoothing),
            _SAME_TOKEN: lambda: _cross_entropy(step.logits, step.labels, self._smoothing),
            "squared error": lambda: _elementwise(step, lambda x, y: (x - y).square()),
            "binary cross-entropy": lambda: _elementwise(step, _binary_cross_entropy),
            "cross-entropy of a span": lambda: _span(step),
        }
        # Label smoothing works in the dtype of the logits. The other losses have the dtype that they work in.
        rounded = [step.loss, *[step.logits] * (self._smoothing > 0 and step.logits is not None)]
        tolerance = max(3e-5, *(4 * torch.finfo(each.dtype).eps for each in rounded))  # type: ignore[union-attr]
        likely, loss = self._formulas or {_NEXT_TOKEN if shifts else _SAME_TOKEN}, step.loss.item()
        for name in sorted(formulas, key=lambda name: (name not in likely, name == _NEXT_TOKEN)):
            terms = formulas[name]()
            if terms is not None and _reproduces(terms, loss, step.divisor, tolerance, name != "squared error"):
                return name, terms
        return _OWN, None

    def add(self, step: Step, terms: Terms | None, shifts: bool, rows: int) -> None:
        """Counts a batch of this many samples."""
        if terms is not None:
            self.of_terms.update(terms)
        if step.loss is None or callable(self._exact):
            return
        self._most_rows = max(self._most_rows, rows)
        loss = where_float64_works(step.loss).double()
        if step.has_token_labels:
            labels = step.for_next_token(step.labels)[1] if shifts else step.labels
            weights = (labels != IGNORED).sum(1)
        else:
            weights = torch.ones(max(rows, 1))
        self.of_batches.update(Terms.of(loss.expand(len(weights)), weights))

    def settle(self, peers: Peers) -> MeanLoss | None:
        """Collective. The metric that holds the loss; None if no batch had labels."""
        updated = self.of_terms.update_called or self.of_batches.update_called
        formulas, shifts, rows, updates = zip(
            *peers.gather((sorted(self._formulas), sorted(self._shifts), self._most_rows, updated)), strict=True
        )
        self.shifts_vary = len(set().union(*shifts)) > 1
        found = set().union(*formulas)
        if not any(updates):
            return None
        if callable(self._exact) or (self._exact and len(found) <= 1 and _OWN not in found):
            return self.of_terms
        if self._exact and max(rows) > 1:
            warn(
                "The model has a loss of its own, which cannot be worked out for each sample from its logits. The "
                "reported loss is the mean of the batches' losses, so it depends on the batch size and the number of "
                "ranks. Pass exact_loss=fn, where fn(outputs, batch) returns each sample's loss, or accept that with "
                "exact_loss=False."
            )
        return self.of_batches


def per_sample(terms: Terms | None, loss: Tensor, rows: int) -> Tensor:
    """Each sample's mean loss where that is known, and else the batch's."""
    if terms is None or len(terms.values) != rows:
        return loss.repeat(rows)
    total, weight = (row_sums(each.reshape(rows, -1).clone()) for each in (terms.products(), terms.weights))
    return (total / weight).to(loss.device, loss.dtype)


def _given(returned: Any) -> Terms:
    """What the user's `exact_loss` returned: losses, or losses and their weights."""
    parts = returned if isinstance(returned, tuple) else (returned,)
    if len(parts) in (1, 2) and all(isinstance(part, Tensor) and part.ndim for part in parts):
        values, *weights = (where_float64_works(as_tensor(part, "exact_loss")).double() for part in parts)
        if all(each.shape == values.shape for each in weights):
            return Terms.of(values, *weights)
    found = " and ".join(f"shape {tuple(p.shape)}" if isinstance(p, Tensor) else repr(type(p).__name__) for p in parts)
    raise InputError(
        f"`exact_loss` must return a tensor with a loss for each sample or token, or that and weights of the same "
        f'shape, got {found}. Compute the loss with reduction="none".'
    )


def _reproduces(terms: Terms, loss: float, divisor: Any, tolerance: float, is_logarithm: bool) -> bool:
    """Whether the terms' mean is the model's loss, up to the model's rounding.

    The model may have divided by the Trainer's count of the labels instead, which is not always the number of terms:
    for GPT-2 it includes each sequence's first token, which is never predicted.
    """
    if not (weight := terms.weights.sum().item()):
        return loss == 0 or math.isnan(loss)
    total = terms.products().sum().item()
    if math.isnan(total):
        return math.isnan(loss)
    counted = weight if divisor is None else torch.as_tensor(divisor).sum().item()  # DataParallel has one a device
    slack = tolerance / 10 if is_logarithm else 0
    return any(math.isclose(total / each, loss, rel_tol=tolerance, abs_tol=slack) for each in (weight, counted) if each)


def _cross_entropy(logits: Any, labels: Any, smoothing: float = 0, ignored: int = IGNORED) -> Terms | None:
    """For logits with the classes last: of sequences, of tokens, or of choices."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)) or labels.is_floating_point():
        return None
    if logits.ndim < 2 or logits.shape[-1] < 2 or not labels.ndim or logits.shape[:-1].numel() != labels.numel():
        return None
    logits = where_float64_works(logits if logits.ndim == 3 else logits.reshape(len(logits), -1, logits.shape[-1]))
    labels = labels.to(logits.device, torch.int64).reshape(logits.shape[:2])
    counted = labels != ignored
    if (counted & ((labels < 0) | (labels >= logits.shape[2]))).any():
        return None
    losses = token_losses(logits, labels, counted)
    if smoothing and labels.numel():
        # The mean of -log softmax over the classes is the target's loss, plus its logit, minus the mean logit.
        chosen = logits.gather(2, (labels * counted)[..., None])[..., 0].double()
        blocks = (block for sample in logits for block in sample.split(max(1, 2**22 // logits.shape[2])))
        sums = torch.cat([row_sums(block.to(torch.float64, copy=True)).clone() for block in blocks])
        losses = losses + smoothing * (chosen - sums.view_as(losses) / logits.shape[2])
    return Terms.of(losses, counted)


def _next_token(step: Step, smoothing: float) -> Terms | None:
    if not step.has_token_labels or (logits := step.logits) is None:
        return None
    return _cross_entropy(*step.for_next_token(logits), smoothing)


def _elementwise(step: Step, formula: Callable[[Tensor, Tensor], Tensor]) -> Terms | None:
    logits, labels = step.logits, step.labels
    if logits is None or not isinstance(labels, Tensor) or logits.numel() != labels.numel():
        return None
    logits = where_float64_works(logits).double().contiguous()
    return Terms.of(formula(logits, labels.to(logits).reshape(logits.shape)))


def _binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.clamp(min=0) - logits * labels + logits.abs().neg().exp().log1p()


def _span(step: Step) -> Terms | None:
    """Extractive question answering. A position beyond the sequence is left out."""
    sides = []
    for side in ("start", "end"):
        logits = step.outputs.get(f"{side}_logits") if isinstance(step.outputs, Mapping) else None
        if logits is None or (positions := step.batch.get(f"{side}_positions")) is None:
            return None
        if (terms := _cross_entropy(logits, positions.clamp(0, logits.shape[1]), ignored=logits.shape[1])) is None:
            return None
        sides.append(terms)
    return Terms(*(torch.cat(pair, 1) for pair in zip(*sides, strict=True)))
