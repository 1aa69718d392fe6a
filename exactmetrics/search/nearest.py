"""The k nearest gallery rows of each query."""

import numpy as np
import torch

from . import libraries
from .clumps import find_clumps
from .estimates import Estimator
from .matrices import KeyMatrices
from .pairs import NO_EXCLUSIONS, Exclusions, Pairs, places, ranges
from .screen import Screen, can_screen
from .space import Space
from .sweep import sweep
from .tiles import Found, Tile
from .vectors import spans


def nearest(space: Space, k: int, exclusions: Exclusions, backend: str) -> Pairs:
    """The nearest k pairs of each query that are not excluded, with their true keys, in order.

    If the search is split into parts, join their results and take `best(k)` to get the k nearest overall.
    """
    if not len(space.queries) or not len(space.gallery):
        return Pairs.join([])
    # A clump with enough rows holds all the neighbours of its queries.
    searches = [clump[:2] for clump in find_clumps(space) if len(clump.rows) >= k + exclusions.most]
    if not searches:
        return _nearest(space, k, exclusions, backend)
    if len(rest := np.setdiff1d(np.arange(len(space.queries)), np.concatenate([each[0] for each in searches]))):
        searches.append((rest, np.arange(len(space.gallery))))
    lists = []
    for queries, rows in searches:
        found = _nearest(space.within(queries, rows), k, exclusions.within(queries, rows), backend)
        lists.append(Pairs(queries[found.query], rows[found.row], found.key))
    return Pairs.join(lists).best(k)


