"""Queries and a gallery under one distance, and the true keys of their pairs."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import extension
from ..kernels.arrays import host
from ..kernels.dispatch import is_host, tuned
from ..kernels.neighbors import Rows, sums_of_pairs
from .distances import Distance
from .vectors import CACHE, Vectors, on, spans


@dataclasses.dataclass
class Space:
    """The input of every search. Queries and gallery rows are named by their numbers in `queries` and `gallery`."""

    queries: Vectors  # the same object as `gallery` if a set is searched against itself
    gallery: Vectors
    distance: Distance
    memory: int  # a bound, in bytes, on what a search allocates
    tuned_for: torch.device  # decides the block sizes, which must be the same in all parts, whatever their own device
    part: tuple[int, int] = (0, 1)  # (i, n) does the i-th of n even parts of each search
    advance: Callable[[float], object] = lambda fraction: None  # called with each fraction of the search done

    @property
    def dim(self) -> int:
        return self.gallery.dim

    @property
    def device(self) -> torch.device:
        return self.gallery.device

    @property
    def reads_stored_rows(self) -> bool:
        """Whether the C extension can work on the rows as they are, without `Distance.points`."""
        dtype = self.gallery.float_dtype
        plain = self.queries.float_dtype == dtype and dtype in self.distance.summed_dtypes and self.distance.unit == 1
        return plain and is_host(self.device) and extension.level is not None

    def between(self, queries: Vectors, gallery: Vectors) -> "Space":
        return dataclasses.replace(self, queries=queries, gallery=gallery)

    def within(self, queries: np.ndarray, rows: np.ndarray) -> "Space":
        """Some of the queries against some of the gallery, as their share of the progress."""
        gallery, itself = self.gallery.subset(rows), self.queries is self.gallery and np.array_equal(queries, rows)
        share, some = len(queries) / len(self.queries), gallery if itself else self.queries.subset(queries)
        return dataclasses.replace(self.between(some, gallery), advance=lambda done: self.advance(done * share))

    def own_queries(self) -> np.ndarray:
        """The queries of this part, where a search is split by query."""
        return np.array_split(np.arange(len(self.queries)), self.part[1])[self.part[0]]

    def keys(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The true key of each pair."""
        if len(rows) > 4096 and (self.queries.first_equal is not None or self.gallery.first_equal is not None):
            left, right = (
                n if v.first_equal is None else v.first_equal[n]
                for v, n in [(self.queries, queries), (self.gallery, rows)]
            )
            distinct, inverse = np.unique(left * len(self.gallery) + right, return_inverse=True)
            return host(self.keys_on_device(*np.divmod(distinct, len(self.gallery))))[inverse]
        return host(self.keys_on_device(queries, rows))

    def keys_on_device(self, queries: np.ndarray, rows: np.ndarray) -> Tensor:
        if not self.reads_stored_rows:
            return self._keys_in_torch(queries, rows)
        keys = np.empty(len(rows))
        for pairs, *sides in self._fetched(queries, rows, copies=False):
            keys[pairs] = self.distance.keys_from_sums(*sides)
        near = np.flatnonzero(np.isnan(keys))  # under cosine: the squared distance of the unit vectors
        for pairs, *sides in self._fetched(queries[near], rows[near], copies=True) if len(near) else ():
            left, right = (self.distance.points(torch.from_numpy(matrix)).numpy() for matrix, _ in sides)
            keys[near[pairs]] = sums_of_pairs((left, sides[0][1]), (right, sides[1][1]), differences=True)
        return torch.from_numpy(keys)

    def _fetched(self, queries: np.ndarray, rows: np.ndarray, copies: bool) -> Iterator[tuple[Any, Rows, Rows]]:
        """Yields some of the pairs at a time, with their rows. Those that must be copied are copied once, in bulk."""
        sides = [(self.queries, queries), (self.gallery, rows)]
        copied = [copies or not vectors.is_one_matrix for vectors, _ in sides]
        bulk = max(1, self.memory // (256 * self.dim))
        if not any(copied):
            yield slice(None), self.queries.stored(queries), self.gallery.stored(rows)
            return
        order = np.argsort(self.gallery.rows[rows])  # the order of storage
        distinct = np.cumsum(np.diff(rows[order], prepend=-1) != 0)
        if copied[0] and np.count_nonzero(np.bincount(queries)) > bulk:
            distinct = np.arange(len(rows))
        for pairs in np.split(order, np.flatnonzero(np.diff(distinct // bulk)) + 1):
            left, right = (
                vectors.copied(numbers[pairs]) if copy else vectors.stored(numbers[pairs])
                for (vectors, numbers), copy in zip(sides, copied, strict=True)
            )
            yield pairs, left, right

    def _keys_in_torch(self, queries: np.ndarray, rows: np.ndarray) -> Tensor:
        keys = torch.empty(len(rows), dtype=torch.float64, device=self.device)
        # Rows that lie in many pieces are cheaper to fetch in bulk, and in the order of storage.
        scattered = len(self.gallery.pieces) > 1
        order = np.argsort(self.gallery.rows[rows]) if scattered else np.arange(len(rows))
        bulk = max(1, self.memory // (256 * self.dim))
        step = tuned(self.tuned_for, host=min(bulk, max(1, CACHE // self.dim)), accelerator=bulk)
        for span in spans(len(rows), bulk if scattered else step):
            pairs = order[span]
            left, right = self.queries.take(queries[pairs]).split(step), self.gallery.take(rows[pairs]).split(step)
            found = [self.distance.keys(*both) for both in zip(left, right, strict=True)]
            torch.cat(found, out=keys[span[0] : span[-1] + 1])
        return torch.empty_like(keys).index_copy_(0, on(self.device, order), keys) if scattered else keys
