"""What a stock metric has accumulated, as plain data that can be stored, sent and merged.

It relies on private parts of `torchmetrics.Metric`, as does `Exact` for the signature of `update`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics.utilities import dim_zero_cat

from ...distributed.codec import dtype_name
from .arguments import plain_copy
from .isolation import metrics_in

Held = list[dict[str, dict[str, Any]]]  # for each metric within a module: its states, attributes and dtypes

_PLAIN = (Tensor, list, dict, tuple, str, int, float, bool)
_OURS = ("training", "distributed_available_fn")


def read(worker: Module, template: Module) -> Held:
    """The states of `worker`, and other attributes that an update may have set: FID notes a dtype, for one."""
    held: Held = []
    for metric, pristine in zip(metrics_in(worker), metrics_in(template), strict=True):
        states = metric.metric_state
        changed = {
            name: value
            for name, value in vars(metric).items()
            if not (name.startswith("_") or name in states or name in _OURS or value is vars(pristine).get(name))
        }
        held.append(
            {
                "states": states,
                "attributes": {name: value for name, value in changed.items() if _is_plain(value)},
                "dtypes": {name: dtype_name(v) for name, v in changed.items() if isinstance(v, torch.dtype)},
            }
        )
    return held


def write(worker: Module, held: Held) -> None:
    """Gives `worker` copies, for it will change them in place. Items of list states are only ever appended."""
    for metric, own in zip(metrics_in(worker), held, strict=True):
        for name, state in own["states"].items():
            setattr(metric, name, list(state) if isinstance(state, list) else plain_copy(state, name, metric.device))
        for name, value in own["attributes"].items():
            setattr(metric, name, plain_copy(value, name, metric.device))
        for name, dtype in own["dtypes"].items():
            setattr(metric, name, getattr(torch, dtype))
        metric._update_count = 1  # or its compute would warn of no update


def merged(worker: Module, helds: list[Held]) -> Held:
    """The states that TorchMetrics' own sync would make of these, had each been on a rank."""
    if len(helds) == 1:
        return helds[0]
    result = []
    for metric, owns in zip(metrics_in(worker), zip(*helds, strict=True), strict=True):
        states = {
            name: _reduced([own["states"][name] for own in owns], metric._reductions[name])
            for name in owns[0]["states"]
        }
        result.append({**owns[0], "states": states})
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
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return (value is None or type(value) in _PLAIN) and all(map(_is_plain, items))
