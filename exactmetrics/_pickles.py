"""Keeps pickled metrics loadable when their classes move between modules.

A pickle names a metric by its public name and `new_metric`, so this module must itself never move. Pickles of 0.1.0
name the module that held the class; `_FORMER_MODULES` says where to look for it now.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "exactmetrics"
_FORMER_MODULES = {
    "regression.correlation": ["regression"],
    "regression.deviations": ["regression"],
    "regression.variance": ["regression"],
    "retrieval.scores": ["retrieval", "retrieval.base"],
}
_UNEXPORTED = {
    "RankMetric": "retrieval.metrics",
    "RunMetric": "retrieval.runs",
    "PairMetric": "retrieval.verification",
}  # classes that users hold without naming them


def new_metric(name: str) -> Any:
    """An uninitialised instance of the class with this public name, for pickle to fill in."""
    return object.__new__(_public_class(name))


def new_generated(module: str, name: str) -> Any:
    """Likewise of the class that is generated around this one of TorchMetrics, even if it now has a native one."""
    generated = importlib.import_module(f"{_PACKAGE}.wrappers._shared.generated")
    return object.__new__(generated.exact_class(getattr(importlib.import_module(module), name)))


def by_public_name(metric: Any, reduced: Any) -> Any:
    """Rewrites the result of `__reduce_ex__` for one of our classes. A user's subclass is pickled as usual."""
    name = type(metric).__name__
    if (stock := vars(type(metric)).get("_stock_class")) is not None:
        return new_generated, (stock.__module__, stock.__name__), *reduced[2:]
    if not type(metric).__module__.startswith(f"{_PACKAGE}.") or _public_class(name) is not type(metric):
        return reduced
    return new_metric, (name,), *reduced[2:]


def register_former_modules() -> None:
    for former, homes in _FORMER_MODULES.items():
        alias = ModuleType(f"{_PACKAGE}.{former}")
        vars(alias)["__getattr__"] = functools.partial(_moved_name, former, homes)
        sys.modules[alias.__name__] = alias


def _public_class(name: str) -> Any:
    home = f"{_PACKAGE}.{_UNEXPORTED[name]}" if name in _UNEXPORTED else _PACKAGE
    return getattr(importlib.import_module(home), name, None)


def _moved_name(former: str, homes: list[str], name: str) -> Any:
    for home in () if name.startswith("__") else homes:
        if (found := getattr(importlib.import_module(f"{_PACKAGE}.{home}"), name, None)) is not None:
            return found
    raise AttributeError(f"module '{_PACKAGE}.{former}' has no attribute {name!r}")
