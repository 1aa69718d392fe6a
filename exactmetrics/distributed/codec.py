"""Converts nested plain data to bytes and back, without pickle.

The layout is an 8-byte length, that much JSON, then the raw bytes of each array, all aligned to 16 bytes.
In the JSON, an object with one key stands for what JSON lacks: a tuple, a dict, bytes or an array.
Stored states use this layout too, so it may gain tags but never change one.
"""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

ALIGNMENT = 16


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements of a tensor as one row of bytes, on its device."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Any) -> np.ndarray:
    """Packs numbers, strings, None, tensors and arrays, nested in lists, tuples and dicts."""
    buffers: list[tuple[int, np.ndarray]] = []
    end = 0

    def place(raw: np.ndarray) -> list[int]:
        nonlocal end
        start, end = end, end + aligned(len(raw))
        buffers.append((start, raw))
        return [start, len(raw)]

    def plain(item: Any) -> Any:
        if item is None or isinstance(item, (str, int, float)):
            return item
        if isinstance(item, list):
            return [plain(each) for each in item]
        if isinstance(item, tuple):
            return {"t": [plain(each) for each in item]}
        if isinstance(item, dict):
            return {"d": [[plain(key), plain(each)] for key, each in item.items()]}
        if isinstance(item, bytes):
            return {"b": item.hex()}
        if isinstance(item, Tensor):
            return {"x": [dtype_name(item.dtype), item.shape, *place(as_bytes(item.cpu()).numpy())]}
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return {"a": [item.dtype.str, item.shape, *place(item.ravel().view(np.uint8))]}
        if isinstance(item, np.generic):
            return item.item()
        raise InputError(
            f"A {type(item).__name__} cannot travel between ranks. Pass tensors, arrays, numbers or strings, "
            "in lists, tuples or dicts."
        )

    text = json.dumps(plain(value), separators=(",", ":")).encode()
    base = aligned(8 + len(text))
    packed = np.zeros(base + end, np.uint8)
    packed[: 8 + len(text)] = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
    for start, raw in buffers:
        packed[base + start : base + start + len(raw)] = raw
    return packed


def decode(packed: np.ndarray) -> Any:
    """The inverse of `encode`. Tensors come back on the CPU, as views of `packed`."""
    length = int.from_bytes(packed[:8].tobytes(), "little")
    buffers = packed[aligned(8 + length) :]

    def revive(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        if tag == "t":
            return tuple(content)
        if tag == "d":
            return dict(content)
        if tag == "b":
            return bytes.fromhex(content)
        dtype, shape, start, size = content
        raw = buffers[start : start + size]
        if tag == "a":
            return raw.view(dtype).reshape(shape)
        if not size:
            return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)

    return json.loads(packed[8 : 8 + length].tobytes(), object_hook=revive)
