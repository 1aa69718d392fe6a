"""Three ways to find the positions of the positives. They agree in every bit, so the cheapest one is taken.

- A *shortlist* of the nearest rows, when only the top of each ranking matters.
- *Counting* the rows ahead of each positive, when positives are few. Counts add up over a sharded gallery.
- *Sorting* the gallery for each query, when positives are many and far down the ranking.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...kernels.dispatch import is_host
from ...search import Pairs, Probes, Space, count_ahead, positions_across_shards, positions_by_sorting, suits_sorting
from ...search.pairs import places, places_among
from ...search.vectors import spans
from .formulas import Hits, Measure
from .placement import GalleryPlacement
from .relevance import Relevance, batches

Blocks = Iterator[tuple[np.ndarray, Hits]]

_LONGEST_PROPOSAL = 2048  # for a larger k, a library's index is not used


class Ranking:
    """Iterating is collective. Each query is yielded on one rank, with the positions that `measures` need.

    Attributes:
        tied: afterwards, for each query, whether this rank met equal keys whose order might change a value.
    """

    def __init__(
        self,
        relevance: Relevance,
        placement: GalleryPlacement,
        measures: Sequence[Measure],
        ties: str,
        empty_misses: bool,
        queries: np.ndarray,
    ) -> None:
        self.relevance, self.placement, self.measures, self.ties = relevance, placement, measures, ties
        self.empty_misses = empty_misses  # whether a query without positives scores as one that finds none
        self.first_only = all(measure.formula.first_only for measure in measures)
        self.queries, self.tied = queries, np.zeros(len(placement.table.queries), bool)
        self.most_pairs = max(1, placement.memory // 512)

    def depths(self, positives: np.ndarray) -> np.ndarray:
        """For queries with these numbers of positives, the last position that any measure looks at."""
        depths = np.ones(len(positives))
        for measure in self.measures:
            depths = np.maximum(depths, measure.depth(positives, self.relevance.size))
        return depths.clip(max=self.relevance.size).astype(np.int64)

    def _deepest(self, queries: np.ndarray) -> int:
        to_r = any(measure.formula.to_r for measure in self.measures)
        return int(self.depths(self.relevance.judged(queries) if to_r else np.ones(1)).max())

    def __iter__(self) -> Blocks:
        k = self._deepest(self.queries)
        if k <= _LONGEST_PROPOSAL and self.placement.choose_backend(k, self.relevance.exclusions) != "torch":
            return self.by_shortlist(self.queries)
        return self._cheapest(self.queries, may_shortlist=True)

    def _cheapest(self, chosen: np.ndarray, may_shortlist: bool) -> Blocks:
        placement, rows, dim = self.placement, self.relevance.size, self.placement.dim
        # Nanoseconds for each query, measured on a CPU; only their ratios matter.
        positives = self.relevance.positives.sizes(chosen)
        depths = self.depths(positives)
        product, pair = rows * (dim / 60 + 0.1), 1.2 * dim + 150
        probes = 1 if self.first_only else np.minimum(positives, depths)
        counting = product + positives * pair + np.minimum(0.4 * probes * rows, 80 * np.minimum(rows, 2 * depths))
        counting += 1000 * (probes - 1)  # ordering the probes, and placing the rows of the first tiles among them
        shortlist = product + 0.3 * rows + depths * (pair + 800 if may_shortlist else np.inf)
        may_sort = (placement.may_gather or is_host(placement.tuned_for)) and not self.relevance.positives.graded
        sorting = rows * (dim / 30 + 9) if may_sort else np.inf
        if not placement.may_gather:  # each step prepares the gallery again, and waits for the other ranks
            sorting += (3 * rows * dim + 2e6) / self._step(positives)
        # Queries with many positives use another strategy, if that saves more than a second search costs.
        saved = counting - np.minimum(shortlist, sorting)
        heavy = saved > 0
        if saved[heavy].sum() < min(heavy.sum(), (~heavy).sum()) * product / 2:
            heavy[:] = saved.sum() > 0
        if not heavy.all():
            yield from self.by_counting(chosen[~heavy])
        if heavy.any():
            yield from (self.by_shortlist if shortlist[heavy].max() < sorting else self.by_sorting)(chosen[heavy])

    def by_shortlist(self, chosen: np.ndarray) -> Blocks:
        relevance, k = self.relevance, self._deepest(chosen)
        unsettled = np.zeros(len(self.tied), np.int64)
        for queries, found in self.placement.neighbours(chosen, k + 1, relevance.exclusions):
            gain = relevance.positives.gain(queries[found.query], found.row).astype(np.float64)
            place = places(found.query)
            equal = np.flatnonzero((place > 0) & (np.diff(found.key, prepend=0) == 0))  # to the row before
            self.tied[queries[found.query[equal[(place[equal] == k) | (gain[equal] != gain[equal - 1])]]]] = True
            if self.ties == "index":
                found, gain = found.take(place < k), gain[place < k]
            else:
                # The search breaks ties by id. That selects the right k rows for any rule, unless a tie spans k.
                unsettled[queries[found.query[equal[place[equal] == k]]]] = 1
                settled = unsettled[queries] == 0
                order = found.order(self._tie_breaker(found.row, gain))[settled[found.query] & (place < k)]
                found, gain, queries = found.take(order), gain[order], queries[settled]
                found = found._replace(query=(np.cumsum(settled) - 1)[found.query])
            correct = np.flatnonzero(gain)
            counts = np.bincount(found.query[correct], minlength=len(queries))
            # Measures of the first hit only need to know whether R is 0, and for a query with a hit it is not.
            unknown = np.flatnonzero(counts == 0) if self.first_only else np.arange(len(queries))
            count_is_unused = self.first_only and self.empty_misses and len(correct)
            counts[unknown] = 1 if count_is_unused else relevance.counts(queries[unknown], self.most_pairs)
            yield (
                queries,
                relevance.hits(queries, found.query[correct], places(found.query)[correct] + 1, counts, gain[correct]),
            )
        if self.ties != "index" and len(rest := np.flatnonzero(self.placement.peers.reduce(unsettled))):
            yield from self._cheapest(rest, may_shortlist=False)

    def _tie_breaker(self, rows: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return {"index": rows, "pessimistic": gain, "optimistic": -gain}[self.ties]

    def by_sorting(self, chosen: np.ndarray) -> Blocks:
        relevance, placement = self.relevance, self.placement
        if not placement.may_gather:
            yield from self._across_shards(chosen)
            return
        placement.gather()
        space, exclusions = placement.space(chosen), relevance.exclusions.within(chosen, placement.rows)
        if not all(placement.peers.gather(suits_sorting(space))):  # some ranks may lack the C extension
            yield from self.by_counting(chosen)
            return
        for block, *found in positions_by_sorting(space, lambda b: relevance.pairs(chosen[b]), exclusions, self.ties):
            yield self._sorted(chosen[block], *found)

    def _across_shards(self, chosen: np.ndarray) -> Blocks:
        """Sorts the positives alone. The queries for which that is not enough are counted afterwards."""
        relevance, placement = self.relevance, self.placement
        step, done = self._step(relevance.positives.sizes(chosen)), np.zeros(len(self.tied), np.int64)
        for span in spans(len(chosen), placement.most_queries()):
            queries = chosen[span]

            def marked(block: np.ndarray, queries: np.ndarray = queries) -> tuple[np.ndarray, np.ndarray]:
                place, rows = relevance.pairs(queries[block])
                return place, placement.local_numbers(rows)

            space, exclusions = placement.space(queries), relevance.exclusions.within(queries, placement.rows)
            for block, *found in positions_across_shards(space, marked, exclusions, placement.peers, step):
                done[queries[block]] = 1
                if len(block):
                    yield self._sorted(queries[block], *found)
        if len(rest := chosen[placement.peers.reduce(done[chosen]) == 0]):
            yield from self.by_counting(rest)

    def _step(self, positives: np.ndarray) -> int:
        """How many queries with these numbers of positives fit into memory at once, in every shard."""
        placement = self.placement
        each = 48 * np.diff(placement.table.starts).max() + 192 * positives.max()
        return min(placement.most_queries(), max(1, placement.memory // int(each)))

    def _sorted(self, queries: np.ndarray, *found: np.ndarray) -> tuple[np.ndarray, Hits]:
        place, position, self.tied[queries] = found
        counts = np.diff(np.searchsorted(place, np.arange(len(queries) + 1)))
        return queries, self.relevance.hits(queries, place, position, counts, 1.0)

    def by_counting(self, chosen: np.ndarray) -> Blocks:
        relevance, placement = self.relevance, self.placement
        sizes, depths = relevance.positives.sizes(chosen), self.depths(relevance.judged(chosen))
        widths = np.ones_like(sizes) if self.first_only else np.minimum(sizes, depths).clip(min=1)
        for block in _by_width(widths, placement.most_queries(), placement.memory // 192):
            queries = chosen[block]
            # For most of a set, search all of it, since symmetry halves that work. The other queries get no probes.
            most = placement.whole and placement.table.symmetric and 2 * len(queries) > len(self.tied)
            searched, at = (np.arange(len(self.tied)), queries) if most else (queries, np.arange(len(queries)))
            space, width = placement.space(searched), int(widths[block].max())
            probes, offsets, gains, counts = self._probes(space, queries, at, sizes[block], depths[block], width)
            ahead, tied = count_ahead(space, probes, relevance.exclusions.within(searched, placement.rows))
            self.tied[queries] = tied[at]
            positions = placement.peers.reduce(ahead[at]) + offsets
            place, probe = np.nonzero(np.isfinite(probes.keys[at]) & (positions <= depths[block, None]))
            if placement.peers.rank == 0:
                yield queries, relevance.hits(queries, place, positions[place, probe], counts, gains[place, probe])

    def _probes(
        self, space: Space, queries: np.ndarray, at: np.ndarray, sizes: np.ndarray, depths: np.ndarray, width: int
    ) -> tuple[Probes, np.ndarray, np.ndarray, np.ndarray]:
        """The nearest `width` positives of each query, the offsets from counts to positions, the gains, and R.

        `at` has each query's number in the space.
        """
        shape = len(space.queries), width
        probes = Probes(np.full(shape, np.inf), *np.zeros((3, *shape), np.int64))
        offsets, gains = np.zeros((len(queries), width), np.int64), np.zeros((len(queries), width))
        counts = np.zeros(len(queries), np.int64)
        for span in batches(sizes, self.most_pairs):
            place, rows = self.relevance.pairs(queries[span])
            counts[span] = np.bincount(place, minlength=len(span))
            pairs = Pairs(span[place], rows, self.placement.keys(space, at[span[place]], rows))
            gain = self.relevance.positives.gain(queries[pairs.query], rows).astype(np.float64)
            order = pairs.order(self._tie_breaker(rows, gain))
            pairs, gain = pairs.take(order), gain[order]
            number = places(pairs.query)
            cuts, counted = self._ties(pairs, number)
            # Of the rows counted ahead of a probe, `counted` are positives; in truth `number` positives precede it.
            offset = number + 1 - counted
            kept = number < width
            query, number, offset = pairs.query[kept], number[kept], offset[kept]
            offsets[query, number], gains[query, number] = offset, gain[kept]
            own = self.placement.local_numbers(pairs.row[kept])
            for column, values in zip(
                probes, (pairs.key[kept], own, cuts[kept], depths[query] + 1 - offset), strict=True
            ):
                column[at[query], number] = values
        return probes, offsets, gains, counts

    def _ties(self, pairs: Pairs, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair, the local row below which an equal key counts as ahead, and the positives so counted."""
        if self.ties == "index":
            return places_among(self.placement.rows, pairs.row), number
        tie = np.cumsum((number == 0) | (np.diff(pairs.key, prepend=0) != 0))
        before = number - places(tie)
        if self.ties == "optimistic":
            return np.zeros_like(number), before
        return np.full_like(number, len(self.placement.rows)), before + np.bincount(tie)[tie]


def _by_width(widths: np.ndarray, most_queries: int, most_cells: int) -> Iterator[np.ndarray]:
    """Blocks of queries with similar numbers of probes, each block with at most `most_cells` probes."""
    order = np.argsort(-widths, kind="stable")
    while len(order):
        count = min(most_queries, max(1, most_cells // int(widths[order[0]])))
        yield np.sort(order[:count])
        order = order[count:]
