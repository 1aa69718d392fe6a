"""How the rows of one pass on this rank relate to those of one process: the result of a sampler's rule."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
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


def untrackable(reason: str) -> InputError:
    return InputError(
        f"The rows of this loader cannot be tracked: {reason}. Pass each row's id to update as index= instead; "
        "em.Indexed(dataset) provides ids for a map-style dataset. If no two ranks get the same sample, as in one "
        "process, you can also pass presharded=True to track() or ExactEvaluation()."
    )


def is_batch(item: Any) -> bool:
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def as_ids(indices: Sequence[Any]) -> np.ndarray:
    if type(indices) is list and indices and type(indices[0]) is int:
        with suppress(TypeError, OverflowError):  # twice as fast as NumPy, which first works out the type
            return np.frombuffer(array("q", indices), np.int64)
    with suppress(ValueError, TypeError):
        ids = np.asarray(indices)
        if not len(indices) or (ids.dtype.kind in "iu" and ids.ndim == 1):
            return ids.astype(np.int64, copy=False)
    raise untrackable(f"its sampler gives keys such as {indices[0]!r}, not integers")


def checksum_in_chunks(indices: Sequence[Any]) -> int:
    return sum(checksum(as_ids(indices[start : start + CHUNK])) for start in range(0, len(indices), CHUNK)) % MODULUS
