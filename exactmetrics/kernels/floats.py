"""Exact sums of floats and of their products, as int64 limbs that can be SUM-reduced in any order.

Every finite float64 is an integer multiple of 2**-1075. A total is that integer in base 2**32, and its digits are
called *limbs*: limb i weighs 2**(32 * i - 1075). The top limbs leave room for 2**64 addends of the largest float.
Four counters follow them, of the finite, NaN, +inf and -inf addends. A wide total, for products, has twice the limbs
and a unit of 2**-2150.

No limb of a total that leaves this module exceeds 2**43 in size, so 2**20 ranks can add theirs in int64.
After `carry` none exceeds 2**33.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import compiled_sums, digits
from .arrays import host, native
from .digits import Pairs
from .dispatch import kernel
from .histograms import add_by_bin

LIMBS = 68
WIDTH, WIDE = LIMBS + 4, 2 * LIMBS + 4
COUNT, NAN, POSITIVE_INF, NEGATIVE_INF = range(-4, 0)
ONE, X, Y = range(3)  # the factors that `products` can pair

Entry = tuple[Tensor, Tensor]  # cells within a total, and the amount that goes to each

_POINT = 1075
_LOW = 2**32 - 1
_LARGEST_LIMB = 2**43  # limbs may grow to this before they are carried
_CARRY_EVERY = 2**6  # this many addends keep the limbs below _LARGEST_LIMB, and this many blocks keep them within int64
_HOST_BLOCK, _DEVICE_BLOCK = 2**16, 2**24  # elements; the first is the most that `digits` takes
_EXPONENTS = 2048  # of float64; the last is that of NaN and infinity
# The product of any two values of these types is exact in float64.
_NARROW = (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8, torch.int8, torch.int16)


# The device versions, which work from the bits of each value and never wait.


def _sum_on_device(values: Tensor, cells: Tensor | None, size: int, width: int = WIDTH) -> Tensor:
    shape, rows, length = values.shape[:-1], values.shape[:-1].numel(), values.shape[-1]
    totals = values.new_zeros((rows, size, width), dtype=torch.int64)
    values, cells = values.reshape(rows, length), None if cells is None else cells.reshape(rows, length)
    for block in _blocks(rows, length, _DEVICE_BLOCK):
        is_long = values.is_floating_point() and values[block].shape[1] >= 2 * _EXPONENTS * size
        add_block = _add_by_exponent if is_long else _add_values
        add_block(totals[block[0]], values[block], None if cells is None else cells[block])
    return totals.view(*shape, size, width)


def _products_on_device(x: Tensor, y: Tensor | None, pairs: Pairs) -> Tensor:
    if y is None:
        return _count_into_second(_sum_on_device(x, None, len(pairs), WIDE), x.shape[-1])
    shape, rows, length = x.shape[:-1], x.shape[:-1].numel(), x.shape[-1]
    totals = x.new_zeros((rows, len(pairs), WIDE), dtype=torch.int64)
    x, y = x.reshape(rows, length), y.reshape(rows, length)
    for block in _blocks(rows, length, _DEVICE_BLOCK // 16):  # an element takes up to 300 bytes on the way
        if x.dtype in _NARROW and y.dtype in _NARROW:
            totals[block[0]] += _sum_on_device(_multiplied(x[block], y[block], pairs), None, 1, WIDE)[:, :, 0]
        else:
            _add_products(totals[block[0]], x[block], y[block], pairs)
    return totals.view(*shape, len(pairs), WIDE)


def _multiplied(x: Tensor, y: Tensor, pairs: Pairs) -> Tensor:
    """The float64 products of each of `pairs`, of shape (rows, pairs, length)."""
    factors: list[Any] = [1.0, x.double(), y.double()]
    products = factors[X].new_empty(len(x), len(pairs), x.shape[1])
    for cell, (a, b) in enumerate(pairs):
        torch.mul(factors[b], factors[a], out=products[:, cell])
    return products


def _add_by_exponent(totals: Tensor, values: Tensor, cells: Tensor | None) -> None:
    """As `_add_values`, with a fraction of the work for each element, and more for each total.

    The fractions of floats with one sign and exponent add up as plain integers. Only those sums are aligned to limbs.
    """
    rows, size, width = totals.shape
    # After this, every NaN has the same fraction, 2**51.
    bits = values.double().nan_to_num(math.nan, math.inf, -math.inf).view(torch.int64)
    table = totals.new_zeros(3, rows, size, 2, _EXPONENTS)  # the negative numbers come first
    bins = (bits >> 52).add_(_starts(table[0]) + _EXPONENTS)
    if cells is not None:
        bins.add_(cells, alpha=2 * _EXPONENTS)
    fractions = bits.bitwise_and_(2**52 - 1).reshape(-1)
    add_by_bin(table.view(3, -1), bins.reshape(-1), fractions, fractions >> 32, bins.new_ones(1).expand_as(fractions))
    low, high, count = table
    low -= high << 32  # the sum of whole fractions may have wrapped round, but that of their low halves cannot
    nans = high[..., -1] >> 19
    infinities = count[..., -1] - nans
    counters = count[..., :-1].sum((-2, -1)), nans.sum(-1), infinities[..., 1], infinities[..., 0]
    totals[..., COUNT:] += torch.stack(counters, -1)
    high[..., 1:].add_(count[..., 1:], alpha=2**20)  # the leading bit, which subnormal numbers lack
    signed = table[:2, :, :, 1, :-1] - table[:2, :, :, 0, :-1]
    position = torch.arange(_EXPONENTS - 1, device=totals.device).clamp_(min=1) + (_point(width) - _POINT)
    position = torch.stack([position, position + 32])[:, None, None]
    _add_entries(totals, _starts(totals.flatten(0, 1)).view(rows, size, 1), _limbs(signed, position))


def _add_values(totals: Tensor, values: Tensor, cells: Tensor | None) -> None:
    starts = _starts(totals) + (0 if cells is None else cells.long() * totals.shape[-1])
    _add_entries(totals, starts, value_entries(values, totals.shape[-1]))


def _add_products(totals: Tensor, x: Tensor, y: Tensor, pairs: Pairs) -> None:
    _add_entries(totals, _starts(totals), product_entries(x, y, pairs))


def _add_entries(totals: Tensor, starts: Tensor, entries: Iterator[Entry]) -> None:
    for cells, amounts in entries:
        add_by_bin(totals.view(1, -1), (starts + cells).reshape(-1), amounts.reshape(-1))
    carry(totals)


def value_entries(values: Tensor, width: int) -> Iterator[Entry]:
    """What each value adds to a total of this width: three limbs and a counter."""
    mantissa, position = _unpack(values)
    yield from _limbs(mantissa, position + (_point(width) - _POINT))
    yield _counter(values, width)


def product_entries(x: Tensor, y: Tensor, pairs: Pairs) -> Iterator[Entry]:
    """What each element adds to the wide totals of `pairs`, laid end to end."""
    factors = [torch.ones_like(x, dtype=torch.float64), x.double(), y.double()]
    # Halves of 27 and 26 bits, whose products fit int64.
    halves = [(m & (2**27 - 1), m >> 27, position) for m, position in map(_unpack, factors)]
    # A product is NaN or infinite only if a factor is: it cannot overflow here.
    classes = [torch.where(factor.isfinite(), factor.sign(), factor) for factor in factors]
    for cell, (a, b) in enumerate(pairs):
        (a_low, a_high, a_position), (b_low, b_high, b_position) = halves[a], halves[b]
        position = a_position + b_position + 32 * WIDE * cell
        if a == ONE:
            yield from _limbs((b_high << 27) + b_low, position + 52)
        else:
            yield from _limbs(a_low * b_low, position)
            yield from _limbs(a_low * b_high + a_high * b_low, position + 27)
            yield from _limbs(a_high * b_high, position + 54)
        yield _counter(classes[a] * classes[b], WIDE * (cell + 1))


def add_large_entries(totals: Tensor, cells: Tensor, amounts: Tensor) -> None:
    """Adds amounts so large that their sums could pass int64. The upper halves are summed apart, and then carried."""
    upper = torch.zeros_like(totals)
    add_by_bin(upper.view(1, -1), cells, amounts >> 32)
    add_by_bin(totals.view(1, -1), cells, amounts & _LOW)
    totals[..., 1:COUNT] += upper[..., : COUNT - 1]
    totals[..., COUNT - 1 :] += upper[..., COUNT - 1 :] << 32
    carry(totals)


def carried_entries(cells: Tensor, amounts: Tensor, width: int) -> Entry:
    """Twice as many entries of the same value, in which what a limb holds beyond 32 bits goes to the next."""
    is_limb = cells % width < width + COUNT - 1
    overflow = (amounts >> 32) * is_limb
    return torch.cat([cells, cells + is_limb], 1), torch.cat([amounts - (overflow << 32), overflow], 1)


def _starts(totals: Tensor) -> Tensor:
    return torch.arange(0, totals.numel(), totals.shape[1:].numel(), device=totals.device)[:, None]


def _unpack(values: Tensor) -> tuple[Tensor, Tensor]:
    """Integers such that a value is mantissa * 2**(position - 1075). The mantissa of NaN or infinity is 0."""
    if not values.is_floating_point():
        return values.long(), torch.full_like(values, _POINT, dtype=torch.int64)
    bits = values.double().view(torch.int64)
    exponent, fraction = (bits >> 52) & 2047, bits & (2**52 - 1)
    mantissa = (fraction + (exponent.clamp(max=1) << 52)) * (exponent != 2047) * ((bits >> 63) | 1)
    return mantissa, exponent.clamp(min=1)


def _limbs(mantissa: Tensor, position: Tensor) -> Iterator[Entry]:
    """Aligned to limb boundaries, `mantissa * 2**position` spans three limbs."""
    limb, shift = position >> 5, position & 31
    low, high = (mantissa & _LOW) << shift, (mantissa >> 32) << shift
    yield limb, low & _LOW
    yield limb + 1, (low >> 32) + (high & _LOW)
    yield limb + 2, high >> 32


def _counter(values: Tensor, end: int) -> Entry:
    counter = torch.where(values.isfinite(), COUNT, torch.where(values.isnan(), NAN, POSITIVE_INF + (values < 0)))
    return end + counter, torch.ones_like(counter)


def _count_into_second(totals: Any, length: int) -> Any:
    """Makes the second total of each pair the sum of `length` ones."""
    limb, shift = divmod(2 * _POINT, 32)
    for place, content in (limb, length << shift & _LOW), (limb + 1, length << shift >> 32), (COUNT, length):
        totals[..., 1, place] += content
    return totals


# The compiled versions. They leave sums of integers, which float64 might round, to the reference.


def _sum_compiled(values: Tensor, cells: Tensor | None, size: int) -> Tensor:
    if not values.is_floating_point():
        return NotImplemented
    totals = np.zeros((values.shape[:-1].numel(), size, WIDTH), np.int64)
    compiled_sums.add_sums(totals, _as_rows(values), None if cells is None else _as_rows(cells.cpu()))
    return torch.from_numpy(totals.reshape(*values.shape[:-1], size, WIDTH))


def _products_compiled(x: Tensor, y: Tensor | None, pairs: Pairs) -> Tensor:
    if y is None and not x.is_floating_point():
        return NotImplemented
    totals = np.zeros((x.shape[:-1].numel(), len(pairs), WIDE), np.int64)
    compiled_sums.add_products(totals, _as_rows(x), None if y is None else _as_rows(y), pairs)
    return torch.from_numpy(totals.reshape(*x.shape[:-1], len(pairs), WIDE))


def _as_rows(values: Tensor) -> np.ndarray:
    return native(values).reshape(values.shape[:-1].numel(), values.shape[-1])


# The kernels.


@kernel(device=_sum_on_device, compiled=_sum_compiled, needs_float64=True)
def accumulate(values: Tensor, cells: Tensor | None, size: int) -> Tensor:
    """Exact sums along the last axis, of shape (..., size, WIDTH).

    Each value is added to the total that `cells` numbers, or to the first if `cells` is None.
    """
    return torch.from_numpy(_sum_on_host(host(values), None if cells is None else host(cells), size, WIDTH))


@kernel(device=_products_on_device, compiled=_products_compiled, needs_float64=True)
def products(x: Tensor, y: Tensor | None, pairs: Pairs) -> Tensor:
    """Along the last axis, the exact sum of the products of each of `pairs`, of shape (..., pairs, WIDE).

    Integer factors are first rounded to float64. Without `y`, the two totals are the sum and the number of `x`.
    """
    if y is None:
        return torch.from_numpy(_count_into_second(_sum_on_host(host(x), None, len(pairs), WIDE), x.shape[-1]))
    return torch.from_numpy(_products_on_host(host(x), host(y), pairs))


@kernel(device=lambda a, b: carry(a + b))
def add(a: Tensor, b: Tensor) -> Tensor:
    """The sum of two arrays of totals. The host can see whether a carry is needed; a device always carries."""
    totals = a.numpy() + b.numpy()
    if totals.size and max(totals.item(totals.argmax()), -totals.item(totals.argmin())) > _LARGEST_LIMB:
        carry(totals)
    return torch.from_numpy(totals)


def carry(totals: Any) -> Any:
    """Moves what each limb holds beyond 32 bits up to the next, in place. The value stays the same."""
    limbs = totals[..., : COUNT - 1]
    overflow = (limbs + 2**31) >> 32  # centred, so that a negative total does not fill the limbs above it
    limbs -= overflow << 32
    totals[..., 1:COUNT] += overflow
    return totals


def normalized(totals: Tensor) -> Tensor:
    """The one spelling of each total in which no limb has anything to carry. It waits for a device."""
    while not torch.equal(carried := carry(totals.clone()), totals):
        totals = carried
    return totals


# Reading totals.


def count(totals: np.ndarray) -> np.ndarray:
    """How many values went into each total."""
    return totals[..., COUNT:].sum(-1)


def exact(totals: np.ndarray) -> np.ndarray:
    """An object array of each total as a Fraction, or as a float where it is NaN or infinite."""
    flat = totals.reshape(-1, totals.shape[-1])
    used = np.flatnonzero(flat[:, :COUNT].any(0))
    first = int(used[0]) if len(used) else 0
    shifts, unit = (32 * (used - first)).tolist(), 32 * first - _point(totals.shape[-1])
    result = np.empty(len(flat), dtype=object)
    for row, (limbs, (nan, above, below)) in enumerate(
        zip(flat[:, used].tolist(), flat[:, NAN:].tolist(), strict=True)
    ):
        if nan or above or below:
            result[row] = math.nan if nan or (above and below) else math.inf if above else -math.inf
        else:
            whole = sum(limb << shift for limb, shift in zip(limbs, shifts, strict=True))
            result[row] = Fraction(whole << unit) if unit >= 0 else Fraction(whole, 1 << -unit)
    return result.reshape(totals.shape[:-1])


def rounded(value: Fraction | float) -> float:
    """The nearest float64."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def total(values: np.ndarray) -> Fraction | float:
    """The exact sum of an array on this rank alone."""
    flat = torch.from_numpy(np.require(values, np.float64, ["C", "W"]).reshape(-1))
    return exact(accumulate(flat, None, 1).numpy())[0]


