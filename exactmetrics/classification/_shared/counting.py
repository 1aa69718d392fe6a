"""Metrics of hard decisions. They all keep the same few counts, and differ only in their formula.

Binary and multilabel: the total "cells" has 16 bins for each label. The binary digits of an entry's bin are: whether
the score lies outside [0, 1], the target, the decision if scores are logits, and that if they are probabilities.

Multiclass: the total "pairs" is the confusion matrix. With many classes, two smaller totals replace it: "targets"
counts each class's misses and hits, and "predictions" how often each class was predicted.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core import Count, Data, Job
from ...core.checks import ValidateArgs
from ...core.data import DeviceData
from ...core.overrides import overrides_unknown_to
from ...core.state.state import State
from ...core.terms import Term
from ...errors import InputError
from ...kernels.arrays import Array, bits, host, native, tensor, where
from . import batches, logit_rules, samplewise
from .base import ClassificationMetric, TaskWrapper
from .options import MAX_MATRIX_CLASSES, Average, Multidim, Task

_FEW_CLASSES = 32  # up to here a whole matrix is small, and one histogram is faster than two

Margins = tuple[np.ndarray, np.ndarray, np.ndarray]


class Outcomes(NamedTuple):
    """True and false positives and negatives, each of shape ([samples,] [classes])."""

    tp: np.ndarray
    fp: np.ndarray
    tn: np.ndarray
    fn: np.ndarray

    def pooled(self) -> "Outcomes":
        return Outcomes(*(counts.sum(-1) for counts in self))


class Counting(ClassificationMetric):
    """Keeps the counts. A subclass finishes with `_from_outcomes`, `_margins` or `_matrix`."""

    threshold = 0.5
    top_k = 1
    multidim_average: Multidim = "global"
    zero_division = 0.0
    _pools_classes = False  # whether each sample keeps only its hits and misses; see `samplewise`
    _decisions_term = "cells"  # the term that counts binary decisions, both as logits and as probabilities

    def _check_together(self) -> None:
        self._check_top_k(self.num_classes)
        classes = self.num_classes or 0
        self._pools_classes = self.lists_samples() and self.average == "micro" and classes > _FEW_CLASSES
        if classes > MAX_MATRIX_CLASSES and self._needs_matrix():
            raise InputError(
                f"{type(self).__name__} would keep a confusion matrix of {classes:,} x {classes:,} counts, "
                f"{8 * classes**2 / 1e9:.0f} GB; the limit is {MAX_MATRIX_CLASSES:,} classes. For the counts of each "
                "class, use MulticlassStatScores(average=None), or map the labels to fewer classes."
            )

    def _check_top_k(self, classes: int | None) -> None:
        if classes is not None and self.top_k > classes:
            raise InputError(f"`top_k` is {self.top_k}, but there are only {classes} classes.")

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Any]:
        classes = self.num_classes
        plain = classes and self.top_k == 1 and self.ignore_index is None and self._keeps_matrix()
        if plain and (pairs := batches.plain_pairs(preds, target, classes)) is not None:
            return {"pairs": Count(pairs, classes * classes)}
        plain = self.task == "binary" and self.ignore_index is None and self.multidim_average == "global"
        if plain and (cells := batches.plain_cells(preds, target, *_cells_by_score(self.threshold))) is not None:
            return {"cells": Count(cells, 16)}
        batch = self._read(preds, target)
        terms = self._terms(batch)
        if self.multidim_average == "global":
            return terms
        if len(batch.target) and batch.target.ndim < (3 if self.task == "multilabel" else 2):
            raise InputError(
                'multidim_average="samplewise" needs a further axis, of pixels or tokens, within each sample; '
                f"got `target` of shape {tuple(target.shape)}."
            )
        many = "targets" in terms and self.num_classes > _FEW_CLASSES and not self._pools_classes
        as_bins = many and math.prod(batch.target.shape[1:]) < self.num_classes
        return {name: (samplewise.as_bins if as_bins else samplewise.as_counts)(term) for name, term in terms.items()}

    def _terms(self, batch: batches.Labelled) -> dict[str, Count]:
        counted = batch.where
        if self.task != "multiclass":
            outside, as_logit, as_probability = self._decisions(batch)
            cells = tensor(bits(outside, batch.target == 1, as_logit, as_probability))
            return {"cells": Count(cells, 16, where=counted, per_column=self.task == "multilabel")}
        classes, target, predicted = self.num_classes, batch.target, self._predicted(batch)
        if classes is None:  # a micro average needs only hits and misses: call every target 0 and every miss 1
            return {"pairs": Count(tensor(bits(predicted != target)), 4, where=counted)}
        if self._pools_classes:
            hits = tensor(bits(predicted == target))
            return {"targets": Count(hits, 2, where=counted), "predictions": Count(hits * 0, 1, where=counted)}
        if self._keeps_matrix():
            return {"pairs": _count_in_place(target * classes + predicted, classes**2, batch)}
        return {
            "targets": _count_in_place(target + target + (predicted == target), 2 * classes, batch),
            "predictions": _count_in_place(predicted if counted is None else predicted + 0, classes, batch),
        }

    def _decisions(self, batch: batches.Labelled) -> tuple[Array, Array, Array]:
        """Masks of the scores outside [0, 1], of the positives among logits, and of those among probabilities."""
        if not batch.preds.is_floating_point():
            positive = batches.predicted_labels(batch, 2, self.validate_args) == 1
            return positive & False, positive, positive
        return _decided_both_ways(native(batches.scores(batch, self.validate_args)), self.threshold, batch.preds.dtype)

    def _predicted(self, batch: batches.Labelled) -> Array:
        """The target if it is among the `top_k` classes, else the best class. Ties go to the lower class."""
        best = batches.predicted_labels(batch, self.num_classes, self.validate_args)
        if self.top_k == 1:
            return best
        scores = batches.class_scores(batch, validate=False)
        self._check_top_k(scores.shape[1])
        classes = torch.arange(scores.shape[1], device=scores.device).view(-1, *[1] * (scores.ndim - 2))
        target = tensor(batch.target).clamp(0, len(classes) - 1).unsqueeze(1)
        own, others = native(scores.gather(1, target)), native(scores)
        ahead = (others > own) | ((others == own) & (native(classes) < native(target)))
        return best + (batch.target - best) * (ahead.sum(1) < self.top_k)

    def _needs_matrix(self) -> bool:
        """Whether the diagonal and the margins are not enough for this metric."""
        return False

    def _starts_matrix(self) -> bool:
        """Whether a new state gets a whole confusion matrix."""
        if self.num_classes is None or self._needs_matrix():
            return self.task == "multiclass"
        return self.num_classes <= _FEW_CLASSES and self.multidim_average == "global"

    def _keeps_matrix(self) -> bool:
        """Whether the next rows go into a whole confusion matrix. A state keeps the layout that it began with."""
        totals = self._state.specs
        return "pairs" in totals if totals else self._starts_matrix()

    def _replace_state(self, state: State) -> None:
        super()._replace_state(state)
        self._set(_handle_name=None)  # it was made from `update_key`, which depends on the state's layout

    def update_key(self) -> tuple[Any, ...]:
        layouts = self._keeps_matrix(), self._starts_matrix()  # now, and after a reset
        return *super().update_key(), self.threshold, self.top_k, self.multidim_average, layouts, self._pools_classes

    def lists_samples(self) -> bool:
        return self.multidim_average == "samplewise"

    def _counts(self, data: Data, name: str) -> Array:
        """The total of a term or, if samplewise, each sample's total along a first axis, in id order.

        A stack of replicates comes along a first axis too.
        """
        if data._is_stack:
            return np.ascontiguousarray(np.moveaxis(data[name].numpy(), -1, 0))
        if self.multidim_average == "global":
            return data[name] if isinstance(data, DeviceData) else data[name].numpy()
        return host(data.ordered(name)[name])

    def _count_outside(self, job: Job, rows: Mapping[str, Any]) -> tuple[int, int]:
        name = self._decisions_term
        if self.task == "multiclass" or not (name in job or name in rows):
            return 0, 0
        counts = job[name].numpy() if name in job else host(rows[name])
        bins = (counts if counts.ndim == 1 else counts.reshape(-1, counts.shape[-1]).sum(0)).tolist()
        return sum(bins[len(bins) // 2 :]), sum(bins)  # the highest digit marks the scores outside

    def _decided(self, data: Data) -> np.ndarray:
        """Turns counts by the digits (outside, ..., as a logit, as a probability) into counts by (..., decision)."""
        cells = self._counts(data, self._decisions_term)
        cells = cells.reshape(*cells.shape[:-1], 2, -1, 2, 2)
        if not isinstance(data, DeviceData):
            return cells.sum((-4, -1 if self._are_logits(data) else -2))
        if self.from_logits is not None:
            return cells.sum((-4, -1 if self.from_logits else -2))
        return where(cells[..., 1, :, :, :].any(), cells.sum((-4, -1)), cells.sum((-4, -2)))

    def _matrix(self, data: Data) -> np.ndarray:
        """Counts by (target, prediction) on the last two axes."""
        if self.task != "multiclass":
            return self._decided(data)
        pairs, classes = self._counts(data, "pairs"), self.num_classes or 2
        return pairs.reshape(*pairs.shape[:-1], classes, classes)

    def _from_outcomes(self, data: Data, formula: Callable[[Outcomes], np.ndarray]) -> np.ndarray:
        """Applies a formula to the outcomes; to those of a few samples at a time, if each sample has many."""
        if self.task != "multiclass":
            matrix = self._matrix(data)
            return formula(Outcomes(matrix[..., 1, 1], matrix[..., 0, 1], matrix[..., 0, 0], matrix[..., 1, 0]))
        if self.multidim_average == "global" or "pairs" in data:
            return formula(self._outcomes(*self._margins(data)))
        blocks = samplewise.count_blocks(data, self.num_classes)
        return np.concatenate([formula(self._outcomes(*_as_margins(*block))) for block in blocks])

    def _outcomes(self, hits: np.ndarray, support: np.ndarray, predicted: np.ndarray) -> Outcomes:
        """The outcomes of each class from its margins. A last axis of size 1 stands for all classes together."""
        copies = self.num_classes if hits.shape[-1] == 1 else 1  # an entry is a negative for each other class
        others = copies * support.sum(-1, keepdims=True) - support
        return Outcomes(hits, predicted - hits, others - (predicted - hits), support - hits)

    def _margins(self, data: Data) -> Margins:
        """The diagonal of the confusion matrix, the sums of its rows, and those of its columns."""
        if self.task != "multiclass" or "pairs" in data:
            matrix = self._matrix(data)
            return matrix.diagonal(0, -2, -1), matrix.sum(-1), matrix.sum(-2)
        return _as_margins(self._counts(data, "targets"), self._counts(data, "predictions"))


def _decided_both_ways(scores: Array, threshold: float, dtype: torch.dtype) -> tuple[Array, Array, Array]:
    probability, logit = logit_rules.decision_cuts(threshold, dtype)
    return logit_rules.outside(scores), scores > logit, scores > probability


@functools.lru_cache(256)
def _cells_by_score(threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The last float32 of each range of scores that are decided alike, and the cell of each target and range."""
    edges = logit_rules.last_before_changes(threshold)
    outside, as_logit, as_probability = _decided_both_ways(edges, threshold, torch.float32)
    return edges, bits(outside, np.array([[False], [True]]), as_logit, as_probability)


