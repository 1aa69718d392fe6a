"""Real weights as whole numbers, so that weighted totals are as exact as plain ones.

Every float64 is a finite sum of `digit * 2**(BITS * place)`. A weighted total is therefore a few ordinary totals, one
for each place, in which every row is repeated as often as its digit says. A weight's digits depend on that weight
alone, so these totals are the same for any split. Whole weights below a million have only place 0.
"""

import math

import numpy as np

BITS = 20  # a digit times a limb of 33 bits fits int64, and so does a digit times a count of 2**43


def digits(weights: np.ndarray) -> dict[int, np.ndarray]:
    """By place, the int64 digits of finite weights from 0 up. Places where all digits are 0 are left out.

    Examples:
        >>> digits(np.array([3.0, 1.5]))
        {0: array([3, 1]), -1: array([     0, 524288])}
    """
    found, rest = {}, weights.astype(np.float64)
    while (largest := rest.max(initial=0)) > 0:
        place = (math.frexp(largest)[1] - 1) // BITS
        digit = np.floor(_scaled(rest, -place))
        rest -= _scaled(digit, place)
        found[place] = digit.astype(np.int64)
    return found


def _scaled(values: np.ndarray, place: int) -> np.ndarray:
    """Multiplying is many times faster than `ldexp`, but needs a power of two that float64 holds."""
    return values * 2.0 ** (BITS * place) if abs(BITS * place) < 1023 else np.ldexp(values, BITS * place)


def joined(counts: dict[int, np.ndarray]) -> np.ndarray:
    """The float64 sums that counts by place stand for, within a few units in the last place."""
    return sum(np.ldexp(counts[place], BITS * place, dtype=np.float64) for place in sorted(counts))  # type: ignore[return-value]
