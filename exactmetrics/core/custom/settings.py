"""Tells an argument that is a setting, such as `ks=[1, 3]`, from one that has a row for each sample.

Both are tensors or lists, and a setting may be as long as the batch. What tells them apart is that a setting has the
same value in every update.
"""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nested import Path, leaves

VARIES = "varies"  # in place of a digest


@dataclass
class _Constant:
    """An argument that has had one value so far."""

    first: Any  # the object itself, which is kept so that no other gets its identity
    digest: str
    sizes: set[int]  # of the updates
    updates: int = 1
    is_same_object: bool = True

    def is_setting(self, value: Any) -> bool:
        """Whether the argument is surely a setting. Labels can be constant too, or be the same in every batch."""
        if self.updates == 1:
            return False
        if len(self.sizes) > 1:
            return True
        (size,) = self.sizes
        if size and all(length % size for length in getattr(value, "shape", [len(value)])):
            return True  # no axis could hold the samples, flattened or not
        return self.is_same_object and not _has_equal_rows(value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "first": None}


class Settings:
    """Follows the tensors, arrays and lists in one rank's updates, each until its value changes.

    Attributes:
        cut_in_doubt: those that lost rows as padding although they had never changed.
        taken_for_rows: those that have been as long as their batch without being known for settings.
    """

    def __init__(self) -> None:
        self.cut_in_doubt: set[Path] = set()
        self.taken_for_rows: set[Path] = set()
        self._constant: dict[Path, _Constant] = {}
        self._varying: set[Path] = set()

    def note(self, columns: Mapping[Path, Any], size: int) -> None:
        """Takes in the arguments of an update that should have `size` rows."""
        for path, value in columns.items():
            if path in self._varying:
                continue
            digest = _digest(value)
            if (known := self._constant.get(path)) is None:
                self._constant[path] = _Constant(value, digest, {size})
            elif known.digest == digest:
                known.sizes.add(size)
                known.updates += 1
                known.is_same_object &= known.first is value
            else:
                self._varying.add(path)
                del self._constant[path]

    def shown(self, columns: Mapping[Path, Any], size: int) -> list[Path]:
        """The arguments of an update that are surely settings. At least one with `size` rows stays out of them."""
        found = [path for path in columns if self.is_constant(path) and self._constant[path].is_setting(columns[path])]
        if any(len(value) == size for path, value in columns.items() if path not in found):
            return found
        return [path for path in found if len(columns[path]) != size]

    def is_constant(self, path: Path) -> bool:
        return path in self._constant

    def has_repeated(self, path: Path) -> bool:
        """Whether it has had the same value in several updates, and never another."""
        return path in self._constant and self._constant[path].updates > 1

    def digests(self) -> dict[Path, str]:
        """For comparison with the other ranks."""
        return dict.fromkeys(self._varying, VARIES) | {path: each.digest for path, each in self._constant.items()}


def _has_equal_rows(value: Any) -> bool:
    rows = getattr(value, "iloc", value)
    return all(_digest(rows[row]) == _digest(rows[0]) for row in range(1, len(value)))


def _digest(value: Any, depth: int = 3) -> str:
    """Equal for equal values, in any process and on any device."""
    digest = hashlib.sha256()
    for path, leaf in leaves(value):
        if hasattr(type(leaf), "iloc"):
            leaf = np.asarray(leaf)
        if isinstance(leaf, np.ndarray):
            digest.update(repr((path, leaf.shape)).encode())
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        elif type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout is torch.strided and not leaf.is_nested:
            digest.update(repr((path, leaf.shape)).encode())
            digest.update(_bytes_of(leaf).data)
        elif isinstance(leaf, Tensor):
            digest.update(repr((path, leaf)).encode())
        elif inspect.isroutine(leaf):
            digest.update(repr((path, leaf.__qualname__)).encode())
        elif depth and type(leaf).__repr__ is object.__repr__ and hasattr(leaf, "__dict__"):
            digest.update(_digest(vars(leaf), depth - 1).encode())
        else:
            digest.update(repr((path, leaf)).encode())
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> np.ndarray:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.view(-1).view(torch.uint8).numpy()
