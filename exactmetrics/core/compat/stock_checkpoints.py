"""Reads the keys that a persistent TorchMetrics metric left in a checkpoint, so that it loads strictly.

What such a metric had accumulated cannot be continued: it is one rank's share, rounded, with the padding counted.
"""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ...kernels.dispatch import has_values
from ..inputs import brief

_FILTERS = threading.Lock()  # `catch_warnings` is not safe from threads


class StockStates:
    """The states of a metric's stock twin, which are taken out of a state dict.

    Attributes:
        found: the keys of those that the state dict had, without the prefix.
        accumulated: in words, those that were not at their defaults; empty if all were.
        outlast_reset: whether the stock metric would have kept some of those through a `reset`, as FID can.
    """

    def __init__(self, metric: Metric, state_dict: dict[str, Any], prefix: str) -> None:
        self.found: list[str] = []
        self.accumulated, self.outlast_reset = "", False
        if not any(key.startswith(prefix) for key in state_dict) or (twin := _quiet_twin(metric)) is None:
            return
        defaults = _states(twin)
        saved = {key: state_dict.pop(prefix + key) for key in defaults if prefix + key in state_dict}
        changed = {key: value for key, value in saved.items() if not _is_default(value, defaults[key])}
        self.found = list(saved)
        self.accumulated = ", ".join(_spelt(key, value) for key, value in list(changed.items())[:4])
        if changed:
            for key, value in changed.items():
                path, _, name = key.rpartition(".")
                setattr(twin.get_submodule(path), name, list(value) if isinstance(value, list) else value.clone())
            for each in twin.modules():
                if isinstance(each, Metric):
                    each.reset()
            self.outlast_reset = not all(_is_default(value, defaults[key]) for key, value in _states(twin).items())

    def excuse_copies(self, prefix: str, unexpected_keys: list[str]) -> None:
        """`ClasswiseWrapper` stores the states of its `metric` once more as its own, and has just reported those."""
        if f".{prefix}".endswith(".metric."):
            copies = {prefix.removesuffix("metric.") + key for key in self.found}
            unexpected_keys[:] = [key for key in unexpected_keys if key not in copies]


def left_out(accumulated: str) -> str:
    return (
        f"the checkpoint held what a TorchMetrics metric had accumulated ({accumulated}). That cannot be continued "
        "exactly, so the result covers only the updates since loading. Call reset() after loading, and feed the "
        "earlier samples again if they should count."
    )


def _quiet_twin(metric: Any) -> Module | None:
    """The twin, without its constructor's warnings. None also if TorchMetrics refuses the metric's arguments."""
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return metric._stock_twin()
        except (TypeError, ValueError):
            return None


def _states(twin: Module) -> dict[str, Any]:
    """By its key in a state dict, each state of the twin and of the metrics within it."""
    return {
        f"{path}.{name}".lstrip("."): list(state) if isinstance(state, list) else state
        for path, each in twin.named_modules(remove_duplicate=False)
        if isinstance(each, Metric)
        for name, state in each.metric_state.items()
    }


def _is_default(saved: Any, default: Any) -> bool:
    if not isinstance(saved, Tensor) or not isinstance(default, Tensor):
        return isinstance(saved, list) and not saved
    if default.numel() == 1:  # a twin need not know the size of a state, such as FID's number of features
        default = default.reshape(()).expand_as(saved)
    return not has_values(saved) or torch.equal(saved, default.to(saved))


def _spelt(key: str, state: Any) -> str:
    return f"{key}={brief(state.item())}" if isinstance(state, Tensor) and state.numel() == 1 else key
