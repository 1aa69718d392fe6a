"""The positions of a few given pairs, the *probes*, found by counting the gallery rows that come before each.

Counts add up over parts and over shards of the gallery, and one pass serves every k. A query drops out of the search
as soon as all its probes are known to lie too far down the ranking to matter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels import extension
from ..kernels.arrays import host
from ..kernels.dispatch import is_host
from ..kernels.neighbors import place_values
from ..kernels.sorting import counted_nonzero
from ..kernels.threads import in_threads
from .clumps import find_clumps
from .estimates import Estimator
from .matrices import KeyMatrices
from .pairs import Exclusions, places_among, without_repeats
from .screen import Screen, can_screen
from .sketch import plan_sketch
from .space import Space
from .sweep import sweep
from .tiles import Found, Tile, count_below, just_above, masked
from .vectors import CACHE, on, spans

_MOST_PASSES = 64  # over a tile, one for each probe


class Probes(NamedTuple):
    """For each query a row of probes in ranking order, padded with infinite keys.

    A gallery row is ahead of a probe if its key is lower, or equal and its number is below the probe's `cut`.
    """

    keys: np.ndarray
    rows: np.ndarray  # the probe's own gallery row; -1 if that is in another shard
    cuts: np.ndarray
    enough: np.ndarray  # from this count on, a probe's exact count is of no interest; 0 for padding


def count_ahead(space: Space, probes: Probes, exclusions: Exclusions) -> tuple[np.ndarray, np.ndarray]:
    """How many rows of this part, not excluded, are ahead of each probe. Counting may stop at `enough`.

    It also flags the queries for which another row may have the very key of a probe that is still counted.
    """
    if not (clumps := find_clumps(space)):
        return _count_ahead(space, probes, exclusions)
    counts, tied = np.zeros(probes.keys.shape, np.int64), np.zeros(len(probes.keys), bool)
    of_query, of_row = np.full(len(space.queries), -1), np.full(len(space.gallery), -2)
    beyond = np.ones(probes.keys.shape, bool)  # whether a row outside its query's clump can be ahead of a probe
    for number, (queries, rows, reach) in enumerate(clumps):
        of_query[queries], of_row[rows] = number, number
        keys, own, cuts, wanted = (column[queries] for column in probes)
        own = np.where((own >= 0) & (of_row[own] == number), places_among(rows, own), -1)
        inner = Probes(keys, own, places_among(rows, cuts), wanted)
        counts[queries], tied[queries] = _count_ahead(
            space.within(queries, rows), inner, exclusions.within(queries, rows)
        )
        beyond[queries] = keys >= reach
    most = exclusions.most + max(len(clump.rows) for clump in clumps)
    counted = Exclusions(lambda q, g: (of_query[q] == of_row[g]) | exclusions.holds(q, g), most)
    more, tied_too = _count_ahead(space, probes._replace(enough=(probes.enough - counts) * beyond), counted)
    return counts + more * beyond, tied | tied_too


def _count_ahead(space: Space, probes: Probes, exclusions: Exclusions) -> tuple[np.ndarray, np.ndarray]:
    if not (probes.enough > 0).any() or not len(space.gallery):
        return np.zeros(probes.keys.shape, np.int64), np.zeros(len(probes.keys), bool)
    counter = _Counter(space, probes, exclusions)
    queries = counter.screen() if can_screen(space) else np.flatnonzero(counter.live)
    sketch, easy = plan_sketch(counter.estimator, queries, counter.bounds(queries), probes.enough[queries].max(1))
    for estimator, chosen in [(sketch, queries[easy]), (counter.estimator, queries[~easy])]:
        if len(chosen):
            counter.admit(chosen)
            sweep(estimator, counter, len(chosen) / len(space.queries))
    counter.resolve()
    return counter.steps.cumsum(1)[:, :-1], counter.tied


class _Counter:
    """Counts rows tile by tile. Pairs whose estimates are too close to a probe wait in `doubts` for their true keys.

    A row that is ahead of one probe is ahead of all later ones. So `steps` records it once, at the first such probe,
    and the counts are the cumulative sums of `steps`.
    """

    def __init__(self, space: Space, probes: Probes, exclusions: Exclusions) -> None:
        self.space, self.probes, self.exclusions = space, probes, exclusions
        queries, self.width = probes.keys.shape
        self.estimator, self.matrices = Estimator(space), KeyMatrices(space)
        self.levels = self.estimator.estimated(probes.keys)
        self.admitted = np.zeros(queries, bool)  # which queries the current sweep is for
        self.steps = np.zeros((queries, self.width + 1), np.int64)
        self.live = np.zeros(queries, np.int64)  # for each query, how many leading probes are still counted
        self.tied = np.zeros(queries, bool)
        self.doubts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.waiting = self.failures = 0
        self.on_host = is_host(space.device)
        self.most_passes = 6 if self.on_host and extension.level else _MOST_PASSES
        self._update_live(np.arange(queries))

    def screen(self) -> np.ndarray:
        """Counts with a first pass in int8. Returns the queries that it gave up, which start again from 0."""
        everyone, enough = np.arange(len(self.live)), self.probes.enough
        bounds = np.where(self.live > 0, self.bounds(everyone), -np.inf)
        screen = Screen(self.estimator, bounds, enough.max(1).clip(min=1) + self.exclusions.most, self.levels[:, 0])

        def drop_deep_probes() -> np.ndarray:
            # A bound falls below a probe only if there are enough rows within that bound.
            first = np.count_nonzero(~(self.levels > screen.bounds[:, None]), axis=1)
            self.steps[everyone, first] += enough.max()
            self._update_live(everyone)
            return np.where(self.live > 0, self.bounds(everyone), -np.inf)

        for found in screen:
            found = found.take(np.flatnonzero(found.low <= drop_deep_probes()[found.query]))
            found = found.take(self.exclusions.visible(found.query, found.row))
            self._record(found, np.inf)
            self._resolve_if_many()
        drop_deep_probes()
        self.resolve()
        given_up = np.flatnonzero(np.isnan(screen.bounds) & (self.live > 0))
        self.steps[given_up] = 0
        self._update_live(given_up)
        return given_up

    def open(self, queries: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._live(queries))

    def admit(self, queries: np.ndarray) -> None:
        self.admitted[:] = False
        self.admitted[queries] = True

    def _live(self, queries: np.ndarray) -> np.ndarray:
        return self.live[queries] * self.admitted[queries]

    def bounds(self, queries: np.ndarray) -> np.ndarray:
        """The key, in the units of the estimates, of each query's last probe that is still counted."""
        return self.levels[queries, self.live[queries] - 1]

    def _update_live(self, queries: np.ndarray) -> None:
        wanted = self.steps[queries].cumsum(1)[:, :-1] < self.probes.enough[queries]
        self.live[queries] = (wanted * np.arange(1, self.width + 1)).max(1)

    def visit(self, tile: Tile) -> None:
        # After three tiles in a row whose estimates left too much in doubt, try estimates on every eighth only.
        if (self.failures < 3 or self.failures % 8 == 0) and self._count(tile, force=False):
            self.failures = 0
        else:
            self.failures += 1
            if (self.width <= _MOST_PASSES or self.on_host) and (
                keys := self.matrices(tile.queries, tile.rows)
            ) is not None:
                self._count_keys(tile, keys)
            elif self.matrices.zero_key is not None:
                self._count_sparse(tile, self.matrices.zero_key)
            else:
                self._count(tile.refined(self.estimator), force=True)
        self._resolve_if_many()

    def _resolve_if_many(self) -> None:
        if self.waiting > min(2**17, self.space.memory // 512):
            self.resolve()

    def _count(self, tile: Tile, force: bool) -> bool:
        """Counts the tile. Without `force`, returns False instead if that would leave too many pairs in doubt."""
        live = self._live(tile.queries)
        width, size = int(live.max()), tile.values.numel()
        doubts = np.inf if force else 256 + size / 64
        bounds = np.where(live > 0, self.bounds(tile.queries), -np.inf)
        # A pass over the tile for each probe costs as much as handling one pair in 200 by itself.
        most = size * min(width, self.most_passes) / 200 if width <= _MOST_PASSES or self.on_host else np.inf
        found = tile.below(bounds, self.exclusions, most)
        if found is None and self._looks_up(width, tile.values):
            return self._place(tile, tile.values, doubts)
        if found is None:
            return self._count_densely(tile.without(self.exclusions), width, doubts)
        return self._record(found, doubts)

    def _looks_up(self, width: int, values: Tensor) -> bool:
        """Whether `_place` is faster than passes over the values, which cost more in float64."""
        passes = width * (4 if values.dtype == torch.float64 else 1)
        return self.on_host and (extension.level is not None or passes > _MOST_PASSES)

    def _record(self, found: Found, doubts: float) -> bool:
        """Counts these pairs, unless more than `doubts` of them are in doubt."""
        sure = self._first_above(found.query, found.high)
        doubtful = self._in_doubt(found, sure)
        if np.count_nonzero(doubtful) > doubts:
            return False
        np.add.at(self.steps.reshape(-1), found.query * (self.width + 1) + sure, 1)
        self._update_live(without_repeats(found.query))
        self._defer(found.query[doubtful], found.row[doubtful], sure[doubtful])
        return True

    def _count_sparse(self, tile: Tile, key: float) -> None:
        """Pairs without a non-zero element in common all have this key, so they need no estimates."""
        zero = self.matrices.disjoint(tile.queries, tile.rows)
        far = torch.finfo(torch.float32).max / 2
        few = self.width <= _MOST_PASSES  # among many probes, float32 leaves too much in doubt
        if not (few and self._count(tile._replace(values=tile.values.masked_fill(zero, far)), force=False)):
            refined = tile.refined(self.estimator)
            self._count(refined._replace(values=refined.values.masked_fill_(zero, far)), force=True)
        width = int(self._live(tile.queries).max())
        zero = zero & on(zero.device, ~self.exclusions.holds(tile.queries[:, None], tile.rows))
        keys, cuts = self.probes.keys[tile.queries, :width], self.probes.cuts[tile.queries, :width]
        ends = np.where(keys == key, places_among(tile.rows, cuts), (keys > key) * len(tile.rows))
        before = zero.cumsum(1, dtype=torch.int32).gather(1, on(zero.device, (ends - 1).clip(min=0)))
        self.tied[tile.queries] |= (keys == key).any(1)
        self._add(tile.queries, host(before) * (ends > 0) * self._is_live(tile, width))

    def _count_densely(self, tile: Tile, width: int, doubts: float) -> bool:
        levels = np.where(self._is_live(tile, width), self.levels[tile.queries, :width], -np.inf)
        lows, highs = tile.column(levels - tile.slack()[:, None]), just_above(tile.column(levels))
        sure, possible = np.hsplit(count_below(tile.values, torch.cat([lows, highs], 1)), 2)
        unsure = possible - sure
        # Doubts about a probe that lies too deep anyway need no answer.
        counts = self.steps[tile.queries, :width].cumsum(1) + sure
        unsure[counts >= self.probes.enough[tile.queries, :width]] = 0
        if unsure.sum() > doubts:
            return False
        self._add(tile.queries, sure)
        (places, probes), found = np.nonzero(unsure), []
        for span in spans(len(places), len(tile.queries)):
            at, probe = (on(tile.values.device, each[span]) for each in (places, probes))
            values = tile.values[at]
            between = (values >= lows[at, probe, None]) & (values < highs[at, probe, None])
            found.append(
                counted_nonzero(between, int(unsure[places[span], probes[span]].sum())) + span[0] * len(tile.rows)
            )
        if found:
            i, j = np.divmod(torch.cat(found).cpu().numpy(), len(tile.rows))
            self._defer(tile.queries[places[i]], tile.rows[j], ~probes[i])
        return True

    def _place(self, tile: Tile, values: Tensor, doubts: float, exact: bool = False) -> bool:
        """Looks each of the tile's estimates, or `exact` keys, up among the probes. On the host only."""
        open_ = self.open(tile.queries)
        queries, slack = tile.queries[open_], np.zeros(len(open_)) if exact else tile.slack()[open_]
        matrix = host((values if len(open_) == len(values) else values[open_]).contiguous())
        width = int(self.live[queries].max())

        def place(part: slice) -> tuple[np.ndarray, np.ndarray | None]:
            some = queries[part]
            skip = self.exclusions.holds(some[:, None], tile.rows)
            if exact:
                cuts = places_among(tile.rows, self.probes.cuts[some, :width])
                return place_values(matrix[part], skip, slack[part], self.probes.keys[some, :width], cuts, 0)
            most = int(min(skip.size, doubts + len(some) * width))
            counts, unsure = place_values(matrix[part], skip, slack[part], self.levels[some, :width], None, most)
            if unsure is None:
                return counts, None
            # A probe's own row is always that close to it, and is in its right place unless another probe is close too.
            i, j, after = unsure.T
            at, rows = some[i] * self.width + after - 1, tile.rows[j]
            own = (self.probes.rows.take(at) == rows) & (self.probes.cuts.take(at) <= rows)
            own &= (after == 1) | (self.levels.take(at - 1) < matrix[part][i, j])
            return counts, np.stack([some[i], rows, after])[:, ~own]

        step = max(1, 2 * CACHE // len(tile.rows))
        parts = [slice(start, start + step) for start in range(0, len(queries), step)]
        found: list[tuple[np.ndarray, Any]] = []
        for some in parts[:1], parts[1:]:  # the first part usually shows whether too much is in doubt
            found += in_threads(place, some)
            unsure = sum(np.inf if each is None else each.size // 3 for _, each in found)
            if unsure > doubts * len(found) / len(parts):
                return False
        self._add(queries, np.concatenate([counts[:, :-1] for counts, _ in found]).cumsum(1))
        if not exact:
            self._defer(*np.hstack([unsure for _, unsure in found]))
        return True

    def _count_keys(self, tile: Tile, keys: Tensor) -> None:
        width = int(self._live(tile.queries).max())
        self.tied[tile.queries] = True
        if self._looks_up(width, keys):
            self._place(tile, keys, 0, exact=True)
            return
        keys = masked(keys, tile.queries, tile.rows, self.exclusions)
        limits = on(keys.device, self.probes.keys[tile.queries, :width])
        cuts = places_among(tile.rows, self.probes.cuts[tile.queries, :width])
        # Equal keys are counted in; those from a probe's cut on are then taken out again.
        counts = count_below(keys, torch.where(on(keys.device, cuts > 0), just_above(limits), limits))
        columns = torch.arange(len(tile.rows), device=keys.device)
        split, late = np.nonzero((cuts > 0) & (cuts < len(tile.rows))), []
        for span in spans(len(split[0]), len(tile.queries)):
            at, probe, cut = (on(keys.device, each[span]) for each in (*split, cuts[split]))
            late.append(((keys[at] == limits[at, probe, None]) & (columns >= cut[:, None])).count_nonzero(1))
        if late:
            counts[split] -= torch.cat(late).cpu().numpy()
        self._add(tile.queries, counts * self._is_live(tile, width))

    def _is_live(self, tile: Tile, width: int) -> np.ndarray:
        return np.arange(width) < self._live(tile.queries)[:, None]

    def _add(self, queries: np.ndarray, counts: np.ndarray) -> None:
        """Adds to the counts of the first probes."""
        self.steps[queries, : counts.shape[1] + 1] += np.diff(counts, prepend=0, append=0)
        self._update_live(queries)

    def _first_above(self, queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        levels = self.levels.reshape(-1)
        return self._bisect(queries, lambda at: levels[at] > values)

    def _bisect(self, queries: np.ndarray, holds: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """For each query, the first of its probes (as a flat index) for which a monotone condition holds."""
        start, first = queries * self.width, np.zeros(len(queries), np.int64)
        for power in reversed(range(self.width.bit_length())):
            beyond = np.minimum(first + 2**power, self.width)
            first = np.where(holds(start + beyond - 1), first, beyond)
        return first

    def _in_doubt(self, found: Found, sure: np.ndarray) -> np.ndarray:
        return (sure > 0) & (self.levels[found.query, sure - 1] >= found.low)

    def _defer(self, queries: np.ndarray, rows: np.ndarray, probes: np.ndarray) -> None:
        self.doubts.append((queries, rows, probes))
        self.waiting += len(queries)

    def resolve(self) -> None:
        """Decides the pairs in doubt by their true keys.

        Each pair comes with a number: the probe at which it was provisionally recorded or, if negative, `~probe` for
        the only probe that is in doubt.
        """
        if not self.waiting:
            return
        queries, rows, probes = (np.concatenate(column) for column in zip(*self.doubts, strict=True))
        self.doubts, self.waiting = [], 0
        queries, rows, probes = (column[self.live[queries] > 0] for column in (queries, rows, probes))
        keys = self.space.keys(queries, rows)
        limits, cuts = self.probes.keys.reshape(-1), self.probes.cuts.reshape(-1)
        level = queries, self._bisect(queries, lambda at: keys <= limits[at]).clip(max=self.width - 1)
        self.tied[queries[(self.probes.keys[level] == keys) & (self.probes.rows[level] != rows)]] = True
        first = self._bisect(queries, lambda at: (keys < limits[at]) | ((keys == limits[at]) & (rows < cuts[at])))
        end = np.where(probes < 0, ~probes + 1, probes)
        first = np.clip(first, np.where(probes < 0, ~probes, 0), end)
        np.add.at(self.steps.reshape(-1), queries * (self.width + 1) + first, 1)
        np.add.at(self.steps.reshape(-1), queries * (self.width + 1) + end, -1)
        self._update_live(without_repeats(queries))
