"""The arguments of any `update`, taken apart into columns with a row per sample, and put together again."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._nested import map_leaves
from ...core.identity.hashing import digest
from ...core.inputs import as_tensor, has_rows, same_rows
from ...core.masked_arrays import warn_if_masked
from ...core.state.columns import Chunk, Column, take
from ...distributed.meshes import whole_tensor
from ...errors import InputError
from ...kernels.dispatch import dtype_on

Path = tuple[str | int, ...]  # an argument's name or position, then keys within it

_FACT = "argument "
_TARGETS = ("target", "targets", "label", "labels", "y_true", 1)  # 1: the second of unnamed arguments


class Arguments(NamedTuple):
    """One call: what has a row per sample, and the `settings` that hold for the whole call."""

    columns: dict[Path, Column]
    settings: dict[Path, Any]

    @classmethod
    def of(cls, arguments: Mapping[Any, Any]) -> "Arguments":
        """Sorts the arguments into the two kinds. A call may also be one sample: lone strings, or numbers."""
        lone = _is_one_sample([leaf for _, leaf in _leaves(arguments, ())])
        arguments = {
            name: _as_one_sample(value) if lone or (name in _TARGETS and isinstance(value, str)) else value
            for name, value in arguments.items()
        }
        columns: dict[Path, Column] = {}
        settings: dict[Path, Any] = {}
        for path, leaf in sorted(_leaves(arguments, ()), key=lambda pair: key(pair[0])):
            if isinstance(leaf, Tensor) and leaf.ndim:
                columns[path] = whole_tensor(leaf).detach()  # the core copies these
            elif has_rows(leaf):
                column = plain_copy(leaf, spelt(path))
                columns[path] = list(column) if isinstance(column, tuple) else column
            else:
                settings[path] = plain_copy(leaf, spelt(path), "cpu")
        if not columns:
            raise InputError("update needs at least one tensor, array or list with a row per sample, but got none.")
        same_rows(**{spelt(path): column for path, column in columns.items()})
        return cls(columns, settings)

    @property
    def size(self) -> int:
        return len(next(iter(self.columns.values())))

    def rows(self, rows: slice, device: torch.device, widen: bool = True) -> dict[Path, Any]:
        """Copies of the arguments for some of the rows, in one memory layout; with `widen`, in float32 at least."""

        def taken(column: Column, path: Path) -> Column:
            if not isinstance(column, Tensor):
                return plain_copy(column[rows], spelt(path), device)
            dtype = torch.float32 if widen and column.is_floating_point() and column.itemsize < 4 else column.dtype
            return column[rows].to(device, dtype_on(device, dtype), copy=True, memory_format=torch.contiguous_format)

        settings = plain_copy(self.settings, "an argument", device) if self.settings else {}
        return {**{path: taken(column, path) for path, column in self.columns.items()}, **settings}

    def only(self, wanted: np.ndarray) -> "Arguments":
        """With a copy of the first wanted row in place of each other one; or with zeros, if none is wanted."""
        if wanted.all():
            return self
        if not wanted.any():
            return self._replace(columns={path: _zeros(column) for path, column in self.columns.items()})
        return self.take(np.where(wanted, np.arange(self.size), wanted.argmax()))

    def take(self, rows: np.ndarray) -> "Arguments":
        return self._replace(columns={path: take(column, rows) for path, column in self.columns.items()})

    def inputs(self) -> Column:
        """The first column that is no target, by which ranks that are replicas are recognised."""
        return min(self.columns.items(), key=lambda entry: entry[0][0] in _TARGETS)[1]

    def chunk(self) -> Chunk:
        return {key(path): column for path, column in self.columns.items()}

    def target(self) -> Column | None:
        """What two copies of a sample must agree in, found by its name."""
        found = [column for path, column in self.columns.items() if path[0] in _TARGETS]
        if len(found) > 1:
            return torch.stack([digest(column).cpu() for column in found], 1)
        return found[0] if found else None


def key(path: Path) -> str:
    """The name of a column."""
    return json.dumps(path)


def as_facts(kinds: Mapping[str, str]) -> dict[str, str]:
    """Records the kind of each column as a fact: all updates must agree on it, and ranks without rows receive it."""
    return {f"{_FACT}{name}": kind for name, kind in kinds.items()}


def kinds_in(facts: Mapping[str, Any]) -> dict[str, str]:
    return {name.removeprefix(_FACT): kind for name, kind in facts.items() if name.startswith(_FACT)}


def path_of(name: str) -> Path:
    return tuple(json.loads(name))


def spelt(path: Path) -> str:
    """The path as the user would write it, for messages."""
    name, *keys = path
    return (name if isinstance(name, str) else f"args[{name}]") + "".join(f"[{part!r}]" for part in keys)


def nested(leaves: Mapping[Path, Any]) -> dict[Any, Any]:
    """Rebuilds the arguments, with their nested dicts, from the leaves and their paths."""
    arguments: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        holder = arguments
        for part in path[:-1]:
            holder = holder.setdefault(part, {})
        holder[path[-1]] = leaf
    return arguments


def update_with(metric: Any, leaves: Mapping[Path, Any]) -> None:
    named = nested(leaves)
    unnamed = [named.pop(place) for place in sorted(name for name in named if isinstance(name, int))]
    metric.update(*unnamed, **named)


def plain_copy(value: Any, name: str, device: torch.device | str | None = None) -> Any:
    """A deep copy that can be sent to other ranks. Arrays of numbers become tensors, and paths strings."""

    def copied(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, (str, bytes, int, float)):
            return leaf
        if isinstance(leaf, Tensor):
            leaf = whole_tensor(leaf)
            place = device or leaf.device
            return leaf.detach().to(
                place, dtype_on(place, leaf.dtype), copy=True, memory_format=torch.contiguous_format
            )
        if isinstance(leaf, range):
            return list(leaf)
        if isinstance(leaf, os.PathLike):
            return os.fspath(leaf)
        if isinstance(leaf, np.generic):
            return plain_copy(leaf.item(), name)
        if hasattr(leaf, "__array__"):
            warn_if_masked(leaf, name)
            array = np.asarray(leaf)
            if array.dtype.kind not in "biufc":
                return plain_copy(array.tolist(), name, device)
            tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
            return tensor if device is None else tensor.to(device, dtype_on(device, tensor.dtype))
        raise InputError(
            f"`{name}` holds a {type(leaf).__name__}, which cannot travel between ranks. Pass tensors, arrays, numbers "
            "or strings, in lists, tuples or dicts."
        )

    return map_leaves(copied, value)


def _zeros(column: Column) -> Column:
    return torch.zeros_like(column) if isinstance(column, Tensor) else column


def _leaves(arguments: Mapping[Any, Any], path: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in arguments.items():
        if not isinstance(name, (str, int)):
            raise InputError(f"The keys of `{spelt(path)}` must be strings or integers, got {name!r}.")
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _is_one_sample(leaves: list[Any]) -> bool:
    if leaves and isinstance(leaves[0], (str, os.PathLike)):
        return all(len(leaf) == 1 for leaf in leaves if getattr(leaf, "ndim", 0))
    return not any(map(has_rows, leaves))


def _as_one_sample(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Mapping) and all(has_rows(leaf) for _, leaf in _leaves(value, ("",))):
        return value
    if has_rows(value):  # a list is then one sample's entry, such as its reference texts
        return value if len(value) == 1 or not isinstance(value, (list, tuple)) else [value]
    return (
        [value] if isinstance(value, (str, bytes, os.PathLike, Mapping)) else as_tensor(value, "update's input")[None]
    )
