"""The layout of a sampler that was listed: its indices are matched against a DistributedSampler's, if it has one."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from ..core.inputs import has_rows
from . import internals
from .datasets import length
from .layout import PADDING, Layout, as_indices, checksum_in_chunks, packed, unpacked, untrackable
from .listing import Listing, check_listable
from .randomness import untouched_random_state


def sharder_of(sampler: Any) -> Any:
    """The DistributedSampler that this sampler is or holds, if any."""
    candidates = [sampler, *getattr(sampler, "__dict__", {}).values()]
    return next((each for each in candidates if isinstance(each, DistributedSampler)), None)


def listed_layout(listing: Listing, dataset_size: int, unseen: int) -> Layout:
    """`unseen` is the number of items that the sampler itself has skipped, if it resumed from a checkpoint."""
    sampler, sharder = listing.sampler, sharder_of(listing.sampler)
    check_listable(sampler, length(getattr(sharder, "dataset", None)))
    items = listing.read()
    batched = bool(items) and has_rows(items[0])
    ids = unpacked(b"".join(map(packed, items))) if batched else as_indices(items)
    sizes = np.array([len(batch) for batch in items]) if batched else None

    for order in () if sharder is None else _orders(sharder):
        if (positions := _matched(sharder, ids, order)) is not None:
            return _layout(positions, sizes, unseen, order)._replace(
                shard=(sharder.rank, sharder.num_replicas), padded=_pads(sharder) or PADDING in positions
            )
    layout = _layout(np.arange(len(ids)), sizes, unseen, ids)
    if unseen:
        # The indices before the checkpoint are unknown. `compute` will check the guess that each comes once.
        if not batched and unseen + len(ids) != dataset_size:
            raise untrackable(f"its {type(sampler).__name__} resumes a pass that does not go once over the dataset")
        layout = _layout(np.arange(dataset_size - len(ids), dataset_size), sizes, unseen, ids)
        layout = layout._replace(rows=dataset_size, checksum=None, order=None)
    return layout._replace(random=isinstance(sampler, (RandomSampler, WeightedRandomSampler)))


def _layout(positions: np.ndarray, sizes: np.ndarray | None, unseen: int, order: np.ndarray) -> Layout:
    """The layout of rows with these `positions`, in batches of these `sizes`, or else one by one."""
    starts = None if sizes is None else np.concatenate([[0], np.cumsum(sizes), [len(positions)]])
    table = np.append(positions, PADDING)

    def look_up(item: np.ndarray, row: np.ndarray) -> np.ndarray:
        if starts is None:
            return table[np.minimum(item - unseen, len(table) - 1)]
        batch = np.minimum(item - unseen, len(starts) - 2)
        return table[np.where(starts[batch] + row < starts[batch + 1], starts[batch] + row, -1)]

    layout = Layout(look_up, unseen + len(positions), len(order), checksum_in_chunks(order), order=order)
    if sizes is None:
        return layout
    return layout._replace(items=unseen + len(sizes), batch_size=0, last_size=int(sizes[-1]))


def _orders(sharder: Any) -> Iterator[np.ndarray]:
    """What a DistributedSampler, or a subclass, might give one process. `_matched` checks each."""
    _, drawn = internals.inside_wrapper(sharder)
    for draw in dict.fromkeys([DistributedSampler.__iter__, type(sharder).__iter__]):
        try:
            size = len(sharder.dataset)
            alone = _changed(sharder, rank=0, num_replicas=1, num_samples=size, total_size=size)
            with untouched_random_state(sharder):
                order = as_indices(list(itertools.islice(draw(alone), size + 1)))
        except Exception:  # a subclass that works in some other way
            continue
        if drawn is not None:  # Lightning's wrapper shards the positions in another sampler's pass
            yield as_indices(drawn)[order]
            return
        if len(order) == size:
            yield order


def _matched(sharder: Any, ids: np.ndarray, order: np.ndarray) -> np.ndarray | None:
    """The positions of `ids`, if they are from this rank's shard of `order`. Of equal ids, padding comes last."""
    ranks = sharder.num_replicas
    positions = np.arange(sharder.rank, -(-len(order) // ranks) * ranks, ranks)
    if len(ids) > len(positions):
        return None
    shard = order[positions % max(len(order), 1)]
    positions[positions >= len(order)] = PADDING
    if ((ids == shard[: len(ids)]) | (positions[: len(ids)] == PADDING)).all():
        return positions[: len(ids)]
    # The k-th copy of an id among `ids` takes the position of its k-th copy in the shard.
    by_id, shard_by_id = np.argsort(ids, kind="stable"), np.argsort(shard, kind="stable")
    wanted, offered = ids[by_id], shard[shard_by_id]
    slots = np.searchsorted(offered, wanted) + np.arange(len(ids)) - np.searchsorted(wanted, wanted)
    if (slots >= len(offered)).any() or (offered[slots] != wanted).any():
        return None
    matched = np.empty(len(ids), np.int64)
    matched[by_id] = positions[shard_by_id[slots]]
    return matched


def _pads(sharder: Any) -> bool:
    """Whether the last rank gets padding, as it does if any rank does. A subclass may leave the padding out."""
    size, ranks = len(sharder.dataset), sharder.num_replicas
    if type(sharder).__iter__ is not DistributedSampler.__iter__ and size % ranks:
        with suppress(Exception), untouched_random_state(sharder):
            last_rank = _changed(sharder, rank=ranks - 1)
            return next(itertools.islice(last_rank, size // ranks, None), None) is not None
    return bool(getattr(sharder, "total_size", size) > size)


def _changed(sharder: Any, **attributes: Any) -> Any:
    """A copy of the sampler with other attributes, which starts its pass from the beginning."""
    twin = copy.copy(sharder)
    for name, value in attributes.items():
        setattr(twin, name, value)
    internals.forget_checkpoint(twin)
    if internals.inside_wrapper(twin)[0] is not None:  # iterating a wrapper replaces the list that its dataset holds
        twin.dataset = copy.copy(twin.dataset)
    return twin
