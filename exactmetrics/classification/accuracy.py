"""Accuracy."""

import numpy as np

from ._shared.base import divide
from ._shared.counting import BinaryCounting, CountingTask, MulticlassCounting, MultilabelCounting, TopKRate


def accuracy(task: str, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
    return divide(tp, tp + fn, undefined) if task == "multiclass" else divide(tp + tn, tp + fp + tn + fn, undefined)


class _Accuracy(TopKRate):
    higher_is_better = True
    _is_proportion, _obeys_zero_division = True, False

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return accuracy(self.task, tp, fp, tn, fn, undefined)


class BinaryAccuracy(_Accuracy, BinaryCounting):
    """`Accuracy` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassAccuracy(_Accuracy, MulticlassCounting):
    """`Accuracy` of scores (N, C, ...) or labels (N, ...). Its default average is the mean recall."""


class MultilabelAccuracy(_Accuracy, MultilabelCounting):
    """`Accuracy` of each label's decisions, from scores or 0/1 predictions of shape (N, L, ...)."""


class Accuracy(CountingTask):
    """The share of right decisions, (tp + tn) / all; for one class of a multiclass task, tp / (tp + fn).

    A score must exceed `threshold` to be a positive. Of equal class scores the lowest class wins, for `top_k`
    too. A class without samples has 0. A multiclass average leaves out the class `ignore_index`, and
    classes that are neither a target nor predicted.

    Examples:
        >>> metric = Accuracy(task="multiclass", num_classes=3)
        >>> metric([0, 2, 1, 1], [0, 1, 1, 1])
        tensor(0.7500, dtype=torch.float64)
    """

    variants = (BinaryAccuracy, MulticlassAccuracy, MultilabelAccuracy)
