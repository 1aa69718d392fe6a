"""A tile of the matrix of estimated keys, and how to find the few small values in it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.arrays import allocate
from ..kernels.dispatch import tuned
from ..kernels.sorting import kth_smallest, nonzero
from .estimates import Estimator, Operand
from .pairs import Exclusions
from .vectors import CACHE, on

STRIP = 16  # entries of a row that are ruled out together, by their minimum


class Found(NamedTuple):
    """Pairs by query, each with bounds on its key in the units of the estimates."""

    query: np.ndarray
    row: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Found":
        return Found(*(column[which] for column in self))


class Tile(NamedTuple):
    """Lower bounds on the keys of some queries with some gallery rows."""

    queries: np.ndarray
    rows: np.ndarray
    values: Tensor
    query_slack: np.ndarray
    row_slack: np.ndarray

    @staticmethod
    def of(left: Operand, right: Operand, buffer: Tensor | None = None) -> "Tile":
        shape = len(left.numbers), len(right.numbers)
        out = (
            allocate(shape, left.matrix.dtype, left.matrix.device)
            if buffer is None
            else buffer[: math.prod(shape)].view(shape)
        )
        return Tile(
            left.numbers, right.numbers, torch.mm(left.matrix, right.matrix.T, out=out), left.slack, right.slack
        )

    def transposed(self) -> "Tile":
        return Tile(self.rows, self.queries, self.values.T, self.row_slack, self.query_slack)

    def refined(self, estimator: Estimator) -> "Tile":
        """The same tile in float64, whose bounds are 2**29 times tighter."""
        left = estimator.operand("queries", self.queries, torch.float64)
        return Tile.of(left, estimator.operand("gallery", self.rows, torch.float64))

    def without(self, exclusions: Exclusions) -> "Tile":
        """The tile in which excluded pairs are infinitely far, in a dtype that is wide enough to count in."""
        values = self.values.to(torch.promote_types(self.values.dtype, torch.float32))
        return self._replace(values=masked(values, self.queries, self.rows, exclusions))

    def slack(self) -> np.ndarray:
        """For each query, the most by which any of its values can lie below the true key."""
        return self.query_slack + self.row_slack.max()

    def column(self, bounds: np.ndarray) -> Tensor:
        """One bound for each query, or a row of them, to compare with `values`.

        Rounding it to their dtype is safe: it cannot carry a bound across a value that the dtype holds.
        """
        largest = torch.finfo(self.values.dtype).max
        return on(self.values.device, bounds.clip(-largest, largest)).to(self.values.dtype).reshape(len(bounds), -1)

    def kth(self, k: int) -> np.ndarray:
        """For each query, an upper bound on its k-th smallest value that is close to that value."""
        values = (
            _minima(self.values) if len(self.rows) % STRIP == 0 and len(self.rows) >= 4 * STRIP * k else self.values
        )
        return kth_smallest(values, k).cpu().numpy()

    def below(self, bounds: np.ndarray, exclusions: Exclusions, most: float = math.inf) -> Found | None:
        """The pairs, not excluded, whose key may be within their query's bound; None if there are over `most`."""
        values, limits = self.values, self.column(bounds)
        sparse = False
        if len(self.rows) % STRIP == 0:
            # A minimum is several times cheaper than a comparison, so whole strips are ruled out first.
            if values.dtype == torch.bfloat16 and not (np.isfinite(bounds) & (bounds < 0)).any():
                # As integers they are far cheaper to compare, and in order except among the negative ones.
                i, j = nonzero(_minima(values.view(torch.int16)) <= limits.clamp(min=0).abs().view(torch.int16))
            else:
                i, j = nonzero(_minima(values) <= limits)
            if len(i) > most:  # each of these strips holds a pair
                return None
            sparse = len(i) * STRIP * 4 < values.numel()
        if sparse:
            stride, (row_step, column_step) = len(self.rows) // STRIP, values.stride()
            along = torch.arange(STRIP, device=i.device) * (stride * column_step)
            strips = values.as_strided([values.numel()], [1]).take((i * row_step + j * column_step)[:, None] + along)
            hit, place = nonzero(strips <= limits[i])
            i, j = i[hit], place * stride + j[hit]
        else:
            mask = values <= limits
            if most < mask.numel() and mask.count_nonzero() > most:
                return None
            i, j = nonzero(mask)
        if len(i) > most:
            return None
        q, g, low = torch.stack([i, j, values[i, j].double().view(torch.int64)]).cpu().numpy()  # in one wait
        low = low.view(np.float64)
        found = Found(self.queries[q], self.rows[g], low, low + self.query_slack[q] + self.row_slack[g])
        return found.take(exclusions.visible(found.query, found.row))


def count_below(values: Tensor, limits: Tensor) -> np.ndarray:
    """For each of a row's limits, how many of its values are lower."""
    flipped = values.stride(0) < values.stride(1)
    stored = values.T if flipped else values
    # A slab stays in the cache for all limits. Float flags add up several times faster than bools.
    step = tuned(values.device, host=max(1, 4 * CACHE // stored.shape[1]), accelerator=len(stored))
    marks, counts = stored.new_empty(min(step, len(stored)), stored.shape[1]), stored.new_zeros(limits.T.shape)
    limits = limits.T.contiguous()
    for start in range(0, len(stored), step):
        slab, rows = stored[start : start + step], slice(None) if flipped else slice(start, start + step)
        for count, limit in zip(counts[:, rows], limits[:, rows], strict=True):
            count += torch.lt(slab, limit if flipped else limit[:, None], out=marks[: len(slab)]).sum(int(not flipped))
    return counts.T.cpu().numpy().astype(np.int64)


def just_above(limits: Tensor) -> Tensor:
    """The next floats up, so that `value < just_above(limit)` means `value <= limit`."""
    return limits.nextafter(limits.new_full((), torch.inf))


def masked(values: Tensor, queries: np.ndarray, rows: np.ndarray, exclusions: Exclusions) -> Tensor:
    """The values, with infinity for the excluded pairs."""
    if exclusions.test is None:
        return values
    flipped = values.stride(0) < values.stride(1)  # make the mask in the layout of the values
    mask = exclusions.test(queries, rows[:, None]) if flipped else exclusions.test(queries[:, None], rows)
    if not mask.any():
        return values
    return torch.where(on(values.device, mask).T if flipped else on(values.device, mask), torch.inf, values)


def _minima(values: Tensor) -> Tensor:
    """The minimum of each strip. Its entries are evenly spaced along the row, which lets the reduction use SIMD."""
    if values.stride(0) < values.stride(1):
        return values.T.unflatten(0, (STRIP, -1)).amin(0).T
    return values.unflatten(1, (STRIP, -1)).amin(1)
