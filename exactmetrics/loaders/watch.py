"""Learns the rows of one pass over a DataLoader, without changing what the loader yields."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from ..core.cursor import Plan, Source
from ..core.hashing import checksum
from ..errors import InputError
from . import internals
from .probe import collate_fault
from .samplers import Draw, draw_batches, is_repeatable, unplaceable


def check_loader(loader: Any) -> None:
    """Raises for a loader whose batches do not follow its sampler."""
    plain = internals.plain_loader(loader)
    if internals.is_a(loader, "DataLoaderDispatcher"):
        raise unplaceable("Accelerate dispatches its batches from one process")
    if not isinstance(plain, DataLoader):
        raise unplaceable(
            f"it is a {type(loader).__name__}, not a DataLoader (wrap other things around track(), not inside it)"
        )
    if isinstance(plain.dataset, IterableDataset):
        raise unplaceable("its dataset is iterable, so its rows have no indices")
    if not getattr(plain, "in_order", True):
        raise unplaceable("with in_order=False its batches come in no known order")
    if internals.is_a(plain.batch_sampler, "SkipBatchSampler") or getattr(loader, "skip_batches", False):
        raise unplaceable("it skips its first batches")


def check_collate(loader: Any) -> None:
    if (fault := collate_fault(internals.plain_loader(loader))) is not None:
        raise unplaceable(f"its collate_fn {fault}")


class Watch:
    """One pass over a loader. Open it before the loader's iterator is made, and close it after the pass.

    A sampler that gives the same indices every time is simply drawn again. Any other is replaced, for the
    pass, by a stand-in that draws it once and keeps the result.
    """

    def __init__(self, loader: Any) -> None:
        self.loader: DataLoader[Any] = internals.plain_loader(loader)
        self.sampler = internals.index_source(self.loader)
        if isinstance(self.sampler, _Recorder):  # left by a loop that was abandoned
            self.sampler = self.sampler.recorded
        self.recorder = None if is_repeatable(self.sampler) else _Recorder(self.sampler)
        if self.recorder is not None:
            internals.set_index_source(self.loader, self.recorder)

    def close(self) -> None:
        if self.recorder is not None and internals.index_source(self.loader) is self.recorder:
            internals.set_index_source(self.loader, self.sampler)

    def plan(self) -> Plan:
        """Call it once the first batch has come: a wrapper may set the sampler's epoch as late as that."""
        drawn = draw_batches(self.sampler) if self.recorder is None else self.recorder.drawn
        if drawn is None:
            raise unplaceable(f"this {type(self.loader).__name__} does not take its batches from its sampler")
        if isinstance(drawn, InputError):
            raise drawn
        batches, draw = drawn
        sizes = [len(batch) for batch in batches] if batches and np.ndim(batches[0]) else [1] * len(batches)
        dataset = self.loader.dataset
        size = len(dataset) if isinstance(dataset, Sized) else -1
        source = Source(size, _subset(dataset), draw.shard, len(draw.whole), checksum(draw.whole), draw.random)
        return Plan(source, draw.ids, draw.positions, sizes)


def _subset(dataset: Any) -> int:
    """Tells apart subsets of equal length, which ranks may have cut from one dataset by hand."""
    if not isinstance(dataset, Subset) or (indices := np.asarray(dataset.indices)).dtype.kind not in "iu":
        return 0
    return checksum(indices.astype(np.int64) * len(indices) + np.arange(len(indices))) % 2**32


class _Recorder:
    def __init__(self, sampler: Any) -> None:
        self.recorded = sampler
        self.drawn: tuple[list[Any], Draw] | InputError | None = None

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that a random sampler draws at the moment when it otherwise would.
        try:
            drawn = draw_batches(self.recorded)
        except InputError as refusal:  # it matters only if an update relies on tracking
            self.drawn = self.drawn or refusal
            yield from self.recorded
        else:
            self.drawn = self.drawn or drawn
            yield from drawn[0]

    def __len__(self) -> int:
        return len(self.recorded)

    def __getattr__(self, name: str) -> Any:
        if name == "recorded":
            raise AttributeError(name)
        return getattr(self.recorded, name)