def _nearest(space: Space, k: int, exclusions: Exclusions, backend: str) -> Pairs:
    if not _many_equal(space, k):
        return _search(space, k, exclusions, backend)
    # Equal queries share one list of neighbours, and each removes its own exclusions from that. Queries that are left
    # with fewer than k are searched again with a longer list.
    size, first_equal = len(space.gallery), space.gallery.first_equal
    by_first_equal = np.arange(size) if first_equal is None else np.argsort(first_equal, kind="stable")
    lists, queries, depth = [], space.own_queries(), k + min(exclusions.most, k)
    while len(queries):
        # Of equal gallery rows, only the first few can be among the nearest.
        rows = (
            by_first_equal
            if first_equal is None
            else np.sort(by_first_equal[places(first_equal[by_first_equal]) < depth])
        )
        gallery, short = space.gallery.subset(rows), []
        for span in spans(len(queries), max(1, space.memory // (160 * depth))):
            distinct, stand_in = space.queries.distinct(queries[span])
            distinct_space = Space(
                space.queries.subset(distinct), gallery, space.distance, space.memory, space.tuned_for
            )
            shared = _search(distinct_space, depth, NO_EXCLUSIONS, backend)
            counts = np.bincount(shared.query, minlength=len(distinct))
            place, source = ranges((np.cumsum(counts) - counts)[stand_in], counts[stand_in])
            found = Pairs(place, rows[shared.row[source]], shared.key[source])
            found = found.take(exclusions.visible(queries[span][place], found.row))
            complete = (np.bincount(found.query, minlength=len(span)) >= k) | (depth >= size)
            found = found.take(complete[found.query] & (places(found.query) < k))
            lists.append(found._replace(query=queries[span][found.query]))
            short.append(queries[span][~complete])
            space.advance(complete.sum() * space.part[1] / len(space.queries))
        queries, depth = np.concatenate(short), min(4 * depth, size)
    return Pairs.join(lists).best(k)


def _many_equal(space: Space, k: int) -> bool:
    """Whether to skip repeated rows. That pays only if they are many, since the search loses its symmetry."""
    if (first_equal := space.gallery.first_equal) is not None:
        sizes = np.bincount(first_equal)
        if np.dot(sizes, (sizes - k - 1).clip(min=0)) * 500 > len(first_equal) ** 2:
            return True
    return space.queries.first_equal is not None and 2 * len(np.unique(space.queries.first_equal)) < len(space.queries)


def _search(space: Space, k: int, exclusions: Exclusions, backend: str) -> Pairs:
    if backend == "torch":
        shortlists = _Shortlists(space, min(k, len(space.gallery)), exclusions)
        if can_screen(space, shortlists.k + exclusions.most):
            shortlists.screen()
        if unsettled := float(np.mean(shortlists.bounds > -np.inf)):
            sweep(shortlists.estimator, shortlists, unsettled)
        return shortlists.settle()
    found = Pairs.join([])
    queries = space.own_queries()
    library = libraries.LIBRARIES[backend]
    for rows in spans(len(space.gallery), max(64, space.memory // (4 * library.row_bytes(space.dim)))):
        whole = len(rows) == len(space.gallery)
        panel = space.between(space.queries, space.gallery if whole else space.gallery.subset(rows))
        best = _certified(panel, library(panel), queries, k, exclusions.within(np.arange(len(space.queries)), rows))
        found = Pairs.join([found, best._replace(row=rows[best.row])]).best(k)
        space.advance(len(rows) / len(space.gallery))
    return found


def _certified(space: Space, library: libraries.Library, queries: np.ndarray, k: int, exclusions: Exclusions) -> Pairs:
    """Takes true keys for a library's candidates, and asks for more until no other row can be among the nearest."""
    proven = []
    size = len(space.gallery)
    width = k + min(exclusions.most, k) + 1
    for _ in range(3):
        width = min(width, size)
        unproven = [queries[:0]]
        for span in spans(len(queries), max(1, space.memory // (8 * (128 * width + 16 * space.dim)))):
            block = queries[span]
            rows, lower_bound = library.propose(block, width)
            place = np.repeat(np.arange(len(block)), width)
            visible = exclusions.visible(block[place], rows.ravel())
            place, rows = place[visible], rows.ravel()[visible]
            best = Pairs(place, rows, space.keys(block[place], rows)).best(k)
            last = best.take(places(best.query) == k - 1)
            complete = np.full(len(block), width == size)
            complete[last.query] |= library.in_units(last.key) < lower_bound[last.query]
            best = best.take(complete[best.query])
            proven.append(best._replace(query=block[best.query]))
            unproven.append(block[~complete])
        queries, width = np.concatenate(unproven), 4 * width
    if len(queries):  # these have very many tied or excluded rows
        rest = Space(space.queries.subset(queries), space.gallery, space.distance, space.memory, space.tuned_for)
        best = _search(rest, k, exclusions.within(queries, np.arange(size)), "torch")
        proven.append(best._replace(query=queries[best.query]))
    return Pairs.join(proven)


class _Shortlists:
    """Keeps the pairs that may be among the k nearest, and computes their true keys as late as possible."""

    def __init__(self, space: Space, k: int, exclusions: Exclusions) -> None:
        self.space, self.estimator, self.k, self.exclusions = space, Estimator(space), k, exclusions
        self.matrices = KeyMatrices(space)
        self.highs = np.full((len(space.queries), k), np.inf)  # the k least upper bounds so far
        self.bounds = np.full(len(space.queries), np.inf)  # no key above this is among the k nearest
        self.candidates: list[Found] = []
        self.waiting = 0
        self.settled = Pairs.join([])

    def screen(self) -> None:
        """Settles the queries for which a first pass in int8 is enough, and sets their bounds to minus infinity."""
        screen = Screen(self.estimator, self.bounds, np.full(len(self.bounds), self.k + self.exclusions.most))
        self.bounds = screen.bounds
        for found in screen:
            self._keep(found.take(self.exclusions.visible(found.query, found.row)))
        given_up = np.isnan(screen.bounds)
        self.settled = self.settle().take(~given_up[self.settled.query])
        self.bounds = np.where(given_up, np.inf, -np.inf)

    def open(self, queries: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.bounds[queries] > -np.inf)

    def visit(self, tile: Tile) -> None:
        bounds = self.bounds[tile.queries]
        too_many = len(tile.queries) * (2 * self.k + len(tile.rows) / 32)
        found = None if np.isinf(bounds).all() else tile.below(bounds, self.exclusions, too_many)
        if found is None:
            found = self._own_best(tile, bounds, too_many) or self._own_best(
                tile.refined(self.estimator), bounds, np.inf
            )
        assert found is not None
        if len(found.query):
            self._tighten(found)
            self._keep(found.take(found.low <= self.bounds[found.query]))

    def _keep(self, found: Found) -> None:
        self.candidates.append(found)
        self.waiting += len(found.query)
        if self.waiting > max(4 * self.highs.size, self.space.memory // 256):
            self.settle()

    def _own_best(self, tile: Tile, bounds: np.ndarray, most: float) -> Found | None:
        """Candidates under the tile's own k-th value, for when the bounds so far let too many pairs through."""
        tile = tile.without(self.exclusions)
        if self.matrices.zero_key is not None:  # of rows with equal keys, only the first k can be among the nearest
            tied = self.matrices.disjoint(tile.queries, tile.rows) & (tile.values < torch.inf)
            late = tied & (tied.cumsum(1, dtype=torch.int32) > self.k)
            tile = tile._replace(values=tile.values.masked_fill(late, torch.inf))
        if self.k <= len(tile.rows):
            bounds = np.minimum(bounds, tile.kth(self.k) + tile.slack())
        return tile.below(bounds, NO_EXCLUSIONS, most)

    def _tighten(self, found: Found) -> None:
        """Lowers the bound of each query to the k-th least upper bound seen so far."""
        place = places(found.query)
        touched = found.query[place == 0]
        merged = np.full((len(touched), self.k + place.max() + 1), np.inf)
        merged[:, : self.k] = self.highs[touched]
        merged[np.cumsum(place == 0) - 1, self.k + place] = found.high
        merged.partition(self.k - 1)
        self.highs[touched], self.bounds[touched] = merged[:, : self.k], merged[:, self.k - 1]

    def settle(self) -> Pairs:
        """Computes the candidates' true keys, and returns the k best pairs so far."""
        alive = [found.take(found.low <= self.bounds[found.query]) for found in self.candidates]
        query, row, _ = Pairs.join([Pairs(*found[:3]) for found in alive])
        self.candidates, self.waiting = [], 0
        self.settled = Pairs.join([self.settled, Pairs(query, row, self.space.keys(query, row))]).best(self.k)
        return self.settled
