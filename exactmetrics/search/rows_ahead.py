"""The positions of a few given pairs, the *probes*, found by counting the gallery rows that come before each.

Counts add up over parts and over shards of the gallery, and one pass serves every k. A query drops out of the search
as soon as all its probes are known to lie too far down the ranking to matter.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.sorting import counted_nonzero
from .estimates import Estimator
from .matrices import KeyMatrices
from .pairs import Exclusions
from .sketch import plan_sketch
from .space import Space
from .sweep import sweep
from .tiles import Found, Tile, count_below, just_above, masked
from .vectors import on, spans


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
    if not probes.keys.size or not len(space.gallery):
        return np.zeros(probes.keys.shape, np.int64), np.zeros(len(probes.keys), bool)
    counter = _Counter(space, probes, exclusions)
    queries = np.flatnonzero(counter.live)
    sketch, easy = plan_sketch(counter.estimator, queries, counter.bounds(queries), probes.enough[queries].max(1))
    for estimator, chosen in [(sketch, queries[easy]), (counter.estimator, queries[~easy])]:
        if len(chosen):
            counter.admit(chosen)
            sweep(estimator, counter, len(chosen) / len(queries))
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
        self._update_live(np.arange(queries))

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
            if self.width <= 64 and (keys := self.matrices(tile.queries, tile.rows)) is not None:
                self._count_keys(tile, keys)
            else:
                self._count(tile.refined(self.estimator), force=True)
        if self.waiting > min(2**17, self.space.memory // 512):
            self.resolve()

    def _count(self, tile: Tile, force: bool) -> bool:
        """Counts the tile. Without `force`, returns False instead if that would leave too many pairs in doubt."""
        live = self._live(tile.queries)
        width, size = int(live.max()), tile.values.numel()
        doubts = np.inf if force else 256 + size / 64
        bounds = np.where(live > 0, self.bounds(tile.queries), -np.inf)
        # A pass over the tile for each probe costs as much as handling one pair in 200 by itself.
        found = tile.below(bounds, self.exclusions, size * width / 200 if width <= 64 else np.inf)
        if found is None:
            return self._count_densely(tile.without(self.exclusions), width, doubts)
        sure = self._first_above(found.query, found.high)
        doubtful = self._in_doubt(found, sure)
        if np.count_nonzero(doubtful) > doubts:
            return False
        np.add.at(self.steps.reshape(-1), found.query * (self.width + 1) + sure, 1)
        self._update_live(found.query[np.diff(found.query, prepend=-1) != 0])
        self._defer(found.query[doubtful], found.row[doubtful], sure[doubtful])
        return True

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

    def _count_keys(self, tile: Tile, keys: Tensor) -> None:
        width = int(self._live(tile.queries).max())
        self.tied[tile.queries] = True
        keys = masked(keys, tile.queries, tile.rows, self.exclusions)
        limits = on(keys.device, self.probes.keys[tile.queries, :width])
        cuts = np.searchsorted(tile.rows, self.probes.cuts[tile.queries, :width])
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
        self._update_live(np.unique(queries))
