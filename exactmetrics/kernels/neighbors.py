"""The inner loops of a nearest-neighbour search, on NumPy arrays. `csrc/neighbors.c` has them in C."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import extension
from .dispatch import kernel
from .powers import square_roots
from .row_sums import row_sums
from .threads import available_threads, in_threads

Rows = tuple[np.ndarray, np.ndarray]  # a float32 or float64 matrix, and the int64 places of some of its rows

# With AVX2, two products of a code and a code made positive must add up within an int16: 2 * 90 * 180 < 2**15.
LARGEST_CODE = {"avx2": 90, "avx512": 90, "avx512_vnni": 127}  # for the levels at which `screen_tile` is fast
MOST_OUTLYING = 8


def _sums(rows: np.ndarray) -> np.ndarray:
    return row_sums(torch.from_numpy(rows)).numpy().copy()


def _pair_sums_in_c(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray, differences: bool) -> np.ndarray:
    sums = np.empty(len(i))
    extension.functions.pair_sums(sums, left, i, right, j, differences)
    return sums


@kernel(compiled=_pair_sums_in_c)
def pair_sums(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray, differences: bool) -> np.ndarray:
    """The float64 `row_sums` of the products of `left[i]` and `right[j]`, or of their squared differences."""
    a, b = left[i].astype(np.float64), right[j].astype(np.float64)
    return _sums(np.square(a - b) if differences else a * b)


def sums_of_pairs(left: Rows, right: Rows, differences: bool = False) -> np.ndarray:
    """`pair_sums`, in threads."""
    (a, i), (b, j), step = left, right, max(1, 2**21 // left[0].shape[1])
    parts = [slice(start, start + step) for start in range(0, max(1, len(i)), step)]
    return np.concatenate(in_threads(lambda part: pair_sums(a, i[part], b, j[part], differences), parts))


def squared_lengths(rows: Rows) -> np.ndarray:
    matrix, places = rows
    if len(places) <= len(matrix):
        return sums_of_pairs(rows, rows)
    return squared_lengths((matrix, np.arange(len(matrix))))[places]


def _all_pair_sums_in_c(left: np.ndarray, right: np.ndarray, differences: bool) -> np.ndarray:
    sums = np.empty((len(left), len(right)))
    parts = _shares(len(left))
    in_threads(lambda part: extension.functions.all_pair_sums(sums[part], left[part], right, differences), parts)
    return sums


@kernel(compiled=_all_pair_sums_in_c)
def all_pair_sums(left: np.ndarray, right: np.ndarray, differences: bool) -> np.ndarray:
    """`pair_sums` of every left row with every right row, as a matrix. Both are in float64."""
    i, j = np.indices((len(left), len(right))).reshape(2, -1)
    return pair_sums(left, i, right, j, differences).reshape(len(left), len(right))


def _cosine_keys_in_c(products: Tensor, left: Tensor, right: Tensor, near: float) -> Tensor:
    if products.ndim != 2 or not products.is_contiguous():
        return NotImplemented
    matrix, down, across = products.numpy(), left.numpy().flatten(), right.numpy().flatten()
    in_threads(lambda part: extension.functions.cosine_keys(matrix[part], down[part], across, near), _shares(len(down)))
    return products


def _cosine_keys_in_torch(products: Tensor, left: Tensor, right: Tensor, near: float) -> Tensor:
    keys = square_roots((products * products).div_(left * right)).copysign_(products).mul_(-2).add_(2)
    return keys.masked_fill_(keys < near, torch.nan)


@kernel(device=_cosine_keys_in_torch, compiled=_cosine_keys_in_c)
def cosine_keys(products: Tensor, left: Tensor, right: Tensor, near: float) -> Tensor:
    """`2 - 2 cos` from float64 products, which it may overwrite, and squared lengths; NaN where it is below `near`.

    For a matrix of products, `left` is a column and `right` a row.
    """
    return _cosine_keys_in_torch(products, left, right, near)


def _shares(rows: int) -> list[slice]:
    """A run of a matrix's rows for each thread."""
    step = max(32, -(-rows // available_threads()))
    return [slice(start, start + step) for start in range(0, rows, step)]


class Rounding(NamedTuple):
    """Turns a row into the point `p = (row - centre) * zoom`, and that into a step times integers of at most `top`."""

    normalize: bool  # whether the row is first scaled to length 1
    centre: np.ndarray
    zoom: float
    axis: np.ndarray | None
    top: int
    outlying: np.ndarray  # columns that are taken out before the rounding, since they would make the step coarse


def _quantize_in_c(rows: np.ndarray, i: np.ndarray, rounding: Rounding) -> tuple[np.ndarray, np.ndarray]:
    codes = np.empty((len(i), -(-rows.shape[1] // 4) * 4), np.int8)
    sizes = np.empty((len(i), 5 + len(rounding.outlying)))
    extension.functions.quantize(codes, sizes, rows, i, *rounding)
    return codes, sizes


@kernel(compiled=_quantize_in_c)
def quantize(rows: np.ndarray, i: np.ndarray, rounding: Rounding) -> tuple[np.ndarray, np.ndarray]:
    """The integers of `rows[i]`, padded with zeros to a multiple of four, and some float64 sizes of each row.

    Those are: its step, which a float32 holds; the squared lengths of what was rounded and of what that lost;
    `p·axis`; 1 for a zero row that could not be normalised; and its outlying elements.
    """
    normalize, centre, zoom, axis, top, outlying = rounding
    points, zeros = rows[i].astype(np.float64), np.zeros(len(i))
    lengths = np.sqrt(_sums(points * points)) if normalize else zeros + 1
    points = (points * (1 / np.where(lengths == 0, 1, lengths))[:, None] - centre) * zoom
    along, taken_out = zeros if axis is None else _sums(points * axis), points[:, outlying]
    points[:, outlying] = 0
    steps = np.maximum(np.abs(points).max(1) / top, 2.0**-60).astype(np.float32).astype(np.float64)
    codes = np.rint(points * (1 / steps)[:, None])
    lost = _sums(np.square(points - codes * steps[:, None]))
    padded = np.pad(codes.astype(np.int8), [(0, 0), (0, -rows.shape[1] % 4)])
    return padded, np.column_stack([steps, _sums(points * points), lost, along, lengths == 0, taken_out])


class Coded(NamedTuple):
    """A block of quantized rows. `search/screen.py` explains their float32 terms."""

    codes: np.ndarray
    terms: np.ndarray  # for each row: offset, scale, error, length, slack, and up to `MOST_OUTLYING` elements
    start: int  # the number of the first row


class Limits(NamedTuple):
    """What each query of a block still looks for. `screen_tile` updates all three."""

    bounds: np.ndarray  # float32: no key above this is of interest
    highs: np.ndarray  # float32: the least upper bounds so far, each query's as a max-heap; there may be no column
    room: np.ndarray  # int64: how many more pairs the query may yield, before its bound is set to NaN


def _screen_tile_in_c(
    left: Coded, right: Coded, own: Limits, mirrored: Limits | None, top: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    if top > LARGEST_CODE.get(extension.level or "", 127):
        return NotImplemented
    pairs, keys = np.empty((most, 2), np.int32), np.empty((most, 2), np.float32)
    count = extension.functions.screen_tile(pairs, keys, *left, *own, *right, *(mirrored or [None] * 3))
    return pairs[:count].copy(), keys[:count].copy()


@kernel(compiled=_screen_tile_in_c)
def screen_tile(
    left: Coded, right: Coded, own: Limits, mirrored: Limits | None, top: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The (query, row) pairs whose keys may be within their query's bound, and the (lower, upper) bounds of their keys.

    The queries are the left rows and, with `mirrored`, the right rows too. A bound falls to the largest of `highs`.
    The pairs come in any order. The C version gives a query up, by setting its bound to NaN, if it runs out of room or
    does not fit into `most` pairs in all. No code is larger than `top`.
    """
    (offset, scale, error, length, slack, *outlying), other = left.terms.T[..., None], right.terms.T
    products = (left.codes.astype(np.float64) @ right.codes.T.astype(np.float64)).astype(np.float32)
    products = sum((a * b for a, b in zip(outlying, other[5:], strict=True)), products * other[1] * scale)
    spread = error * other[3] + length * other[2]
    low = offset + other[0] - (products + spread)
    high = low + (2 * spread + (slack + other[4]))
    pairs, keys = [], []
    for limits, queries, rows, lows, highs in [(own, left, right, low, high), (mirrored, right, left, low.T, high.T)]:
        if limits is None:
            break
        if depth := limits.highs.shape[1]:
            seen = np.where(lows <= limits.bounds[:, None], highs, np.inf)
            limits.highs[:] = np.sort(np.hstack([limits.highs, seen]))[:, depth - 1 :: -1]
            np.minimum(limits.bounds, limits.highs[:, 0], out=limits.bounds)
        i, j = np.nonzero(lows <= limits.bounds[:, None])
        pairs.append(np.stack([i + queries.start, j + rows.start], 1, dtype=np.int32))
        keys.append(np.stack([lows[i, j], highs[i, j]], 1))
    return np.concatenate(pairs), np.concatenate(keys)


def _place_values_in_c(
    values: np.ndarray, skip: np.ndarray, slack: np.ndarray, levels: np.ndarray, cuts: Any, most: int
) -> tuple[np.ndarray, np.ndarray | None]:
    counts, doubts = np.empty((len(levels), levels.shape[1] + 1), np.int64), np.empty((most, 3), np.int64)
    count = extension.functions.place_values(counts, doubts, values, np.ascontiguousarray(skip), slack, levels, cuts)
    return counts, doubts[:count] if count <= most else None


@kernel(compiled=_place_values_in_c)
def place_values(
    values: np.ndarray, skip: np.ndarray, slack: np.ndarray, levels: np.ndarray, cuts: Any, most: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Places each finite value among its row's ascending levels: its place is the first level above `value + slack`.

    With `cuts`, one for each level, the values are exact and the slack is 0. An equal level then counts as above a
    value if its cut is above the value's column, and no value is in doubt.

    Returns:
        How many values of each row, not counting those to `skip`, have each place; the last place is beyond all levels.
        And (row, column, place) of the values that reach an earlier level too, or None if those are over `most`.
    """
    counts, doubts = np.empty((len(levels), levels.shape[1] + 1), np.int64), [np.empty((0, 3), np.int64)]
    for row, (own, ascending) in enumerate(zip(values, levels, strict=True)):
        columns = np.flatnonzero(~skip[row])
        own = own[columns].astype(np.float64)
        if cuts is None:
            places = ascending.searchsorted(own + slack[row], "right")
        else:  # complex numbers order by their real part first
            places = (ascending + 1j * cuts[row]).searchsorted(own + 1j * columns, "right")
        counts[row] = np.bincount(places, minlength=counts.shape[1])
        close = (np.append(-np.inf, ascending)[places] >= own) & (cuts is None)
        doubts.append(np.stack([np.full(close.sum(), row), columns[close], places[close]], 1))
    return counts, np.concatenate(doubts) if sum(map(len, doubts)) <= most else None
