"""One pass over all pairs, which counts those below a range of keys and hands over those that may lie within it.

Pairs are of two kinds, which are counted apart. Several windows share the products of one pass.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.arrays import host
from ..kernels.sorting import flat_nonzero
from .distances import Cosine
from .estimates import Estimator
from .matrices import KeyMatrices
from .space import Space
from .sweep import sweep
from .tiles import Tile
from .vectors import on

# From query and gallery numbers, which broadcast, a mask for each of the two kinds. A pair in neither is left out.
Kinds = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Batch(NamedTuple):
    """Pairs of one kind from one tile. Each true key lies between `low` and `low + slack`."""

    kind: int
    queries: np.ndarray
    rows: np.ndarray
    places: np.ndarray  # in the flattened tile
    low: np.ndarray
    slack: float

    def take(self, which: np.ndarray) -> "Batch":
        return self._replace(places=self.places[which], low=self.low[which])

    def true_keys(self, space: Space) -> np.ndarray:
        if not self.slack:
            return self.low
        i, j = np.divmod(self.places, len(self.rows))
        return space.keys(self.queries[i], self.rows[j])


class Window:
    """The keys from `low` to `high`, inclusive. A subclass says what becomes of the pairs that may lie there.

    A pair is counted in `below` only if its key is surely lower, and passed over only if its key is surely higher.
    """

    kinds: Sequence[int] = (0, 1)  # those of interest
    refine = False  # whether to tighten the bounds in a tile that has many pairs within the window
    exact = False  # whether `add` gets true keys
    needs_float64 = False  # whether float32 estimates are of no use

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high
        self.below = np.zeros(2, np.int64)

    def begin(self) -> None:
        """Called before the pairs of each space."""

    def add(self, batch: Batch, space: Space) -> None:
        raise NotImplementedError

    def offer(self, batch: Batch, space: Space) -> None:
        """Counts the pairs that are below the window, and adds those that may be within it."""
        batch = self._within(batch)
        if self.exact and batch.slack and len(batch.low):
            batch = self._within(batch._replace(low=batch.true_keys(space), slack=0.0))
        if len(batch.low):
            self.add(batch, space)

    def _within(self, batch: Batch) -> Batch:
        below = batch.low < self.low - batch.slack
        self.below[batch.kind] += np.count_nonzero(below)
        within = ~below & (batch.low <= self.high)
        return batch if within.all() else batch.take(np.flatnonzero(within))


def scan(space: Space, kinds: Kinds, windows: Sequence[Window], fraction: float = 1.0) -> None:
    """Shows this part's pairs to the windows. `fraction` is as for `sweep`.

    In a set that is searched against itself, `kinds` must leave out each pair whose query is not before its row.
    """
    for window in windows:
        window.begin()
    scanner = _Scanner(space, kinds, windows)
    sweep(scanner.units.estimator, scanner, fraction)


class _Units(NamedTuple):
    """An estimator, and the way between its estimates and keys."""

    estimator: Estimator
    margin: float = 0.0  # how far a key may lie outside the estimator's bounds

    def estimated(self, key: float, largest: float) -> float:
        """What to compare estimates with, within their dtype's range. Rounding it cannot carry it across one."""
        with np.errstate(over="ignore"):
            return min(max(float(self.estimator.estimated(np.array(key + self.margin))), -largest), largest)

    def keys(self, estimates: np.ndarray) -> np.ndarray:
        """Lower bounds on the keys, and never -0.0."""
        keys = np.multiply(estimates, self.estimator.zoom**-2, dtype=np.float64)
        return np.add(keys, self.estimator.shift - self.margin + 0.0, out=keys)

    def slack(self, tile: Tile) -> float:
        """In keys. A twentieth more covers the rounding of these conversions."""
        return 1.05 * (float(tile.slack().max()) / self.estimator.zoom**2 + 2 * self.margin)


