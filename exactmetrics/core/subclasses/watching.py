"""Watches what a subclass accumulates outside the exact state and reads for its result: attributes and other metrics.

Those hold one rank's share, with the padding. Only a class whose own code could do this gets the wrappers.
"""

import functools
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any

from torch import Tensor

from ...distributed import Peers
from ...distributed.transport import world_size
from ..compat.eager import without_compile_or_autocast
from ..containers import innermost_metrics
from ..custom.changes import summarised
from ..custom.states import exact_part
from ..state import config
from ..state.state import State
from . import inner_metrics
from .code import COMPUTING, UPDATING, added_methods
from .stock_parts import wrap_the_stock_class

_MOST_ITEMS, _DEPTH = 256, 3  # how much of a list, dict or object is compared after each update
_SYNCS = ("all_reduce", "all_gather", "all_gather_object", "all_gather_into_tensor", "gather_all_tensors")


def watch_if_needed(cls: Any) -> None:
    """Wraps `update` and `compute` of a user's new subclass, if the two share an attribute of the subclass's own."""
    watch = Watch(cls)
    cls._exact_watch = watch if watch.names else None
    if watch.names:
        cls.update = _watched_update(cls.update)
        if watch.has_own_compute:
            cls.compute = _watched_compute(cls.compute)


class Watch:
    """The attributes of one class that its own code uses both in updating and in computing.

    A metric counts in `_own_changes` how many updates since its last `reset` have changed each.
    """

    def __init__(self, cls: type) -> None:
        own = added_methods(cls)
        updating, computing = own.reached_from(UPDATING), own.reached_from(COMPUTING)
        uses = own.uses(updating)
        names = (uses.read | uses.written) & own.uses(computing).read
        inherited = {name for base in cls.__mro__ if base.__module__.startswith("exactmetrics.") for name in dir(base)}
        self.names = sorted(names - own.names() - inherited)
        self.has_own_compute = "compute" in own.names()
        # TorchMetrics' `forward` starts from `reset`, so its value is of the batch in whatever that empties.
        reset = own.uses_from(["reset"])
        resets_all = not reset.read.isdisjoint(("children", "modules", "named_children", "named_modules"))
        self._emptied = [name for name in self.names if resets_all or name in reset.read | reset.written]
        self._added_to = uses.added_to
        self._read_by_helpers_only = names - own.uses(computing - (updating - set(COMPUTING))).read
        self._syncs = any(map(own.mentions, _SYNCS))

    def batch_metrics(self, metric: Any) -> list[Any]:
        """The metrics within that must give the value of the batch, if this is a `forward`."""
        if metric._captured is None or not self.has_own_compute:
            return []
        found = (each for name in self._emptied for each in inner_metrics.metrics_in_attribute(_value(metric, name)))
        return list({id(each): each for each in found}.values())

    def summaries(self, metric: Any) -> dict[str, Any]:
        return {name: summarised(_value(metric, name), _MOST_ITEMS, _DEPTH) for name in self.names}

    def note_update(self, metric: Any, run: Callable[[], None]) -> None:
        """Runs an update, and notes which attributes it changed. An accumulation counts as two changes."""
        before = self.summaries(metric)
        held = {name: (value := _value(metric, name), _length(value)) for name in self.names}
        run()
        changes = dict(metric._own_changes)
        for name, summary in self.summaries(metric).items():
            (earlier, length), value = held[name], _value(metric, name)
            hides_changes = name in self._added_to and isinstance(value, Tensor) and value.is_inference()
            is_cache = isinstance(value, Mapping) and name in self._read_by_helpers_only
            if is_cache or (summary == before[name] and not hides_changes):
                continue
            if name in self._added_to or (value is earlier and isinstance(value, MutableSequence)):
                changes[name] = 2
            elif value is earlier or _length(value) > length:
                changes[name] = changes.get(name, 0) + 1
            else:
                changes.setdefault(name, 0)  # replaced, like a setting; `doubts` compares the ranks' values
        metric._set(_own_changes=changes)

    def doubts(self, metric: Any, state: State, samples: int, peers: Peers) -> list[str]:
        """Collective. The warnings for a result that covers this many `samples`."""
        metric._set(_own_checked=True)
        has_padding = _has_padding(state)
        has_all = sum(stream.samples for stream in state.streams) == samples and not has_padding
        report = [has_all, has_padding, dict(metric._own_changes), self._stock_metrics(metric)]
        whole, padded, changes, stock = zip(*peers.gather(report), strict=True)
        if all(whole) or (self._syncs and not any(padded)):
            return []
        changed = sorted({name for counts in changes for name in counts})
        unmerged = {name for counts in changes for name, count in counts.items() if count > 1}
        if settings := [name for name in changed if name not in unmerged]:
            described = [config.describe(_value(metric, name)) for name in settings] if state.mode else None
            columns = zip(*(each for each in peers.gather(described) if each is not None), strict=True)
            unmerged |= {name for name, values in zip(settings, columns, strict=False) if len(set(values)) > 1}
        return _messages(type(metric), sorted(unmerged), sorted({name for names in stock for name in names}))

    def doubts_alone(self, metric: Any) -> list[str]:
        """As `doubts`, for a `compute` that never calls ours. It is not collective, so this rank decides alone."""
        is_shared = metric.sync_on_compute and world_size() > 1 and not self._syncs
        if not (is_shared or _has_padding(metric._state)):
            return []
        unmerged = sorted(name for name, count in metric._own_changes.items() if count > 1)
        return _messages(type(metric), unmerged, self._stock_metrics(metric))

    def _stock_metrics(self, metric: Any) -> list[str]:
        """The attributes that hold a stock metric which has been updated."""
        return [
            name
            for name in self.names
            for held in inner_metrics.metrics_in_attribute(_value(metric, name))
            if any(each.update_called and exact_part(each) is None for each in innermost_metrics(held))
        ]


