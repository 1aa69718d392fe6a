"""Spearman's rank correlation coefficient."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Data, Job, Units
from ..core.state.columns import join, on_host, pack, weights
from ..core.terms import moments
from ..core.totals import Totals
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
        chunks = list(pack(job.with_weights().chunks()))
        own = [_valid_pairs(chunks, output, job.weighted) for output in range(self.num_outputs)]
        correlations = []
        for pieces in zip(*job.gather(own), strict=True):
            pairs = [pair for pair in pieces if pair is not None]
            sides = [host(join(side)) for side in zip(*pairs, strict=True)]
            correlations.append(_spearman(*sides))
        return Units(facts={"correlations": correlations})

    def finish(self, data: Data) -> np.ndarray:
        return np.array([data.undefined(0.0) if each is None else each for each in data.facts["correlations"]])


def _valid_pairs(chunks: list[Any], output: int, weighted: bool) -> list[Any] | None:
    """This process's predictions, targets and any weights for one output, flat and on the CPU. None without rows."""
    pairs = []
    for chunk in chunks:
        sides = [chunk[name][:, output].cpu() for name in ("preds", "target")]
        valid = chunk[MASK][:, output].cpu() if MASK in chunk else None
        if weighted:
            sides.append(torch.from_numpy(weights(chunk)).view(-1, *[1] * (sides[0].ndim - 1)).expand_as(sides[0]))
            valid = sides[2] > 0 if valid is None else valid & (sides[2] > 0)
        pairs.append(sides if valid is None else [side[valid] for side in sides])
    return [join(side) for side in zip(*pairs, strict=True)] or None


def _spearman(preds: np.ndarray, target: np.ndarray, weight: np.ndarray | None = None) -> float | None:
    """None if either side is constant."""
    if not len(preds) or np.isnan(preds).any() or np.isnan(target).any():
        return math.nan
    if weight is None:
        target = target[np.argsort(preds)]
        by_target = np.argsort(target)
        rankings = _mean_positions(np.sort(preds))[by_target], _mean_positions(target[by_target])
    else:
        rankings = _weighted_positions(preds, weight), _weighted_positions(target, weight)
    term = moments(*(torch.from_numpy(each)[:, None] for each in rankings))
    total = term.weighted_by(None if weight is None else torch.from_numpy(weight)).total()
    totals = Totals({"moments": term.spec}, {"moments": on_host(total)})
    return Moments(totals.exact_count("moments")[0, 0], *totals.exact("moments")[0]).correlation()


def _weighted_positions(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weight of all lower values, and half that of the equal ones. Whole weights give repeated rows' positions."""
    order = np.lexsort((weight, values))  # so the order of the rows cannot change a sum
    ordered = values[order]
    first = np.append(True, ordered[1:] != ordered[:-1])
    tied = np.add.reduceat(weight[order], np.flatnonzero(first))
    positions = np.empty(len(values))
    positions[order] = (tied.cumsum() - tied / 2)[first.cumsum() - 1]
    return positions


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
