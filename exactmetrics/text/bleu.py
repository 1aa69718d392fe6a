"""BLEU, on words that are separated by whitespace."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._mirror import mirror
from ..core import Data, Job, Sum
from ..core.options import one_of, positive_number
from ..core.terms import Term
from ..errors import InputError
from ..kernels.arrays import host
from ..wrappers._shared.generated_states import Upgraded
from ._shared import ngrams
from ._shared.base import OverlapMetric

SmoothMethod = Literal["none", "exp", "floor", "add-k"]

_SMOOTH_VALUES = {"floor": 0.1, "add-k": 1.0}


class BLEUScore(OverlapMetric):
    """Corpus BLEU from 0 to 1: the geometric mean of the n-gram precisions, times the brevity penalty.

    Texts are split at whitespace; for figures that compare with published ones, use `SacreBLEUScore`. The penalty takes
    the reference that is nearest in length, and of two the shorter. `per_sample` gives sentence BLEU, for which
    `effective_order` is always on.

    Args:
        n_gram: the length of the longest n-grams.
        smooth: add 1 to the matches and totals of all n-grams but single words. Short for `smooth_method="add-k"`.
        weights: the exponent of each precision; by default `1 / n_gram`.
        smooth_method: one of sacrebleu's methods; by default `"none"`.
        smooth_value: the k of `"add-k"` (1), or the matches that `"floor"` gives an order without any (0.1).
        effective_order: leave out the orders of which the predictions are too short to have an n-gram.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> BLEUScore(n_gram=2)(["the cat sat down"], [["the cat lay down", "a cat lay down"]])
        tensor(0.5000, dtype=torch.float64)
    """

    _default_smoothing = "none"
    _stock_states = ("preds_len", "target_len", "numerator", "denominator")

    def __init__(
        self,
        n_gram: int = 4,
        smooth: bool = False,
        weights: Sequence[float] | None = None,
        *,
        smooth_method: SmoothMethod | None = None,
        smooth_value: float | None = None,
        effective_order: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.n_gram = ngrams.checked_order(n_gram, "n_gram")
        self.weights = [1 / n_gram] * n_gram if weights is None else _checked_weights(weights, n_gram)
        if isinstance(smooth, str) or (smooth and smooth_method is not None):
            raise InputError("Pass either smooth=True, or the name of a method as `smooth_method`.")
        self.smooth = smooth
        self.smooth_method = one_of(smooth_method, (None, "none", "exp", "floor", "add-k"), "smooth_method")
        if smooth_value is not None and self._smoothing not in _SMOOTH_VALUES:
            raise InputError(f'`smooth_value` is for the methods "floor" and "add-k", not for {self._smoothing!r}.')
        self.smooth_value = None if smooth_value is None else positive_number(smooth_value, "smooth_value", True)
        self.effective_order = one_of(effective_order, (False, True), "effective_order")

    @property
    def _smoothing(self) -> str:
        return self.smooth_method or ("add-k" if self.smooth else self._default_smoothing)

    @property
    def _names(self) -> list[str]:
        """Of the terms, which are the columns of `_statistics`."""
        return ["preds_len", "target_len", *self._by_order("numerator"), *self._by_order("denominator")]

    def _by_order(self, name: str) -> list[str]:
        return [f"{name} {n + 1}" for n in range(self.n_gram)]

    def _words(self, text: str) -> Sequence[str]:
        return text.split()

    def _statistics(self, preds: list[str], target: list[list[str]]) -> np.ndarray:
        groups = [list(map(self._words, (pred, *references))) for pred, references in zip(preds, target, strict=True)]
        nearest = np.array([_nearest_length(*map(len, group)) for group in groups], np.int64)
        totals = ngrams.totals([group[0] for group in groups], self.n_gram)
        return np.column_stack([totals[:, 0], nearest, ngrams.matches(groups, self.n_gram), totals])

    def _terms(self, table: Tensor) -> dict[str, Any]:
        return dict(zip(self._names, map(Sum, table.unbind(1)), strict=True))

    def finish(self, data: Data) -> float:
        return self._score([data[name].item() for name in self._names], self.effective_order)

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        table = np.column_stack([host(terms[name].elements) for name in self._names])
        return np.array([self._score(row, effective_order=True) for row in table.tolist()])

    def _score(self, counts: list[float], effective_order: bool) -> float:
        preds_len, target_len, *counts = counts
        if not counts[0]:  # no word matches
            return 0.0
        precisions = self._precisions(counts[: self.n_gram], counts[self.n_gram :])
        if not effective_order:
            precisions += [0.0] * (self.n_gram - len(precisions))
        weighed = [(weight, precision) for weight, precision in zip(self.weights, precisions, strict=False) if weight]
        if not weighed or not all(precision for _, precision in weighed):
            return 0.0
        scale = math.fsum(self.weights) / math.fsum(weight for weight, _ in weighed)
        log_mean = scale * math.fsum(weight * math.log(precision) for weight, precision in weighed)
        return math.exp(min(0, 1 - target_len / preds_len) + log_mean)

    def _precisions(self, matches: list[float], totals: list[float]) -> list[float]:
        """Smoothed, and up to the longest n-grams that there are."""
        method, precisions, halved = self._smoothing, list[float](), 1.0
        value = _SMOOTH_VALUES.get(method, 0.0) if self.smooth_value is None else self.smooth_value
        for matched, total in zip(matches, totals, strict=True):
            if method == "add-k" and precisions:
                matched, total = matched + value, total + value
            if not total:
                break
            if not matched:
                halved /= 2
                matched = {"exp": halved, "floor": value}.get(method, 0.0)
            precisions.append(matched / total)
        return precisions

    def _stock_state(self, name: str, job: Job | None) -> Any:
        if name.endswith("_len"):
            return super()._stock_state(name, job)
        return torch.stack([OverlapMetric._stock_state(self, each, job) for each in self._by_order(name)])

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        return self._terms(torch.cat([kept[name] for name in self._stock_states], 1).long()), {}


def _nearest_length(pred: int, *references: int) -> int:
    return min((abs(length - pred), length) for length in references)[1]


def _checked_weights(weights: Sequence[float], n_gram: int) -> list[float]:
    values = np.atleast_1d(np.asarray(weights.tolist() if isinstance(weights, Tensor) else weights)).tolist()
    checked = [positive_number(weight, "weights", or_zero=True) for weight in values]
    if len(checked) != n_gram or not any(checked):
        raise InputError(f"`weights` must hold `n_gram` = {n_gram} numbers, not all of them 0, got {weights!r}.")
    return checked


mirror(globals())
