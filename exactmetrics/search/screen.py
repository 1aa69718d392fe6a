"""A first pass in int8, which leaves each query a few candidates. It needs the C extension, and affects only the time.

It multiplies a tile and compares it with the queries' bounds in one go, so the tile is never stored. A query for which
int8 is too coarse is *given up*, and its caller searches it again with a `sweep`.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..kernels import extension
from ..kernels.dispatch import is_host
from ..kernels.neighbors import LARGEST_CODE, Coded, Limits, screen_tile
from ..kernels.threads import available_threads, in_threads
from .codes import Coder
from .estimates import Estimator, Side
from .space import Space
from .sweep import is_own_tile, tile_side
from .tiles import Found

_FEWEST_PAIRS = 2**18
_DEEPEST = 256  # the most upper bounds that are kept for a query
_WORTHWHILE = 1 / 100  # while less than this fraction of the pairs pass, rescoring them beats a product in float32

Round = list[tuple[Coded, Coded]]  # tiles of which no two have a query in common
Passed = tuple[np.ndarray, np.ndarray]  # (query, row) pairs, and the (lower, upper) bounds of their keys


def can_screen(space: Space, depth: int = 0) -> bool:
    """Whether a `Screen` is fast here and, if a depth is given, can keep that many upper bounds for each query."""
    queries, rows = len(space.queries), len(space.gallery)
    fits = space.dim <= 2**16 and max(queries, rows) < 2**31 and depth <= min(_DEEPEST, space.memory / (16 * queries))
    return fits and is_host(space.device) and extension.level in LARGEST_CODE and queries * rows >= _FEWEST_PAIRS


class Screen:
    """Iterating yields, in no order, the pairs of this part whose keys may be within their query's final bound.

    Args:
        bounds: for each query, the largest key of interest, in the units of the estimates.
        depths: for each query, a number of rows. Once so many are known to lie within a lower bound, that replaces it.
        floors: a query whose bound falls below its floor has nothing left to find.

    Attributes:
        bounds: the bounds so far. They are NaN for the queries that were given up, whose pairs are incomplete.
    """

    def __init__(
        self, estimator: Estimator, bounds: np.ndarray, depths: np.ndarray, floors: np.ndarray | float = -np.inf
    ) -> None:
        self.coder, self.space, self.floors = Coder(estimator), estimator.space, floors
        self.bounds = np.where(bounds > -np.inf, np.nextafter(bounds.astype(np.float32), np.float32(np.inf)), -np.inf)
        self.depth = int(depths.max()) if can_screen(self.space, depths.max()) else 0
        self.highs = np.where(np.arange(self.depth) < depths[:, None], self.bounds[:, None], -np.inf)
        # While a bound is still falling, many pairs pass that it rules out later. Those cost little.
        self.room = np.full(len(bounds), 32 + 64 * self.depth)
        self.handed, self.progress = np.zeros(len(bounds), np.int64), 0.0

    def __iter__(self) -> Iterator[Found]:
        rounds = self._rounds()
        if not (first := next(rounds, None)):
            return
        # The first tile is a trial. Where int8 fails for most of its queries, the rest are not tried.
        waiting = self._run(first[:1])
        if np.isnan(self._limits(first[0][0]).bounds).mean() > 0.6:
            self.bounds[:] = np.nan
        else:
            for tiles in itertools.chain([first[1:]], rounds):
                waiting += self._run(tiles)
                if sum(len(pairs) for pairs, _ in waiting) > self.space.memory // 128:
                    yield from self._hand_over(waiting)
            yield from self._hand_over(waiting)
        self.space.advance(-self.progress * np.isnan(self.bounds).mean())

    def _run(self, tiles: Round) -> list[Passed]:
        space, passed = self.space, list(itertools.chain(*in_threads(self._screen, tiles)))
        self.bounds[self.bounds < self.floors] = -np.inf
        pairs = sum(len(left.codes) * len(right.codes) * (1 + self._mirrors(left, right)) for left, right in tiles)
        fraction = pairs * space.part[1] / (len(space.queries) * len(space.gallery))
        self.progress += fraction
        space.advance(fraction)
        return passed

    def _hand_over(self, waiting: list[Passed]) -> Iterator[Found]:
        """Empties `waiting`. Queries that have had too many pairs by now are given up."""
        if not waiting:
            return
        pairs, keys = map(np.concatenate, zip(*(self._within_bounds(*each) for each in waiting), strict=True))
        waiting.clear()
        self.handed += np.bincount(pairs[:, 0], minlength=len(self.handed))
        self.bounds[self.handed > 32 + 8 * self.depth + _WORTHWHILE * len(self.space.gallery)] = np.nan
        for start in range(0, len(pairs), step := max(1, self.space.memory // 1024)):
            some, known = self._within_bounds(pairs[start : start + step], keys[start : start + step])
            yield Found(*some.T.astype(np.int64, order="C"), *known.T.astype(np.float64, order="C"))

    def _within_bounds(self, pairs: np.ndarray, keys: np.ndarray) -> Passed:
        kept = np.flatnonzero(keys[:, 0] <= self.bounds.take(pairs[:, 0]))
        return pairs.take(kept, 0), keys.take(kept, 0)

    def _mirrors(self, left: Coded, right: Coded) -> bool:
        return self.space.queries is self.space.gallery and left.start != right.start

    def _limits(self, queries: Coded) -> Limits:
        span = slice(queries.start, queries.start + len(queries.codes))
        return Limits(self.bounds[span], self.highs[span], self.room[span])

    def _screen(self, tile: tuple[Coded, Coded]) -> list[Passed]:
        sides = [(*both, self._limits(both[0])) for both in [tile, tile[::-1]][: 1 + self._mirrors(*tile)]]
        for _, rows, limits in sides:
            limits.room[:] += math.ceil(_WORTHWHILE * len(rows.codes))
        open_ = [np.count_nonzero(limits.bounds > -np.inf) / len(limits.bounds) for _, _, limits in sides]
        most = min(
            len(tile[0].codes) * (512 + 32 * self.depth), self.space.memory // (64 * min(available_threads(), 8))
        )
        if len(sides) == 2 and sum(open_) > 0.9:
            return [screen_tile(*sides[0], sides[1][2], self.coder.top, most)]
        return [
            screen_tile(*side, None, self.coder.top, most) for side, share in zip(sides, open_, strict=True) if share
        ]

    def _rounds(self) -> Iterator[Round]:
        """The tiles of this part, which cover the same pairs as those of its `sweep`."""
        space, side = self.space, tile_side(self.space)
        panel = side * max(1, space.memory // (8 * side * (space.dim + 56)))  # rows that are kept in int8 at a time
        if space.queries is not space.gallery:
            own, threads = space.own_queries(), available_threads()
            for first in range(0, len(own), panel):
                start, count = int(own[first]), min(panel, len(own) - first)
                size = -(-count // (threads * -(-count // (threads * side))))  # as many blocks for each thread
                lefts = self._blocks("queries", start, start + count, size)
                for row in range(0, len(space.gallery), step := min(panel, 4 * side)):
                    if (self.bounds[start : start + count] > -np.inf).any():
                        right = _joined(self._blocks("gallery", row, row + step, -(-step // threads)))
                        yield [(left, right) for left in lefts]
            return
        for first in range(0, len(space.gallery), panel):
            lefts = self._blocks("gallery", first, first + panel, side)
            for second in range(first, len(space.gallery), panel):
                rights = lefts if second == first else self._blocks("gallery", second, second + panel, side)
                rounds: list[Round] = [[] for _ in lefts]
                for (i, left), (j, right) in itertools.product(enumerate(lefts), enumerate(rights)):
                    if left.start <= right.start and is_own_tile(space, left.start // side, right.start // side):
                        rounds[(i + j) % len(lefts)].append((left, right))
                yield from filter(None, rounds)

    def _blocks(self, side: Side, start: int, stop: int, size: int) -> list[Coded]:
        return self.coder.blocks(side, start, min(stop, len(getattr(self.space, side))), size)


def _joined(blocks: list[Coded]) -> Coded:
    codes, terms, starts = zip(*blocks, strict=True)
    return Coded(np.concatenate(codes), np.concatenate(terms), starts[0])
