"""A metric's configuration in words that are the same on every rank and in every run."""

import enum
import functools
import inspect
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from ..identity.hashing import fingerprint

# Arguments that change how a result is reached, never the result.
_MEANS = {"validate_args", "backend", "max_memory", "progress", "warn_on_many_detections"}


@functools.cache
def parameters(cls: type) -> tuple[str, ...]:
    """The named arguments of the constructors of a class and its bases."""
    return tuple(dict.fromkeys(name for base in cls.__mro__ for name in own_parameters(base)))


@functools.cache
def own_parameters(cls: type) -> tuple[str, ...]:
    """The named arguments of the constructor that a class itself defines."""
    if cls is object or "__init__" not in vars(cls):
        return ()
    found = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
    return tuple(p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def arguments(metric: Metric, without: Set[str] = frozenset()) -> dict[str, str]:
    """The attributes that bear the name of a constructor argument, described."""
    names = [name for name in parameters(type(metric)) if name not in _MEANS and name not in without]
    held = dict(metric.named_children())  # not through the attribute, for which `Exact` may hand out a view
    known = metric._described_arguments() if hasattr(type(metric), "_described_arguments") else {}  # type: ignore[operator]
    names = [name for name in names if name not in known and hasattr(metric, name)]
    return {**known, **{name: describe(held[name] if name in held else getattr(metric, name)) for name in names}}


def call(name: str, described: Mapping[str, str]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in described.items())})"


def describe(value: Any) -> str:
    text = _spell(value)
    return text if len(text) <= 200 else f"{text[:40]}...#{fingerprint(text)}"


def _nested_arguments(metric: Metric) -> dict[str, str]:
    """Those of a metric within another. An absent `name` is left out, as in states that were stored without one."""
    described = arguments(metric, {"process_group", "timeout"})
    return {key: value for key, value in described.items() if (key, value) != ("name", "None")}


def _spell(value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    elif isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_spell, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{_spell(key)}: {_spell(item)}' for key, item in value.items()))}}}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(_spell, value)))}}}"
    if isinstance(value, Metric):
        return call(type(value).__name__, _nested_arguments(value))
    if isinstance(value, functools.partial):
        return f"partial({_spell([value.func, value.args, value.keywords])})"
    return getattr(value, "__name__", type(value).__name__)  # a repr would show an address
