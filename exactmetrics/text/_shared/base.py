"""The bases of the metrics that compare a text with one reference, or with several."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from ...core import ExactMetric, Job, RowKeywords
from ...core.inputs import same_rows
from ...core.rows import has_weight
from ...errors import ShapeError, warn
from ...wrappers._shared.formerly_generated import FormerlyGenerated
from .inputs import as_references, as_rows, as_texts, looks_transposed

_BLOCK_CHARACTERS = 2**16
_LAYOUT = (
    "`target` needs an entry for each prediction: its reference, or a list of its references. If it has a list for "
    "each set of references, as sacrebleu takes them and as a DataLoader collates them, pass list(zip(*target))."
)


def blanked(metric: ExactMetric, rows: RowKeywords, blank: Any, *inputs: list[Any]) -> tuple[list[Any], ...]:
    """The inputs with `blank` in the rows of weight 0, which may hold anything."""
    if not (rows or metric._waiting_rows):
        return inputs
    counts = has_weight(metric, rows, len(inputs[0])).tolist()
    return tuple([row if counted else blank for row, counted in zip(each, counts, strict=True)] for each in inputs)


class TextMetric(FormerlyGenerated):
    """A metric of strings. The work is done on the host, wherever the metric is."""

    is_differentiable = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch.

        Args:
            preds: a string for each sample. A string by itself is one sample.
            target: each sample's reference. BLEU, chrF and ROUGE also take a list of references for each sample.
        """
        preds, target = self._checked(*blanked(self, rows, "", *self._rows(preds, target)))
        accumulate = type(self).accumulate  # ROUGEScore has an argument, and so an attribute, of this name
        accumulate(self, self.contribute(preds, target), preds=preds, target=target, facts=self._facts(), **rows)

    def _rows(self, preds: Any, target: Any) -> tuple[list[Any], list[Any]]:
        """Both inputs with an entry for each sample."""
        preds, target = as_rows(preds, "preds"), as_rows(target, "target")
        same_rows(preds=preds, target=target)
        return preds, target

    def _checked(self, preds: list[Any], target: list[Any]) -> tuple[list[Any], list[Any]]:
        return as_texts(preds, "preds"), as_texts(target, "target")

    def _facts(self) -> dict[str, Any]:
        return {}

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        """A state of the generated class opens whatever the added options are, since some restore its rules."""
        super()._check_owner(name, {**self._owner()[1], **arguments} if "replay" in arguments else arguments)

    def _stock_state(self, name: str, job: Job | None) -> Any:
        """By default the total of that name."""
        return self._deliver(0.0 if job is None else float(job[name]))


class OverlapMetric(TextMetric):
    """Measures what a text shares with its references. A subclass finds a row of numbers for each sample."""

    higher_is_better = True

    def _statistics(self, preds: list[str], target: list[list[str]]) -> np.ndarray:
        """A table with a row for each sample. There may be none."""
        raise NotImplementedError

    def _terms(self, table: Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def contribute(self, preds: Any, target: Any) -> dict[str, Any]:
        target = [[row] if isinstance(row, str) else row for row in target]
        tables = [self._statistics(preds[block], target[block]) for block in _blocks(preds, target)]
        return self._terms(torch.from_numpy(np.concatenate(tables)))

    def _rows(self, preds: Any, target: Any) -> tuple[list[Any], list[Any]]:
        preds, target = as_rows(preds, "preds"), as_rows(target, "target")
        if len(preds) == len(target):
            return preds, target
        if len(preds) == 1 and target and all(isinstance(row, str) for row in target):
            return preds, [target]
        raise ShapeError(f"`preds` has {len(preds)} rows but `target` has {len(target)}. {_LAYOUT}")

    def _checked(self, preds: list[Any], target: list[Any]) -> tuple[list[Any], list[Any]]:
        preds, target = as_texts(preds, "preds"), as_references(target)
        if looks_transposed(preds, target):
            warn(
                f"{self._known_as()}: `target` seems to be transposed, since each prediction is far closer to a column "
                f"of it than to its own row. {_LAYOUT}",
                UserWarning,
            )
        return preds, target


def _blocks(preds: list[str], target: list[list[str]]) -> Iterator[slice]:
    """At least one run of samples. Tokens take many times the memory of their text, so a corpus is split."""
    start = size = 0
    for row, (pred, references) in enumerate(zip(preds, target, strict=True)):
        if size > _BLOCK_CHARACTERS:
            yield slice(start, row)
            start, size = row, 0
        size += len(pred) * len(references) + sum(map(len, references))
    yield slice(start, None)
