"""The metrics that a subclass holds and updates itself. In its `forward` they must give the value of the batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.nn import ModuleDict, ModuleList
from torchmetrics import Metric, MetricCollection

from ..custom.states import exact_parts, set_aside
from ..patching import replaced
from ..rows import update_listener

_IDS = ("index", "owner", "part")  # the value of a batch is that of its rows as given


class Call(NamedTuple):
    metric: Any
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def metrics_in_attribute(value: Any) -> list[Any]:
    """The metrics and collections that an attribute is, or holds in a list or dict."""
    if isinstance(value, (Metric, MetricCollection)):
        return [value]
    if isinstance(value, (Mapping, ModuleDict)):
        value = list(value.values()) if _is_module(next(iter(value.values()), None)) else []
    if isinstance(value, (list, tuple, ModuleList)) and len(value) and _is_module(value[0]):
        return [metric for item in value for metric in metrics_in_attribute(item)]
    return []


def _is_module(value: Any) -> bool:
    """Asked of a container's first item only, so that a long list of data is not searched."""
    return isinstance(value, (Metric, ModuleDict, ModuleList))


@contextmanager
def recording(metrics: Iterable[Any], calls: list[Call]) -> Iterator[None]:
    """Appends to `calls` each `update` and `forward` of these metrics, but not the updates within a `forward`."""
    running: list[Call] = []

    def recorded(metric: Any, method: str) -> Callable[..., Any]:
        original = getattr(metric, method)

        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(Call(metric, method, args, kwargs))
            try:
                result = original(*args, **kwargs)
            finally:
                finished = running.pop()
            if not running:
                calls.append(finished)
            return result

        return call

    with ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(
                replaced(metric, update=recorded(metric, "update"), forward=recorded(metric, "forward"))
            )
        yield


@contextmanager
def holding_only(metrics: Iterable[Any], calls: list[Call]) -> Iterator[None]:
    """Leaves the metrics with only the rows of these calls, and with syncing off. Restores them on leaving."""
    with ExitStack() as stack:
        stack.callback(update_listener.reset, update_listener.set(None))
        for metric in metrics:
            stack.enter_context(set_aside(metric))
        for metric, method, args, kwargs in calls:
            dropped = _IDS if exact_parts(metric) else ()
            getattr(metric, method)(*args, **{name: value for name, value in kwargs.items() if name not in dropped})
        yield
