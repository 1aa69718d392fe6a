"""Exact sums of floats, as int64 limbs that can be SUM-reduced in any order.

Every finite float64 is an integer multiple of 2**-1075. A total is that integer in base 2**32: limb i weighs
2**(32 * i - 1075). After `carry`, a limb is below 2**33 in size, so 2**29 totals can be added in int64, and the
top limbs leave room for 2**64 addends of the largest float. Four plain counters follow the limbs.
"""

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

LIMBS = 68
COUNT, NAN, POSITIVE_INF, NEGATIVE_INF = range(LIMBS, LIMBS + 4)
WIDTH = LIMBS + 4

_LOW = 2**32 - 1
_SCALE = 2**1075
_BLOCK = 2**16


def accumulate(values: Tensor, cells: Tensor | None, size: int) -> Tensor:
    """Adds each of the 1-D `values` to the total numbered in `cells` (all to the first if None): (size, WIDTH)."""
    if values.device.type == "mps":  # it has no float64
        values, cells = values.cpu(), None if cells is None else cells.cpu()
    totals = torch.zeros(size, WIDTH, dtype=torch.int64, device=values.device)
    flat = totals.view(-1)
    block = _BLOCK if values.is_cpu else 2**24
    for start in range(0, len(values), block):
        if start and start % 2**28 == 0:
            carry(totals)
        base = 0 if cells is None else cells[start : start + block] * WIDTH
        _add_block(flat, values[start : start + block].double(), base)
    return carry(totals)


def _add_block(flat: Tensor, values: Tensor, base: Tensor | int) -> None:
    bits = values.view(torch.int64)
    exponent, fraction = (bits >> 52) & 2047, bits & (2**52 - 1)
    finite = exponent != 2047
    mantissa = (fraction + (exponent.clamp(max=1) << 52)) * finite * ((bits >> 63) | 1)
    exponent = exponent.clamp(min=1)
    # The value is mantissa * 2**(exponent - 1075). Shifted to a limb's edge, it spans three limbs.
    limb, shift = base + (exponent >> 5), exponent & 31
    low, high = (mantissa & _LOW) << shift, (mantissa >> 32) << shift
    flat.index_add_(0, limb, low & _LOW)
    flat.index_add_(0, limb + 1, (low >> 32) + (high & _LOW))
    flat.index_add_(0, limb + 2, high >> 32)
    counter = torch.where(finite, COUNT, torch.where(fraction != 0, NAN, POSITIVE_INF + (bits < 0)))
    flat.index_add_(0, base + counter, torch.ones_like(counter))


def carry(totals: Tensor) -> Tensor:
    """Moves what each limb holds beyond 32 bits up to the next, in place. The value stays the same."""
    limbs = totals[..., : LIMBS - 1]
    overflow = (limbs + 2**31) >> 32  # centred, so that a negative total does not fill the limbs above it
    limbs -= overflow << 32
    totals[..., 1:LIMBS] += overflow
    return totals


def count(totals: np.ndarray) -> np.ndarray:
    """How many values went into each total."""
    return totals[..., LIMBS:].sum(-1)


def exact(totals: np.ndarray) -> np.ndarray:
    """An object array of each total as a Fraction, or as a float where it is NaN or infinite."""
    result = np.empty(totals.shape[:-1], dtype=object)
    result.reshape(-1)[:] = [_exact(row) for row in totals.reshape(-1, WIDTH).tolist()]
    return result


def _exact(total: list[int]) -> Fraction | float:
    if total[NAN] or (total[POSITIVE_INF] and total[NEGATIVE_INF]):
        return math.nan
    if total[POSITIVE_INF] or total[NEGATIVE_INF]:
        return math.inf if total[POSITIVE_INF] else -math.inf
    return Fraction(sum(limb << 32 * place for place, limb in enumerate(total[:LIMBS]) if limb), _SCALE)


def rounded(value: Fraction | float) -> float:
    """The nearest float64."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def total(values: np.ndarray) -> Fraction | float:
    """The exact sum of an array on this rank alone."""
    flat = torch.from_numpy(np.require(values, np.float64, ["C", "W"]).reshape(-1))
    return _exact(accumulate(flat, None, 1)[0].tolist())
