"""What a stock metric has accumulated: its states, and any other attributes that its updates have set.

It relies on private parts of `torchmetrics.Metric`, as does `Exact` for the signature of `update`.
"""

import copy
import json
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from ..._nested import leaves
from ...core import ExactMetric
from ...core.custom.states import common_attributes
from ...distributed.codec import dtype_name
from ...errors import InputError
from .isolation import metrics_in

_KINDS: dict[Any, Any] = {dim_zero_sum: "sum", dim_zero_max: "max", dim_zero_min: "min"}


class Slot(NamedTuple):
    """One state of one of the metrics within a module."""

    metric: Metric
    name: str
    key: str  # the name, with the metric's number in front unless it is the first
    kind: Literal["sum", "max", "min", "list", "constant"]  # "constant" stands for any other reduction
    default: Any

    def get(self) -> Any:
        return vars(self.metric)[self.name]

    def set(self, state: Any) -> None:
        vars(self.metric)[self.name] = state


def slots(holder: Module) -> list[Slot]:
    return [
        Slot(metric, name, _key(number, name), _kind(metric, name), default)
        for number, metric in enumerate(metrics_in(holder))
        for name, default in metric._defaults.items()
        if name in vars(metric)  # a `ClasswiseWrapper` lists those of the metric that it holds
    ]


def copied_states(holder: Module) -> list[Any]:
    return [_shallow(slot.get()) for slot in slots(holder)]


def drop_state(metric: Metric, name: str) -> None:
    del metric._defaults[name]


def mark_updated(holder: Module) -> None:
    """Otherwise `compute` warns that `update` was never called."""
    for metric in metrics_in(holder):
        metric._update_count = 1


def attributes(holder: Module) -> dict[str, Any]:
    """A shallow copy of each attribute that is neither a state nor one that every metric has, by its key."""
    return {
        _key(number, name): _shallow(value)
        for number, metric in enumerate(metrics_in(holder))
        for name, value in own_attributes(metric).items()
    }


def changed_attributes(holder: Module, before: dict[str, Any]) -> dict[str, str | None]:
    """Those that differ from `before`, each in JSON; or None, if it is more than a number, string or dtype."""
    now = attributes(holder)
    return {
        key: _as_json(value) for key, value in now.items() if key not in before or not are_equal(value, before[key])
    }


def set_attributes(holder: Module, changed: dict[str, str]) -> None:
    metrics = metrics_in(holder)
    for key, text in changed.items():
        number, _, name = key.rpartition(":")
        value = json.loads(text)
        setattr(metrics[int(number or 0)], name, getattr(torch, value["dtype"]) if isinstance(value, dict) else value)


def are_equal(a: Any, b: Any) -> bool:
    """Tensors and plain values are compared by value, within any containers, and other objects by identity."""
    if a is b:
        return True
    ours, theirs = list(leaves(a)), list(leaves(b))
    return [path for path, _ in ours] == [path for path, _ in theirs] and all(
        _are_equal_leaves(x, y) for (_, x), (_, y) in zip(ours, theirs, strict=True)
    )


def _are_equal_leaves(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.shape == b.shape and bool(((a == b) | (a != a)).all()))
    return a is b or (type(a) is type(b) and isinstance(a, (str, int, float, set)) and a == b)


def _key(number: int, name: str) -> str:
    return f"{number}:{name}" if number else name


def _kind(metric: Metric, name: str) -> Any:
    return "list" if isinstance(metric._defaults[name], list) else _KINDS.get(metric._reductions[name], "constant")


def _shallow(value: Any) -> Any:
    if type(value) is Tensor:
        return value.clone()
    return copy.copy(value) if isinstance(value, (list, dict, set)) else value


def _as_json(value: Any) -> str | None:
    if isinstance(value, torch.dtype):
        return json.dumps({"dtype": dtype_name(value)})
    return json.dumps(value) if value is None or isinstance(value, (str, int, float)) else None


def own_attributes(metric: Metric) -> dict[str, Any]:
    common = common_attributes()
    return {name: value for name, value in vars(metric).items() if name not in common and name not in metric._defaults}


def check_readable(metric: ExactMetric) -> None:
    """The states that an exact metric shows are one rank's, so a subclass's `compute` must not work from them."""
    if type(metric).compute is not ExactMetric.compute:
        raise InputError(
            f"{type(metric).__name__} has its own compute(), which would see only this rank's part of the states. "
            "Work from super().compute(), or subclass TorchMetrics' class and wrap that in em.Exact."
        )
