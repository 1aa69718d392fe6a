"""Where a tracked loop stands: what a loader tells the metrics about the batch in hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...distributed.transport import world_size
from ...errors import CoverageError
from .hashing import MODULUS, mix


class Source(NamedTuple):
    """What a rank knows of the data behind a loader, in constant size."""

    size: int  # of the dataset; -1 if it has no length
    subset: int  # checksum of a Subset's indices
    shard: tuple[int, ...]  # (rank, ranks) for each layer that shards; empty if none is known to
    rows: int  # how many rows the sampler gives: to the whole job if `shard` is known, else to this rank
    checksum: int  # of those rows' ids
    random: bool  # whether the sampler draws its rows at random

    @property
    def shards(self) -> int:
        return math.prod(self.shard[1::2])


class Placement(NamedTuple):
    """The rows of one batch. All but `size` and `real` describe only those that are not padding."""

    size: int
    real: np.ndarray | None  # their places in the batch; None if all are real
    ids: np.ndarray
    positions: np.ndarray
    checksum: int


class Plan:
    """Every row that one pass over a loader gives this rank. A position of -1 marks padding."""

    def __init__(self, source: Source, ids: np.ndarray, positions: np.ndarray, sizes: list[int]) -> None:
        self.source, self.ids, self.positions = source, ids, positions
        ends = np.cumsum([0, *sizes])
        real = positions >= 0
        self._ends = ends.tolist()
        self._real = np.concatenate([[0], np.cumsum(real)])[ends].tolist()
        self._checksums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mix(ids) * real)])[ends].tolist()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def unpadded(self, step: int) -> tuple[int, int] | None:
        """The size and checksum of a batch, if it is there and all of its rows are real."""
        if step + 1 >= len(self._ends):
            return None
        size, checksum = self._ends[step + 1] - self._ends[step], self._checksums[step + 1] - self._checksums[step]
        return (size, checksum % MODULUS) if self._real[step + 1] - self._real[step] == size else None

    def __getitem__(self, step: int) -> Placement:
        if step + 1 >= len(self._ends):
            raise CoverageError(
                f"The loader gave more than the {len(self)} batches of its sampler, so its rows cannot be "
                "placed. Pass `index=` to update instead."
            )
        start, end = self._ends[step], self._ends[step + 1]
        ids, positions = self.ids[start:end], self.positions[start:end]
        checksum = (self._checksums[step + 1] - self._checksums[step]) % MODULUS
        if self._real[step + 1] - self._real[step] == end - start:
            return Placement(end - start, None, ids, positions, checksum)
        real = np.flatnonzero(positions >= 0)
        return Placement(end - start, real, ids[real], positions[real], checksum)


@dataclass(eq=False)
class Pass:
    """One run through one loader on this rank. States refer to it; the loop marks it finished."""

    loader: Any = None  # equal for two passes over one loader; None once stored
    partial: bool = False  # cut short on purpose
    finished: bool = False
    source: Source | None = None
    dataset: Any = None  # a weak reference, where the dataset allows one
    computed: bool = False  # whether a result has been taken since it began

    def repeats(self, earlier: "Pass | None") -> bool:
        """Whether this is another pass over the loader of an `earlier` one; a stored one is known by its data."""
        if earlier is None or earlier is self or earlier.source is None or self.source is None:
            return False
        if earlier.loader is None:
            return earlier.source[:2] == self.source[:2]
        # A loader that is built anew for each epoch gives the same rows of the same dataset, after a compute.
        rebuilt = earlier.computed and earlier.source[:5] == self.source[:5] and earlier._reads(self.dataset)
        return rebuilt or earlier.loader == self.loader

    def _reads(self, dataset: Any) -> bool:
        return self.dataset is not None and dataset is not None and self.dataset() is dataset() is not None


class Cursor:
    """The loop's side of tracking. Without `draw` it only says that every row counts, as in training."""

    def __init__(self, origin: Pass, draw: Callable[[], Plan] | None = None) -> None:
        self.origin, self.draw = origin, draw
        self.step = -1
        self.replicated = False  # whether other ranks may hold the same shard; known with the plan
        self._plan: Plan | None = None

    def plain(self) -> tuple[int, int] | None:
        """The size and checksum of the batch in hand, if that is all there is to know of it."""
        return None if self._plan is None or self.replicated else self._plan.unpadded(self.step)

    def placement(self) -> Placement:
        """The batch in hand. The plan is drawn, and a loader refused, only when an update relies on it."""
        if self._plan is None:
            assert self.draw is not None
            self._plan = self.draw()
            self.origin.source = self._plan.source
            self.replicated = self._plan.source.shards < world_size()
        return self._plan[self.step]
