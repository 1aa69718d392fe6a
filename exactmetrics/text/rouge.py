"""ROUGE, for summaries."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._mirror import mirror
from ..core import Data, Job, Sum
from ..core.inputs import brief
from ..core.options import one_of
from ..errors import InputError, warn
from ..wrappers._shared.generated_states import Upgraded
from ._shared import ngrams, subsequences
from ._shared.base import OverlapMetric
from ._shared.inputs import as_list

Splitter = Callable[[str], Sequence[str]]

_KEYS = (*(f"rouge{n}" for n in range(1, 10)), "rougeL", "rougeLsum")
_SCORES = ("fmeasure", "precision", "recall")
_DROPPED = re.compile("[^a-z0-9]+")


class ROUGEScore(OverlapMetric):
    """The means over the samples of rouge-score's values, with keys such as `"rouge1_fmeasure"`.

    Each of `rouge_keys` has an F-measure, a precision and a recall. They are 0 if either text is empty.

    Args:
        use_stemmer: reduce words of more than three letters to their Porter stems. It needs the `stemmer` extra.
        normalizer: rewrites a text before it is split. The default makes it lowercase, and replaces all but a to z and
            0 to 9 by spaces; for other alphabets, pass one such as `str.lower`.
        tokenizer: splits the normalised text into words; by default at whitespace.
        accumulate: of several references, each key takes the first with the best F-measure, or the mean of all.
        rouge_keys: any of `"rouge1"` to `"rouge9"`, `"rougeL"` and `"rougeLsum"`.
        sentence_splitter: splits a text into sentences, for `"rougeLsum"`; by default at newlines, as in rouge-score.
            TorchMetrics uses `nltk.sent_tokenize`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> ROUGEScore(rouge_keys="rougeL")(["The cat sat."], ["The cat sat down."])["rougeL_recall"]
        tensor(0.7500, dtype=torch.float64)
    """

    def __init__(
        self,
        use_stemmer: bool = False,
        normalizer: Callable[[str], str] | None = None,
        tokenizer: Splitter | None = None,
        accumulate: Literal["avg", "best"] = "best",
        rouge_keys: str | Sequence[str] = ("rouge1", "rouge2", "rougeL", "rougeLsum"),
        *,
        sentence_splitter: Splitter | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.use_stemmer, self.stemmer = use_stemmer, _porter_stemmer() if use_stemmer else None
        self.normalizer, self.tokenizer = _function(normalizer, "normalizer"), _function(tokenizer, "tokenizer")
        self.sentence_splitter = _function(sentence_splitter, "sentence_splitter")
        self.accumulate: Any = one_of(accumulate, ("avg", "best"), "accumulate")
        self.rouge_keys = tuple(one_of(key, _KEYS, "rouge_keys") for key in as_list(rouge_keys) or [rouge_keys])
        self.rouge_keys_values = [int(key[5:]) if key[5:].isdigit() else key[5:] for key in self.rouge_keys]
        self._stock_states = tuple(self._names)
        self._keep_samples = True  # TorchMetrics' states are lists of each sample's scores

    @property
    def _names(self) -> list[str]:
        return [f"{key}_{score}" for key in self.rouge_keys for score in _SCORES]

    def _words(self, text: str) -> list[str]:
        text = _DROPPED.sub(" ", text.lower()) if self.normalizer is None else self.normalizer(text)
        words = text.split() if self.tokenizer is None else _pieces(self.tokenizer, text, "tokenizer")
        return words if self.stemmer is None else [_stem(self.stemmer, word) for word in words]

    def _sentences(self, text: str) -> list[list[str]]:
        split = self.sentence_splitter
        lines = text.split("\n") if split is None else _pieces(split, text, "sentence_splitter")
        return [words for line in lines if line and (words := self._words(line))]

    def _statistics(self, preds: list[str], target: list[list[str]]) -> np.ndarray:
        """Each sample's scores, with shape (N, keys, 3)."""
        if self.normalizer is None:
            _warn_of_other_alphabets(itertools.chain.from_iterable(target))
        predicted, wanted, hits = self._counts(preds, target).transpose(2, 0, 1)
        precision, recall = hits / np.maximum(predicted, 1), hits / np.maximum(wanted, 1)
        fmeasure = 2 * precision * recall / np.where(hits, precision + recall, 1)
        scores = np.stack([fmeasure, precision, recall], 2)
        if len(scores) == len(preds):
            return scores
        bounds = itertools.pairwise(itertools.accumulate(map(len, target), initial=0))
        return np.stack([self._combined(scores[start:end]) for start, end in bounds])

    def _counts(self, preds: list[str], target: list[list[str]]) -> np.ndarray:
        """For each reference and key: the size of the prediction, that of the reference, and what they share."""
        words = list(map(self._words, preds)), [list(map(self._words, row)) for row in target]
        orders = {f"rouge{n}": n for n in self.rouge_keys_values if isinstance(n, int)}
        overlaps = ngrams.overlaps(*words, max(orders.values(), default=0))
        counts: dict[str, Any] = {key: overlaps[:, :, order - 1] for key, order in orders.items()}
        if "rougeL" in self.rouge_keys:
            counts["rougeL"] = [
                (len(pred), len(reference), subsequences.common_length(pred, reference))
                for pred, references in zip(*words, strict=True)
                for reference in references
            ]
        if "rougeLsum" in self.rouge_keys:
            counts["rougeLsum"] = [
                (sum(map(len, pred)), sum(map(len, reference)), subsequences.summary_hits(pred, reference))
                for pred, references in zip(map(self._sentences, preds), target, strict=True)
                for reference in map(self._sentences, references)
            ]
        return np.stack([np.reshape(counts[key], (-1, 3)) for key in self.rouge_keys], 1)

    def _combined(self, scores: np.ndarray) -> np.ndarray:
        """One sample's scores, from those against each of its references."""
        if self.accumulate == "avg":
            return functools.reduce(np.add, scores) / len(scores)
        return scores[scores[:, :, 0].argmax(0), np.arange(scores.shape[1])]

    def _terms(self, table: Tensor) -> dict[str, Any]:
        return {"scores": Sum(table.flatten(1), per_column=True)}

    def finish(self, data: Data) -> dict[str, Tensor]:
        return dict(zip(self._names, data.mean("scores"), strict=True))

    def undefined_value(self) -> dict[str, float]:
        return dict.fromkeys(self._names, math.nan)

    def _stock_state(self, name: str, job: Job | None) -> list[Tensor]:
        if job is None:
            return []
        (scores,) = job.with_weights().ordered("scores.values").values()
        return list(self._deliver(torch.as_tensor(scores)[:, self._names.index(name)]).reshape(-1))

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        table = np.array([[float(row[0]) for row in kept[name]] for name in self._names])
        return self._terms(torch.from_numpy(table.T.copy())), {}


