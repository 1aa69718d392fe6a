"""Detects changes to a `Metric` that merging its states would miss. Only the first update waits for a GPU."""

import ast
import inspect
import re
import textwrap
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ...kernels.dispatch import can_read
from .states import Held, attributes_of, states_of

_FEW, _MANY = 16, 2**16  # how many items of an attribute are compared: in every update, and now and then
_ADDS_A_CONSTANT = re.compile(r"self\.(\w+) (?:\+=|= self\.\1 \+) (?:[\d.]+$|(?:torch\.)?tensor\([\d.]+[,)])")


class Changes:
    """What one rank's updates have done since the last `reset`.

    Attributes:
        foreign: the states that were changed outside `update`, as by `merge_state` or by loading a state dict.
        accumulating: the attributes that are not states, and that updates change.
        first_set: those that only the first update changed, each with whether it held a value that could be added to.
    """

    def __init__(self) -> None:
        self.updates = 0
        self.foreign: set[str] = set()
        self.accumulating: set[str] = set()
        self.first_set: dict[str, bool] = {}
        self._fractions: dict[str, Tensor] = {}  # whether a float sum has held anything but whole numbers
        self._left: dict[str, tuple[Any, int]] = {}  # each state as the last update left it

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_left": {}}

    def check(self, parts: dict[str, Any]) -> None:
        """Notes the states that are not as the last update, or else `reset`, left them."""
        for path, held in states_of(parts).items():
            if not self.updates:
                changed = _holds_something(held)
            else:
                value, version = self._left.get(path, (held.value, _version(held.value)))
                changed = held.value is not value or _version(value) != version
            if changed:
                self.foreign.add(path)

    def accept(self, parts: dict[str, Any]) -> None:
        """Records the present states as the result of `update`, so that `check` does not report them."""
        self._left = {path: (held.value, _version(held.value)) for path, held in states_of(parts).items()}

    def before_update(self, parts: dict[str, Any]) -> dict[str, Any]:
        self.check(parts)
        return self._attributes(parts)

    def after_update(self, parts: dict[str, Any], before: dict[str, Any]) -> None:
        for path, summary in self._attributes(parts).items():
            if summary != before.get(path):
                if self.updates:
                    self.accumulating.add(path)
                else:
                    self.first_set[path] = not isinstance(before.get(path), (type(None), bool, str))
        for path, held in states_of(parts).items() if self._is_thorough() else ():
            if held.reduction == "sum" and isinstance(held.value, Tensor) and held.value.is_floating_point():
                found = (held.value != held.value.round()).any()
                self._fractions[path] = found | self._fractions.get(path, found).to(found.device)
        self.accept(parts)
        self.updates += 1

    def fractional(self) -> list[str]:
        """Float sums that have been seen to hold a fraction. A large total may be a whole number by chance."""
        return [path for path, found in self._fractions.items() if found]

    def _is_thorough(self) -> bool:
        """Whether this is update number 1, 2, 4, 8 and so on."""
        return not self.updates & (self.updates + 1)

    def _attributes(self, parts: dict[str, Any]) -> dict[str, Any]:
        most = _MANY if self._is_thorough() else _FEW
        found = (
            (prefix + name, value) for prefix, part in parts.items() for name, value in attributes_of(part).items()
        )
        return {path: summarised(value, most, 3) for path, value in found}


def _version(value: Any) -> int:
    """A number that changes when a list grows or a tensor is written to. Inference tensors keep no such count."""
    if isinstance(value, Tensor):
        return 0 if value.is_inference() else value._version
    return len(value) if isinstance(value, list) else 0


def _holds_something(held: Held) -> bool:
    value, default = held.value, held.default
    if isinstance(value, list) or (isinstance(value, Tensor) and held.reduction == "cat"):
        return len(torch.atleast_1d(value) if isinstance(value, Tensor) else value) > 0
    if not (isinstance(value, Tensor) and isinstance(default, Tensor)) or held.reduction != "sum":
        return False
    return bool(value.any()) and not (value.shape == default.shape and (value == default.to(value.device)).all())


def summarised(value: Any, most: int, depth: int) -> Any:
    """Something that compares unequal once the value has changed."""
    if value is None or isinstance(value, (str, int, torch.dtype, torch.device)):
        return value
    if isinstance(value, (float, np.generic)):
        return ("number", repr(value))
    if isinstance(value, Tensor):
        if value.is_inference() and can_read(value) and value.layout is torch.strided and value.numel() <= most:
            return ("tensor", repr(value.tolist()))
        return (_Same(value), _version(value))
    if isinstance(value, np.ndarray):
        return (value.shape, zlib.crc32(value.tobytes()) if value.size <= 64 * most else None)
    if isinstance(value, (list, tuple, set, Mapping)):
        items = value.values() if isinstance(value, Mapping) else value
        opened = items if depth and len(value) <= most and not isinstance(value, set) else ()
        return (len(value), [summarised(item, max(_FEW, most // len(value)), depth - 1) for item in opened])
    if isinstance(value, (Module, type)) or inspect.isroutine(value) or inspect.ismodule(value) or not depth:
        return type(value)
    public = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return (type(value), summarised(public, max(most, len(public)), depth))


class _Same:
    """Equal only for the very same object, which it keeps alive so that no other can take its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def call_counters(cls: type) -> set[str]:
    """The attributes to which every call of `update` adds a constant, as in `self.batches += 1`."""
    found = set()
    for base in cls.__mro__:
        try:
            function: Any = ast.parse(textwrap.dedent(inspect.getsource(vars(base)["update"]))).body[0]
            statements = list(map(ast.unparse, function.body))
        except (KeyError, OSError, TypeError, SyntaxError, AttributeError):
            continue
        found |= {match[1] for match in map(_ADDS_A_CONSTANT.match, statements) if match}
        if not any(".update(" in statement and "super(" in statement for statement in statements):
            break
    return found
