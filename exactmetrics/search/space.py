"""Queries and a gallery under one distance: their true keys, and estimates of those with proven bounds."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .distances import ROUNDING, Distance
from .vectors import Vectors, on, spans

_CACHE = 2**17  # elements of a block that stays in a CPU's cache


class Operand(NamedTuple):
    """Centred points in the form in which one matrix product estimates their keys.

    A query is `[p, a, 1]` and a gallery row `[-2 r, 1, b]`, so their product is `a + b - 2 p·r`.
    """

    numbers: np.ndarray
    matrix: Tensor
    slack: np.ndarray  # the product is at most the key, and short of it by at most the two rows' slacks

    def take(self, places: np.ndarray) -> "Operand":
        return Operand(self.numbers[places], self.matrix[on(self.matrix.device, places)], self.slack[places])


class _Frame(NamedTuple):
    query_centre: Tensor
    gallery_centre: Tensor
    zoom: float  # a power of two that brings centred points to about 1
    shift: float  # the part of every key that centring takes out


class Space:
    """What every search works on. Queries and gallery rows go by their numbers in it.

    Args:
        queries: the same object as `gallery` if a set is searched against itself.
        memory: a bound, in bytes, on what a search allocates.
        part: (i, n) does the i-th of n even parts of each search.
        advance: is told what fraction of a search has just been done.
    """

    def __init__(
        self,
        queries: Vectors,
        gallery: Vectors,
        distance: Distance,
        memory: int,
        part: tuple[int, int] = (0, 1),
        advance: Callable[[float], object] = lambda fraction: None,
    ) -> None:
        self.queries, self.gallery, self.distance = queries, gallery, distance
        self.memory, self.part, self.advance = memory, part, advance
        self.dim, self.device = gallery.dim, gallery.device

    def between(self, queries: Vectors, gallery: Vectors, part: tuple[int, int] | None = None) -> "Space":
        return Space(queries, gallery, self.distance, self.memory, part or self.part, self.advance)

    def own_queries(self) -> np.ndarray:
        """The queries of this part, where a search is split by query."""
        return np.array_split(np.arange(len(self.queries)), self.part[1])[self.part[0]]

    # True keys.

    def keys(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The true key of each pair."""
        if len(rows) > 4096 and (self.queries.twins is not None or self.gallery.twins is not None):
            left, right = (
                n if v.twins is None else v.twins[n] for v, n in [(self.queries, queries), (self.gallery, rows)]
            )
            distinct, inverse = np.unique(left * len(self.gallery) + right, return_inverse=True)
            return self._keys(*np.divmod(distinct, len(self.gallery)))[inverse]
        return self._keys(queries, rows)

    def _keys(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        keys = np.empty(len(rows))
        # Rows that lie in many pieces are cheaper to fetch in bulk, and in the order of storage.
        scattered = len(self.gallery.pieces) > 1
        order = np.argsort(self.gallery.rows[rows]) if scattered else np.arange(len(rows))
        bulk = max(1, self.memory // (256 * self.dim))
        step = min(bulk, max(1, _CACHE // self.dim)) if self.device.type == "cpu" else bulk
        for span in spans(len(rows), bulk if scattered else step):
            pairs = order[span]
            left, right = self.queries.take(queries[pairs]).split(step), self.gallery.take(rows[pairs]).split(step)
            keys[pairs] = torch.cat([self.distance.keys(*both) for both in zip(left, right, strict=True)]).cpu().numpy()
        return keys

    def key_matrix(self, queries: np.ndarray, rows: np.ndarray) -> Tensor | None:
        """The true keys of all these pairs, if they come cheap: from few distinct rows, or from small integers.

        These are the embeddings whose keys tie in droves, where an estimate cannot decide.
        """
        (left, left_of), (right, right_of) = self.queries.distinct(queries), self.gallery.distinct(rows)
        if self._integers is not None:
            keys = self._integer_keys(left, right)
        elif len(left) * len(right) * (self.dim + 32) <= 8 * len(queries) * len(rows):
            flat = self._keys(np.repeat(left, len(right)), np.tile(right, len(left)))
            keys = on(self.device, flat).view(len(left), len(right))
        else:
            return None
        if self.gallery.twins is not None:
            keys = keys.index_select(1, on(self.device, right_of))
        return keys if self.queries.twins is None else keys.index_select(0, on(self.device, left_of))

    @functools.cached_property
    def _integers(self) -> tuple[float, float] | None:
        """A step of which all elements are multiples, and the largest multiple, if sums of products are exact."""
        if self.queries.grid is None or self.gallery.grid is None:
            return None
        step = min(self.queries.grid, self.gallery.grid)
        largest = max(map(abs, (*self.queries.extent, *self.gallery.extent))) / step
        return (step, max(largest, 1)) if largest < 2**25 / math.sqrt(self.dim) else None

    def _integer_keys(self, queries: np.ndarray, rows: np.ndarray) -> Tensor:
        assert self._integers is not None
        step, largest = self._integers
        left, right = self.queries.take(queries).double().div_(step), self.gallery.take(rows).double().div_(step)
        width = int(2**24 / largest**2)  # float32 sums this many products exactly; bfloat16 holds the factors
        if width >= min(self.dim, 128) and largest <= 256:
            parts = zip(left.float().split(width, 1), right.float().split(width, 1), strict=True)
            products = functools.reduce(lambda total, p: total.double().add_(p), (a @ b.T for a, b in parts)).double()
        else:
            products = left @ right.T
        unit = (step * self.distance.scale) ** 2
        squares = [points.square().sum(1) * unit for points in (left, right)]
        keys = self.distance.from_products(products.mul_(unit), squares[0][:, None], squares[1])
        if keys.sum().isnan():
            i, j = (axis.cpu().numpy() for axis in keys.isnan().nonzero(as_tuple=True))
            keys[i, j] = on(self.device, self.keys(queries[i], rows[j]))
        return keys

    # Estimates.

    @functools.cached_property
    def _frame(self) -> _Frame:
        """Rounding errors grow with the points' lengths, so the origin moves into their midst."""
        sides = (self.queries, self.gallery)
        samples = [self.distance.points(side.sample()) for side in sides]
        centres = [sample.median(0).values for sample in samples]
        if self.distance.euclidean:
            centres[0] = centres[1]
        spread = max(float((sample - centre).abs().max()) for sample, centre in zip(samples, centres, strict=True))
        # No point, in the sample or not, may come out beyond 2**50: its square must fit float32.
        largest = max(abs(end) for side in sides for end in side.extent) * self.distance.scale
        reach = max(spread, self.distance.reach(largest) * 2.0**-48, 2.0**-400)
        shift = 0.0 if self.distance.euclidean else -2 * float(centres[0] @ centres[1])
        return _Frame(centres[0], centres[1], 2.0 ** -math.frexp(reach)[1], shift)

    def estimated(self, keys: np.ndarray) -> np.ndarray:
        """True keys in the units of the estimates."""
        return (keys - self._frame.shift) * self._frame.zoom**2

    def operand(self, side: str, numbers: np.ndarray, dtype: torch.dtype) -> Operand:
        """The given "queries" or "gallery" rows, ready for the product.

        The bound. Let p and r be centred points, and give each the weight w = |p|² + |a|. The product sums d + 2
        terms whose sizes add up to at most w_p + w_r, since 2|p||r| <= |p|² + |r|². In any order of summation,
        with the rounding of its inputs, it is off by at most (d + 8) u (w_p + w_r), u being the unit roundoff.
        Added to that are the float64 arithmetic here, the true key's own rounding, and underflow. Each row takes
        its share e of the error off its a, which makes the product a lower bound that is short by at most 2e each.
        """
        frame, dim, is_query = self._frame, self.dim, side == "queries"
        vectors = self.queries if is_query else self.gallery
        own, other = (frame.query_centre, frame.gallery_centre)[:: 1 if is_query else -1]
        matrix = torch.empty(len(numbers), dim + 2, dtype=dtype, device=self.device)
        relative = _roundoff(dtype, self.device, dim) + 2 * (dim + 8) * ROUNDING + 2 * self.distance.error(dim)
        underflow = (dim + 8) * (4 * torch.finfo(dtype).tiny + 2.0**-1022 * frame.zoom**2)
        slack = np.empty(len(numbers))
        for span in spans(len(numbers), max(1, min(4 * _CACHE, self.memory // 256) // dim)):
            points = self.distance.points(vectors.take(numbers[span]))
            blank = self.distance.blank(points)
            points.sub_(own).mul_(frame.zoom)
            squares = torch.linalg.vector_norm(points, dim=1).square_()
            if self.distance.euclidean:
                offset = squares if blank is None else squares + blank * frame.zoom**2
                error = relative * (squares + offset) + underflow
            else:  # q·g = p·r + p·(g's centre) + r·(q's centre) + a constant; its own rounding sees no centring
                offset = -2 * frame.zoom * (points @ other)
                uncentred = squares + frame.zoom**2 * (own.square().sum() + other.square().sum())
                error = relative * (squares + offset.abs()) + 8 * self.distance.error(dim) * uncentred + underflow
            block = matrix[span[0] : span[-1] + 1]
            block[:, :dim] = points if is_query else points.mul_(-2)
            block[:, dim + (not is_query)] = offset - error
            block[:, dim + is_query] = 1
            slack[span] = 2 * error.cpu().numpy()
        return Operand(numbers, matrix, slack)

    def as_gallery(self, queries: Operand) -> Operand:
        """In a set searched against itself, the gallery form of rows that are at hand as queries."""
        matrix = queries.matrix * -2
        matrix[:, -2], matrix[:, -1] = 1, queries.matrix[:, -2]
        return queries._replace(matrix=matrix)


def _roundoff(dtype: torch.dtype, device: torch.device, dim: int) -> float:
    """The relative error of a product's entry. Torch may be allowed to cut float32 inputs to TF32 or bfloat16."""
    if dtype == torch.float64:
        return (dim + 8) * ROUNDING
    settings = getattr(torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn, "matmul", None)
    precision = getattr(settings, "fp32_precision", None) or torch.get_float32_matmul_precision()
    cut = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}.get(precision, 0.0)
    plain = (dim + 8) * 2.0**-24 * (2 if cut else 1)  # such hardware truncates its sums too
    return plain * (1 + 4 * plain) + 2.1 * cut
