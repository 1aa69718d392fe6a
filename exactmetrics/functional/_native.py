"""Our function for each TorchMetrics function whose class is native. Each is made when it is first asked for.

A function belongs to the class of its domain that has the same name without underscores, such as `r2_score` to
`R2Score`. So a new native class gets its function by itself, or by a line in `_CLASS_NAMES`.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from .._mirror import domains
from ..wrappers import Exact
from ._function import function_of

Function = Callable[..., Any]

_CLASS_NAMES = {"retrieval_average_precision": "RetrievalMAP", "retrieval_reciprocal_rank": "RetrievalMRR"}
_made: dict[Function, Function] = {}


def counterpart(stock: Function, name: str) -> Function:
    """Our function for the one that TorchMetrics exports as `name`, or `stock` itself. The same one on every call."""
    domain = stock.__module__.split(".")[2]
    if domain not in domains() or (cls := _native_class(domain, name)) is None:
        return stock
    # The top level of `torchmetrics.functional` has deprecated copies of some functions, a few with other defaults.
    original = getattr(importlib.import_module(f"torchmetrics.functional.{domain}"), name, stock)
    is_original = _defaults(stock) == _defaults(original)
    key = original if is_original else stock
    if key not in _made:
        function = function_of(cls, original, inspect.signature(key))
        function.__module__ = f"{__package__}.{domain}" if is_original else str(__package__)  # where pickle finds it
        _made.setdefault(key, function)
    return _made[key]


def _defaults(function: Function) -> list[tuple[str, Any]]:
    return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]


def _native_class(domain: str, function: str) -> type | None:
    wanted = _CLASS_NAMES.get(function, function).replace("_", "").lower()
    for name, item in list(vars(importlib.import_module(f"exactmetrics.{domain}")).items()):
        if name.lower() == wanted and inspect.isclass(item) and item.__module__.startswith("exactmetrics."):
            return None if issubclass(item, Exact) else item
    return None
