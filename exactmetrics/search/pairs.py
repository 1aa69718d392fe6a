"""Lists of (query, gallery row) pairs, and the pairs that a search must leave out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Exclusions(NamedTuple):
    """Pairs that are left out of every ranking."""

    test: Callable[[np.ndarray, np.ndarray], np.ndarray] | None  # True if excluded; its arguments broadcast
    most: int  # no query has more excluded rows than this

    def within(self, queries: np.ndarray, gallery: np.ndarray) -> "Exclusions":
        """The same pairs, numbered within the given subsets."""
        test = self.test
        return self if test is None else Exclusions(lambda q, g: test(queries[q], gallery[g]), self.most)

    def holds(self, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Whether each pair is excluded."""
        if self.test is None:
            return np.zeros(np.broadcast_shapes(queries.shape, gallery.shape), bool)
        return self.test(queries, gallery)

    def visible(self, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray | slice:
        """An index that selects the pairs that are not excluded."""
        return slice(None) if self.test is None else ~self.test(queries, gallery)


NO_EXCLUSIONS = Exclusions(None, 0)


class Pairs(NamedTuple):
    """Parallel arrays of query numbers, gallery row numbers and true keys."""

    query: np.ndarray
    row: np.ndarray
    key: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Pairs":
        return Pairs(self.query[which], self.row[which], self.key[which])

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        empty = Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        return Pairs(*(np.concatenate(column) for column in zip(empty, *parts, strict=True)))

    def order(self, ties: np.ndarray | None = None) -> np.ndarray:
        """Sorts by query, then key, then `ties` (by default the row)."""
        query, key = self.query, self.key
        if ((query[1:] > query[:-1]) | ((query[1:] == query[:-1]) & (key[1:] > key[:-1]))).all():
            return np.arange(len(key))
        # Two plain sorts are several times faster than one lexsort.
        packed = query * len(key) + np.unique(key, return_inverse=True)[1]
        order = np.argsort(packed)
        equal = np.diff(packed[order]) == 0
        tied = np.flatnonzero(np.append(equal, False) | np.append(False, equal))
        order[tied] = order[tied][np.lexsort(((self.row if ties is None else ties)[order[tied]], packed[order[tied]]))]
        return order

    def best(self, k: int) -> "Pairs":
        """The first k pairs of each query, in order."""
        order = self.order()
        return self.take(order[places(self.query[order]) < k])


def places(groups: np.ndarray) -> np.ndarray:
    """Numbers the entries of each run of equal values from 0."""
    numbers = np.arange(len(groups))
    starts = np.flatnonzero(np.append(True, groups[1:] != groups[:-1]))
    return numbers - np.repeat(starts, np.diff(np.append(starts, len(groups))))


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates `range(start, start + count)` over both arrays. Returns (which range, number)."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(counts) - counts))[owner]


def without_repeats(numbers: np.ndarray) -> np.ndarray:
    """`np.unique`, which needs no sort for many numbers from a short range."""
    if not len(numbers) or np.ptp(numbers) > 8 * len(numbers):
        return np.unique(numbers)
    return np.flatnonzero(np.bincount(numbers - numbers.min())) + numbers.min()


def places_among(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`rows.searchsorted(numbers)`, which looks many numbers up in a table."""
    if not len(rows) or rows[-1] - rows[0] > numbers.size // 2:
        return rows.searchsorted(numbers)
    return rows.searchsorted(np.arange(rows[0], rows[-1] + 2)).take(numbers - rows[0], mode="clip")
