"""Spearman's rank correlation coefficient."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Data
from ..core.terms import moments
from ..kernels import floats
from ..kernels.arrays import host
from ._shared.base import in_columns
from ._shared.correlation import Correlation
from ._shared.moments import Moments


class SpearmanCorrCoef(Correlation):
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

    def update_key(self) -> tuple[Any, ...]:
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
