"""The Fréchet distance between the real and the generated rows of a `FeatureTable`, in float64.

Each covariance is written as F'F. The trace of sqrt(C1 C2) is then the sum of the singular values of F1 F2'. Unlike a
matrix square root, that stays accurate where a covariance is singular, as it is with fewer images than features.

Every sum has one order on any split. The rows are sorted by a hash of their values and cut into a few *lanes*. One rank
adds up a lane, block by block, and rank 0 adds up the lanes.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from ...kernels.dispatch import can_read
from ...kernels.threads import each_on_one_thread
from .feature_table import MOST_WORKERS, FeatureTable
from .fixed_tiles import spans

_BLOCK, _SHORTEST_LANE = 512, 4096  # rows
_EPSILON = torch.finfo(torch.float64).eps
_TOLERANCE = 1e-11  # relative, of the sum of the singular values


class _Gaussian(NamedTuple):
    origin: Tensor  # one of the rows, which is taken off all, so that a mean far from 0 cancels no digit
    mean: Tensor  # from the origin
    factor: Tensor  # F
    variance: float  # the trace of the covariance


def frechet_distance(table: FeatureTable) -> float | None:
    """Collective. The distance on rank 0, and None on the others."""
    hashes = table.hashes()
    sets = [each[np.argsort(hashes[each])] for each in map(table.positions, (True, False))]
    real, generated = (_fitted(table, positions) for positions in sets)
    with table.peers.uneven_work():
        if real is None or generated is None:
            return None
        offset = math.fsum(((real.origin - generated.origin) + (real.mean - generated.mean)).square().tolist())
        if not math.isfinite(total := offset + real.variance + generated.variance):
            return math.nan
        product = _product(real.factor, generated.factor)
        del real, generated  # 64 MB for 2,048 features
        return max(0.0, total - 2 * _nuclear_norm(product))


def _fitted(table: FeatureTable, positions: np.ndarray) -> _Gaussian | None:
    """Collective. On rank 0, the Gaussian of these rows, on the host."""
    count = len(positions)
    origin = table.fetch([positions[:1]] * table.workers)
    is_few = count <= table.width
    found = table.fetch([positions]).cpu() if is_few else _moments(table, positions, origin)
    origin = origin.cpu()

    def fit(found: Tensor) -> _Gaussian:
        if is_few:
            mean = found.sub_(origin).mean(0)
            factor = found.sub_(mean).div_(math.sqrt(count - 1))
        else:
            mean = found[-1] / count
            factor = _cholesky(found[:-1].addr_(found[-1], mean, alpha=-1).div_(count - 1))
        return _Gaussian(origin[0], mean, factor, math.fsum(float(row @ row) for row in factor))

    with table.peers.uneven_work():
        return None if table.peers.rank else each_on_one_thread(fit, [found])[0]


def _moments(table: FeatureTable, positions: np.ndarray, origin: Tensor) -> Tensor:
    """Collective. On rank 0, the upper triangle of X'X, and below it one row with the sums of the columns of X."""
    lanes = np.array_split(positions, min(MOST_WORKERS, max(1, len(positions) // _SHORTEST_LANE)))
    shape, rank = (table.width + 1, table.width), table.peers.rank
    total = origin.new_zeros(0 if rank else shape, device="cpu")
    own = origin.new_empty(shape if rank < min(len(lanes), table.workers) else 0)
    for first in range(0, len(lanes), table.workers):
        turn = lanes[first : first + table.workers]
        own.zero_()
        for start in range(0, len(turn[0]), _BLOCK):
            if len(block := table.fetch([lane[start : start + _BLOCK] for lane in turn])):
                _add_block(own, block.sub_(origin))
        for moments in table.peers.on_first_rank(own if rank < len(turn) else None)[: len(turn)]:
            total += moments.cpu()
    return total


def _add_block(moments: Tensor, block: Tensor) -> None:
    def add(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        moments[:-1][rows, columns].addmm_(block[:, rows].T, block[:, columns])
        if rows == columns:
            moments[-1, columns] += block[:, columns].sum(0)

    each_on_one_thread(add, list(itertools.combinations_with_replacement(spans(block, 1), 2)), can_read(block))


def _cholesky(covariance: Tensor) -> Tensor:
    """F, with as many rows as the covariance has rank. It reads the upper triangle, and overwrites it."""
    if not covariance.diagonal().isfinite().all():  # LAPACK would stop there, as if the rank were low
        return covariance
    # In the correlation matrix, one tolerance tells rounding errors from variance for features of any scale.
    scale = covariance.diagonal().clamp(min=0).sqrt()
    scale[scale == 0] = 1
    correlation = covariance.div_(scale).div_(scale[:, None]).numpy()
    lower, pivots, rank, _ = dpstrf(correlation.T, tol=max(len(scale), 64) * _EPSILON, lower=True, overwrite_a=True)
    upper = torch.from_numpy(lower.T)[:rank].triu_()
    return upper[:, torch.from_numpy(np.argsort(pivots))].mul_(scale)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    product = left.new_empty(len(left), len(right))
    each_on_one_thread(lambda rows: torch.mm(left[rows], right.T, out=product[rows]), spans(left, 0))
    return product


def _nuclear_norm(matrix: Tensor) -> float:
    """The sum of the singular values. Eigenvalues of M M' give them five times as fast, but lose the small ones."""
    if not matrix.numel():
        return 0.0
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T

    def singular_values(square: Tensor) -> Tensor:
        squares = torch.linalg.eigvalsh(square).clamp_(min=0)
        roots, error = squares.sqrt(), (squares + _EPSILON * squares[-1]).sqrt() - squares.sqrt()
        return roots if error.sum() <= _TOLERANCE * roots.sum() else torch.linalg.svdvals(matrix)

    return math.fsum(each_on_one_thread(singular_values, [_product(wide, wide)])[0].tolist())
