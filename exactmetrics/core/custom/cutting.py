"""Finds the rows in the arguments of any `update`, and cuts the padding from them."""

import copy
import dataclasses
import enum
import inspect
import os
from collections.abc import Mapping, MutableMapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ..._nested import Path, map_leaves
from ...distributed.meshes import any_dtensor
from ..state import columns
from ..state.columns import Column

_SETTINGS = (type(None), bool, enum.Enum, torch.dtype, torch.device, Module, type)  # these never hold a sample's data
_TEXTS = (str, bytes, os.PathLike)
_SEQUENCES = (list, tuple, range)
_FEW = 8  # items of a list that are inspected, to tell whether it holds samples or whole batches


class Call:
    """The arguments of one update, sorted into kinds. A path begins with an argument's name or position.

    Args:
        arguments: by name or position.
        size: how many rows the update should have.
        learnt: for the lists and tuples of earlier updates, whether they had an item for each sample. It is updated.

    Attributes:
        columns: tensors, arrays and lists, whatever their length.
        settings: tensors, arrays and lists that are the same for every batch, and are never cut.
        numbers: numbers and tensors without a dimension.
        opaque: objects that may hold rows, but cannot be cut.
        ambiguous: lists that may have an item for each sample, or just as well items that each hold the whole batch.
    """

    def __init__(self, arguments: Mapping[Any, Any], size: int, learnt: dict[Path, bool]) -> None:
        self.arguments, self._size, self._learnt = arguments, size, learnt
        self.columns: dict[Path, Any] = {}
        self.settings: list[Path] = []
        self.numbers: dict[Path, Any] = {}
        self.opaque: dict[Path, Any] = {}
        self.ambiguous: list[Path] = []
        self._opened: dict[Path, Any] = {}
        for name, value in arguments.items():
            self._sort((name,), value)

    def _sort(self, path: Path, value: Any) -> None:
        if _is_array(value):
            (self.columns if value.ndim else self.numbers)[path] = value
        elif isinstance(value, (*_SETTINGS, *_TEXTS)) or inspect.isroutine(value):
            return
        elif isinstance(value, (Number, np.generic)):
            self.numbers[path] = value
        elif (
            isinstance(value, _SEQUENCES) and value and not hasattr(value, "_fields") and self._lists_rows(path, value)
        ):
            self.columns[path] = value
        elif (fields := _fields(value)) is None:
            self.opaque[path] = value
        else:
            self._opened[path] = value
            for key, field in fields.items():
                self._sort((*path, key), field)

    def _lists_rows(self, path: Path, items: Any) -> bool:
        """Whether the items are rows. Otherwise they hold whole batches, as in `(logits, embeddings)`."""
        within = Call(dict(enumerate(items[:_FEW])), self._size, {}).columns.values()
        holds_batches = bool(within) and all(len(column) == self._size for column in within)
        if len(items) != self._size:
            self._learnt[path] = False
            return not holds_batches
        if not holds_batches:
            self._learnt[path] = True
        elif path not in self._learnt:
            self.ambiguous.append(path)
        return self._learnt.get(path, True) or not holds_batches

    def keep_whole(self, paths: list[Path]) -> None:
        """Treats these columns as settings, which are never cut."""
        self.settings += paths
        self.columns = {path: column for path, column in self.columns.items() if path not in paths}
        self.ambiguous = [path for path in self.ambiguous if path not in paths]

    def not_by_row(self) -> list[Path]:
        """What is neither a column of the update's size, a dict nor a number. `Exact` cannot take that apart."""
        unequal = len({len(column) for column in self.columns.values()}) > 1
        odd = [path for path, column in self.columns.items() if unequal and len(column) != self._size]
        sequences = [path for path, value in self._opened.items() if not isinstance(value, Mapping)]
        return [*self.opaque, *self.settings, *odd, *sequences]

    def cut(self, rows: np.ndarray) -> dict[Any, Any]:
        """The arguments with only these rows. The caller's own objects stay as they are."""

        def cut(path: Path, value: Any) -> Any:
            if path in self.columns:
                return _taken(value, rows)
            if path not in self._opened:
                return value
            return _rebuilt(value, {key: cut((*path, key), field) for key, field in (_fields(value) or {}).items()})

        return {name: cut((name,), value) for name, value in self.arguments.items()}

    def inputs(self, size: int, rows: np.ndarray) -> list[Column]:
        """The given `rows` of each argument with `size` rows, as columns that `fingerprints` can read."""
        found = [_taken(column, rows) for column in self.columns.values() if len(column) == size]
        return [_as_column(column) for column in found] or [[_readable(self.arguments)] * len(rows)]


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not value.is_nested and not any_dtensor(value)
    return isinstance(value, np.ndarray) or hasattr(type(value), "iloc")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a container by key; None for any other object."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuilt(container: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(container, _SEQUENCES):
        return _sequence_like(container, list(fields.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return fields
    result = copy.copy(container)
    for key, field in fields.items():
        if isinstance(result, Mapping):
            result[key] = field  # type: ignore[index]
        else:
            object.__setattr__(result, key, field)  # a dataclass may be frozen
    return result


def _sequence_like(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):
        return sequence._make(items)
    return tuple(items) if isinstance(sequence, tuple) else items


def _taken(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, Tensor):
        return columns.take(column, rows)
    if isinstance(column, _SEQUENCES):
        return _sequence_like(column, [column[row] for row in rows.tolist()])
    return getattr(column, "iloc", column)[rows]


def _as_column(column: Any) -> Column:
    if isinstance(column, Tensor):
        return column.detach()
    if isinstance(column, _SEQUENCES):
        return _readable(list(column))
    array = np.asarray(column)
    return torch.from_numpy(array.astype(np.float64)) if array.dtype.kind in "biuf" else _readable(array.tolist())


def _readable(value: Any, depth: int = 3) -> Any:
    """Plain data that differs where the values differ. An object stands for its attributes."""

    def leaf(item: Any) -> Any:
        if item is None or isinstance(item, (str, bytes, int, float, np.integer, np.floating)):
            return item
        if _is_array(item):
            return _as_column(item if item.ndim else item.reshape(1))
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if depth and hasattr(item, "__dict__") and not isinstance(item, _SETTINGS):
            return _readable(vars(item), depth - 1)
        return type(item).__name__

    return map_leaves(leaf, value)
