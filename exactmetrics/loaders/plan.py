"""The plan of a pass whose batches follow its sampler."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from ..core.identity.cursor import Placement, Samples, Source
from ..core.identity.hashing import checksum
from ..errors import CoverageError
from .datasets import length
from .indexed import Indexed
from .layout import CHUNK
from .recording import Recording

_LONG_RANGE = 2**22


class SamplerPlan:
    """A `Plan` that takes each batch from a recording as the loop reaches it."""

    def __init__(self, recording: Recording, dataset: Any, trim: bool) -> None:
        layout = recording.layout()
        self._recording, self._trim = recording, trim
        self._steps: dict[int, tuple[Placement, Samples]] = {}  # of one block: each batch, and the samples up to it
        self.source = Source(
            length(dataset), _subset_checksum(dataset), layout.shard, layout.rows, layout.checksum, layout.random
        )
        self.padded, self.shuffled = layout.padded, layout.random or layout.shuffled
        self.trimmed = trim or layout.batch_size in (None, 1)  # a batch of one sample is never partly padding

    def __getitem__(self, step: int) -> Placement:
        return (self._steps.get(step) or self._load_block(step))[0]

    def handed(self, steps: int) -> Samples:
        if (known := self._steps.get(steps - 1)) is not None:
            return known[1]
        block = self._recording.block(steps - 1)
        return (0, 0) if block is None else block.handed(min(steps, block.stop))

    def _load_block(self, step: int) -> tuple[Placement, Samples]:
        block = self._recording.block(step)
        if block is None or step >= block.stop:
            raise CoverageError(
                "The loader gave more batches than it took from its sampler, or something is reading ahead of the "
                "loop, so its rows cannot be placed. Pass `index=` to update instead."
            )
        self._steps = steps = {
            n: (block.placement(n, self._trim), block.handed(n + 1)) for n in range(step, block.stop)
        }
        return steps[step]


def _subset_checksum(dataset: Any) -> int:
    """Tells apart subsets of equal length, which ranks may have cut from one dataset by hand."""
    if isinstance(dataset, Indexed):
        return _subset_checksum(dataset.dataset)
    if not isinstance(dataset, Subset):
        return 0
    indices: Any = dataset.indices
    size, total = len(indices), 0
    if isinstance(indices, range) and size > _LONG_RANGE:
        indices = indices[:2]  # with the size, they determine the rest
    elif not isinstance(indices, (list, tuple, range)):
        indices = np.asarray(indices)
    for start in range(0, len(indices), CHUNK):
        chunk = np.asarray(indices[start : start + CHUNK])
        if chunk.dtype.kind not in "iu":
            return 0
        total += checksum(chunk.astype(np.int64) * size + np.arange(start, start + len(chunk)))
    return (total + 3 * _subset_checksum(dataset.dataset)) % 2**32
