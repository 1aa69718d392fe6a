"""Millions of ids without a Python object for each.

A stored column is an int64 tensor of integers; or a uint8 tensor with a row for each string, in UTF-8 and padded with
zeros to whole words; or, where a string is too long for that, a list of bytes. `as_array` gives each its NumPy form:
int64, fixed-width bytes or objects. Those compare and sort as the ids do, and the last two can be concatenated.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.identity import ids as plain_ids
from ...core.state.columns import Column
from ...kernels.arrays import host

WIDEST = 64  # bytes; beyond that, padding all rows could cost far more than objects do
ODD = 0x2545F4914F6CDD1D  # a factor for hashing


def packed(ids: Sequence[str] | np.ndarray) -> Column:
    """The column for strings, of which there is at least one."""
    if isinstance(ids, np.ndarray):
        letters = np.ascontiguousarray(ids).view(np.uint32).reshape(len(ids), -1)
        return _in_words(letters) if letters.shape[1] <= WIDEST and letters.max() < 128 else packed(ids.tolist())
    text = "".join(ids)
    raw: Any = ids if text.isascii() else [each.encode(errors="surrogatepass") for each in ids]
    if (width := max(1, max(map(len, raw)))) > WIDEST or "\0" in text:
        return [each.encode(errors="surrogatepass") for each in ids]
    return _in_words(np.array(raw, f"S{width}").view(np.uint8).reshape(len(ids), width))


def _in_words(letters: np.ndarray) -> Tensor:
    rows = np.zeros((len(letters), -(-letters.shape[1] // 8) * 8), np.uint8)
    rows[:, : letters.shape[1]] = letters
    return torch.from_numpy(rows)


def kind(ids: Column) -> str:
    return "integers" if isinstance(ids, Tensor) and ids.ndim == 1 else "strings"


def as_array(ids: Column) -> np.ndarray:
    if isinstance(ids, list):
        return np.array(ids, object)
    return host(ids) if ids.ndim == 1 else host(ids).view(f"S{ids.shape[1]}")[:, 0]


def unpacked(ids: np.ndarray) -> list[Any]:
    """Python's integers or strings."""
    return ids.tolist() if ids.dtype == np.int64 else [each.decode(errors="surrogatepass") for each in ids.tolist()]


def as_text(ids: np.ndarray) -> np.ndarray:
    """An array of strings, from one of bytes."""
    if ids.dtype == object or (letters := ids[:, None].view(np.uint8)).max(initial=0) >= 128:
        return np.array(unpacked(ids), object if ids.dtype == object else str)
    return letters.astype(np.uint32).view(f"U{ids.itemsize}")[:, 0]


def hashed(ids: np.ndarray) -> np.ndarray:
    """An int64 for each id, whatever the width of its array. That of an object holds only within this process."""
    if ids.dtype == object:
        return np.fromiter(map(hash, ids), np.int64, len(ids))
    hashes = np.zeros(len(ids), np.int64)
    for word in np.ascontiguousarray(ids).view(np.int64).reshape(len(ids), ids.itemsize // 8).T[::-1]:
        hashes ^= hashes >> 29
        hashes += word
        hashes *= ODD
    return hashes


def starts_of_runs(ids: np.ndarray) -> np.ndarray:
    """The rows whose id differs from that of the row before."""
    return np.flatnonzero(np.append(len(ids) > 0, ids[1:] != ids[:-1]))


def numbered(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order, and the place of each id among them. It is fastest if equal ids follow each other."""
    starts = starts_of_runs(ids)
    heads = ids[starts]
    distinct: Any
    if ids.dtype == object:
        distinct, places = plain_ids.numbered(heads.tolist())
    else:
        distinct, places = numbered_integers(heads) if ids.dtype == np.int64 else _numbered_bytes(heads)
    return np.asarray(distinct, ids.dtype), np.repeat(places, np.diff(starts, append=len(ids)))


def numbered_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, ascending, and the place of each value among them. Close values need no sort."""
    if not len(values) or int(values.max()) - int(values.min()) > 4 * len(values):
        return np.unique(values, return_inverse=True)
    offsets = values - values.min()
    present = np.bincount(offsets) > 0
    return np.flatnonzero(present) + values.min(), (np.cumsum(present) - 1)[offsets]


def _numbered_bytes(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts eight bytes at a time, as integers, which is several times as fast as comparing strings."""
    width = -(-ids.itemsize // 8)
    first, *others = ids.astype(f"S{8 * width}").view(">u8").reshape(len(ids), width).T.astype(np.uint64)
    values, places = np.unique(first, return_inverse=True)
    for word in others:
        if len(values) < len(ids):
            values, places = numbered_integers(places * len(ids) + np.unique(word, return_inverse=True)[1])
    distinct = np.empty(len(values), ids.dtype)
    distinct[places] = ids
    return distinct, places


def rows_among(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Which of the int64 keys are among the sorted `wanted` ones. A table of hashes spares most keys the search."""
    if not len(wanted):
        return np.zeros(0, np.int64)
    if len(keys) > len(wanted):
        bits = min(24, len(wanted).bit_length() + 5)
        table = np.zeros(2**bits, bool)
        table[(wanted * ODD) >> (64 - bits)] = True
        rows = np.flatnonzero(table[(keys * ODD) >> (64 - bits)])
    else:
        rows = np.arange(len(keys))
    return rows[wanted.take(wanted.searchsorted(keys[rows]), mode="clip") == keys[rows]]