def _in_float64(estimator: Estimator) -> _Units:
    """The tightest estimates.

    Cosine's `error` is an absolute bound divided by a small key, so it is hundreds of times too wide for most keys.
    Unless all points are close together, the absolute bound takes its place, as a margin.
    """
    space, fine = estimator.space, copy.copy(estimator)
    fine.dtype = torch.float64
    if isinstance(space.distance, Cosine):
        margin = space.distance.error(space.dim) * Cosine._NEAR
        if fine.operand("gallery", space.gallery.sample(16), fine.dtype).slack.mean() > margin * fine.zoom**2:
            distance = copy.copy(space.distance)
            vars(distance)["error"] = super(Cosine, distance).error
            fine.space = dataclasses.replace(space, distance=distance)
            return _Units(fine, margin)
    return _Units(fine)


class _Values(NamedTuple):
    """Some or all of a tile's values, flat and on the host."""

    values: np.ndarray
    units: _Units | None = None  # None if they are true keys
    slack: float = 0.0

    def split(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """A mask of those that are below the window, and the places of those that may be within it."""
        low, high = window.low - self.slack, window.high
        if self.units is not None:
            low, high = (self.units.estimated(key, float(np.finfo(self.values.dtype).max)) for key in (low, high))
        below = self.values < low
        return below, np.flatnonzero((self.values <= high) > below)

    def lows(self, places: np.ndarray) -> np.ndarray:
        return self.values[places] if self.units is None else self.units.keys(self.values[places])


class _Scanner:
    def __init__(self, space: Space, kinds: Kinds, windows: Sequence[Window]) -> None:
        self.space, self.kinds, self.windows = space, kinds, windows
        self.matrices, self.units = KeyMatrices(space), _Units(Estimator(space))
        if any(window.needs_float64 for window in windows) and self.matrices.grid is None:
            self.units = self.fine_units

    @functools.cached_property
    def fine_units(self) -> _Units:
        return _in_float64(self.units.estimator)

    def open(self, queries: np.ndarray) -> np.ndarray:
        return np.arange(len(queries))

    def visit(self, tile: Tile) -> None:
        if self.space.queries is self.space.gallery and tile.queries[0] > tile.rows[0]:
            return  # the mirror image of the last tile
        if (places := self._few_near(tile)) is None:
            masks = [mask.reshape(-1) for mask in self.kinds(tile.queries[:, None], tile.rows)]
        else:
            i, j = np.divmod(places, len(tile.rows))
            masks = list(self.kinds(tile.queries[i], tile.rows[j]))
        estimates, refined = _Values(_flat(tile.values, places), self.units, self.units.slack(tile)), None
        for window in self.windows:
            below, within = (values := estimates).split(window)
            found = [within[masks[kind][within]] for kind in window.kinds]
            # Rescoring one pair takes as long as refining a hundred.
            if window.refine and sum(map(len, found)) > 64 + tile.values.numel() / 128:
                refined = refined or self._refined(tile, places) or estimates
                if refined is not estimates:
                    below, within = (values := refined).split(window)
                    found = [within[masks[kind][within]] for kind in window.kinds]
            for kind, own in zip(window.kinds, found, strict=True):
                window.below[kind] += np.count_nonzero(below & masks[kind])
                if len(own):
                    in_tile = (own if places is None else places[own]).astype(np.int32)
                    batch = Batch(kind, tile.queries, tile.rows, in_tile, values.lows(own), values.slack)
                    window.offer(batch, self.space)

    def _few_near(self, tile: Tile) -> np.ndarray | None:
        """The places of the pairs that are not beyond all windows; None if some of the rows show that many are not."""
        top = self.units.estimated(max(window.high for window in self.windows), torch.finfo(tile.values.dtype).max)
        some = tile.values[::17] <= top
        if int(some.count_nonzero()) > some.numel() / 32:
            return None
        places = flat_nonzero(tile.values <= top)
        return places if len(places) < tile.values.numel() / 8 else None

    def _refined(self, tile: Tile, places: np.ndarray | None) -> _Values | None:
        if (keys := self.matrices(tile.queries, tile.rows)) is not None:
            return _Values(_flat(keys, places))
        if tile.values.dtype == torch.float64:
            return None
        tile = tile.refined(self.fine_units.estimator)
        return _Values(_flat(tile.values, places), self.fine_units, self.fine_units.slack(tile))


def _flat(values: Tensor, places: np.ndarray | None) -> np.ndarray:
    return host(values.reshape(-1) if places is None else values.take(on(values.device, places)))
