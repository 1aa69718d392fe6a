"""Specificity."""

import numpy as np

from ._shared.base import divide
from ._shared.counting import BinaryCounting, CountingTask, MulticlassCounting, MultilabelCounting, Rate


class _Specificity(Rate):
    _needs_negatives, _obeys_zero_division = True, False

    @property
    def _is_proportion(self) -> bool:  # type: ignore[override]
        return self.task == "binary"  # with more classes, a sample is a negative several times

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return divide(tn, tn + fp, undefined)


class BinarySpecificity(_Specificity, BinaryCounting):
    """`Specificity` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassSpecificity(_Specificity, MulticlassCounting):
    """`Specificity` of scores of shape (N, C, ...) or labels of shape (N, ...)."""


class MultilabelSpecificity(_Specificity, MultilabelCounting):
    """`Specificity` of scores or 0/1 predictions of shape (N, L, ...)."""


class Specificity(CountingTask):
    """The share of negatives that are rejected, tn / (tn + fp); 0 if there are none.

    Ties and averages are as in `Accuracy`.

    Examples:
        >>> Specificity(task="binary")([0.9, 0.8, 0.3, 0.7], [0, 1, 0, 1])
        tensor(0.5000, dtype=torch.float64)
    """

    variants = (BinarySpecificity, MulticlassSpecificity, MultilabelSpecificity)