def _function(value: Any, name: str) -> Any:
    if value is not None and not callable(value):
        raise InputError(f"`{name}` must be a function that takes a string, got {brief(value)}.")
    return value


def _pieces(split: Splitter, text: str, name: str) -> list[str]:
    """What a user's function splits the text into, without empty strings."""
    pieces = as_list(result := split(text))
    if pieces is None or not all(isinstance(piece, str) for piece in pieces):
        raise InputError(f"`{name}` must return a list of strings, got {brief(result)}.")
    return [piece for piece in pieces if piece]


def _porter_stemmer() -> Any:
    try:
        from nltk.stem.porter import PorterStemmer
    except ImportError as error:
        raise ModuleNotFoundError("use_stemmer=True needs nltk. Install it, or the `stemmer` extra.") from error
    return PorterStemmer()


@functools.lru_cache(maxsize=2**16)
def _stem(stemmer: Any, word: str) -> str:
    return stemmer.stem(word) if len(word) > 3 else word


def _warn_of_other_alphabets(texts: Iterable[str]) -> None:
    for text in itertools.filterfalse(str.isascii, texts):
        letters = "".join(filter(str.isalpha, text))
        if 2 * len(letters.encode("ascii", "ignore")) < len(letters):
            warn(
                "ROUGEScore drops all letters but a to z, as rouge-score does, and a reference consists mostly of "
                "others. Pass normalizer=str.lower, and for a script without spaces also a `tokenizer`, such as list.",
                UserWarning,
            )
            return


mirror(globals())
