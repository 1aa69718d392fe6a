"""The pairs of a verification: which count, which are genuine, how many there are, and passes over them."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...search import Space
from ...search.vectors import spans
from ...search.windows import Kinds
from .placement import GalleryPlacement
from .positives import Equal, Listed, Nearby
from .relevance import Relevance, Test, batches

IMPOSTOR, GENUINE = 0, 1


class AllPairs:
    """Every pair of a query and a gallery row that the protocol does not leave out. Building it is collective.

    Two rows that each have both roles meet twice, but make one pair. It is genuine if either row is a positive of the
    other. It counts if either row may be searched for the other, unless either ignores the other.

    Args:
        timed: whether there is a `min_time_gap`, which excludes a pair in one direction.
        originals: if rows were repeated for their weights, for each of the table's places the row that it repeats.

    Attributes:
        totals: the numbers of impostor pairs and of genuine pairs.
    """

    def __init__(
        self, relevance: Relevance, placement: GalleryPlacement, timed: bool, originals: np.ndarray | None
    ) -> None:
        self.relevance, self.placement, self.peers = relevance, placement, placement.peers
        self.table = table = placement.table
        self._timed, self._originals = timed, originals
        # A row's number on the other side, or -1.
        self._as_row, self._as_query = _numbers(table.queries, table.gallery), _numbers(table.gallery, table.queries)
        self._plain = originals is None and relevance.exclusions.most == table.symmetric  # only selves are left out
        self.totals = self._count()

    def kinds(self, queries: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which pairs are impostors, and which genuine. Of two rows that meet twice, the earlier is the query."""
        positives, excluded = self.relevance.positives, self.relevance.exclusions.test
        as_row, as_query = self._as_row[queries], self._as_query[rows]

        def backwards(test: Test, otherwise: bool = False) -> np.ndarray:
            """The test with the two rows swapped, where both have both roles."""
            twice = (as_row >= 0) & (as_query >= 0)
            return np.where(twice, twice.any() and test(as_query.clip(0), as_row.clip(0)), otherwise)

        genuine = self._is_positive(queries, rows)
        if isinstance(positives, Listed):
            genuine |= backwards(positives.holds)
        end = len(self._as_query)
        last = np.where(as_query < 0, end, rows).astype(np.int32)  # a row is paired with queries before this one
        if self._plain and as_row.max(initial=-1) < last.min(initial=end):
            return ~genuine, genuine
        out = as_row >= last
        if excluded is not None:
            out |= excluded(queries, rows) & backwards(excluded, True) if self._timed else excluded(queries, rows)
        if (ignored := self.relevance.ignored) is not None:
            out |= ignored.holds(queries, rows) | backwards(ignored.holds)
        if self._originals is not None:
            out |= self._originals[self.table.queries[queries]] == self._originals[self.table.gallery[rows]]
        return ~(genuine | out), genuine & ~out

    def _is_positive(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        positives = self.relevance.positives
        if isinstance(positives, Listed):
            return positives.holds(queries, rows)
        if not isinstance(positives, Nearby):
            return positives.gain(queries, rows)
        # One coordinate rules out most pairs.
        near = abs(positives.queries[queries, 0] - positives.gallery[rows, 0]) <= positives.reach
        near[near] = positives.gain(*(each[near] for each in np.broadcast_arrays(queries, rows)))
        return near

    def _count(self) -> tuple[int, int]:
        table, relevance = self.table, self.relevance
        queries, rows = len(table.queries), len(table.gallery)
        if isinstance(relevance.positives, Equal) and self._plain:
            genuine, pairs = int(relevance.counts(np.arange(queries), 2**16).sum()), queries * rows
            if table.symmetric:
                genuine, pairs = genuine // 2, (pairs - rows) // 2
            return pairs - genuine, genuine
        totals, side = np.zeros(2, np.int64), min(512, math.isqrt(self.placement.memory // 96))
        for block in list(spans(queries, side))[self.peers.rank :: self.peers.size]:
            for columns in spans(rows, side):
                if not table.symmetric or block[0] <= columns[0]:
                    totals += [np.count_nonzero(mask) for mask in self.kinds(block[:, None], columns)]
        impostors, genuine = self.peers.reduce(totals).tolist()
        return impostors, genuine

    def sample(self) -> Sequence[np.ndarray]:
        """Collective. The sorted keys of some impostor pairs and of some genuine pairs. They affect only the time."""
        rng, positives = np.random.default_rng(0), self.relevance.positives
        size = min(max(sum(self.totals) // 2**14, 256), 2**17, self.placement.memory // 1024)
        queries, rows = (rng.integers(len(side), size=4 * size) for side in (self.table.queries, self.table.gallery))
        drawn = [np.stack([queries[mask], rows[mask]])[:, :size] for mask in self.kinds(queries, rows)]
        if drawn[GENUINE].shape[1] < size / 8:  # too rare to meet by chance, so list those of some queries
            order = rng.permutation(len(self.table.queries))[: 4 * size]
            sizes = positives.sizes(order)
            order = order[: np.searchsorted(sizes.cumsum(), 64 * size) + 1]
            share, listed = 2 * size / max(sizes[: len(order)].sum(), 1), []
            for span in batches(sizes[: len(order)], 4 * size):
                place, rows = positives.pairs(order[span])
                pairs = np.stack([order[span][place], rows])
                pairs = pairs[:, np.lexsort(pairs)][:, rng.random(len(rows)) < share]  # the same on every rank
                listed.append(pairs[:, self.kinds(*pairs)[GENUINE]])
            drawn[GENUINE] = np.concatenate(listed, 1)
        queries, rows = np.concatenate(drawn, 1)
        keys = np.empty(len(rows))
        for block in self._blocks():
            own = np.flatnonzero((queries >= block[0]) & (queries <= block[-1]))
            keys[own] = self.placement.keys(self.placement.space(block), queries[own] - block[0], rows[own])
        return [np.sort(each) for each in np.split(keys, [drawn[IMPOSTOR].shape[1]])]

    def spaces(self, memory: int) -> Iterator[tuple[Space, Kinds]]:
        """Collective. This rank's share of the pairs, in the same pieces every time."""
        for block in self._blocks():
            space, rows = dataclasses.replace(self.placement.space(block), memory=memory), self.placement.rows
            if self.table.symmetric and not self.placement.whole:  # earlier rows have met these as queries
                later = np.flatnonzero(rows > block[0])
                space, rows = space.between(space.queries, space.gallery.subset(later)), rows[later]
            if len(rows):
                yield space, functools.partial(self._kinds_within, block, rows)

    def _kinds_within(
        self, block: np.ndarray, gallery: np.ndarray, queries: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.kinds(block[queries], gallery[rows])

    def _blocks(self) -> Iterator[np.ndarray]:
        return spans(len(self.table.queries), self.placement.most_queries())


def _numbers(places: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of the places occurs among the others, or -1."""
    numbers = np.full(max(places.max(), among.max()) + 1, -1, np.int32)
    numbers[among] = np.arange(len(among))
    return numbers[places]
