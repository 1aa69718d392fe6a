"""The distances. To add one, subclass `Distance` and list it in `DISTANCES`.

Also name it in the `distance` annotations in `retrieval/`, and in `libraries.py` if a KD-tree or FAISS can serve it.

The *key* of a query and a gallery row is a float64 formula of elementwise operations in a fixed order, so it has the
same bits on any device and in any batch. Each distance also maps a row to a *point*. Up to rounding, the key is
`|p|² + |r|² - 2 p·r` or `-2 p·r` for the two points p and r, which a matrix product can estimate for many pairs.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels.neighbors import Rows, all_pair_sums, cosine_keys, squared_lengths, sums_of_pairs
from ..kernels.powers import divided, square_roots
from ..kernels.row_sums import row_sums

ROUNDING = 2.0**-53


class Distance:
    """The base class of distances. Rows are first divided by `unit`, which does not round.

    `unit` is usually 1. It is a power of two if squares would leave the range of float64. If all non-zero elements
    have one magnitude, as in binary codes, it is that magnitude, so that codes equally far apart tie exactly.
    """

    euclidean = True  # whether the key is the squared distance of the points, or -2 times their product
    summed_dtypes: tuple[torch.dtype, ...] = ()  # of the rows that `keys_from_sums` takes

    def __init__(self, sets: Sequence[tuple[float, float, bool]]) -> None:
        """`sets` has the `extent` and `signs_only` of every `Vectors` in the search, those of other parts too."""
        magnitudes = {max(-low, high) for low, high, _ in sets} - {0.0}
        exponent = math.frexp(max(magnitudes, default=1.0))[1]
        self.signs = len(magnitudes) == 1 and all(signs for _, _, signs in sets)
        self.unit = magnitudes.pop() if self.signs else 2.0 ** (exponent - 1) if abs(exponent) > 200 else 1.0

    def points(self, rows: Tensor) -> Tensor:
        """The float64 point of each row. Like all methods here, it may overwrite `rows`."""
        rows = rows.double()
        if self.unit == 1:
            return rows
        return rows.sign_() if self.signs else divided(rows, self.unit)

    def element_bound(self, largest: float) -> float:
        """Bounds the elements of the points, given a bound on those of the scaled rows."""
        return largest

    def length_offset(self, points: Tensor) -> Tensor | None:
        """What to add to the squared length of each point, if anything. Cosine adds 1 for a zero vector."""
        return None

    def error(self, dim: int) -> float:
        """Bounds the key's own rounding, relative to the key if euclidean, else to `|p|² + |r|²`.

        A sum of d rounded products of rounded differences is off by at most (d + 2) roundings of their total size.
        """
        return (dim + 4) * ROUNDING

    def largest_error(self, dim: int) -> float:
        """Bounds the key's own rounding whatever the key is, for a distance that has such a bound."""
        return math.inf

    def keys(self, queries: Tensor, gallery: Tensor) -> Tensor:
        """The key of each row of `queries` with the same row of `gallery`."""
        raise NotImplementedError

    def key_matrix(self, queries: Tensor, gallery: Tensor) -> Tensor:
        """The same keys for every query with every gallery row. On the host, and fast only with the C extension."""
        raise NotImplementedError

    def keys_from_sums(self, queries: Rows, gallery: Rows) -> np.ndarray:
        """The same keys by the C extension, if `unit` is 1; NaN where the points' squared distance is needed."""
        raise NotImplementedError

    def from_products(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """The same keys from exact products and squared lengths of the scaled rows; NaN where those are too coarse."""
        raise NotImplementedError

    def measure(self, keys: np.ndarray) -> np.ndarray:
        """Converts keys to the distance or similarity that users see."""
        raise NotImplementedError

    def similarity(self, keys: np.ndarray) -> np.ndarray:
        """Converts keys to a score that is higher for nearer rows."""
        return self.measure(keys)


class L2(Distance):
    """The sum of squared differences."""

    summed_dtypes = torch.float32, torch.float64

    def keys_from_sums(self, queries: Rows, gallery: Rows) -> np.ndarray:
        return sums_of_pairs(queries, gallery, differences=True)

    def keys(self, queries: Tensor, gallery: Tensor) -> Tensor:
        difference = self.points(queries).sub_(self.points(gallery))
        return row_sums(difference.mul_(difference))

    def key_matrix(self, queries: Tensor, gallery: Tensor) -> Tensor:
        return _all_sums(self.points(queries), self.points(gallery), differences=True)

    def from_products(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return products.mul_(-2).add_(left).add_(right)

    def measure(self, keys: np.ndarray) -> np.ndarray:
        return np.sqrt(keys) * self.unit

    def similarity(self, keys: np.ndarray) -> np.ndarray:
        return 0.0 - self.measure(keys)


class Hamming(L2):
    """The number of bits that differ, which is the squared distance of rows of 0 and 1. See `PackedBits`."""

    def measure(self, keys: np.ndarray) -> np.ndarray:
        return keys


class Dot(Distance):
    """Minus twice the sum of products."""

    euclidean = False
    summed_dtypes = torch.float32, torch.float64

    def keys_from_sums(self, queries: Rows, gallery: Rows) -> np.ndarray:
        return 0.0 - 2 * sums_of_pairs(queries, gallery)

    def keys(self, queries: Tensor, gallery: Tensor) -> Tensor:
        return 0.0 - 2 * row_sums(self.points(queries).mul_(self.points(gallery)))

    def key_matrix(self, queries: Tensor, gallery: Tensor) -> Tensor:
        return _all_sums(self.points(queries), self.points(gallery)).mul_(-2).add_(0.0)

    def from_products(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return 0.0 - 2 * products

    def measure(self, keys: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (0.0 - keys / 2) * self.unit * self.unit


class Cosine(Distance):
    """`2 - 2 cos`, which is the squared distance of the unit vectors. A zero vector has cosine 0 with all.

    The cosine is the square root of one ratio, so integer rows whose cosines are equal tie exactly. Near 1 a cosine
    loses its precision, so there the key is taken from the difference of the unit vectors instead.
    """

    _NEAR = 2.0**-9
    summed_dtypes = (torch.float32,)  # float64 rows have to be rescaled first

    def points(self, rows: Tensor) -> Tensor:
        # Dividing by the largest element first makes parallel rows equal, bit for bit.
        rows = rows.double()
        rows /= _or_one(rows.abs().amax(1, keepdim=True))
        return rows.div_(square_roots(row_sums(rows * rows).clamp_(min=1))[:, None])

    def element_bound(self, largest: float) -> float:
        return 1.0

    def length_offset(self, points: Tensor) -> Tensor:
        return (~points.any(1)).double()

    def error(self, dim: int) -> float:
        # The ratio and the unit vectors are each within 2d + 10 roundings of the true cosine's; doubled, and
        # relative to a key of at least _NEAR. A nearer key is a plain sum of squares.
        return self.largest_error(dim) / self._NEAR

    def largest_error(self, dim: int) -> float:
        return 8 * (dim + 8) * ROUNDING

    def keys_from_sums(self, queries: Rows, gallery: Rows) -> np.ndarray:
        sums = sums_of_pairs(queries, gallery), squared_lengths(queries), squared_lengths(gallery)
        return self.from_products(*map(torch.from_numpy, sums)).numpy()

    def keys(self, queries: Tensor, gallery: Tensor) -> Tensor:
        left, right = self._scaled(queries), self._scaled(gallery)
        keys = self.from_products(row_sums(left * right), row_sums(left * left), row_sums(right * right))
        if (near := keys.isnan()).any():
            difference = self.points(left[near]).sub_(self.points(right[near]))
            keys[near] = row_sums(difference.mul_(difference))
        return keys

    def key_matrix(self, queries: Tensor, gallery: Tensor) -> Tensor:
        left, right = self._scaled(queries), self._scaled(gallery)
        keys = self.from_products(_all_sums(left, right), row_sums(left * left)[:, None], row_sums(right * right))
        near = np.isnan(matrix := keys.numpy())
        columns = np.flatnonzero(near.any(0))
        if len(columns):
            distances = _all_sums(self.points(left), self.points(right[columns]), differences=True)
            matrix[near] = distances.numpy()[near[:, columns]]
        return keys

    def _scaled(self, rows: Tensor) -> Tensor:
        return rows.double().sign_() if self.signs else _rescaled(rows)

    def from_products(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return cosine_keys(products, _or_one(left), _or_one(right), self._NEAR)

    def measure(self, keys: np.ndarray) -> np.ndarray:
        return np.maximum(1 - keys / 2, -1)


def _all_sums(left: Tensor, right: Tensor, differences: bool = False) -> Tensor:
    return torch.from_numpy(all_pair_sums(left.contiguous().numpy(), right.contiguous().numpy(), differences))


def _or_one(sizes: Tensor) -> Tensor:
    """Divisors, with 1 for a zero row. A subnormal floor would be 0 under `torch.set_flush_denormal(True)`."""
    return sizes.masked_fill(sizes == 0, 1)


def _rescaled(rows: Tensor) -> Tensor:
    """Float64 rows whose fourth powers stay in range. Dividing by a power of two changes no cosine."""
    if rows.dtype != torch.float64:
        return rows.double()
    largest = rows.abs().amax(1, keepdim=True).clamp_(min=2.0**-1022)
    return rows.div_((largest.view(torch.int64) & (2047 << 52)).view(torch.float64))


DISTANCES: dict[str, type[Distance]] = {"l2": L2, "cosine": Cosine, "dot": Dot, "hamming": Hamming}