def _count_in_place(bins: Array, size: int, batch: batches.Labelled) -> Count:
    """Overwrites the bins of ignored entries. `Count(where=...)` would make a copy as large as the masks."""
    return Count(
        tensor(bins) if batch.counted is None else tensor(bins).masked_fill_(tensor(~batch.counted), size), size
    )


def _as_margins(targets: np.ndarray, predictions: np.ndarray) -> Margins:
    return targets[..., 1::2], targets[..., ::2] + targets[..., 1::2], predictions


class Rate(Counting):
    """A ratio of outcomes, for each class or averaged. A subclass gives `_rate`."""

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _empty_average = 0.0
    _obeys_zero_division = True  # else the argument is taken, as by TorchMetrics, and such a rate is 0
    _is_proportion = False  # whether the rate is the share of hits among some of the samples

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        """The rate, with `undefined` for the ratio where there is nothing to divide by."""
        raise NotImplementedError

    def _closed_form(self) -> str | None:
        single = self.task == "binary" or (self.task == "multiclass" and self.average == "micro")
        return "wilson" if self._is_proportion and single else None

    def _finishes_stacks(self) -> bool:
        return True

    def _finishes_on_device(self) -> bool:
        return not overrides_unknown_to(type(self), "_finishes_on_device", ("derive", "finish"))

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray | None:
        if self.task != "multiclass" or self._closed_form() is None:
            return None
        term = terms["pairs" if "pairs" in terms else "targets"]
        bins = host(term.elements).ravel().astype(np.int64)
        hit = np.equal(*np.divmod(bins, self.num_classes or 2)) if "pairs" in terms else bins % 2 == 1
        counted = bins < (term.spec.size or 1)
        return self._rate(1 * (hit & counted), 1 * (~hit & counted), 0 * bins, 1 * (~hit & counted), np.nan)

    def _present(self, outcomes: Outcomes) -> np.ndarray:
        """A mask of the classes that count in a multiclass average."""
        return outcomes.tp + outcomes.fp + outcomes.fn > 0

    def finish(self, data: Data) -> np.ndarray:
        return self._from_outcomes(data, lambda outcomes: self._value(outcomes, data))

    def _value(self, outcomes: Outcomes, data: Data) -> np.ndarray:
        rule = self.zero_division if self._obeys_zero_division else 0.0
        if self.task == "binary" or self._per_class:
            return self._rate(*outcomes, data.undefined(rule))
        if self.average == "micro":
            return self._rate(*outcomes.pooled(), data.undefined(rule))
        # Within an average, `zero_division` is part of the metric's definition, in a replicate too.
        rates, present = self._rate(*outcomes, rule), self.task == "multilabel" or self._present(outcomes)
        return self._averaged(rates, outcomes.tp + outcomes.fn, present, data.undefined(self._empty_average))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draws a value or a list of values, by default the last result. Returns the figure and the axes."""
        val = self._to_plot() if val is None else val
        if self.multidim_average == "global" or not isinstance(val, Tensor):
            return super().plot(val, ax)
        figure, ax = super().plot(list(torch.atleast_1d(val)), ax)
        ax.set_xlabel("Sample")
        return figure, ax


class TopKRate(Rate):
    """A rate whose average, with `top_k` above 1, leaves out the classes that are only predicted."""

    def _present(self, outcomes: Outcomes) -> np.ndarray:
        return super()._present(outcomes) if self.top_k == 1 else outcomes.tp + outcomes.fn > 0


# The constructors that most counting metrics have.


class BinaryCounting(Counting, task="binary"):
    def __init__(
        self,
        threshold: float = 0.5,
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        zero_division: float = 0,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassCounting(Counting, task="multiclass"):
    _needs_negatives = False

    def __init__(
        self,
        num_classes: int | None = None,
        top_k: int = 1,
        average: Average = "macro",
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        zero_division: float = 0,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())

    def _checked(self, name: str, value: Any, arguments: dict[str, Any]) -> Any:
        if name == "num_classes" and value is None and arguments["average"] == "micro" and not self._needs_negatives:
            return None  # hits and misses are enough
        return super()._checked(name, value, arguments)


class MultilabelCounting(Counting, task="multilabel"):
    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        zero_division: float = 0,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class CountingTask(TaskWrapper):
    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: Multidim = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
