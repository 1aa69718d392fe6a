"""Precision and recall."""

import numpy as np

from ._shared.base import divide
from ._shared.counting import BinaryCounting, CountingTask, MulticlassCounting, MultilabelCounting, TopKRate


class _Precision(TopKRate):
    higher_is_better = True
    _is_proportion = True

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return divide(tp, tp + fp, undefined)


class BinaryPrecision(_Precision, BinaryCounting):
    """`Precision` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassPrecision(_Precision, MulticlassCounting):
    """`Precision` of scores of shape (N, C, ...) or labels of shape (N, ...)."""


class MultilabelPrecision(_Precision, MultilabelCounting):
    """`Precision` of scores or 0/1 predictions of shape (N, L, ...)."""


class Precision(CountingTask):
    """The share of predicted positives that are right, tp / (tp + fp); `zero_division` if there are none.

    Ties and averages are as in `Accuracy`.

    Examples:
        >>> Precision(task="binary")([0.9, 0.8, 0.3, 0.7], [0, 1, 0, 1])
        tensor(0.6667, dtype=torch.float64)
    """

    variants = (BinaryPrecision, MulticlassPrecision, MultilabelPrecision)


class _Recall(TopKRate):
    higher_is_better = True
    _is_proportion = True

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return divide(tp, tp + fn, undefined)


class BinaryRecall(_Recall, BinaryCounting):
    """`Recall` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassRecall(_Recall, MulticlassCounting):
    """`Recall` of scores of shape (N, C, ...) or labels of shape (N, ...)."""


class MultilabelRecall(_Recall, MultilabelCounting):
    """`Recall` of scores or 0/1 predictions of shape (N, L, ...)."""


class Recall(CountingTask):
    """The share of positives that are found, tp / (tp + fn); `zero_division` if there are none.

    Ties and averages are as in `Accuracy`.

    Examples:
        >>> Recall(task="binary")([0.9, 0.8, 0.3, 0.4], [0, 1, 0, 1])
        tensor(0.5000, dtype=torch.float64)
    """

    variants = (BinaryRecall, MulticlassRecall, MultilabelRecall)
