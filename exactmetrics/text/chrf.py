"""chrF and chrF++."""

import itertools
import math
import string
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._mirror import mirror
from ..core import Data, Job, Sum
from ..core.options import one_of, positive_number
from ..wrappers._shared.generated_states import Upgraded
from ._shared import ngrams
from ._shared.base import OverlapMetric

_EPSILON = 1e-16
_SENTENCE_SCORES = "sentence_chrf_score"  # a state of TorchMetrics' class
_PUNCTUATION = frozenset(string.punctuation)


class CHRFScore(OverlapMetric):
    """sacrebleu's corpus chrF, from 0 to 1: the F-score of the mean precision and recall of n-grams.

    The default is chrF++, as in TorchMetrics; sacrebleu's default, and most published chrF, has `n_word_order=0`.
    Each sample counts with the reference that gives it the best score, and of equals with the first.

    Args:
        n_char_order: the length of the longest character n-grams.
        n_word_order: the length of the longest word n-grams.
        beta: how many times as much recall weighs as precision.
        lowercase: ignore case.
        whitespace: keep whitespace in the character n-grams.
        return_sentence_level_score: also return each sample's score, in id order.
        eps_smoothing: average the F-scores of all orders, as TorchMetrics does. An order for which a text is too
            short then scores 0, where by default it is left out.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> CHRFScore(n_char_order=2, n_word_order=0)(["cats"], [["dogs", "bats"]])
        tensor(0.7083, dtype=torch.float64)
    """

    def __init__(
        self,
        n_char_order: int = 6,
        n_word_order: int = 2,
        beta: float = 2.0,
        lowercase: bool = False,
        whitespace: bool = False,
        return_sentence_level_score: bool = False,
        *,
        eps_smoothing: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.n_char_order = ngrams.checked_order(n_char_order, "n_char_order")
        self.n_word_order = ngrams.checked_order(n_word_order, "n_word_order", 0)
        self.n_order = float(n_char_order + n_word_order)
        self.beta = positive_number(beta, "beta", or_zero=True)
        self.lowercase, self.whitespace = lowercase, whitespace
        self.return_sentence_level_score = return_sentence_level_score
        self.eps_smoothing = one_of(eps_smoothing, (False, True), "eps_smoothing")
        self._stock_states = (*self._count_names(), *[_SENTENCE_SCORES] * self.lists_samples())

    def _facts(self) -> dict[str, Any]:
        """A state whose sentence scores were stored by the generated class goes on with TorchMetrics' formula."""
        return {"eps_smoothing": self._state.facts.get("eps_smoothing", self.eps_smoothing)}

    def _characters(self, text: str) -> str:
        return text if self.whitespace else "".join(text.split())

    def _statistics(self, preds: list[str], target: list[list[str]]) -> np.ndarray:
        """The n-grams of the prediction, of its best reference and of both, for each order. Shape (N, 3, orders)."""
        if self.lowercase:
            preds, target = [pred.lower() for pred in preds], [[each.lower() for each in row] for row in target]
        levels = [
            ngrams.overlaps(list(map(split, preds)), [list(map(split, row)) for row in target], order)
            for split, order in ((self._characters, self.n_char_order), (_words, self.n_word_order))
            if order
        ]
        counts = np.concatenate(levels, 2)
        counts[:, 0] *= counts[:, 1] > 0  # n-grams that are longer than the reference are not held against a text
        scores, bounds = self._percents(counts), itertools.accumulate(map(len, target), initial=0)
        return counts[[max(range(*rows), key=scores.__getitem__) for rows in itertools.pairwise(bounds)]]

    def _percents(self, counts: np.ndarray | Tensor) -> list[float]:
        eps_smoothing = self._facts()["eps_smoothing"]
        return [_percent(each, self.beta, eps_smoothing) for each in counts.tolist()]

    def _terms(self, table: Tensor) -> dict[str, Any]:
        terms: dict[str, Any] = {"counts": Sum(table.flatten(1), per_column=True)}
        if self.lists_samples():
            terms["scores"] = torch.from_numpy(np.array(self._percents(table)) / 100)
        return terms

    def finish(self, data: Data) -> Any:
        score = _percent(data["counts"].reshape(3, -1).tolist(), self.beta, data.facts["eps_smoothing"]) / 100
        return (score, data.ordered("scores")["scores"]) if self.lists_samples() else score

    def undefined_value(self) -> Any:
        return (math.nan, np.zeros(0)) if self.lists_samples() else math.nan

    def lists_samples(self) -> bool:
        return bool(self.return_sentence_level_score)

    def _count_names(self) -> list[str]:
        """TorchMetrics' name for each column of the counts."""
        levels = {"char": self.n_char_order, "word": self.n_word_order}
        return [
            f"total_{side}_{level}_{n + 1}_grams"
            for side in ("preds", "target", "matching")
            for level, order in levels.items()
            for n in range(order)
        ]

    def _stock_state(self, name: str, job: Job | None) -> Any:
        if name == _SENTENCE_SCORES:
            return [] if job is None else list(self._deliver(job.ordered("scores")["scores"]).reshape(-1, 1))
        return self._deliver(0.0 if job is None else float(job["counts"][self._stock_states.index(name)]))

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        states = [kept[name] for name in self._count_names()]
        terms: dict[str, Any] = {"counts": Sum(torch.cat(states, 1).long(), per_column=True)}
        if self.lists_samples():
            terms["scores"] = torch.cat([score for row in kept[_SENTENCE_SCORES] for score in row]).double()
        return terms, {"eps_smoothing": self.eps_smoothing or self.lists_samples()}


def _words(text: str) -> list[str]:
    """One punctuation mark is split from the end of each word, or else from its start."""
    words = []
    for word in text.split():
        cut = -1 if word[-1] in _PUNCTUATION else 1 if word[0] in _PUNCTUATION else 0
        words += [word[:cut], word[cut:]] if cut and len(word) > 1 else [word]
    return words


def _percent(counts: list[list[float]], beta: float, eps_smoothing: bool) -> float:
    """The score from 0 to 100. It is rounded as in sacrebleu, so that near ties go to the same reference."""
    orders = [each for each in zip(*counts, strict=True) if eps_smoothing or (each[0] and each[1])]
    precisions = recalls = scores = 0.0
    for pred, reference, matched in orders:
        precision, recall = matched / pred if pred else _EPSILON, matched / reference if reference else _EPSILON
        precisions, recalls = precisions + precision, recalls + recall
        if eps_smoothing:
            scores += _f_score(precision, recall, beta, _EPSILON)
    if eps_smoothing:
        return 100 * scores / len(orders)
    return 100 * _f_score(precisions / len(orders), recalls / len(orders), beta, 0.0) if orders else 0.0


def _f_score(precision: float, recall: float, beta: float, undefined: float) -> float:
    denominator = beta**2 * precision + recall
    return (1 + beta**2) * precision * recall / denominator if denominator else undefined


mirror(globals())
