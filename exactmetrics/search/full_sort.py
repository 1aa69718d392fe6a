"""The positions of many given pairs, found by sorting the whole gallery for each query."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.dispatch import tuned
from ..kernels.sorting import sort_rows
from ..kernels.threads import in_threads
from .estimates import Estimator, Operand
from .matrices import KeyMatrices
from .pairs import Exclusions, Pairs
from .space import Space
from .tiles import Tile
from .vectors import CACHE, on, spans

Marked = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def positions_by_sorting(
    space: Space, marked: Marked, exclusions: Exclusions, ties: str
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields blocks of this part's queries and, per marked pair, its query's place in the block and its position.

    Args:
        marked: gives the pairs of interest for a block of queries, none excluded, as (place in the block, gallery row).
        ties: among equal keys, marked rows come by number ("index"), first ("optimistic") or last ("pessimistic").
    """
    own, size = space.own_queries(), len(space.gallery)
    sorter = _Sorter(space, ties)
    step = max(1, space.memory // (64 * size))
    for span in spans(len(own), tuned(space.tuned_for, host=min(step, 512), accelerator=step)):
        queries = own[span]
        yield queries, *sorter.positions(queries, marked, exclusions)
        space.advance(len(queries) / len(own))


class _Sorter:
    """Replaces the lowest bits of each key with its row's number and mark, so that one integer sort orders all."""

    def __init__(self, space: Space, ties: str) -> None:
        self.space = space
        size = len(space.gallery)
        self.bits = size.bit_length() + 1
        self.row_shift = int(ties == "index")
        self.mark: int = 1 if ties == "index" else 2 ** (self.bits - 1)
        self.inverted = ties == "optimistic"
        self.tags = on(space.device, np.arange(size) << self.row_shift | self.mark * self.inverted)
        self.rows, self.stand_in = space.gallery.distinct(np.arange(size))
        self.estimator, self.matrices = Estimator(space), KeyMatrices(space)
        self.block = max(16, space.memory // (32 * (space.dim + 2)))

    @functools.cached_property
    def first_operand(self) -> Operand:
        """The first block of the gallery, which is often all of it. There is room to keep only one block prepared."""
        return self.estimator.operand("gallery", self.rows[: self.block], torch.float64)

    def values(self, queries: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
        """The true keys if those are fast to compute. Otherwise estimates (equal for equal rows) and their slack."""
        space = self.space
        matrices = (self.matrices(queries, rows) for rows in spans(len(space.gallery), self.block))
        parts = list(itertools.takewhile(lambda keys: keys is not None, matrices))
        if len(parts) * self.block >= len(space.gallery):
            return _side_by_side(parts), None
        left = self.estimator.operand("queries", queries, torch.float64)
        tiles = [Tile.of(left, self.first_operand)]
        for span in itertools.islice(spans(len(self.rows), self.block), 1, None):
            tiles.append(Tile.of(left, self.estimator.operand("gallery", self.rows[span], torch.float64)))
        values = _side_by_side([tile.values for tile in tiles])
        if space.gallery.first_equal is not None:
            values = values.index_select(1, on(space.device, self.stand_in))
        return values, np.max([tile.slack() for tile in tiles], axis=0)

    def positions(self, queries: np.ndarray, marked: Marked, exclusions: Exclusions) -> tuple[np.ndarray, np.ndarray]:
        values, slack = self.values(queries)
        size, device = values.shape[1], values.device
        # Positive floats order as their bits do. Excluded rows go to infinity, and come last with any tag.
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        shifted = values - low if slack is None else values.sub_(low)
        if exclusions.test is not None:
            shifted.masked_fill_(on(device, exclusions.test(queries[:, None], np.arange(size))), torch.inf)
        packed = shifted.view(torch.int64).bitwise_and_(-(2**self.bits)).bitwise_or_(self.tags)
        place, rows = marked(queries)
        packed.view(-1)[on(device, place * size + rows)] ^= self.mark
        # Adjacent values are in their true order unless they are closer than the slack plus the replaced bits.
        tolerance = (high - low).cpu().numpy()[:, 0] * 2.0 ** (self.bits - 50) + 2.0**-1000
        tolerance = tolerance if slack is None else tolerance + slack
        ordered = sort_rows(packed).cpu().numpy()
        known = None if slack is not None else values.cpu().numpy()

        def finish(part: slice) -> np.ndarray:
            rows = ordered[part]
            with np.errstate(invalid="ignore"):
                close = np.flatnonzero(np.diff(rows.view(np.float64)) <= tolerance[part, None])
            if len(close):
                keys = None if known is None else known[part].reshape(-1)
                self._reorder(queries[part], rows.reshape(-1), close + close // (size - 1), keys)
            return np.flatnonzero((rows & self.mark) != self.mark * self.inverted) + part.start * size

        # A few rows at a time stay in the cache, and NumPy releases the GIL for them.
        step = max(1, CACHE // size)
        found = in_threads(finish, [slice(start, start + step) for start in range(0, len(queries), step)])
        place, position = np.divmod(np.concatenate(found), size)
        return place, position + 1

    def _row(self, packed: np.ndarray) -> np.ndarray:
        return (packed >> self.row_shift) & (2 ** (self.bits - 1) - 1)

    def _reorder(self, queries: np.ndarray, flat: np.ndarray, close: np.ndarray, known: np.ndarray | None) -> None:
        """Puts runs of close values in their true order. `close` has the index of the first of each close pair."""
        size = len(self.space.gallery)
        first, second = self._row(flat[close]), self._row(flat[close + 1])
        if known is None:
            differs = self.stand_in[first] != self.stand_in[second]
        else:
            differs = known[close // size * size + first] != known[close // size * size + second]
        if not differs.any():  # true ties, which the tags have put in order
            return
        run = np.cumsum(np.diff(close, prepend=-2) != 1)
        mixed = np.isin(run, run[differs])
        members, where = np.unique(np.concatenate([close[mixed], close[mixed] + 1]), return_index=True)
        run, packed = np.tile(run[mixed], 2)[where], flat[members]
        place, rows = members // size, self._row(packed)
        true = self.space.keys(queries[place], rows) if known is None else known[place * size + rows]
        flat[members] = packed[Pairs(run, packed & (2**self.bits - 1), true).order()]


def _side_by_side(parts: list[Any]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
