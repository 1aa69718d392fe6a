"""Counts of true and false positives and negatives."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Data
from ._shared.base import divide
from ._shared.counting import BinaryCounting, Counting, CountingTask, MulticlassCounting, MultilabelCounting, Outcomes


class _StatScores(Counting):
    _needs_negatives = True

    def finish(self, data: Data) -> np.ndarray:
        return self._from_outcomes(data, self._value)

    def _value(self, outcomes: Outcomes) -> np.ndarray:
        support = outcomes.tp + outcomes.fn
        table = np.stack([*outcomes, support], -1)
        if self.task == "binary":
            return table.squeeze()
        if self.average == "micro":
            return table.sum(-2)
        if self.average == "macro":
            return table[..., self._not_ignored(), :].mean(-2)
        if self.average == "weighted":
            # As in TorchMetrics, multilabel weights add up to 1 over all samples, even when samplewise.
            total = support.sum(-1, keepdims=True) if self.task == "multiclass" else support.sum()
            if table.dtype.kind == "f":  # the products of tiny weights would underflow
                return (table * divide(support, total, np.nan)[..., None]).sum(-2)
            return divide((table * support[..., None].astype(np.float64)).sum(-2), total, np.nan)
        return table

    def undefined_value(self) -> Any:
        return np.full((*super().undefined_value().shape, 5), np.nan)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draws the five counts of a result, by default the last, or of a list of results, each as a line."""
        val = self._to_plot() if val is None else val
        table = (val if isinstance(val, Tensor) else torch.stack(list(val))).reshape(-1, 5)
        figure, ax = super().plot(dict(zip((*Outcomes._fields, "support"), table.T, strict=True)), ax)
        if isinstance(val, Tensor) and len(table) > 1:
            ax.set_xlabel("Sample" if self.multidim_average == "samplewise" else self.plot_legend_name)
        return figure, ax


class BinaryStatScores(_StatScores, BinaryCounting):
    """`StatScores` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassStatScores(_StatScores, MulticlassCounting):
    """`StatScores` of scores of shape (N, C, ...) or labels of shape (N, ...)."""


class MultilabelStatScores(_StatScores, MultilabelCounting):
    """`StatScores` of scores or 0/1 predictions of shape (N, L, ...)."""


class StatScores(CountingTask):
    """The counts `[tp, fp, tn, fn, support]` along a last axis: int64, or float64 for a macro or weighted mean.

    Ties are as in `Accuracy`. A macro mean takes in every class but `ignore_index`.

    Examples:
        >>> StatScores(task="binary")([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        tensor([2, 1, 2, 0, 2])
    """

    variants = (BinaryStatScores, MulticlassStatScores, MultilabelStatScores)