def _value(metric: Any, name: str) -> Any:
    """Without `__getattr__`, through which a wrapper would hand out the attributes of its template."""
    for held in (vars(metric), metric._buffers, metric._modules):
        if name in held:
            return held[name]
    return getattr(type(metric), name, None)


def _length(value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        return 0


def _has_padding(state: State) -> bool:
    return state.mode == "tracked" and any(stream.padding for stream in state.streams)


def _messages(cls: type, attributes: list[str], stock_metrics: list[str]) -> list[str]:
    messages = []
    if attributes:
        wrap = wrap_the_stock_class(cls)
        messages.append(
            f"update accumulates in `{'`, `'.join(attributes)}`, which the result is computed from. A plain attribute "
            "is not merged across ranks, and counts padding and other copies. Keep it in a metric instead, such as an "
            f"em.SumMetric or em.CatMetric that gets a value for each sample{f'; or {wrap}' if wrap else ''}."
        )
    if stock_metrics:
        messages.append(
            f"`{'`, `'.join(stock_metrics)}` holds a metric from torchmetrics, which counts padding and is not merged "
            "exactly. Import that metric from exactmetrics, or wrap it in em.Exact."
        )
    return messages


def _watched_update(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def call(metric: Any, /, *args: Any, **kwargs: Any) -> None:
        with metric._exact_lock:
            if (watch := metric._exact_watch) is None or "update" in metric._own_calls:  # through super()
                return update(metric, *args, **kwargs)
            outer, calls = metric._own_calls, []  # type: ignore[var-annotated]
            metric._set(_own_calls=(*outer, "update"), _inner_calls=calls)
            try:
                with inner_metrics.recording(watch.batch_metrics(metric), calls):
                    watch.note_update(metric, functools.partial(update, metric, *args, **kwargs))
            finally:
                metric._set(_own_calls=outer)

    return without_compile_or_autocast(call)


def _watched_compute(compute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute)
    def call(metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        with metric._exact_lock:
            if (watch := metric._exact_watch) is None or "compute" in metric._own_calls:
                return compute(metric, *args, **kwargs)
            outer, calls = metric._own_calls, metric._inner_calls
            in_forward, is_given_data = metric._captured is not None, metric._given_data is not None
            metric._set(_own_calls=(*outer, "compute"), _inner_calls=(), _own_checked=False)
            try:
                with inner_metrics.holding_only(watch.batch_metrics(metric), calls if in_forward else []):
                    value = compute(metric, *args, **kwargs)
            finally:
                metric._set(_own_calls=outer)
        if not (in_forward or is_given_data or metric._own_checked):
            metric._warn(watch.doubts_alone(metric))
        return value

    return without_compile_or_autocast(call)
