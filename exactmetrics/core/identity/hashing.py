"""Checksums of ids and digests of targets. Stored states hold both, so their values must never change."""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nested import map_leaves
from ...distributed import codec
from ...kernels import extension
from ...kernels.arrays import has_array, native, tensor
from ...kernels.dispatch import can_read, kernel, where_float64_works

MODULUS = 2**64
_BLOCK = 2**16  # elements


def mix(ids: np.ndarray) -> np.ndarray:
    """Maps 64-bit words one to one, so that nearby ids get unrelated values (the SplitMix64 mixer)."""
    word = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def checksum(ids: np.ndarray) -> int:
    """A hash of the ids that ignores their order. The checksums of parts add up to that of the whole, modulo 2**64."""
    return int(mix(ids).sum())


def digest(values: Tensor | list[Any], ignore: float | None = None) -> Tensor:
    """One int64 per row, equal for rows of equal values whatever their dtype. It never waits for a device.

    Entries equal to `ignore` are skipped, so the amount of padding in a row makes no difference.
    """
    if not isinstance(values, Tensor):
        return torch.tensor([_digest_object(row) for row in values], dtype=torch.int64, device="cpu")
    return digest_rows(values, ignore)


def _digest_rows_compiled(values: Tensor, ignore: float | None) -> Tensor:
    if not has_array(values) or not -(2**62) < (ignore or 0) < 2**62:
        return NotImplemented
    array = native(values)
    if array.dtype.char not in "fdl" or not array.flags.carray:
        array = array.astype(array.dtype if array.dtype.kind == "f" else np.int64, "C")
    digests = np.empty(len(array), np.int64)
    rows = array[:, None] if array.ndim == 1 else array.reshape(len(array), math.prod(array.shape[1:]))
    extension.functions.digest_rows(digests, rows, ignore is not None, int(ignore or 0))
    return torch.from_numpy(digests)


@kernel(compiled=_digest_rows_compiled)
def digest_rows(values: Tensor, ignore: float | None) -> Tensor:
    """`digest` of a tensor on any device."""
    if values.ndim == 1:
        words = _words(values)
        return words if ignore is None else words * (words != int(ignore) + 1)
    rows = values.reshape(len(values), values.shape[1:].numel())
    if len(rows) > 1 and rows.numel() > _BLOCK and can_read(rows):  # the temporaries take ten times the rows' size
        return torch.cat([digest(block, ignore) for block in rows.split(max(1, _BLOCK // rows.shape[1]))])
    # A row may be a whole image, so this works in place, and in NumPy on the host, which reuses freed memory.
    whole = _words(rows) - 1 if rows.is_floating_point() or rows.is_complex() else rows.long()
    words = native(whole) + 1
    if ignore is None:
        weights = native(torch.arange(rows.shape[1], device=whole.device))
    else:
        counted = words != int(ignore) + 1
        words *= counted
        weights = counted.cumsum(1)
        weights -= 1
    # Each place becomes an odd pseudo-random weight; the first is 1, so (N,) and (N, 1) agree.
    weights *= -0x61C8864680B583EB
    weights ^= weights >> 29
    weights *= 0x2545F4914F6CDD1E
    weights += 1
    words *= weights
    return tensor(words.sum(1))


def _words(values: Tensor) -> Tensor:
    """Each value as an int64. A whole number n becomes n + 1, so that a zero still changes the digest."""
    if values.is_complex():
        return _words(values.real) + _words(values.imag) * 0x2545F4914F6CDD1D
    if not values.is_floating_point():
        return tensor(native(values if values.dtype is torch.int64 else values.long()) + 1)
    wide = where_float64_works(values).double()
    bits = torch.where(wide.isnan(), 1 << 62, wide.view(torch.int64))
    whole = wide.nan_to_num(0.5).clamp(-(2.0**62), 2.0**62).to(torch.int64)
    return torch.where(whole == wide, whole + 1, bits ^ (bits >> 32))


def _digest_object(row: Any) -> int:
    def leaf(item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            item = torch.from_numpy(item.astype(np.float64 if item.dtype.kind == "f" else np.int64))
        return int(digest(item.reshape(1, -1))) if isinstance(item, Tensor) else item

    def as_list(container: Any, items: list[Any]) -> list[Any]:
        """Tuples hash as lists do, and the order of a dict's keys does not matter."""
        if isinstance(container, (list, tuple)):
            return items
        return sorted([str(key), item] for key, item in zip(container, items, strict=True))

    if isinstance(row, str):
        raw = row.encode(errors="surrogatepass")
    else:
        raw = codec.encode(map_leaves(leaf, row, rebuild=as_list)).tobytes()
    return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest(), "little", signed=True)


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
