"""Correlations of values and of ranks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Data, floats
from ..core.columns import host
from ..core.inputs import whole_number
from ..core.terms import moments
from ..errors import warn
from .base import Regression, in_columns
from .moments import MomentMetric, Moments


class _Correlation(Regression):
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0

    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_outputs = whole_number(num_outputs, "num_outputs")

    def _undefined(self) -> np.ndarray:
        return np.full(self.num_outputs, math.nan)


class PearsonCorrCoef(_Correlation, MomentMetric):
    """Cov(preds, target) / sqrt(Var(preds) Var(target)). If either is constant, it is NaN, with a warning.

    Args:
        num_outputs: the number of columns of inputs of shape (N, num_outputs); each gets its own value.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> PearsonCorrCoef()([1e9 + 1, 1e9 + 2, 1e9 + 3], [1.0, 3.0, 2.0])
        tensor(0.5000, dtype=torch.float64)
    """

    def _facts(self, preds: Tensor) -> dict[str, Any]:
        in_columns(preds, self.num_outputs)
        return super()._facts(preds)

    def finish(self, data: Data) -> np.ndarray:
        values = [output.correlation() for output in self._moments(data)]
        if None in values and not data.is_batch:
            warn(
                "The variance of predictions or target is zero, so their Pearson correlation is NaN. "
                "Look for a model that has collapsed to a constant.",
                UserWarning,
            )
        return np.array([math.nan if value is None else value for value in values])


class SpearmanCorrCoef(_Correlation):
    """Pearson's correlation of the ranks. Tied values share their mean rank, and infinite ones rank as usual.

    It is 0 if either side is constant, and NaN if one holds NaN. Every sample is kept, and `compute` brings
    them all to every rank.

    Args:
        num_outputs: as for `PearsonCorrCoef`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SpearmanCorrCoef()([1.0, 10.0, 1000.0], [1.0, 2.0, 3.0])
        tensor(1., dtype=torch.float64)
    """

    higher_is_better = True

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"preds": in_columns(preds, self.num_outputs), "target": in_columns(target, self.num_outputs)}

    def _statistics(self) -> tuple[Any, ...]:
        return "pairs", self.num_outputs

    def finish(self, data: Data) -> np.ndarray:
        preds, target = (host(column).T for column in data.ordered("preds", "target").values())
        return np.array([_spearman(*pair) for pair in zip(preds, target, strict=True)])


def _spearman(preds: np.ndarray, target: np.ndarray) -> float:
    if np.isnan(preds).any() or np.isnan(target).any():
        return math.nan
    (sums,) = floats.exact(moments(_ranks(preds), _ranks(target)).total().numpy())
    return Moments(len(preds), *sums).correlation() or 0.0


def _ranks(values: np.ndarray) -> Tensor:
    """A column of mean ranks, counted from 0."""
    order = np.argsort(values)
    ordered = values[order]
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    ranks = np.empty(len(values))
    ranks[order] = np.repeat((edges[:-1] + edges[1:] - 1) / 2, np.diff(edges))
    return torch.from_numpy(ranks)[:, None]
