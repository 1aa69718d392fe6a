"""The three ways to say which gallery rows are a query's positives."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...kernels.row_sums import row_sums
from ...search.libraries import query_in_threads
from ...search.pairs import ranges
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
        """The grade of each pair: above 0 for a positive, else 0."""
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
    """Rows that are listed for each query by id, with a grade.

    Attributes:
        absent: (query, grade) of the listed rows that are not in the gallery, by query.
        matched: whether any listed query id, and whether any listed gallery id, occurs.
    """

    graded = True

    def __init__(self, table: Table, grades: Mapping[Any, Mapping[Any, float]]) -> None:
        assert table.ids is not None
        self.size = len(table.gallery)
        entries = [(query, row, grade) for query, rows in grades.items() for row, grade in rows.items()]
        spans = []
        for side, ids in enumerate(table.ids):
            codes, known = table.id_codes([entry[side] for entry in entries])
            order = np.argsort(ids, kind="stable")
            starts, counts = runs_of(codes, ids[order])
            spans.append((order, starts, counts * known))
        self.matched = tuple(bool(counts.any()) for _, _, counts in spans)
        grade = np.array([entry[2] for entry in entries], np.float64)
        (query_order, query_starts, query_counts), (row_order, row_starts, row_counts) = spans
        entry, at = ranges(query_starts, query_counts * (grade > 0))
        query, missing = query_order[at], np.flatnonzero(row_counts[entry] == 0)
        missing = missing[np.argsort(query[missing])]
        self.absent = query[missing], grade[entry[missing]]
        which, at = ranges(row_starts[entry], row_counts[entry])
        keys = query[which] * self.size + row_order[at]
        order = np.argsort(keys)
        # A sentinel at the end keeps every lookup within the arrays.
        self.keys, self.grades = np.append(keys[order], 2**62), np.append(grade[entry[which]][order], 0.0)
        self.starts = np.searchsorted(self.keys, np.arange(len(table.queries) + 1) * self.size)
        self.listed = np.zeros(self.size, bool)
        self.listed[row_order[at]] = True

    def sizes(self, queries: np.ndarray) -> np.ndarray:
        return self.starts[queries + 1] - self.starts[queries]

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        place, at = ranges(self.starts[queries], self.sizes(queries))
        return place, self.keys[at] % self.size

    def gain(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        maybe = (self.sizes(queries) > 0) & self.listed[rows]
        queries, rows = np.broadcast_arrays(queries, rows)
        keys = queries[maybe] * self.size + rows[maybe]
        at = np.searchsorted(self.keys, keys)
        gains = np.zeros(maybe.shape)
        gains[maybe] = self.grades[at] * (self.keys[at] == keys)
        return gains


def runs_of(values: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each value's run starts in a sorted array, and its length."""
    starts = np.searchsorted(ordered, values)
    return starts, np.searchsorted(ordered, values, side="right") - starts
