"""The negative predictive value."""

import numpy as np

from ._shared.base import divide
from ._shared.counting import BinaryCounting, CountingTask, MulticlassCounting, MultilabelCounting, TopKRate


class _NegativePredictiveValue(TopKRate):
    _strict = True
    _needs_negatives, _obeys_zero_division = True, False

    @property
    def _is_proportion(self) -> bool:  # type: ignore[override]
        return self.task == "binary"  # with more classes, a sample is a negative several times

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        return divide(tn, tn + fn, undefined)


class BinaryNegativePredictiveValue(_NegativePredictiveValue, BinaryCounting):
    """`NegativePredictiveValue` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""


class MulticlassNegativePredictiveValue(_NegativePredictiveValue, MulticlassCounting):
    """`NegativePredictiveValue` of scores of shape (N, C, ...) or labels of shape (N, ...)."""


class MultilabelNegativePredictiveValue(_NegativePredictiveValue, MultilabelCounting):
    """`NegativePredictiveValue` of scores or 0/1 predictions of shape (N, L, ...)."""


class NegativePredictiveValue(CountingTask):
    """The share of negative predictions that are right, tn / (tn + fn); 0 if there are none.

    Ties and averages are as in `Accuracy`.

    Examples:
        >>> NegativePredictiveValue(task="binary")([0.9, 0.8, 0.3, 0.2], [0, 1, 0, 1])
        tensor(0.5000, dtype=torch.float64)
    """

    variants = (BinaryNegativePredictiveValue, MulticlassNegativePredictiveValue, MultilabelNegativePredictiveValue)
