"""Works out the placements of several batches at once, which costs far less than one batch at a time."""

import numpy as np

from ..core.identity.cursor import Placement, Samples, landmarks
from ..core.identity.hashing import MODULUS, mix
from .layout import PADDING, Layout, unpacked, untrackable

_new = tuple.__new__  # a NamedTuple's own constructor is a call in Python


class Block:
    """The batches from step `start` up to step `stop` of a loop.

    Args:
        batches: the packed indices of each.
        number: that of the first batch, among the sampler's items.
        before: the real samples of all earlier steps.
    """

    def __init__(
        self, layout: Layout, dataset_size: int, batches: list[bytes], number: int, start: int, before: Samples
    ) -> None:
        self.start, self.stop = start, start + len(batches)
        self._ids = ids = unpacked(b"".join(batches))
        sizes = np.array([len(batch) // 8 for batch in batches])
        ends = np.concatenate([[0], sizes.cumsum()])
        items, first_rows = np.arange(number, number + len(sizes)).repeat(sizes), ends[:-1].repeat(sizes)
        self._positions = positions = layout.positions(items, np.arange(len(ids)) - first_rows)
        real = positions != PADDING
        if layout.order is not None and ((layout.order[positions] != ids) & real).any():
            raise untrackable("Accelerate dealt its batches in an unknown way")
        self._with_landmark = set((items[landmarks(ids, dataset_size)] - number).tolist())

        hashes, counts = mix(ids), ends
        if not real.all():
            hashes, counts = hashes * real, np.concatenate([[0], real.cumsum()])[ends]
        checksums = np.concatenate([np.zeros(1, np.uint64), hashes.cumsum()])[ends] + np.uint64(before[1])
        self._ends: list[int] = ends.tolist()
        self._counts: list[int] = (counts + before[0]).tolist()
        self._checksums: list[int] = checksums.tolist()

    def placement(self, step: int, trim: bool) -> Placement:
        at = step - self.start
        first, end = self._ends[at], self._ends[at + 1]
        ids, positions, real = self._ids[first:end], self._positions[first:end], None
        if self._counts[at + 1] - self._counts[at] != end - first:
            real = np.flatnonzero(positions != PADDING)
            positions = positions[real]
            if trim and len(real):
                ids, real = ids[real], None
        checksum = (self._checksums[at + 1] - self._checksums[at]) % MODULUS
        return _new(Placement, (ids, real, positions, checksum, at in self._with_landmark))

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
