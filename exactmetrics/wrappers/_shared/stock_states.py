"""What a stock metric has accumulated, as plain data that can be stored, sent and merged.

It relies on private parts of `torchmetrics.Metric`, as does `Exact` for the signature of `update`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics.utilities import dim_zero_cat

from ..._nested import leaves
from ...distributed.codec import dtype_name
from .arguments import plain_copy
from .isolation import metrics_in

StockStates = list[dict[str, dict[str, Any]]]  # for each metric within a module: its states, attributes and dtypes

_PLAIN = (Tensor, str, int, float, bool)
_SET_BY_US = ("training", "distributed_available_fn")


def read(worker: Module, template: Module) -> StockStates:
    """The states of `worker`, and any other attributes that an update has set (FID records a dtype, for example)."""
    saved: StockStates = []
    for metric, pristine in zip(metrics_in(worker), metrics_in(template), strict=True):
        states = metric.metric_state
        changed = {
            name: value
            for name, value in vars(metric).items()
            if not (name.startswith("_") or name in states or name in _SET_BY_US or value is vars(pristine).get(name))
        }
        saved.append(
            {
                "states": states,
                "attributes": {name: value for name, value in changed.items() if _is_plain(value)},
                "dtypes": {name: dtype_name(v) for name, v in changed.items() if isinstance(v, torch.dtype)},
            }
        )
    return saved


def write(worker: Module, saved: StockStates) -> None:
    """Loads copies of the states into `worker`, which changes them in place. Lists only grow, so items are shared."""
    for metric, own in zip(metrics_in(worker), saved, strict=True):
        for name, state in own["states"].items():
            setattr(metric, name, list(state) if isinstance(state, list) else plain_copy(state, name, metric.device))
        for name, value in own["attributes"].items():
            setattr(metric, name, plain_copy(value, name, metric.device))
        for name, dtype in own["dtypes"].items():
            setattr(metric, name, getattr(torch, dtype))
        metric._update_count = 1  # otherwise its compute warns that update was never called


def merged(worker: Module, parts: list[StockStates]) -> StockStates:
    """The states that TorchMetrics' own sync would make of these, if each had come from one rank."""
    if len(parts) == 1:
        return parts[0]
    result = []
    for metric, pieces in zip(metrics_in(worker), zip(*parts, strict=True), strict=True):
        states = {
            name: _reduced([own["states"][name] for own in pieces], metric._reductions[name])
            for name in pieces[0]["states"]
        }
        result.append({**pieces[0], "states": states})
    return result


def _reduced(states: list[Any], reduction: Any) -> Any:
    if isinstance(states[0], list):
        joined = [item for state in states for item in state]
        return joined if reduction in (None, dim_zero_cat) or not joined else reduction(joined)
    if reduction is dim_zero_cat:
        return dim_zero_cat(states)
    stack = torch.stack(torch.broadcast_tensors(*states))
    return stack if reduction is None else reduction(stack)


def _is_plain(value: Any) -> bool:
    """Whether a value consists of tensors, numbers, strings and None, in built-in containers only."""
    found = leaves(value, is_leaf=lambda container: type(container) not in (list, dict, tuple))
    return all(leaf is None or type(leaf) in _PLAIN for _, leaf in found)
