"""Calls `csrc/floats.c`, for the compiled versions of kernels.

Each function adds along the rows of (rows, n) arrays to the C-ordered int64 `totals`, of shape (rows, cells, limbs),
and leaves them carried. With `repeats`, each element counts that often, which must be below `2**weights.BITS`.
"""

import functools

import numpy as np

from . import extension
from .digits import Pairs


def add_sums(
    totals: np.ndarray, values: np.ndarray, cells: np.ndarray | None = None, repeats: np.ndarray | None = None
) -> None:
    """As `floats.accumulate`, for floats."""
    if cells is not None and not (cells.dtype.char in "?Bl" and cells.flags.aligned):
        cells = cells.astype(np.int64)
    extension.functions.add_sums(totals, readable(values), cells, repeats)


def add_products(
    totals: np.ndarray, x: np.ndarray, y: np.ndarray | None, pairs: Pairs, repeats: np.ndarray | None = None
) -> None:
    """As `floats.products`. Without `y`, `x` must be floats."""
    extension.functions.add_products(totals, readable(x), None if y is None else readable(y), _table(pairs), repeats)


def add_errors(totals: np.ndarray, preds: np.ndarray, target: np.ndarray, squared: bool) -> None:
    """Adds what `differences.errors` would give, without writing it to memory."""
    extension.functions.add_errors(totals, readable(preds), readable(target), squared)


def readable(values: np.ndarray) -> np.ndarray:
    """As aligned float32 or float64. Only large integers are rounded."""
    if values.dtype.char in "fd" and values.flags.aligned:
        return values
    return values.astype(np.promote_types(values.dtype, np.float32))


@functools.cache
def _table(pairs: Pairs) -> np.ndarray:
    return np.array(pairs, np.uint8)
