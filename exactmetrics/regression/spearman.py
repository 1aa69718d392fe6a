"""Spearman's rank correlation coefficient."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Data, Job, Units
from ..core.state.columns import join, pack
from ..core.terms import moments
from ..kernels import floats
from ..kernels.arrays import host
from ._shared.base import in_columns
from ._shared.correlation import Correlation
from ._shared.masks import MASK
from ._shared.moments import Moments


class SpearmanCorrCoef(Correlation):
    """Pearson's correlation of the values' rankings. Ties share their mean position, and infinities sort as usual.

    It is 0 if either side is constant, and NaN if one holds NaN. Every sample is kept, and `compute` brings
    them all to every process.

    Args:
        num_outputs: as for `PearsonCorrCoef`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SpearmanCorrCoef()([1.0, 10.0, 1000.0], [1.0, 2.0, 3.0])
        tensor(1., dtype=torch.float64)
    """

    higher_is_better = True
    _keeps_integers = True

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"preds": in_columns(preds, self.num_outputs), "target": in_columns(target, self.num_outputs)}

    def update_key(self) -> tuple[Any, ...]:
        return "pairs", self.num_outputs

    def derive(self, job: Job) -> Units:
        """Ranks each output over the whole dataset. The order of the rows plays no part."""
        chunks = list(pack(job.chunks()))
        own = [_valid_pairs(chunks, output) for output in range(self.num_outputs)]
        correlations = []
        for pieces in zip(*job.gather(own), strict=True):
            pairs = [pair for pair in pieces if pair is not None]
            correlations.append(_spearman(*(host(join(side)) for side in zip(*pairs, strict=True))))
        return Units(facts={"correlations": correlations})

    def finish(self, data: Data) -> np.ndarray:
        return np.array(data.facts["correlations"])


def _valid_pairs(chunks: list[Any], output: int) -> list[Any] | None:
    """This process's predictions and targets for one output, flat and on the CPU. None if it has no rows."""
    pairs = []
    for chunk in chunks:
        valid = chunk[MASK][:, output] if MASK in chunk else slice(None)
        pairs.append([chunk[name][:, output][valid].cpu() for name in ("preds", "target")])
    return [join(side) for side in zip(*pairs, strict=True)] or None


def _spearman(preds: np.ndarray, target: np.ndarray) -> float:
    if not len(preds) or np.isnan(preds).any() or np.isnan(target).any():
        return math.nan
    target = target[np.argsort(preds)]
    by_target = np.argsort(target)
    rankings = _mean_positions(np.sort(preds))[by_target], _mean_positions(target[by_target])
    (sums,) = floats.exact(moments(*(torch.from_numpy(each)[:, None] for each in rankings)).total().numpy())
    return Moments(len(preds), *sums).correlation() or 0.0


def _mean_positions(ordered: np.ndarray) -> np.ndarray:
    """The position of each of the sorted values, averaged within ties.

    `rankdata` gets only the ties, already sorted: on all values, its stable sort would triple the time.
    """
    from scipy.stats import rankdata

    repeats = ordered[1:] == ordered[:-1]
    tied = np.flatnonzero(np.append(repeats, False) | np.append(False, repeats))
    positions = np.arange(len(ordered), dtype=np.float64)
    if len(tied):
        values = ordered[tied].astype(np.float64) if ordered.dtype.kind == "f" else ordered[tied]
        positions[tied] += rankdata(values) - np.arange(1, len(tied) + 1)
    return positions
