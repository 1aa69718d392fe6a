"""The three ways to say which gallery rows are a query's positives."""

import functools
from typing import Any

import numpy as np
import torch

from ...kernels.row_sums import row_sums
from ...search.libraries import query_in_threads
from ...search.pairs import ranges
from .judgments import Judgments
from .table import Table, narrow


class Positives:
    """Each query's positives, before exclusions are applied."""

    graded = False

    def sizes(self, queries: np.ndarray) -> np.ndarray:
        """An upper bound on the number of positives of each query."""
        raise NotImplementedError

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All positives, as (place among `queries`, gallery row), by query."""
        raise NotImplementedError

    def gain(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each pair, 0 unless it is a positive; a higher number for a higher grade."""
        raise NotImplementedError


class Equal(Positives):
    """Rows with the query's label, or with its id."""

    def __init__(self, queries: np.ndarray, gallery: np.ndarray) -> None:
        self.queries, self.gallery = queries, gallery
        self.order = narrow(np.argsort(gallery))
        self.starts, self.counts = runs_of(queries, gallery[self.order])

    def sizes(self, queries: np.ndarray) -> np.ndarray:
        return self.counts[queries]

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        place, at = ranges(self.starts[queries], self.counts[queries])
        return place, self.order[at].astype(np.int64)

    def gain(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.queries[queries] == self.gallery[rows]


class Nearby(Positives):
    """Rows within a radius, inclusive. A KD-tree proposes them and one float64 formula decides."""

    def __init__(self, queries: np.ndarray, gallery: np.ndarray, radius: float) -> None:
        self.queries, self.gallery = queries.astype(np.float64), gallery.astype(np.float64)
        self.radius, self.reach = radius, radius * (1 + 1e-9)

    @functools.cached_property
    def tree(self) -> Any:
        from sklearn.neighbors import KDTree

        return KDTree(self.gallery)

    def sizes(self, queries: np.ndarray) -> np.ndarray:
        return self._search(queries, count_only=True)

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self._search(queries, count_only=False)
        place = np.repeat(np.arange(len(queries)), [len(rows) for rows in found])
        rows = np.concatenate([place[:0], *found])
        within = self.gain(queries[place], rows)
        return place[within], rows[within]

    def gain(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        squares = torch.from_numpy(np.square(self.queries[queries] - self.gallery[rows]))
        return np.sqrt(row_sums(squares).numpy()) <= self.radius

    def _search(self, queries: np.ndarray, count_only: bool) -> np.ndarray:
        found = np.empty(len(queries), np.int64 if count_only else object)
        points, tree = self.queries[queries], self.tree

        def search(part: np.ndarray) -> None:
            found[part] = tree.query_radius(points[part], self.reach, count_only=count_only)

        query_in_threads(search, points)
        return found


class Listed(Positives):
    """Rows that are listed for each query by id: the `chosen` ones of some judgments.

    Attributes:
        grades: the grade that each gain stands for.
        absent: (query, grade) of the listed rows that are not in the gallery, by query.
        unmatched: the places in `lists.queries`, and in `lists.documents`, of the listed ids that no row has; each
            with the number of ids that are listed on that side.
    """

    graded = True

    def __init__(self, table: Table, lists: Judgments, chosen: np.ndarray | slice = slice(None)) -> None:
        assert table.ids is not None
        self.size = len(table.gallery)
        query, document, grade = lists.query[chosen], lists.document[chosen], lists.grade[chosen]
        asked, shown = _Rows(table, lists.queries, table.ids[0]), _Rows(table, lists.documents, table.ids[1])
        self.matched = bool(asked.counts.any()), bool(shown.counts.any())
        entry, numbers = asked.of(query)
        document, grade = document[entry], grade[entry]
        self.unmatched = asked.unmatched(query), shown.unmatched(document)
        missing = np.flatnonzero((shown.counts == 0)[document])
        missing = missing[np.argsort(numbers[missing], kind="stable")]
        self.absent = numbers[missing], grade[missing]
        entry, rows = shown.of(document)
        keys = numbers[entry] * self.size + rows
        order = slice(None) if (keys[1:] > keys[:-1]).all() else np.argsort(keys)
        self.grades = np.append(0.0, np.unique(grade))
        # A sentinel at the end keeps every lookup within the arrays.
        self.keys, self.rows = np.append(keys[order], 2**62), rows[order]
        self.gains = np.append(self.grades[1:].searchsorted(grade[entry][order], "right"), 0)
        self.starts = np.searchsorted(self.keys, np.arange(len(table.queries) + 1) * self.size)

    def sizes(self, queries: np.ndarray) -> np.ndarray:
        return self.starts[queries + 1] - self.starts[queries]

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        place, at = ranges(self.starts[queries], self.sizes(queries))
        return place, self.rows[at]

    def gain(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        keys = queries * np.int64(self.size) + rows
        at = np.searchsorted(self.keys, keys)
        return self.gains[at] * (self.keys[at] == keys)

    @functools.cached_property
    def _bits(self) -> np.ndarray | None:
        """A bit for every pair, which is far quicker to look up than a key; None if that would take more memory."""
        if (size := (len(self.starts) - 1) * self.size // 8 + 1) > self.keys.nbytes:
            return None
        bits, keys = np.zeros(size, np.uint8), self.keys[:-1]
        np.add.at(bits, keys >> 3, np.uint8(1) << (keys & 7).astype(np.uint8))
        return bits

    def holds(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Whether each pair is listed. For a column of one side and a row of the other, it marks the listed pairs."""
        if queries.ndim == rows.ndim == 1:
            if self._bits is None:
                return self.gain(queries, rows) > 0
            keys = queries * np.int64(self.size) + rows
            return (self._bits[keys >> 3] >> (keys & 7).astype(np.uint8) & 1).view(bool)
        if queries.ndim == 1:
            return self.holds(queries[:, None], rows.ravel()).T
        place, listed = self.pairs(queries.ravel())
        column = np.full(self.size, len(rows))
        column[rows] = np.arange(len(rows))
        if (column[rows] != np.arange(len(rows))).any():  # a row is asked for twice
            return self.gain(queries, rows) > 0
        mask, asked = np.zeros((len(queries), len(rows)), bool), np.flatnonzero(column[listed] < len(rows))
        mask[place[asked], column[listed[asked]]] = True
        return mask


class _Rows:
    """Finds the rows of one side that have each of some ids. An id may have none, or several."""

    def __init__(self, table: Table, wanted: list[Any], ids: np.ndarray) -> None:
        codes, known = table.id_codes(wanted)
        self.order = np.argsort(ids, kind="stable")
        self.starts, counts = runs_of(codes, ids[self.order])
        self.counts = counts * known

    def unmatched(self, places: np.ndarray) -> tuple[np.ndarray, int]:
        """Which of these places in `wanted` hold an id that no row has, and how many distinct places there are."""
        listed = np.bincount(places, minlength=len(self.counts)) > 0
        return np.flatnonzero(listed & (self.counts == 0)), int(listed.sum())

    def of(self, places: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
        """All rows of the ids at these places in `wanted`, as (which of `places`, row)."""
        if (self.counts == 1).all():
            return slice(None), self.order[self.starts][places]
        which, at = ranges(self.starts[places], self.counts[places])
        return which, self.order[at]


def runs_of(values: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each value's run starts in a sorted array, and its length."""
    order, (starts, ends) = np.argsort(values), np.empty((2, len(values)), np.int64)
    for found, side in (starts, "left"), (ends, "right"):  # searching for sorted values is several times faster
        found[order] = ordered.searchsorted(values[order], side)  # type: ignore[call-overload]
    return starts, ends - starts
