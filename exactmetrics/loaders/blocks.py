"""Works out the placements of several batches at once, which costs far less than one batch at a time."""

import itertools
from typing import Any

import numpy as np

from ..core.identity.cursor import Placement, Samples, landmarks
from ..core.identity.hashing import MODULUS, mix
from .layout import PADDING, Layout, as_ids, untrackable


class Block:
    """The batches from step `start` up to step `stop` of a loop.

    Args:
        items: what the sampler gave for these batches.
        number: that of the first of them, among the sampler's items.
        before: the real samples of all earlier steps.
    """

    def __init__(
        self, layout: Layout, dataset_size: int, items: list[Any], number: int, start: int, before: Samples
    ) -> None:
        self.start, self.stop = start, start + len(items)
        batched = layout.batch_size is not None
        self._ids = ids = as_ids(list(itertools.chain.from_iterable(items)) if batched else items)
        sizes = list(map(len, items)) if batched else [1] * len(items)
        ends = np.array([0, *itertools.accumulate(sizes)])
        batch = np.repeat(np.arange(len(items)), sizes)
        self._positions = positions = layout.positions(number + batch, np.arange(len(ids)) - ends[batch])
        real = positions != PADDING
        if layout.order is not None and not np.array_equal(layout.order[positions[real]], ids[real]):
            raise untrackable("Accelerate dealt its batches in an unknown way")
        counts, checksums = np.zeros(len(ids) + 1, np.int64), np.zeros(len(ids) + 1, np.uint64)
        counts[0], checksums[0] = before
        counts[1:], checksums[1:] = real, mix(ids) * real
        self._ends: list[int] = ends.tolist()
        self._counts: list[int] = counts.cumsum()[ends].tolist()
        self._checksums: list[int] = checksums.cumsum()[ends].tolist()
        self._with_landmark = set(batch[landmarks(ids, dataset_size)].tolist())

    def placement(self, step: int, trim: bool) -> Placement:
        at = step - self.start
        first, end = self._ends[at], self._ends[at + 1]
        ids, positions = self._ids[first:end], self._positions[first:end]
        checksum = (self._checksums[at + 1] - self._checksums[at]) % MODULUS
        if self._counts[at + 1] - self._counts[at] == end - first:
            return Placement(ids, None, positions, checksum, at in self._with_landmark)
        real = np.flatnonzero(positions != PADDING)
        if trim and len(real):
            return Placement(ids[real], None, positions[real], checksum, at in self._with_landmark)
        return Placement(ids, real, positions[real], checksum, at in self._with_landmark)

    def rows_to_keep(self, step: int) -> list[int] | None:
        """The real rows of a batch that also has padding; None for any other batch."""
        at = step - self.start
        first, end = self._ends[at], self._ends[at + 1]
        if self._counts[at + 1] - self._counts[at] in (0, end - first):
            return None
        return np.flatnonzero(self._positions[first:end] != PADDING).tolist()

    def handed(self, steps: int) -> Samples:
        """The real samples of the loop's first `steps` batches."""
        return self._counts[steps - self.start], self._checksums[steps - self.start]
