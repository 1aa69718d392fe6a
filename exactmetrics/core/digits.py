"""The fast way to exact sums on the CPU.

The floats of one block seldom span more than a hundred bits. Cut at fixed places they become a few arrays of
small whole numbers, which float64 adds and multiplies without rounding, in whatever order NumPy or BLAS likes.
A function here returns False, having added nothing, for a block that does not lend itself to this.
"""

import functools

import numpy as np

Pairs = tuple[tuple[int, int], ...]

_WIDEST = 256  # bits from the top of the largest value to the bottom of the smallest
_FORMATS = {4: (np.uint32, 23, 127), 8: (np.uint64, 52, 1023)}  # the bits as an integer, fraction bits, bias


def add_sums(limbs: np.ndarray, values: np.ndarray, cells: np.ndarray | None, point: int) -> bool:
    """Adds each row of `values` (at most 2**16 long) to `limbs`, of shape (rows, cells, limbs) and unit 2**-point."""
    if (cut := _cut(values, 32, point)) is None:
        return False
    place, digits = cut
    rows, size = limbs.shape[:2]
    if cells is None:
        limbs[:, 0, place : place + len(digits)] += np.einsum("drn->rd", digits, dtype=np.float64).astype(np.int64)
        return True
    flat = (cells + np.arange(0, rows * size, size)[:, None]).ravel()
    for limb, digit in enumerate(digits, place):
        limbs[:, :, limb] += np.bincount(flat, digit.ravel(), rows * size).astype(np.int64).reshape(rows, size)
    return True


def add_products(limbs: np.ndarray, x: np.ndarray, y: np.ndarray, pairs: Pairs, point: int) -> bool:
    """Adds, row by row, the products of `pairs` from (1, x, y) to `limbs`, whose unit is 2**(-2 * point).

    A product of two digits is at most 2**32, so 2**16 of them, from at most 18 pairs of digits, stay below 2**53.
    """
    cut_x, cut_y = _cut(x, 16, point), _cut(y, 16, point)
    if cut_x is None or cut_y is None:
        return False
    one = np.full((1, *x.shape), 2.0 ** (point % 16))
    digits = np.concatenate([one, cut_x[1], cut_y[1]], dtype=np.float64).transpose(1, 0, 2)
    places = (point // 16, 1), (cut_x[0], len(cut_x[1])), (cut_y[0], len(cut_y[1]))
    first, span, left, right, cells = _destinations(places, pairs)
    rows, size = len(x), len(pairs) * span * 2
    products = (digits @ digits.transpose(0, 2, 1))[:, left, right]
    halves = np.bincount((cells + np.arange(0, rows * size, size)[:, None]).ravel(), products.ravel(), rows * size)
    low, high = halves.astype(np.int64).reshape(rows, len(pairs), span, 2).transpose(3, 0, 1, 2)
    limbs[..., first : first + span] += low + ((high & 0xFFFF) << 16)
    limbs[..., first + 1 : first + span + 1] += high >> 16
    return True


@functools.lru_cache(maxsize=256)
def _destinations(places: Pairs, pairs: Pairs) -> tuple[int, int, np.ndarray, np.ndarray, np.ndarray]:
    """The limbs that products reach, as first and number; which digits to multiply; and the half limb of each."""
    owner = np.repeat(np.arange(len(places)), [count for _, count in places])
    place = np.concatenate([np.arange(start, start + count) for start, count in places])
    pair, left, right = np.nonzero([np.outer(owner == a, owner == b) for a, b in pairs])
    half = place[left] + place[right]
    first, last = int(half.min()) // 2, int(half.max()) // 2
    span = last - first + 1
    return first, span, left, right, 2 * (pair * span - first) + half


def _cut(values: np.ndarray, bits: int, point: int) -> tuple[int, np.ndarray] | None:
    """A place, and whole numbers of at most 2**bits in size, digit d weighing 2**(bits * (place + d) - point).

    No step rounds: the scales are powers of two, and a float less its nearest whole number is again a float.
    """
    if values.dtype.kind != "f":
        if not -(2**53) <= int(values.min()) <= int(values.max()) <= 2**53:
            return None
        values = values.astype(np.float64)
    elif values.itemsize < 4:
        values = values.astype(np.float32)
    if (reach := _reach(values)) is None:
        return None
    low, high = reach
    if low < -80 or high > 40:  # float32 could underflow, or not hold the scale
        values = values.astype(np.float64, copy=False)
    place, last = (low + point) // bits, (high - 1 + point) // bits
    digits = np.empty((last - place + 1, *values.shape), values.dtype)
    rest = np.multiply(values, 2.0 ** (point - bits * last), out=digits[0])
    for digit in digits[:0:-1]:
        rest -= np.rint(rest, out=digit)
        rest *= 2.0**bits
    return place, digits


def _reach(values: np.ndarray) -> tuple[int, int] | None:
    """Exponents (a, b), if they are moderate, such that every value is a multiple of 2**a and below 2**b in size."""
    unsigned, fraction, bias = _FORMATS[values.itemsize]
    sizes = values.view(unsigned) << unsigned(1)  # without the sign, bits sort as sizes do
    largest, smallest = sizes.item(sizes.argmax()), sizes.item(sizes.argmin())
    if not largest:
        return 0, 1
    if not smallest:
        sizes -= unsigned(1)  # zeros wrap round, out of the way
        smallest = sizes.item(sizes.argmin()) + 1
    low, high = (smallest >> fraction + 1) - bias - fraction, (largest >> fraction + 1) - bias + 1
    finite = high <= bias + 1
    return (low, high) if finite and high - low <= _WIDEST and low > -900 and high < 900 else None
