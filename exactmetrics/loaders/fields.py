"""Looks inside samples and batches of any type: which fields they have, how large, and whether two are equal."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._nested import Path

_DEPTH = 4
_LONGEST_RECORD = 22  # a longer list holds samples or numbers, not fields
_HASHED = 2**14  # elements of an array, evenly spaced
_PLAIN = (str, bytes, int, float, type(None))


def fields(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every array, list and tuple in a value, with its path. Unlike `leaves`, this looks into objects too."""
    if isinstance(value, (Tensor, np.ndarray)):
        if value.ndim and not getattr(value, "is_nested", False):
            yield path, value
        return
    if isinstance(value, (list, tuple)):
        yield path, value
        if len(value) > _LONGEST_RECORD:
            return
    for key, member in _members(value) if len(path) < _DEPTH else ():
        yield from fields(member, (*path, key))


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, _PLAIN):
        return []
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [(name, getattr(value, name, None)) for name in names]


def size_in_bytes(value: Any) -> int:
    """Roughly, by its fields. The entries of a long list are taken to be like its first."""
    total = 0
    for _, field in fields(value):
        if isinstance(field, (list, tuple)):
            total += len(field) * (32 + (size_in_bytes(field[0]) if len(field) > _LONGEST_RECORD else 0))
        else:
            total += field.itemsize * int(np.prod(field.shape))
    return total


def signature(value: Any, depth: int = _DEPTH) -> int:
    """Equal for equal values within one process, and as a rule different otherwise. It copies no large array."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return hash((tuple(value.shape), zlib.crc32(_some_bytes(value))))
    if isinstance(value, _PLAIN):
        return hash(repr(value))
    if isinstance(value, (list, tuple)) and all(type(item) is int for item in value):
        return hash(tuple(value))
    return hash(tuple((key, signature(member, depth - 1)) for key, member in _members(value))) if depth else 0


def _some_bytes(array: Any) -> bytes:
    if isinstance(array, Tensor) and array.layout != torch.strided:
        return b""
    if (size := int(np.prod(array.shape))) > _HASHED:
        array = array[np.unravel_index(np.arange(0, size, size // _HASHED | 1), tuple(array.shape))]
    if isinstance(array, Tensor):
        flat = array.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy().tobytes()
    return repr(array.tolist()).encode() if array.dtype.hasobject else bytes(array.tobytes())
