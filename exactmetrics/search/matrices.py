"""Whole matrices of true keys, for embeddings that have few distinct rows or consist of small integers.

Such embeddings have very many tied keys, which estimates cannot order. Their true keys are fast to compute, though.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .distances import L2
from .space import Space
from .vectors import Vectors, on


class KeyMatrices:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.last: tuple[np.ndarray, Tensor, Tensor] | None = None  # the gallery block that was last converted
        self.mirror: tuple[np.ndarray, np.ndarray, Tensor] | None = None  # the last `disjoint`, transposed

    def __call__(self, queries: np.ndarray, rows: np.ndarray) -> Tensor | None:
        """The keys of all these pairs. Returns None when exact products would be slower than rescoring."""
        space = self.space
        (left, left_of), (right, right_of) = space.queries.distinct(queries), space.gallery.distinct(rows)
        if self.grid is not None:
            keys = self._of_integers(left, right, *self.grid)
        elif len(left) * len(right) * (space.dim + 32) <= 8 * len(queries) * len(rows):
            keys = space.keys_on_device(np.repeat(left, len(right)), np.tile(right, len(left))).view(len(left), -1)
        else:
            return None
        if space.gallery.first_equal is not None:
            keys = keys.index_select(1, on(space.device, right_of))
        return keys if space.queries.first_equal is None else keys.index_select(0, on(space.device, left_of))

    def by_formula(self, queries: np.ndarray, rows: np.ndarray) -> Tensor:
        """The keys of all these pairs, for any embeddings, at a few times the cost of float64 estimates in C."""
        return self.space.distance.key_matrix(self.space.queries.take(queries), self.space.gallery.take(rows))

    @functools.cached_property
    def zero_key(self) -> float | None:
        """The key of rows whose product is 0, if the rows are so sparse that many pairs tie at it."""
        space = self.space
        if isinstance(space.distance, L2) or self.grid is not None:
            return None
        if self.disjoint(space.queries.sample(64), space.gallery.sample(64)).float().mean() < 1 / 64:
            return None
        return float(space.distance.from_products(*torch.tensor([[0.0], [1], [1]], dtype=torch.float64, device="cpu")))

    def disjoint(self, queries: np.ndarray, rows: np.ndarray) -> Tensor:
        """For all these pairs, whether there is no element at which both rows are non-zero."""
        if self.mirror is not None and self.mirror[0] is queries and self.mirror[1] is rows:
            return self.mirror[2]
        left, right = self.space.queries.take(queries) != 0, self.space.gallery.take(rows) != 0
        disjoint = (left.float() @ right.float().T).bool().logical_not_()
        self.mirror = (rows, queries, disjoint.T) if self.space.queries is self.space.gallery else None
        return disjoint

    @functools.cached_property
    def grid(self) -> tuple[float, float] | None:
        """A step of which all elements are multiples, and the largest multiple; None if dot products would round."""
        queries, gallery = self.space.queries, self.space.gallery
        if self.space.distance.signs:
            return self.space.distance.unit, 1
        if queries.grid is None or gallery.grid is None:
            return None
        step = min(queries.grid, gallery.grid)
        largest = max(map(abs, (*queries.extent, *gallery.extent))) / step
        return (step, max(largest, 1)) if largest < 2**25 / math.sqrt(gallery.dim) else None

    def _of_integers(self, queries: np.ndarray, rows: np.ndarray, step: float, largest: float) -> Tensor:
        space = self.space
        # Float32 sums this many products exactly, and even bfloat16 holds their factors.
        width = int(2**24 / largest**2)
        dtype, width = (torch.float32, width) if largest <= 256 else (torch.float64, space.dim)
        unit = (step / space.distance.unit) ** 2

        def as_integers(vectors: Vectors, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
            integers = vectors.take(numbers).double().div_(step).round_()  # a GPU multiplies by 1 / step
            return integers.to(dtype, copy=True), integers.square_().sum(1) * unit

        if self.last is None or not np.array_equal(self.last[0], rows):
            self.last = (rows, *as_integers(space.gallery, rows))
        (left, left_squares), (right, right_squares) = as_integers(space.queries, queries), self.last[1:]
        parts = (a @ b.T for a, b in zip(left.split(width, 1), right.split(width, 1), strict=True))
        products = functools.reduce(Tensor.add_, parts, next(parts).double())
        keys = space.distance.from_products(products.mul_(unit), left_squares[:, None], right_squares)
        if keys.sum().isnan():
            i, j = (axis.cpu().numpy() for axis in keys.isnan().nonzero(as_tuple=True))
            keys[i, j] = on(space.device, space.keys(queries[i], rows[j]))
        return keys
