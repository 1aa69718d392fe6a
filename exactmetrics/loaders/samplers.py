"""The padding rule of each sampler: from one draw, every row's dataset index and whether it is padding."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler

from ..core.hashing import checksum
from ..errors import InputError
from .internals import inner_sampler, is_a

PADDING = -1


class Draw(NamedTuple):
    """One pass of a sampler on this rank."""

    ids: np.ndarray
    positions: np.ndarray  # in the pass of one process, or PADDING
    whole: np.ndarray  # the ids of one process if `shard` is known, else those that this rank's sampler gave
    shard: tuple[int, ...] = ()
    random: bool = False


def unplaceable(reason: str) -> InputError:
    return InputError(
        f"The rows of this loader cannot be tracked: {reason}. Pass each row's id to update as index= instead; "
        "em.Indexed(dataset) provides ids for a map-style dataset."
    )


def is_repeatable(sampler: Any) -> bool:
    """Whether drawing once more gives the same indices and disturbs nothing."""
    if type(sampler) is BatchSampler:
        return is_repeatable(sampler.sampler)
    if (inner := inner_sampler(sampler)) is not None:
        return is_repeatable(inner)
    return type(sampler) in (data.SequentialSampler, DistributedSampler, range, list, tuple, np.ndarray)


def draw_batches(sampler: Any) -> tuple[list[Any], Draw]:
    """Runs a batch sampler, or the sampler of a loader without batches, once. Returns what it yielded too."""
    if is_a(sampler, "BatchSamplerShard"):
        return _draw_accelerate(sampler)
    if isinstance(sampler, BatchSampler) and type(sampler).__iter__ is BatchSampler.__iter__:
        indices = _listed(sampler.sampler)
        draw = _place(sampler.sampler, _ids(indices))
        batches = list(BatchSampler(indices, sampler.batch_size, sampler.drop_last))
        kept = sum(map(len, batches))
        return batches, draw._replace(ids=draw.ids[:kept], positions=draw.positions[:kept])
    batches = _listed(sampler)
    if not batches or np.ndim(batches[0]) == 0:
        return batches, _place(sampler, _ids(batches))
    ids = _ids(itertools.chain.from_iterable(batches))
    inner = getattr(sampler, "sampler", None)
    if not isinstance(inner, DistributedSampler):
        return batches, Draw(ids, np.arange(len(ids)), ids)
    return batches, _match(ids, _standard_shard(inner))


def _listed(sampler: Any) -> list[Any]:
    try:
        limit = 4 * len(sampler) + 1000  # some samplers only estimate their length
    except TypeError:
        raise unplaceable(f"its {type(sampler).__name__} has no length") from None
    items = [copy.copy(item) if isinstance(item, list) else item for item in itertools.islice(sampler, limit)]
    if len(items) == limit:
        raise unplaceable(f"its {type(sampler).__name__} goes on far beyond its length of {len(sampler)}")
    return items


def _ids(indices: Iterable[Any]) -> np.ndarray:
    listed = list(indices)
    try:
        ids = np.asarray(listed)
    except ValueError:
        ids = np.empty(0, object)
    if listed and (ids.dtype.kind not in "iu" or ids.ndim != 1):
        raise unplaceable(f"its sampler gives keys such as {listed[0]!r}, not integers")
    return ids.astype(np.int64)


def _place(sampler: Any, ids: np.ndarray) -> Draw:
    """Places the indices that a sampler has just given."""
    if isinstance(sampler, DistributedSampler):
        standard = _standard_shard(sampler, ids if type(sampler) is DistributedSampler else None)
        if np.array_equal(standard.ids, ids):  # a subclass may shard in a way of its own
            return standard
    random = isinstance(sampler, (data.RandomSampler, data.WeightedRandomSampler))
    return Draw(ids, np.arange(len(ids)), ids, random=random)


def _standard_shard(sampler: DistributedSampler[Any], ids: np.ndarray | None = None) -> Draw:
    """Row j of rank r is number j * W + r of one process's pass, and padding if there is no such row."""
    dataset: Any = sampler.dataset
    if ids is None:
        ids = _ids(DistributedSampler.__iter__(sampler))
    whole = np.arange(len(dataset))
    if inner_sampler(sampler) is not None:  # Lightning shards the *positions* of another sampler's last draw
        whole = _ids(dataset[position] for position in range(len(dataset)))
        ids = whole[ids]
    positions = np.arange(len(ids)) * sampler.num_replicas + sampler.rank
    positions[positions >= len(whole)] = PADDING
    return Draw(ids, positions, whole, (sampler.rank, sampler.num_replicas))


def _match(ids: np.ndarray, shard: Draw) -> Draw:
    """For a batch sampler that reorders a shard: the n-th row with an id is the shard's n-th row with that id."""
    waiting: dict[int, list[int]] = {}
    for index, position in zip(shard.ids[::-1].tolist(), shard.positions[::-1].tolist(), strict=True):
        waiting.setdefault(index, []).append(position)
    if not all(index in waiting for index in ids.tolist()):
        return Draw(ids, np.arange(len(ids)), ids)
    extra = itertools.count(len(shard.whole))  # rows beyond the shard count, and fail the coverage check
    positions = [waiting[index].pop() if waiting[index] else next(extra) for index in ids.tolist()]
    return shard._replace(ids=ids, positions=np.array(positions, np.int64))


class _Drawn(list[Any]):
    """Batches already drawn, in place of the batch sampler that gave them."""

    batch_size: int | None


def _draw_accelerate(sampler: Any) -> tuple[list[Any], Draw]:
    """Accelerate deals out whole batches, or slices of each, then fills up from the start of the pass."""
    dealt, inner = draw_batches(sampler.batch_sampler)
    dealer = copy.copy(sampler)
    dealer.batch_sampler = _Drawn(dealt)
    dealer.batch_sampler.batch_size = sampler.batch_size
    batches = list(dealer)
    ids = _ids(itertools.chain.from_iterable(batches))
    rank, ranks = sampler.process_index, sampler.num_processes
    rows = np.split(np.arange(len(inner.ids)), np.cumsum([len(batch) for batch in dealt], dtype=int)[:-1])
    if sampler.split_batches:
        width = sampler.batch_size // ranks
        own = [batch[rank * width : (rank + 1) * width] for batch in rows]
    else:
        own = rows[rank::ranks]
    positions = np.full(len(ids), PADDING)
    start = 0
    for batch, real in zip(batches, own, strict=False):
        if checksum(ids[start : start + len(real)]) != checksum(inner.ids[real]):
            raise unplaceable("Accelerate dealt its batches in an unknown way")
        positions[start : start + len(real)] = inner.positions[real]
        start += len(batch)
    return batches, inner._replace(ids=ids, positions=positions, shard=(*inner.shard, rank, ranks))
