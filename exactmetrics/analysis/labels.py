"""The ids, clusters and slices of the rows that this rank owns. Arrays are in the order of `job.chunks`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Job
from ..core.identity.hashing import digest, mix
from ..core.identity.ids import comparable, id_kind, numbered
from ..core.state import columns
from ..core.state.columns import CLUSTER, ID, SLICE, SUBROW, Chunk, Column
from ..distributed import Peers
from ..errors import InputError
from ..kernels.arrays import host

MISSING = -1  # the code of a row that came without the keyword


def per_row(job: Job, read: Callable[[Chunk], np.ndarray], dtype: Any = np.int64) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *map(read, job.chunks())])


def hashed(ids: Column) -> np.ndarray:
    """An int64 key for each id, which depends on that id alone. It must never change: see `draws`."""
    if isinstance(ids, list) and ids and not isinstance(ids[0], (int, Tensor)):
        place = {each: number for number, each in enumerate(dict.fromkeys(ids))}
        return hashed(digest(list(place)))[np.fromiter(map(place.__getitem__, ids), np.int64, len(ids))]
    ids = comparable([*map(int, ids)]) if isinstance(ids, list) and ids else torch.as_tensor(ids)
    return mix(host(ids)).view(np.int64)


def keys(ids: list[Column]) -> np.ndarray:
    """The keys of each chunk's ids, end to end."""
    return np.concatenate([np.zeros(0, np.int64), *map(hashed, ids)])


def subrows(job: Job) -> np.ndarray:
    """Each row's number within its sample."""
    return per_row(job, lambda chunk: host(chunk[SUBROW]) if SUBROW in chunk else np.zeros(columns.length(chunk), int))


def ids(job: Job) -> list[Column]:
    """For each chunk, the ids of its rows. Samples without ids are numbered as they arrived."""
    chunks = job.chunks()
    if job.has_ids or not chunks:
        return [chunk[ID] for chunk in chunks]
    first = subrows(job) == 0
    order = columns.id_order(job.local(*job.keys)) if job.keys else np.arange(len(first))
    numbers = np.empty(len(first), np.int64)
    numbers[order] = first[order].cumsum() - 1
    return list(torch.from_numpy(numbers).split([columns.length(chunk) for chunk in chunks]))


def cluster_keys(job: Job) -> tuple[np.ndarray, np.ndarray] | None:
    """Collective. Each row's cluster as a key, and whether it has one; None if no row on any rank has."""
    if not _common_kind(job, CLUSTER, "cluster"):
        return None
    found = per_row(job, lambda c: hashed(c[CLUSTER]) if CLUSTER in c else np.zeros(columns.length(c), np.int64))
    return found, per_row(job, lambda chunk: np.full(columns.length(chunk), CLUSTER in chunk), bool)


def slice_names(job: Job) -> list[str]:
    """Collective. The names that `slices=` has given on any rank."""
    own = {name.removeprefix(SLICE) for chunk in job.chunks() for name in chunk if name.startswith(SLICE)}
    return sorted(set().union(*job.gather(sorted(own))))


def coded(job: Job, column: str, keyword: str) -> tuple[list[Any], np.ndarray]:
    """Collective. The distinct values of a column on all ranks, sorted, and each row's position among them."""
    kind = _common_kind(job, column, keyword)
    pieces = [columns.distinct(chunk[column]) if column in chunk else None for chunk in job.chunks()]
    own = set().union(*(values for values, _ in filter(None, pieces)))
    values = numbered(list(set().union(*job.gather(list(own)))))[0]
    position = {value: place for place, value in enumerate(values)}
    codes = [
        np.array([position[value] for value in piece[0]])[piece[1]]
        if piece
        else np.full(columns.length(chunk), MISSING)
        for chunk, piece in zip(job.chunks(), pieces, strict=True)
    ]
    return [*map(bool, values)] if kind == "bools" else values, np.concatenate([np.zeros(0, np.int64), *codes])


def _common_kind(job: Job, column: str, keyword: str) -> str | None:
    """Collective. Whether the column holds integers, strings and so on; None if no rank has it."""
    own = {
        "bools" if getattr(chunk[column], "dtype", None) == torch.bool else id_kind(chunk[column])
        for chunk in job.chunks()
        if column in chunk
    }
    kinds = sorted(set(itertools.chain.from_iterable(job.gather(sorted(own)))))
    if kinds == ["bools", "integers"]:
        return "integers"
    if len(kinds) > 1:
        raise InputError(
            f"`{keyword}` held {kinds[0]} in some updates and {kinds[1]} in others, so equal keys cannot be matched. "
            "Convert all to one kind."
        )
    return kinds[0] if kinds else None


def total(count: Any, peers: Peers) -> int:
    """Collective. The sum of a number over the ranks."""
    return sum(peers.gather(int(count)))


def to_homes(records: np.ndarray, keys: np.ndarray, peers: Peers) -> np.ndarray:
    """Collective. Brings records with equal keys to one rank."""
    return peers.route(records, (keys.view(np.uint64) % np.uint64(peers.size)).astype(np.int64))[0]


def count_distinct(keys: np.ndarray, peers: Peers) -> int:
    """Collective. How many different keys the ranks hold."""
    own = np.unique(keys)
    return len(own) if peers.size == 1 else total(len(np.unique(to_homes(own, own, peers))), peers)
