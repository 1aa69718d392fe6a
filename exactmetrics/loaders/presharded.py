"""The plan of a pass with `presharded=True`, in which every row counts."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..core.identity.cursor import Cursor, Placement, Samples, Source, landmarks
from ..core.identity.hashing import MODULUS, checksum
from ..errors import InputError
from . import internals
from .datasets import length
from .recording import Recording
from .stack import SamplerStack

_DEPTH = 4


class PreshardedPlan:
    """A `Plan` that numbers the samples by the sampler's indices where it can, and otherwise as they come.

    Args:
        recording: of the loader's sampler, if it has one.
        cursor: gives the cursor, for its batch.
    """

    padded = trimmed = shuffled = False

    def __init__(self, loader: Any, recording: Recording | None, cursor: Callable[[], Cursor | None]) -> None:
        if internals.accelerate_pads_stream(loader) or (
            _wraps_padding(loader) if recording is None else _pads(recording)
        ):
            raise InputError(
                "presharded=True says that this loader gives no padding, but its sampler, or Accelerate, shards it and "
                "repeats samples to even out the ranks. If every rank has the same map-style dataset, leave out "
                "presharded=True. If each has its own samples, do not shard them again: use no DistributedSampler (in "
                "Lightning, use_distributed_sampler=False), and do not pass the loader to Accelerate's prepare()."
            )
        plain = internals.plain_loader(loader)
        size = length(getattr(plain, "dataset", None))
        self.source = Source(size, 0, (), _dropped(plain), None, False, presharded=True)
        self._recording = recording if getattr(plain, "in_order", True) else None
        self._cursor, self._batch_size = cursor, getattr(plain, "batch_size", None)
        self._handed: Samples = (0, 0)

    def __getitem__(self, step: int) -> Placement:
        ids = None if self._recording is None else self._recording.indices(step)
        cursor = self._cursor()
        size = samples_in(cursor and cursor.batch, self._batch_size) if ids is None else len(ids)
        count, total = self._handed
        positions = np.arange(count, count + size)
        ids = positions if ids is None else ids
        placement = Placement(ids, None, positions, checksum(ids), bool(landmarks(ids, self.source.size).any()))
        self._handed = count + size, (total + placement.checksum) % MODULUS
        return placement

    def handed(self, steps: int) -> Samples:
        """Counts only the batches that got an update: there is no total to check them against."""
        return self._handed


def _dropped(loader: Any) -> int:
    """How many samples `drop_last` leaves out; -1 if unknown, as for a stream, whose workers each drop their rest."""
    batches = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batches, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.drop_last and length(sampler.dataset) % sampler.num_replicas:
        return -1
    if not getattr(batches, "drop_last", False):
        return 0
    if not isinstance(batches, BatchSampler) or sampler is None:
        return -1
    return length(sampler) % batches.batch_size if length(sampler) >= 0 else -(batches.batch_size > 1)


def _pads(recording: Recording) -> bool:
    return recording.stack.may_pad and recording.layout().padded


def _wraps_padding(wrapper: Any) -> bool:
    """Whether a progress bar, a prefetcher or the like holds a DataLoader whose sampler is known to pad."""
    for loader in map(internals.plain_loader, getattr(wrapper, "__dict__", {}).values()):
        if isinstance(loader, DataLoader):
            stack = SamplerStack(internals.index_source(loader), length(loader.dataset), listen=False)
            if stack.may_pad and stack.listener is None and stack.layout(0).padded:
                return True
    return False


def samples_in(batch: Any, batch_size: Any = None) -> int:
    """How many samples a batch holds, judged by the lengths of its fields and by the loader's batch size, if any.

    Examples:
        >>> samples_in({"tokens": np.zeros((5, 9)), "names": list("abcde"), "epoch": 3})
        5
        >>> samples_in([np.zeros((31, 2)), np.zeros(3)], batch_size=8)
        3
    """
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return max(graphs, 1)
    lengths = _lengths(batch, _DEPTH)
    if isinstance(batch_size, int):
        is_sequence = isinstance(batch, (list, tuple))
        possible = [each for each in lengths if each <= batch_size]
        if batch_size in lengths:
            return batch_size
        lengths = possible or [min(len(batch), batch_size) if is_sequence else batch_size]
    return max(Counter(lengths).most_common(1)[0][0], 1) if lengths else 1


def _lengths(value: Any, depth: int) -> list[int]:
    """The length of each field. A list with one entry for each sample is a field, and a list of fields is not."""
    if hasattr(value, "shape"):
        return [value.shape[0]] if getattr(value, "ndim", 0) and not getattr(value, "is_nested", False) else []
    if isinstance(value, (list, tuple)):
        inner = [_lengths(member, depth - 1) for member in value] if depth else []
        found = [each for lengths in inner for each in lengths]
        holds_fields = depth == _DEPTH and not all(isinstance(member, (Mapping, str)) for member in value)
        return found if found and holds_fields else [len(value)]
    members = value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
    return [each for member in members for each in _lengths(member, depth - 1)] if depth else []
