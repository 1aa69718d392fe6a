"""Queries and a gallery under one distance, and the true keys of their pairs."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..kernels.arrays import host
from ..kernels.dispatch import tuned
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

    def between(self, queries: Vectors, gallery: Vectors) -> "Space":
        return dataclasses.replace(self, queries=queries, gallery=gallery)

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
