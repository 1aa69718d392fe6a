"""The private methods and the states of a stock class, which the exact class of the same name does not have."""

import functools
import inspect
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from ...errors import InputError
from ..compat.twins import built_in_class, stock_class
from ..state import config
from .code import COMPUTING, UPDATING, stock_methods, users_methods


def wrap_the_stock_class(cls: type) -> str | None:
    """The fix that works for any subclass that was written for TorchMetrics; None if there is no stock class."""
    if (stock := stock_class(cls)) is None:
        return None
    own = "YourClass" if cls is built_in_class(cls) else cls.__name__
    path = f"torchmetrics.{stock.__module__.split('.')[1]}.{stock.__name__.lstrip('_')}"
    return f"subclass {path} in place of the class from exactmetrics, and use em.Exact({own}(...))"


def refuse_uncalled_methods(cls: type) -> None:
    """Refuses a subclass that overrides a method which only the stock class would call."""
    for name in _uncalled_methods(cls):
        raise _never_called(cls, name)


@functools.lru_cache(maxsize=1024)
def _uncalled_methods(cls: type) -> list[str]:
    own = users_methods(cls)
    return sorted(name for name in own.defined if name in _hooks(cls) and not own.mentions(name))


def _never_called(cls: type, name: str) -> InputError:
    return InputError(
        f"{cls.__name__} replaces `{name}`, a method of TorchMetrics' {built_in_class(cls).__name__} that the exact "
        f"class never calls, so it would have no effect. To keep it, {wrap_the_stock_class(cls)}."
    )


def check_assignment(metric: Any, name: str, value: Any) -> None:
    """Refuses a new attribute that would replace a state or a method in the stock class, and do nothing in ours."""
    cls: type = type(metric)
    if name not in _candidates(cls) or name in vars(metric).get("_buffers", ()):
        return
    if name in _hooks(cls):
        if inspect.isroutine(value) and name not in users_methods(cls).uses(users_methods(cls).names()).read:
            raise _never_called(cls, name)
    elif _is_state(cls, name) and not _is_subclasses_own(cls, name):
        raise state_cannot_be_set(cls, name)


def state_cannot_be_set(cls: type, name: str) -> InputError:
    return InputError(
        f"`{name}` is a state of TorchMetrics' {built_in_class(cls).__name__}, and an exact metric's state cannot be "
        "set. To start afresh, call reset(). To bring back earlier rows, use snapshot() and restore(). For an "
        "attribute of your own, choose another name."
    )


def why_missing(cls: type, name: str) -> str | None:
    """The message of the AttributeError for a state or a private method of the stock class."""
    if name not in _candidates(cls) or not (name in _hooks(cls) or _is_state(cls, name)):
        return None
    kind = "a private method" if name in _hooks(cls) else "a state"
    result = "compute()" if cls is built_in_class(cls) else "super().compute()"
    return (
        f"{cls.__name__!r} object has no attribute {name!r}. That is {kind} of TorchMetrics' "
        f"{built_in_class(cls).__name__}; an exact metric keeps its state in another form, and merges it only in "
        f"compute(). Work from {result}, or from that of a metric such as StatScores or SumMetric that gives the "
        f"totals. For code that needs `{name}` itself, {wrap_the_stock_class(cls)}."
    )


@functools.lru_cache(maxsize=1024)
def _candidates(cls: type) -> frozenset[str]:
    """A cheap superset of the hooks and states. A state's name is a string in the call of `add_state`."""
    if (stock := stock_class(cls)) is None:
        return frozenset()
    return stock_methods(stock).strings | stock_methods(stock).names()


@functools.lru_cache(maxsize=1024)
def _hooks(cls: type) -> frozenset[str]:
    """The methods that the stock class calls and ours does not. Public methods that only users call are left out."""
    if (stock := stock_class(cls)) is None:
        return frozenset()
    ours, methods = built_in_class(cls), stock_methods(stock)
    return frozenset(
        name
        for name in methods.names()
        if not hasattr(Metric, name)
        and (not hasattr(ours, name) or getattr(ours, name) is getattr(stock, name))
        and methods.mentions(name)
    )


@functools.lru_cache(maxsize=4096)
def _is_state(cls: type, name: str) -> bool:
    """Whether it is a state with some arguments. No stock metric is built, since its states can be large."""
    stock: Any = stock_class(cls)
    methods = stock_methods(stock)
    if name not in methods.strings or hasattr(Tensor, name) or hasattr(built_in_class(cls), name):
        return False
    uses = methods.uses(methods.names())
    return name in uses.read and name not in config.parameters(stock)


def _is_subclasses_own(cls: type, name: str) -> bool:
    own = users_methods(cls)
    is_set_in_use = name in own.uses_from(("__init__", *UPDATING, *COMPUTING)).written
    return name in own.defined or is_set_in_use or name in own.uses(own.names()).read
