"""The padding rule of each sampler: from one pass, every row's dataset index and whether it is padding."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from ..errors import InputError
from .internals import is_a, wrapped_draw
from .randomness import untouched_random_state
from .recording import Recording, is_batch

PADDING = -1


class Rows(NamedTuple):
    """What one pass of a sampler gives this rank."""

    ids: np.ndarray
    positions: np.ndarray  # in the pass of one process, or PADDING
    sizes: list[int]  # of the batches
    whole: np.ndarray  # the ids of one process if `shard` is known, else those that this rank's sampler gave
    shard: tuple[int, ...] = ()
    random: bool = False


def unplaceable(reason: str) -> InputError:
    return InputError(
        f"The rows of this loader cannot be tracked: {reason}. Pass each row's id to update as index= instead; "
        "em.Indexed(dataset) provides ids for a map-style dataset."
    )


def place(recording: Recording, most_rows: int) -> Rows:
    """The rows of a pass that has begun."""
    sampler = recording.sampler
    if recording.inner is not None:
        inner = place(recording.inner, most_rows)
        if is_a(sampler, "BatchSamplerShard"):
            return _dealt(inner, sampler, *_read(recording, most_rows))
        return _batched(inner, sampler.batch_size, sampler.drop_last)
    ids, sizes = _read(recording, most_rows)
    if (sharder := _sharder(sampler)) is not None:
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            return _shard(sharder, ids, sizes, np.arange(len(sharder.dataset)))
        for whole in _orders(sharder, most_rows):
            if (rows := _matched(sharder, ids, sizes, whole)) is not None:
                return rows
    random = isinstance(sampler, (RandomSampler, WeightedRandomSampler))
    return Rows(ids, np.arange(len(ids)), sizes, ids, random=random)


def _read(recording: Recording, most_rows: int) -> tuple[np.ndarray, list[int]]:
    items = recording.items(most_rows)
    if items is None:
        raise unplaceable(f"its {type(recording.sampler).__name__} gives over {most_rows} rows and may never end")
    if not items or not is_batch(items[0]):
        return _ids(items), [1] * len(items)
    return _ids(list(itertools.chain.from_iterable(items))), [len(batch) for batch in items]


def _ids(indices: list[Any]) -> np.ndarray:
    with suppress(ValueError, TypeError):
        ids = np.asarray(indices)
        if not indices or (ids.dtype.kind in "iu" and ids.ndim == 1):
            return ids.astype(np.int64)
    raise unplaceable(f"its sampler gives keys such as {indices[0]!r}, not integers")


def _batched(rows: Rows, size: int, drop_last: bool) -> Rows:
    if len(rows.sizes) != len(rows.ids):
        raise unplaceable("its sampler gives several indices at once, and they are batched again")
    full, rest = divmod(len(rows.ids), size)
    sizes = [size] * full + ([rest] if rest and not drop_last else [])
    return rows._replace(ids=rows.ids[: sum(sizes)], positions=rows.positions[: sum(sizes)], sizes=sizes)


def _dealt(inner: Rows, dealer: Any, ids: np.ndarray, sizes: list[int]) -> Rows:
    """Accelerate deals out whole batches, or slices of each, then fills up from the start of the pass."""
    rank, ranks = dealer.process_index, dealer.num_processes
    batches = np.split(np.arange(len(inner.ids)), np.cumsum(inner.sizes, dtype=int)[:-1])
    if dealer.split_batches:
        width = dealer.batch_size // ranks
        own = [batch[rank * width : (rank + 1) * width] for batch in batches]
    else:
        own = batches[rank::ranks]
    positions = np.full(len(ids), PADDING)
    for start, real in zip(np.cumsum([0, *sizes])[:-1], own, strict=False):
        if not np.array_equal(ids[start : start + len(real)], inner.ids[real]):
            raise unplaceable("Accelerate dealt its batches in an unknown way")
        positions[start : start + len(real)] = inner.positions[real]
    return inner._replace(ids=ids, positions=positions, sizes=sizes, shard=(*inner.shard, rank, ranks))


def _sharder(sampler: Any) -> Any:
    """The DistributedSampler that this sampler is or holds."""
    candidates = [sampler, *getattr(sampler, "__dict__", {}).values()]
    return next((each for each in candidates if isinstance(each, DistributedSampler)), None)


def _shard(sharder: Any, ids: np.ndarray, sizes: list[int], whole: np.ndarray) -> Rows:
    """Row j of rank r is number j * W + r of one process's pass, and padding if there is no such row."""
    positions = np.arange(len(ids)) * sharder.num_replicas + sharder.rank
    positions[positions >= len(whole)] = PADDING
    return Rows(ids, positions, sizes, whole, (sharder.rank, sharder.num_replicas))


def _orders(sharder: Any, most_rows: int) -> Iterator[np.ndarray]:
    """What a DistributedSampler, or a subclass, might give one process. `_matched` puts each to the test."""
    wrapped = wrapped_draw(sharder)  # Lightning shards the *positions* of another sampler's draw
    for draw in dict.fromkeys([DistributedSampler.__iter__, type(sharder).__iter__]):
        try:
            alone = copy.copy(sharder)
            alone.rank, alone.num_replicas = 0, 1
            alone.num_samples = alone.total_size = len(sharder.dataset)
            with untouched_random_state(sharder):
                order = _ids(list(itertools.islice(draw(alone), most_rows)))
        except Exception:  # a subclass that works in some other way
            continue
        if wrapped is not None:
            yield _ids(wrapped)[order]
            return
        if len(order) == len(sharder.dataset):
            yield order


def _matched(sharder: Any, ids: np.ndarray, sizes: list[int], whole: np.ndarray) -> Rows | None:
    """The rows, if they are this rank's shard of `whole` in any order. Of equal ids, padding comes last."""
    ranks = sharder.num_replicas
    padded = np.resize(whole, -(-len(whole) // ranks) * ranks)
    shard = _shard(sharder, padded[sharder.rank :: ranks], sizes, whole)
    if len(ids) > len(shard.ids):
        return None
    if ((ids == shard.ids[: len(ids)]) | (shard.positions[: len(ids)] == PADDING)).all():
        return shard._replace(ids=ids, positions=shard.positions[: len(ids)])
    waiting: dict[int, list[int]] = {}
    for index, position in zip(shard.ids[::-1].tolist(), shard.positions[::-1].tolist(), strict=True):
        waiting.setdefault(index, []).append(position)
    try:
        positions = [waiting[index].pop() for index in ids.tolist()]
    except LookupError:
        return None
    return shard._replace(ids=ids, positions=np.array(positions, np.int64))
