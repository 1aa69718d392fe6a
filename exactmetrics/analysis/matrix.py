"""The totals of many replicates at once, as one exact product of a sparse matrix and the units' counts."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..core.state.entries import entries
from ..core.state.totalling import Spec, Term
from ..distributed import Peers
from ..errors import InputError
from ..kernels import floats
from ..kernels.arrays import host
from . import draws

# The product is exact in any of these, while no sum of it passes the bound. Narrow ones are several times as fast.
_DTYPES = ((np.int16, 2**15), (np.float32, 2**24), (np.float64, 2**53))
_TILE = 4000  # rows whose counts stay in the cache, and add up within int16


class TotalsMatrix:
    """Collective. What each row of this rank adds to each cell of some totals.

    Args:
        specs: of the totals, by name.
        blocks: the terms of this rank's rows, by name, a block of rows at a time.
        keys: for each of those rows, the key by which it is drawn.
        weighted: whether the totals are by place.
        peers: the ranks that hold the other rows.
    """

    def __init__(
        self,
        specs: Mapping[str, Spec],
        blocks: Iterable[Mapping[str, Term]],
        keys: np.ndarray,
        weighted: bool,
        peers: Peers,
    ) -> None:
        self._specs, self._keys, self._weighted, self._peers = specs, keys, weighted, peers
        own = _matrices(specs, blocks, len(keys))
        # The cells that any rank adds to. A large confusion matrix, or the limbs of a sum, are mostly zeros.
        used: dict[tuple[str, int], np.ndarray] = {(name, 0): np.zeros(0, np.int64) for name in specs}
        for rank in peers.gather({total: _used_cells(matrix) for total, matrix in own.items()}):
            for total, cells in rank.items():
                used[total] = np.union1d(used[total], cells) if len(used.get(total, ())) else cells
        self._totals = {total: _Total(specs[total[0]], used[total], own.pop(total, None)) for total in sorted(used)}
        totals = self._totals.values()
        sent = 32 * sum(total.width for total in totals) * (peers.size > 1)
        working = len(keys) + sum(total.bytes_per_replicate for total in totals) + sent
        ranks = peers.gather([working, max(total.bound for total in totals)])
        if sum(bound for _, bound in ranks) >= 2**63:
            raise InputError(
                "The totals of a replicate could pass 2**63. Scale the weights down, or use fewer samples."
            )
        self.bytes_per_replicate = max(working for working, _ in ranks)  # of `totals`; the same on every rank

    def totals(self, seed: int, replicates: range) -> "Replicates":
        """Collective. The totals of replicates that lie in one block of `draws`."""
        counts = draws.counts(self._keys, seed, replicates)
        products = [total.times(counts) for total in self._totals.values()]
        if self._peers.size > 1:
            summed = self._peers.reduce(np.concatenate([product.astype(np.int64) for product in products], 1))
            products = np.split(summed, np.cumsum([product.shape[1] for product in products[:-1]], dtype=int), 1)
        return Replicates(self._totals, products, self._weighted)


class Replicates:
    """By replicate, the totals by name, as `Data` takes them. Several replicates lie along a last axis."""

    def __init__(self, totals: dict[tuple[str, int], "_Total"], products: list[np.ndarray], weighted: bool) -> None:
        self._parts, self._weighted = list(zip(totals.items(), products, strict=True)), weighted

    def __getitem__(self, replicate: int | slice) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for ((name, place), total), product in self._parts:
            if self._weighted:
                found.setdefault(name, {})[place] = total.whole(product[replicate].T)
            else:
                found[name] = total.whole(product[replicate].T)
        return found


class _Total:
    """One total, or one place of a weighted one, without the cells that no row adds to.

    Attributes:
        bound: on this rank's share of any cell in any replicate.
        bytes_per_replicate: the working memory of `times`.
    """

    def __init__(self, spec: Spec, used: np.ndarray, matrix: Any) -> None:
        self._shape, self.bound, self.bytes_per_replicate = spec.shape, 0, 0
        self._used = used if 4 * len(used) < math.prod(self._shape) else None
        self.width = math.prod(self._shape) if self._used is None else len(used)
        self._tiles: list[tuple[slice, Any]] = []
        if matrix is None:
            return
        if self._used is not None:
            cells = used.searchsorted(matrix.indices).astype(matrix.indices.dtype)
            matrix = type(matrix)((matrix.data, cells, matrix.indptr), (self.width, matrix.shape[1]))
        step = max(_TILE, 8 * self.width)  # each tile costs a pass over the cells
        for start in range(0, matrix.shape[1], step):
            tile = matrix if step >= matrix.shape[1] else matrix[:, start : start + step]
            bound = draws.LARGEST_COUNT * math.ceil((abs(tile) @ np.ones(tile.shape[1])).max(initial=0) * (1 + 1e-9))
            tile.data = tile.data.astype(next((dtype for dtype, limit in _DTYPES if bound < limit), np.int64))
            self._tiles.append((slice(start, start + step), tile))
            self.bound += bound
            needed = tile.data.itemsize * (tile.shape[1] + 3 * self.width) + 16 * self.width * (tile is not matrix)
            self.bytes_per_replicate = max(self.bytes_per_replicate, needed)

    def times(self, counts: np.ndarray) -> np.ndarray:
        """The used cells for counts of shape (rows, replicates), with shape (replicates, cells)."""
        products = (tile @ counts[rows].astype(tile.dtype) for rows, tile in self._tiles)
        if len(self._tiles) == 1:
            total = next(products)
        else:
            total = np.zeros((self.width, counts.shape[1]), np.int64)
            for product in products:
                total += product.astype(np.int64)
        return torch.from_numpy(total).T.contiguous().numpy()  # faster than NumPy's transposition

    def whole(self, cells: np.ndarray) -> np.ndarray:
        """The total from its used cells. Counts may stay narrow, since `Totals` widens them as it copies them."""
        if self._used is not None:
            total = np.zeros((math.prod(self._shape), *cells.shape[1:]), np.int64)
            total[self._used] = cells
        else:
            total = cells if len(self._shape) == 2 and cells.dtype == np.int16 else cells.astype(np.int64)
        return total.reshape(*self._shape, *cells.shape[1:])


def _matrices(specs: Mapping[str, Spec], blocks: Iterable[Mapping[str, Term]], rows: int) -> dict[tuple[str, int], Any]:
    """By name and place, a SciPy matrix of shape (cells, rows), stored row after row of the metric."""
    from scipy.sparse import csc_array

    pieces: dict[tuple[str, int], list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]] = {}
    start = 0
    for terms in blocks:
        for name, term in terms.items():
            for found in entries(term):
                entry = found.cells, found.amounts
                if term.weights is not None and term.spec.kind != "count":
                    entry = floats.carried_entries(*entry, term.spec.shape[-1])
                cells, amounts = map(host, entry)
                kept = amounts != 0
                piece = (
                    start + found.rows.start,
                    _narrowed(kept.sum(1)),
                    _narrowed(cells[kept]),
                    _narrowed(amounts[kept]),
                )
                pieces.setdefault((name, found.place), []).append(piece)
        start += len(term)
    matrices = {}
    for total in list(pieces):
        starts, sizes, *both = zip(*pieces.pop(total), strict=True)
        ends = np.zeros(rows + 1, np.int64)
        for first, each in zip(starts, sizes, strict=True):
            ends[first + 1 : first + 1 + len(each)] = each
        cells, amounts = map(np.concatenate, both)
        shape = math.prod(specs[total[0]].shape), rows
        matrices[total] = csc_array((amounts, cells, _narrowed(ends.cumsum(out=ends))), shape)
    return matrices


def _narrowed(integers: np.ndarray) -> np.ndarray:
    largest = max(-integers.min(initial=0), integers.max(initial=0))
    return integers.astype(np.int16 if largest < 2**15 else np.int32 if largest < 2**31 else np.int64, copy=False)


def _used_cells(matrix: Any) -> np.ndarray:
    used = np.zeros(matrix.shape[0], bool)
    used[matrix.indices] = True
    return np.flatnonzero(used)
