"""How the rows of one pass on this rank relate to those of one process: the result of a sampler's rule."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.identity.hashing import MODULUS, checksum
from ..errors import InputError

PADDING = -1
CHUNK = 2**15  # indices that are turned into an array at a time


class Layout(NamedTuple):
    """One pass of a sampler. Its *items* are indices, or batches of them.

    Attributes:
        positions: maps arrays of item numbers, and of row numbers within those items, to each row's position in the
            pass of one process. It gives PADDING for padding, and for any row that the sampler does not have.
        items: how many items this rank gets.
        rows: how many indices one process would get; if the sampler is not known to shard, how many this rank gets.
        checksum: of those indices; None if they are range(rows) in some order.
        shard: (rank, ranks) for each layer that shards.
        random: whether the indices are drawn at random.
        padded: whether any rank gets padding.
        padding_from: no rank has padding in an item before this one.
        batch_size: the most rows in an item; None if the items are indices, and 0 if no bound holds on every rank.
        last_size: the rows in the last item.
        order: the indices of one process by position, if they were listed.
        shuffled: whether a distributed sampler shuffles them, alike on every rank.
    """

    positions: Callable[[np.ndarray, np.ndarray], np.ndarray]
    items: int
    rows: int
    checksum: int | None = None
    shard: tuple[int, ...] = ()
    random: bool = False
    padded: bool = False
    padding_from: int = 0
    batch_size: int | None = None
    last_size: int = 1
    order: np.ndarray | None = None
    shuffled: bool = False


def untrackable(reason: str) -> InputError:
    return InputError(
        f"The rows of this loader cannot be tracked: {reason}. Pass each row's id to update as index= instead; "
        "em.Indexed(dataset) provides ids for a map-style dataset. If no two ranks get the same sample, as in one "
        "process, you can also pass presharded=True to track() or ExactEvaluation()."
    )


def packed(indices: Any) -> bytes:
    """The indices as 64-bit integers. This is three times as fast as making an array of a list."""
    if type(indices) is not list and hasattr(indices, "tolist"):
        indices = indices.tolist()
    try:
        return struct.pack(f"{len(indices)}q", *indices)
    except (struct.error, TypeError):
        key = next((each for each in indices if not isinstance(each, (int, np.integer))), indices[0])
        raise untrackable(f"its sampler gives keys such as {key!r}, not integers") from None


def unpacked(indices: bytes) -> np.ndarray:
    return np.frombuffer(indices, np.int64)


def as_indices(indices: Sequence[Any]) -> np.ndarray:
    return unpacked(b"".join(packed(indices[start : start + CHUNK]) for start in range(0, len(indices), CHUNK)))


def checksum_in_chunks(indices: Any) -> int:
    chunks = (indices[start : start + CHUNK] for start in range(0, len(indices), CHUNK))
    return sum(checksum(chunk if isinstance(chunk, np.ndarray) else as_indices(chunk)) for chunk in chunks) % MODULUS
