"""The F1 score of tagged spans, such as named entities."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from typing_extensions import Unpack

from ..core import Data, ExactMetric, RowKeywords, Sum
from ..core.inputs import brief, same_rows
from ..core.options import one_of
from ..errors import InputError, LabelError, ShapeError
from ._shared.base import blanked
from ._shared.inputs import as_list

Span = tuple[str, int, int]  # its type, and the positions of its first and last tags

_TAG = re.compile(r"O|[BIES](-.+)?")
_STRICT_ENDS = {"IOB2": ("BB", "BI"), "IOBES": ("SS", "BE")}  # the prefixes of a whole span's first and last tags
_SIDES = ("preds", "target", "correct")


class SpanF1Score(ExactMetric):
    """The F1 score of spans in sequences of IOB or IOBES tags. A span is correct if its type and both its ends are.

    By default it is conlleval's and seqeval's micro F1: a tag `I-X` or `E-X` that continues no span of type X begins
    one. A ratio of 0 to 0 is 0.

    Args:
        average: `"micro"` pools all spans. `"macro"` is the mean over the types that occur in `preds` or `target`,
            `"weighted"` weighs them by their spans in `target`, and `"none"` gives a value for each of `entity_types`.
        entity_types: all types, such as `["PER", "LOC"]`. Every `average` but `"micro"` needs them.
        strict: count only spans that are well formed in this scheme, as seqeval's `mode="strict"` does.
        return_precision_recall: return a dict of `"precision"`, `"recall"` and `"f1"`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SpanF1Score()([["B-PER", "O", "O", "B-LOC"]], [["B-PER", "I-PER", "O", "B-LOC"]])
        tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        *,
        average: Literal["micro", "macro", "weighted", "none"] | None = "micro",
        entity_types: Sequence[str] | None = None,
        strict: Literal["IOB2", "IOBES"] | None = None,
        return_precision_recall: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.average = one_of(average, ("micro", "macro", "weighted", "none", None), "average")
        self.entity_types = None if entity_types is None and average == "micro" else _checked_types(entity_types)
        self.strict = one_of(strict, (None, *_STRICT_ENDS), "strict")
        self.return_precision_recall = one_of(return_precision_recall, (False, True), "return_precision_recall")

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch of sentences.

        Args:
            preds: for each sentence a list of tags, such as `["B-PER", "I-PER", "O"]`.
            target: the true tags, as many for each sentence.
        """
        preds, target = _listed(preds, "preds"), _listed(target, "target")
        same_rows(preds=preds, target=target)
        preds, target = blanked(self, rows, [], preds, target)
        preds, target = [_listed(row, "preds") for row in preds], [_listed(row, "target") for row in target]
        self.accumulate(self.contribute(preds, target), preds=preds, target=target, **rows)

    def contribute(self, preds: Any, target: Any) -> dict[str, Sum]:
        columns = {name: column for column, name in enumerate(self.entity_types or ())}
        counts = np.zeros((len(_SIDES), len(preds), len(columns) or 1), np.int64)
        for row, (predicted, true) in enumerate(zip(preds, target, strict=True)):
            if len(predicted) != len(true):
                raise ShapeError(
                    f"Sentence {row} of this batch has {len(predicted)} tags in `preds` but {len(true)} in `target`. "
                    "Drop padding and the later pieces of a word from both."
                )
            found, wanted = self._spans(predicted, "preds"), self._spans(true, "target")
            for side, spans in enumerate((found, wanted, found & wanted)):
                for kind, _, _ in spans:
                    if columns and kind not in columns:
                        raise LabelError(
                            f"`{_SIDES[side]}` has a span of type {kind!r}, which is not among the `entity_types`, "
                            f"{brief(self.entity_types)}. List every type there, without prefixes such as 'B-'."
                        )
                    counts[side, row, columns.get(kind, 0)] += 1
        return {name: Sum(each, per_column=True) for name, each in zip(_SIDES, torch.from_numpy(counts), strict=True)}

    def _spans(self, tags: list[Any], name: str) -> set[Span]:
        spans: list[Span] = []
        unfinished = None  # the type of the span that the next tag may continue
        for place, tag in enumerate(tags):
            if not isinstance(tag, str) or (parts := _parts(tag)) is None:
                raise LabelError(
                    f"`{name}` must hold tags such as 'O', 'B-PER' or 'I-PER', with the prefix B, I, E or S, got "
                    f"{brief(tag)}. Map label ids to their names, and drop padding."
                )
            prefix, kind = parts
            if prefix in "IE" and kind == unfinished:
                spans[-1] = kind, spans[-1][1], place
            elif prefix != "O":
                spans.append((kind, place, place))
            unfinished = kind if prefix in "BI" else None
        if self.strict is None:
            return set(spans)
        if self.strict == "IOB2" and (foreign := [tag for tag in tags if tag[0] in "ES"]):
            raise LabelError(f"`{name}` holds {foreign[0]!r}, which is no tag of IOB2. Pass strict='IOBES'.")
        return {span for span in spans if tags[span[1]][0] + tags[span[2]][0] in _STRICT_ENDS[self.strict]}

    def update_key(self) -> tuple[Any, ...]:
        return "spans", self.entity_types, self.strict

    def finish(self, data: Data) -> Any:
        found, wanted, correct = (data[name].tolist() for name in _SIDES)
        if self.average == "micro":
            found, wanted, correct = ([math.fsum(each)] for each in (found, wanted, correct))
        sizes = [(a + b) / 2 for a, b in zip(found, wanted, strict=True)]
        weights = wanted if self.average == "weighted" else [float(size > 0) for size in sizes]

        def averaged(totals: list[float]) -> Any:
            if self.average in ("macro", "weighted"):
                terms = (w * hits / total for w, hits, total in zip(weights, correct, totals, strict=True) if total)
                return math.fsum(terms) / math.fsum(weights) if any(weights) else data.undefined(0.0)
            return np.array([a / b if b else data.undefined(0.0) for a, b in zip(correct, totals, strict=True)])

        return self._result(averaged(found), averaged(wanted), averaged(sizes))

    def undefined_value(self) -> Any:
        size = len(self.entity_types or ()) if self.average in ("none", None) else 1
        return self._result(*np.full((3, size), math.nan))

    def _result(self, precision: Any, recall: Any, f1: Any) -> Any:
        return {"precision": precision, "recall": recall, "f1": f1} if self.return_precision_recall else f1


@functools.lru_cache(maxsize=4096)
def _parts(tag: str) -> tuple[str, str] | None:
    """The prefix and the type; None if this is no tag."""
    return (tag[0], tag[2:]) if _TAG.fullmatch(tag) else None


def _listed(value: Any, name: str) -> list[Any]:
    if (entries := as_list(value)) is None:
        raise InputError(
            f"`{name}` must be a list with a list of tags for each sentence, as in [['B-PER', 'O']], but has "
            f"{brief(value)} in place of a list. Put even a single sentence in a list, and map label ids to names."
        )
    return entries


def _checked_types(entity_types: Any) -> list[str]:
    types = as_list(entity_types)
    if not types or not all(isinstance(each, str) for each in types) or len(set(types)) < len(types):
        raise InputError(
            f"`entity_types` must list each type once, as in ['PER', 'LOC'], got {brief(entity_types)}. Every "
            "`average` but 'micro' needs them."
        )
    return [str(each) for each in types]
