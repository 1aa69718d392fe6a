"""Hamming distance."""

import numpy as np

from ._shared.counting import BinaryCounting, CountingTask, MulticlassCounting, MultilabelCounting, Rate
from .accuracy import accuracy


class _HammingDistance(Rate):
    higher_is_better = False
    _is_proportion, _obeys_zero_division = True, False

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return 1 - accuracy(self.task, tp, fp, tn, fn, undefined)


class BinaryHammingDistance(_HammingDistance, BinaryCounting):
    """`HammingDistance` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassHammingDistance(_HammingDistance, MulticlassCounting):
    """`HammingDistance` of scores of shape (N, C, ...) or labels of shape (N, ...)."""


class MultilabelHammingDistance(_HammingDistance, MultilabelCounting):
    """`HammingDistance` of scores or 0/1 predictions of shape (N, L, ...)."""


class HammingDistance(CountingTask):
    """The share of wrong decisions: for each class, 1 minus its `Accuracy`, with the same rules for ties.

    Examples:
        >>> HammingDistance(task="multilabel", num_labels=2)([[1, 0], [1, 1]], [[1, 0], [0, 1]])
        tensor(0.2500, dtype=torch.float64)
    """

    variants = (BinaryHammingDistance, MulticlassHammingDistance, MultilabelHammingDistance)