def _point(width: int) -> int:
    return _POINT if width == WIDTH else 2 * _POINT


def _blocks(rows: int, length: int, elements: int) -> Iterator[tuple[slice, slice]]:
    step = max(1, elements // max(length, 1))
    for row in range(0, rows, step):
        for start in range(0, length, elements):
            yield slice(row, row + step), slice(start, start + elements)


# On the host: with `digits` where a block allows it, else with the code of the device versions.


def _sum_on_host(values: np.ndarray, cells: np.ndarray | None, size: int, width: int) -> np.ndarray:
    result = np.zeros((*values.shape[:-1], size, width), np.int64)
    length, point = values.shape[-1], _point(width)
    if not values.size:
        return result
    if values.size == 1 and cells is None and math.isfinite(value := values.item()):
        _set_product(result.reshape(size, width)[0], value, 1)
        return result
    totals, values = result.reshape(-1, size, width), values.reshape(-1, length)
    cells = None if cells is None else cells.reshape(values.shape)
    for number, block in enumerate(_blocks(len(values), length, _HOST_BLOCK), 1):
        into, part, bins = totals[block[0]], values[block], None if cells is None else cells[block]
        if not digits.add_sums(into, part, bins, point):
            _add_values(
                torch.from_numpy(into), torch.from_numpy(part), None if bins is None else torch.from_numpy(bins)
            )
        elif bins is None:
            into[:, 0, COUNT] += part.shape[1]
        else:
            flat = (bins + np.arange(0, len(into) * size, size)[:, None]).ravel()
            into[:, :, COUNT] += np.bincount(flat, minlength=len(into) * size).reshape(-1, size)
        if number % _CARRY_EVERY == 0:
            carry(into)
    return result if length <= _CARRY_EVERY else carry(result)


def _products_on_host(x: np.ndarray, y: np.ndarray, pairs: Pairs) -> np.ndarray:
    result = np.zeros((*x.shape[:-1], len(pairs), WIDE), np.int64)
    if not x.size:
        return result
    totals = result.reshape(-1, len(pairs), WIDE)
    if x.size == 1 and all(map(math.isfinite, factors := (1.0, float(x.item()), float(y.item())))):
        for cell, (a, b) in enumerate(pairs):
            _set_product(totals[0, cell], factors[a], factors[b])
        return result
    x, y = (v.reshape(len(totals), -1).astype(v.dtype if v.dtype.kind == "f" else float, copy=False) for v in (x, y))
    for block in _blocks(len(x), x.shape[1], _HOST_BLOCK // 4):
        into = totals[block[0]]
        if digits.add_products(into, x[block], y[block], pairs, _point(WIDE)):
            into[..., COUNT] += x[block].shape[1]
            carry(into)
        else:
            _add_products(torch.from_numpy(into), torch.from_numpy(x[block]), torch.from_numpy(y[block]), pairs)
    return result


def _set_product(total: np.ndarray, a: float, b: float) -> None:
    """Sets an empty total to the finite product a * b. Python's integers do this much faster than NumPy."""
    (a, a_scale), (b, b_scale) = a.as_integer_ratio(), b.as_integer_ratio()
    digits.add_integer(total, a * b, _point(len(total)) + 1 - (a_scale * b_scale).bit_length())
    total[COUNT] = 1
