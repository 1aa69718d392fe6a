"""Keeps nested values with a few small tensors, one for each sample, in two compact columns.

A tensor object takes half a kilobyte besides its elements. So a row is the bytes of all its tensors, and a *form*: a
string that describes the rest, and that rows of one layout share. Packing does not wait for a device.
"""

import json
import math
import sys
from typing import Any

import torch
from torch import Tensor

from ..._nested import map_leaves
from ...core.state.columns import Column
from ...distributed import codec
from ...kernels.dispatch import send
from .arguments import plain_copy


def packed(rows: list[Any]) -> tuple[list[str], Column]:
    forms, contents = zip(*map(_packed_row, rows), strict=True)
    alike = len({(len(content), content.device) for content in contents}) == 1
    return list(forms), torch.stack(contents) if alike else list(contents)


def unpacked(forms: Column, contents: Column, device: torch.device) -> list[Any]:
    """The tensors may be views of `contents`, if that is one tensor. Rows in a list are still the state's own."""
    contents = contents.to(device) if isinstance(contents, Tensor) else [row.to(device, copy=True) for row in contents]
    return [_unpacked_row(str(form), content) for form, content in zip(forms, contents, strict=True)]


def _packed_row(row: Any) -> tuple[str, Tensor]:
    pieces: list[Tensor] = []

    def described(leaf: Any) -> Any:
        if isinstance(leaf, bytes):
            return {"bytes": leaf.decode("latin-1")}
        if not isinstance(leaf, Tensor):
            return leaf
        raw = codec.as_bytes(leaf)
        pieces.append(send(raw, pieces[0].device) if pieces else raw)
        return {"tensor": [codec.dtype_name(leaf.dtype), *leaf.shape]}

    def tagged(container: Any, items: list[Any]) -> Any:
        if isinstance(container, (list, tuple)):
            return items if isinstance(container, list) else {"tuple": items}
        return {"dict": list(zip(container, items, strict=True))}

    plain = map_leaves(lambda leaf: leaf if type(leaf) is Tensor else plain_copy(leaf, "a list state"), row)
    form = json.dumps(map_leaves(described, plain, rebuild=tagged), separators=(",", ":"))
    return sys.intern(form), torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.uint8, device="cpu")


def _unpacked_row(form: str, content: Tensor) -> Any:
    start = 0

    def revived(tagged: dict[str, Any]) -> Any:
        nonlocal start
        ((tag, items),) = tagged.items()
        if tag != "tensor":
            return items.encode("latin-1") if tag == "bytes" else tuple(items) if tag == "tuple" else dict(items)
        dtype, shape = getattr(torch, items[0]), items[1:]
        if not (size := math.prod(shape) * dtype.itemsize):
            return content.new_empty(shape, dtype=dtype)
        raw, start = content[start : start + size], start + size
        return (raw.clone() if raw.storage_offset() % dtype.itemsize else raw).view(dtype).view(shape)

    return json.loads(form, object_hook=revived)
