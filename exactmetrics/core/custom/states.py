"""The states and other attributes of a stock metric and of those within it: reads them, and swaps them for a while."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics
from torch import Tensor
from torch.nn import Module
from torchmetrics import utilities

from ..metric import ExactMetric

_REDUCTIONS = {getattr(utilities.data, f"dim_zero_{name}"): name for name in ("sum", "mean", "max", "min", "cat")}
_ABSENT = object()


def exact_part(module: Any) -> ExactMetric | None:
    """What follows a tracked loop for this module: an `ExactMetric` itself, or the recorder of a `Metric`."""
    if isinstance(module, ExactMetric):
        return module
    return module._exact_part() if hasattr(type(module), "_exact_part") else None


def exact_parts(holder: Module) -> list[ExactMetric]:
    """The `exact_part` of a module and of each module within it."""
    return [part for module in holder.modules() if (part := exact_part(module)) is not None]


def drop_recorder(metric: Module) -> None:
    """Keeps a working copy of a `Metric` from following the loop that its original follows."""
    vars(metric).pop("_exact_recorder", None)


class Held(NamedTuple):
    """One state of one metric."""

    metric: Any
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.metric, self.name)

    @property
    def default(self) -> Any:
        return self.metric._defaults[self.name]

    @property
    def function(self) -> Any:
        return self.metric._reductions[self.name]

    @property
    def reduction(self) -> str | None:
        """The name of its `dist_reduce_fx`, "custom" for a function of the user's, or None."""
        named = (name for function, name in _REDUCTIONS.items() if function is self.function)
        return None if self.function is None else next(named, "custom")

    @property
    def is_sum_from_nonzero(self) -> bool:
        is_sum = self.reduction == "sum" and isinstance(self.default, Tensor) and self.default.dtype != torch.bool
        return is_sum and bool(self.default.any())


def stock_parts(metric: Module) -> dict[str, Any]:
    """The metric and the stock ones within it, by the prefix of their states' paths. Ours sync themselves."""
    found: dict[str, Any] = {"": metric}
    seen = {id(metric)}

    def visit(prefix: str, module: Module) -> None:
        for name, child in module._modules.items():
            if child is not None and id(child) not in seen and exact_part(child) is None:
                seen.add(id(child))
                if isinstance(child, torchmetrics.Metric):
                    found[f"{prefix}{name}."] = child
                visit(f"{prefix}{name}.", child)

    visit("", metric)
    return found


def holds_metrics(metric: Any) -> bool:
    return bool(metric._modules) and sum(isinstance(each, torchmetrics.Metric) for each in metric.modules()) > 1


def syncs_by_itself(metric: Any) -> bool:
    """Whether the user has put a sync of their own in place of TorchMetrics'."""
    return metric.dist_sync_fn is not None or type(metric)._sync_dist is not torchmetrics.Metric._sync_dist


def states_of(parts: dict[str, Any]) -> dict[str, Held]:
    return {prefix + name: Held(part, name) for prefix, part in parts.items() for name in part._defaults}


def attributes_of(metric: Any) -> dict[str, Any]:
    """What a metric holds besides its states, parameters and submodules."""
    inherited = common_attributes() | {"_exact_options", "_exact_recorder"}
    held = (*vars(metric).items(), *metric._buffers.items())
    return {name: value for name, value in held if name not in inherited and name not in metric._defaults}


class _Bare(torchmetrics.Metric):
    def update(self) -> None: ...

    def compute(self) -> None: ...


@functools.cache
def common_attributes() -> frozenset[str]:
    """The names that every stock metric holds."""
    return frozenset(vars(_Bare()))


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, (list, dict, set, np.ndarray)) else value


def saved_states(metric: Any) -> dict[str, Any]:
    """The attributes of a metric, with copies of its states, as they can be put back after a failed call."""
    return {**vars(metric), **{name: _copied(getattr(metric, name)) for name in metric._defaults}}


@contextmanager
def set_aside(metric: Module) -> Iterator[None]:
    """Empties the metric and those within it, and switches off their syncing and tracking. Restores all on leaving."""
    metrics: list[Any] = [each for each in metric.modules() if isinstance(each, torchmetrics.Metric)]
    followers = exact_parts(metric)
    saved = [(each, dict(vars(each))) for each in (*metrics, *followers)]
    try:
        for each in metrics:
            if not isinstance(each, ExactMetric):
                vars(each).update(saved_states(each), _to_sync=False, _enable_grad=True)
                vars(each).update({name: _copied(value) for name, value in attributes_of(each).items()})
            vars(each)["sync_on_compute"] = False
        for each in followers:
            each._set(_cursor=None)
        for each in metrics:
            each.reset()
        yield
    finally:
        for each, attributes in saved:
            vars(each).clear()
            vars(each).update(attributes)


class Swap:
    """Gives metrics other attributes, such as the whole job's states, until `undo`."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, dict[str, Any], bool]] = []

    def put(self, metric: Any, attributes: dict[str, Any], updates: int) -> None:
        """The metric then computes afresh, and does not sync by itself."""
        attributes = {**attributes, "_update_count": updates, "_computed": None}
        attributes.update(_to_sync=False, _should_unsync=False)
        self._before.append((metric, {name: vars(metric).get(name, _ABSENT) for name in attributes}, updates > 0))
        vars(metric).update(attributes)

    def undo(self) -> None:
        """A metric that has been reset in the meantime stays empty."""
        while self._before:
            metric, before, was_updated = self._before.pop()
            if was_updated and not metric._update_count:
                before = {name: before[name] for name in ("_to_sync", "_should_unsync")}
            for name, value in {**before, "_computed": None}.items():
                if value is _ABSENT:
                    vars(metric).pop(name, None)
                else:
                    vars(metric)[name] = value
