"""Learns the rows of a pass over a DataLoader, without changing what the loader yields."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from ..core.identity.cursor import Placement, Plan, Source
from ..core.identity.hashing import MODULUS, checksum, mix
from ..errors import CoverageError
from . import internals
from .indexed import Indexed, length
from .recording import Recorder, Recording
from .samplers import place, unplaceable


def loader_fault(loader: Any) -> str | None:
    """Why the loader's batches do not follow its sampler, if they do not."""
    plain = internals.plain_loader(loader)
    if internals.is_a(loader, "DataLoaderDispatcher"):
        return "Accelerate dispatches its batches from one process"
    if not isinstance(plain, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(plain.dataset, IterableDataset):
        return "its dataset is iterable, so its rows have no indices"
    if not getattr(plain, "in_order", True):
        return "with in_order=False its batches come in no known order"
    if internals.skips_batches(loader):
        return "it resumes in the middle of a pass"
    return None


class Watch:
    """Records a loader's sampler. Open it before the loader's iterator is made; `close` puts all back."""

    def __init__(self, loader: Any) -> None:
        self.loader: DataLoader[Any] = internals.plain_loader(loader)
        source = internals.index_source(self.loader)
        self._owner = type(source) is not Recorder  # else another watch is open, and shares its record
        self._recorder = Recorder(source) if self._owner else source
        internals.set_index_source(self.loader, self._recorder)

    def close(self) -> None:
        if self._owner and internals.index_source(self.loader) is self._recorder:
            internals.set_index_source(self.loader, self._recorder.recorded)

    def planner(self) -> Callable[[], Plan]:
        """Call it when the first batch has just come. The result works out the plan of that pass."""
        return functools.partial(_plan, self.loader, self._recorder.latest)


def _plan(loader: DataLoader[Any], recording: Recording | None) -> Plan:
    if recording is None:
        raise unplaceable(f"this {type(loader).__name__} does not take its batches from its sampler")
    size = length(loader.dataset)
    rows = place(recording, most_rows=2**26 if size < 0 else 2**20 + 16 * size)
    source = Source(size, _subset(loader.dataset), rows.shard, len(rows.whole), checksum(rows.whole), rows.random)
    return ListedPlan(source, rows.ids, rows.positions, rows.sizes)


def _subset(dataset: Any) -> int:
    """Tells apart subsets of equal length, which ranks may have cut from one dataset by hand."""
    if isinstance(dataset, Indexed):
        return _subset(dataset.dataset)
    if not isinstance(dataset, Subset) or (indices := np.asarray(dataset.indices)).dtype.kind not in "iu":
        return 0
    placed = indices.astype(np.int64) * len(indices) + np.arange(len(indices))
    return (checksum(placed) + 3 * _subset(dataset.dataset)) % 2**32


class ListedPlan:
    """Every row that one pass over a loader gives this rank. A position of -1 marks padding."""

    trimmed = False

    def __init__(self, source: Source, ids: np.ndarray, positions: np.ndarray, sizes: list[int]) -> None:
        self.source, self.ids, self.positions = source, ids, positions
        self.padded = bool(source.shard) and len(ids) * source.shards > source.rows
        ends = np.cumsum([0, *sizes])
        real = positions >= 0
        self._ends = ends.tolist()
        self._real = np.concatenate([[0], np.cumsum(real)])[ends].tolist()
        self._checksums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mix(ids) * real)])[ends].tolist()

    def handed(self, steps: int) -> tuple[int, int]:
        steps = min(steps, len(self._ends) - 1)
        return self._real[steps], self._checksums[steps]

    def __getitem__(self, step: int) -> Placement:
        if step + 1 >= len(self._ends):
            raise CoverageError(
                f"The loader gave more than the {len(self._ends) - 1} batches of its sampler, so its rows cannot be "
                "placed. Pass `index=` to update instead."
            )
        start, end = self._ends[step], self._ends[step + 1]
        ids, positions = self.ids[start:end], self.positions[start:end]
        checksum = (self._checksums[step + 1] - self._checksums[step]) % MODULUS
        if self._real[step + 1] - self._real[step] == end - start:
            return Placement(ids, None, positions, checksum)
        real = np.flatnonzero(positions >= 0)
        return Placement(ids, real, positions[real], checksum)
