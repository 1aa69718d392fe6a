"""Three ways to the ranks of the positives. They agree in every bit, so the cheapest one is taken.

- A *shortlist* of the nearest rows, when only the top of each ranking matters.
- *Counting* the rows ahead of each positive, when positives are few. Counts add up over a sharded gallery.
- *Sorting* the gallery for each query, when positives are many and lie deep.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..search import Pairs, Probes, Space, count_ahead, rank_marked
from ..search.pairs import places
from .formulas import Measure, Ranks
from .protocol import Protocol, batches
from .spread import Spread

Blocks = Iterator[tuple[np.ndarray, Ranks]]

_LONGEST_PROPOSAL = 2048  # beyond this, a library's shortlist is no longer short


class Ranking:
    """Iterating is collective. Over all ranks it gives each query once, with the ranks that `measures` need."""

    def __init__(
        self, protocol: Protocol, spread: Spread, measures: Sequence[Measure], ties: str, empty_misses: bool
    ) -> None:
        self.protocol, self.spread, self.measures, self.ties = protocol, spread, measures, ties
        self.empty_misses = empty_misses  # whether a query without positives scores as one that finds none
        self.first_only = all(measure.formula.first_only for measure in measures)
        self.queries = np.arange(len(spread.table.queries))
        self.most_pairs = max(1, spread.memory // 512)

    def depths(self, positives: np.ndarray) -> np.ndarray:
        """How far down the ranking of queries with so many positives any measure looks."""
        depths = np.ones(len(positives))
        for measure in self.measures:
            depths = np.maximum(depths, measure.depth(positives, self.protocol.size))
        return depths.clip(max=self.protocol.size).astype(np.int64)

    def __iter__(self) -> Blocks:
        spread, rows, dim = self.spread, self.protocol.size, self.spread.dim
        to_r = any(measure.formula.to_r for measure in self.measures)
        k = int(self.depths(self.protocol.judged(self.queries) if to_r else np.ones(1)).max())
        if self.ties == "index" and k <= _LONGEST_PROPOSAL and spread.choose_backend(k) != "torch":
            return self.by_shortlist(k)
        # Nanoseconds a query, measured on a CPU; only their ratios matter.
        positives = self.protocol.positives.sizes(self.queries[:: max(1, len(self.queries) // 512)]).mean()
        product, pair = rows * (dim / 60 + 0.1), 1.2 * dim + 150
        probes = 1 if self.first_only else min(positives, k)
        counting = product + positives * pair + min(0.4 * probes * rows, 80 * min(rows, 2 * k))
        shortlist = product + 0.3 * rows + k * (pair + 800) if self.ties == "index" else np.inf
        sorting = rows * (dim / 30 + 9) if spread.whole and not self.protocol.positives.graded else np.inf
        if shortlist < min(counting, sorting):
            return self.by_shortlist(k)
        return self.by_sorting() if sorting < counting else self.by_counting()

    def by_shortlist(self, k: int) -> Blocks:
        protocol = self.protocol
        for queries, found in self.spread.neighbours(k, protocol.hidden):
            gain = protocol.positives.gain(queries[found.query], found.row)
            hits = np.flatnonzero(gain)
            counts = np.bincount(found.query[hits], minlength=len(queries))
            # A first hit only asks whether there is a positive at all, and a query with a hit has one.
            unknown = np.flatnonzero(counts == 0) if self.first_only else np.arange(len(queries))
            moot = self.first_only and self.empty_misses and len(hits)
            counts[unknown] = 1 if moot else protocol.counts(queries[unknown], self.most_pairs)
            yield queries, protocol.ranks(queries, found.query[hits], places(found.query)[hits] + 1, counts, gain[hits])

    def by_sorting(self) -> Blocks:
        protocol = self.protocol
        space = self.spread.space(self.queries)
        for queries, place, rank in rank_marked(space, protocol.pairs, protocol.hidden, self.ties):
            yield queries, protocol.ranks(queries, place, rank, np.bincount(place, minlength=len(queries)), 1.0)

    def by_counting(self) -> Blocks:
        spread = self.spread
        sizes = self.protocol.positives.sizes(self.queries)
        depths = self.depths(self.protocol.judged(self.queries))
        widths = np.ones_like(sizes) if self.first_only else np.minimum(sizes, depths).clip(min=1)
        for queries in _by_width(widths, spread.most_queries(), spread.memory // 192):
            space = spread.space(queries)
            width = int(widths[queries].max())
            probes, offsets, gains, counts = self._probes(space, queries, sizes[queries], depths[queries], width)
            ahead = count_ahead(space, probes, self.protocol.hidden.within(queries, spread.rows))
            ranks = spread.peers.reduce(ahead) + offsets
            place, probe = np.nonzero(np.isfinite(probes.keys) & (ranks <= depths[queries, None]))
            if spread.peers.rank == 0:
                yield queries, self.protocol.ranks(queries, place, ranks[place, probe], counts, gains[place, probe])

    def _probes(
        self, space: Space, queries: np.ndarray, sizes: np.ndarray, depths: np.ndarray, width: int
    ) -> tuple[Probes, np.ndarray, np.ndarray, np.ndarray]:
        """The nearest `width` positives of each query, what to add to a count to get a rank, their gains, and R."""
        shape = len(queries), width
        probes = Probes(np.full(shape, np.inf), np.zeros(shape, np.int64), np.zeros(shape, np.int64))
        offsets, gains, counts = np.zeros(shape, np.int64), np.zeros(shape), np.zeros(len(queries), np.int64)
        for span in batches(sizes, self.most_pairs):
            place, rows = self.protocol.pairs(queries[span])
            counts[span] = np.bincount(place, minlength=len(span))
            pairs = Pairs(span[place], rows, self.spread.keys(space, span[place], rows))
            gain = self.protocol.positives.gain(queries[pairs.query], rows).astype(np.float64)
            order = pairs.order({"index": rows, "pessimistic": gain, "optimistic": -gain}[self.ties])
            pairs, gain = pairs.take(order), gain[order]
            number = places(pairs.query)
            cuts, counted = self._ties(pairs, number)
            # Of the rows counted ahead of a probe, `counted` are positives; in truth `number` positives precede it.
            offset = number + 1 - counted
            kept = number < width
            at = pairs.query[kept], number[kept]
            probes.keys[at], probes.cuts[at], gains[at] = pairs.key[kept], cuts[kept], gain[kept]
            offsets[at], probes.enough[at] = offset[kept], (depths[pairs.query] + 1 - offset)[kept]
        return probes, offsets, gains, counts

    def _ties(self, pairs: Pairs, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Up to which of this rank's rows equal keys count as ahead, and how many positives that takes in."""
        if self.ties == "index":
            return np.searchsorted(self.spread.rows, pairs.row), number
        tie = np.cumsum((number == 0) | (np.diff(pairs.key, prepend=0) != 0))
        before = number - places(tie)
        if self.ties == "optimistic":
            return np.zeros_like(number), before
        return np.full_like(number, len(self.spread.rows)), before + np.bincount(tie)[tie]


def _by_width(widths: np.ndarray, most_queries: int, most_cells: int) -> Iterator[np.ndarray]:
    """Blocks of queries of like width, whose rows of probes fit in so many cells."""
    order = np.argsort(-widths, kind="stable")
    while len(order):
        count = min(most_queries, max(1, most_cells // int(widths[order[0]])))
        yield np.sort(order[:count])
        order = order[count:]
