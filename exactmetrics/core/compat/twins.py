"""A metric's *stock twin*: the TorchMetrics metric with the same arguments.

The twin supplies the gradient of `forward`, and the keys that a checkpoint of TorchMetrics holds.
"""

import functools
import importlib.util
import inspect
from typing import Any

from torchmetrics import Metric

from ..._mirror import stock_export
from ..state import config


@functools.lru_cache(maxsize=1024)
def built_in_class(cls: type) -> Any:
    """The class itself if it is one of this package's, and for a user's subclass the nearest base that is."""
    return next(base for base in cls.__mro__ if base.__module__.partition(".")[0] == "exactmetrics")


@functools.lru_cache(maxsize=1024)
def stock_class(cls: type) -> type[Metric] | None:
    """TorchMetrics' class with the domain and the name of `built_in_class(cls)`, if it has one."""
    ours = built_in_class(cls)
    if (generated_from := getattr(ours, "_stock_class", None)) is not None:
        return generated_from
    domain = ".".join(["torchmetrics", *ours.__module__.split(".")[1:2]])
    found = stock_export(domain, ours.__name__) if importlib.util.find_spec(domain) else None
    return None if found is Metric else found


def with_same_arguments(metric: Metric) -> Metric | None:
    """A new `stock_class` that never syncs, with those of the metric's arguments that it takes too."""
    if (stock := stock_class(type(metric))) is None:
        return None
    ours = config.parameters(built_in_class(type(metric)))
    arguments = {}
    for name, parameter in _constructor_parameters(stock).items():
        if name in ours and hasattr(metric, name):
            value = getattr(metric, name)
            wants_list = isinstance(value, tuple) and "list" in str(parameter.annotation).lower()
            arguments[name] = list(value) if wants_list else value
    return stock(**arguments, sync_on_compute=False)


@functools.cache
def _constructor_parameters(stock: type[Metric]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(stock.__init__).parameters)
