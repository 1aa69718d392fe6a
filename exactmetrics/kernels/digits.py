"""Fast exact sums on the CPU.

The floats of one block seldom span more than a hundred bits. Splitting them all at the same bit positions gives a few
arrays of small whole numbers, the *digits*. float64 adds and multiplies those without rounding, in whatever order NumPy
or BLAS chooses. For a block that spans too many bits, `add_sums` and `add_products` add nothing and return False.
"""

import functools

import numpy as np

Pairs = tuple[tuple[int, int], ...]

_SUM_BITS, _FACTOR_BITS = 36, 19
_WIDEST = 256  # bits from the top of the largest value to the bottom of the smallest
_FORMATS = {4: (np.uint32, 23, 127), 8: (np.uint64, 52, 1023)}  # the bits as an integer, fraction bits, bias


def add_sums(limbs: np.ndarray, values: np.ndarray, cells: np.ndarray | None, point: int) -> bool:
    """Adds each row of `values` to `limbs`, of shape (rows, cells, limbs) and unit 2**-point.

    A row is at most 2**16 long and a digit at most 2**36, so their sums stay below 2**53.
    """
    if (cut := _cut(values, _SUM_BITS)) is None:
        return False
    low, digits = cut
    rows, size, width = limbs.shape
    if rows == 1 and cells is None:  # the usual case, in a fraction of the calls
        for place, whole in enumerate(np.einsum("drn->d", digits, dtype=np.float64).tolist()):
            add_integer(limbs[0, 0], int(whole), point + low + _SUM_BITS * place)
        return True
    totals = np.arange(0, rows * size, size if cells is None else 1)
    if cells is None:
        sums = np.einsum("drn->dr", digits, dtype=np.float64)
    else:
        flat = (cells + totals[::size, None]).ravel()
        sums = np.array([np.bincount(flat, digit.ravel(), len(totals)) for digit in digits])
    _deposit(limbs, totals * width, sums, point + low + _SUM_BITS * np.arange(len(digits))[:, None])
    return True


def add_products(limbs: np.ndarray, x: np.ndarray, y: np.ndarray, pairs: Pairs, point: int) -> bool:
    """Adds, row by row, the products of `pairs` from (1, x, y) to `limbs`, as in `add_sums`.

    A row is at most 2**14 long and a product of two digits at most 2**38, so their sums stay below 2**53.
    """
    cut_x, cut_y = _cut(x, _FACTOR_BITS), _cut(y, _FACTOR_BITS)
    if cut_x is None or cut_y is None:
        return False
    owner, place, pair, left, right = _pairings((1, len(cut_x[1]), len(cut_y[1])), pairs)
    digits = np.concatenate([np.ones((1, *x.shape), x.dtype), cut_x[1], cut_y[1]], dtype=np.float64).transpose(1, 0, 2)
    products = (digits @ digits.transpose(0, 2, 1))[:, left, right]
    exponent = np.array([0, cut_x[0], cut_y[0]])[owner] + _FACTOR_BITS * place
    starts = (np.arange(len(x))[:, None] * len(pairs) + pair) * limbs.shape[-1]
    _deposit(limbs, starts, products, point + exponent[left] + exponent[right])
    return True


def add_integer(limbs: np.ndarray, whole: int, position: int) -> None:
    """Adds `whole * 2**position` to the limbs of one total."""
    limb, whole = position >> 5, whole << (position & 31)
    while abs(whole) >> 32:
        limbs[limb] += whole & (2**32 - 1)
        limb, whole = limb + 1, whole >> 32
    limbs[limb] += whole


@functools.lru_cache(maxsize=256)
def _pairings(counts: tuple[int, ...], pairs: Pairs) -> tuple[np.ndarray, ...]:
    """Index arrays: each digit's factor and place; then each needed product's pair, left digit and right digit."""
    owner = np.repeat(np.arange(len(counts)), counts)
    place = np.concatenate([np.arange(count) for count in counts])
    return owner, place, *np.nonzero([np.outer(owner == a, owner == b) for a, b in pairs])


def _deposit(limbs: np.ndarray, starts: np.ndarray, wholes: np.ndarray, position: np.ndarray) -> None:
    """Adds `wholes * 2**position` to the totals that begin at `starts`. Dividing by 2**32 does not round."""
    limb = (starts + (position >> 5)).ravel()
    high, low = np.divmod(np.ldexp(wholes, (position & 31).astype(np.int32)).ravel(), 2.0**32)
    np.add.at(limbs.reshape(-1), np.concatenate([limb, limb + 1]), np.concatenate([low, high]).astype(np.int64))


def _cut(values: np.ndarray, bits: int) -> tuple[int, np.ndarray] | None:
    """Splits values into digits of at most 2**bits. Returns (e, digits), where digit d weighs 2**(e + bits * d).

    No step rounds: the scales are powers of two, and a float less its nearest whole number is again a float.
    """
    if values.dtype.kind != "f":
        if not -(2**53) <= int(values.min()) <= int(values.max()) <= 2**53:
            return None
        values = values.astype(np.float64)
    elif values.itemsize < 4:
        values = values.astype(np.float32)
    if (exponents := _exponent_range(values)) is None:
        return None
    low, high = exponents
    if low < -80 or high > 40:  # float32 could underflow, or not hold the scale
        values = values.astype(np.float64, copy=False)
    last = (high - low - 1) // bits
    digits = np.empty((last + 1, *values.shape), values.dtype)
    rest = np.multiply(values, 2.0 ** -(low + bits * last), out=digits[0])
    for digit in digits[:0:-1]:
        rest -= np.rint(rest, out=digit)
        rest *= 2.0**bits
    return low, digits


def _exponent_range(values: np.ndarray) -> tuple[int, int] | None:
    """Exponents (a, b) such that every value is a multiple of 2**a and below 2**b in size; None if extreme."""
    unsigned, fraction, bias = _FORMATS[values.itemsize]
    sizes = values.view(unsigned) << unsigned(1)  # without the sign, bits sort as sizes do
    largest, smallest = sizes.item(sizes.argmax()), sizes.item(sizes.argmin())
    if not largest:
        return 0, 1
    if not smallest:
        sizes -= unsigned(1)  # zeros wrap round to the largest integer, so argmin skips them
        smallest = sizes.item(sizes.argmin()) + 1
    low, high = (smallest >> fraction + 1) - bias - fraction, (largest >> fraction + 1) - bias + 1
    finite = high <= bias + 1
    return (low, high) if finite and high - low <= _WIDEST and low > -900 and high < 900 else None
