"""`Exact(replay=False)`: the rows of each batch go straight into the stock metric's own states."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics.utilities.data import dim_zero_cat

from ..._nested import leaves
from ...core import Job
from ...core.identity.reconcile import as_given
from ...core.state import columns
from ...core.state.columns import Chunk
from ...core.state.state import State
from ...core.state.streams import StreamState
from ...distributed import ALONE, Peers
from ...distributed.codec import dtype_name
from . import replay, stock_states
from .arguments import plain_copy
from .isolation import fresh_copy, metrics_in, repeatable

StockStates = list[dict[str, dict[str, Any]]]  # for each metric within a module: its states, attributes and dtypes

_PLAIN = (Tensor, str, int, float, bool)
_STATES = "states"  # the one column, of one item


def drained(state: State, template: Any, chunking: replay.Chunking, device: torch.device) -> State:
    """Feeds the newly arrived rows to the stock metric, and returns a state that holds its states instead of them."""
    for stream in state.live.values():
        if not (arrived := [chunk for chunk in stream.chunks if _STATES not in chunk]):
            continue
        worker = filled(template, held(stream.chunks), device)
        with repeatable(device, seed=(stream.checksum + stream.rows) % 2**32):  # not one seed for all batches
            for chunk in arrived:
                rows = StreamState.of("anonymous", (), columns.length(chunk), 0, {}).holding([chunk])
                replay.feed(worker, Job(as_given([rows], {}, state.facts), Peers(ALONE), []), chunking, device)
        state = state.with_stream(stream.holding([{_STATES: [_read(worker, template)]}]))
    return state


def held(chunks: list[Chunk]) -> list[StockStates]:
    return [each for chunk in chunks for each in chunk.get(_STATES, ())]


def filled(template: Any, parts: list[StockStates], device: torch.device, backwards: bool = False) -> Any:
    """A copy of the metric with the merged states of all parts, and perhaps with the items of its lists reversed."""
    worker = fresh_copy(template)
    if parts:
        _write(worker, _merged(worker, columns.moved(parts, device) if len(parts) > 1 else parts))
    for slot in stock_states.slots(worker) if backwards else ():
        if isinstance(slot.get(), list):
            slot.set(slot.get()[::-1])
    return worker


def depends_on_order(template: Any, parts: list[StockStates], value: Any, device: torch.device) -> bool:
    """Whether the items of the list states, reversed, give other numbers, and not only the same in another order."""
    states = (state for part in parts for own in part for state in own["states"].values())
    if len(parts) < 2 or not any(isinstance(state, list) and state for state in states):
        return False
    with repeatable(device):
        other = filled(template, parts, device, backwards=True).compute()
    ours, theirs = (
        [leaf.flatten().double().cpu().sort().values for _, leaf in leaves(each) if isinstance(leaf, torch.Tensor)]
        for each in (value, other)
    )
    return not all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
        for a, b in zip(ours, theirs, strict=False)
    )


def _read(worker: Module, template: Module) -> StockStates:
    """The states of `worker`, and any other attributes that an update has set (FID records a dtype, for example)."""
    saved: StockStates = []
    for metric, pristine in zip(metrics_in(worker), metrics_in(template), strict=True):
        changed = {
            name: v for name, v in stock_states.own_attributes(metric).items() if v is not vars(pristine).get(name)
        }
        saved.append(
            {
                "states": metric.metric_state,
                "attributes": {name: value for name, value in changed.items() if _is_plain(value)},
                "dtypes": {name: dtype_name(v) for name, v in changed.items() if isinstance(v, torch.dtype)},
            }
        )
    return saved


def _write(worker: Module, saved: StockStates) -> None:
    """Loads copies of the states into `worker`, which changes them in place. Lists only grow, so items are shared."""
    for metric, own in zip(metrics_in(worker), saved, strict=True):
        for name, state in own["states"].items():
            setattr(metric, name, list(state) if isinstance(state, list) else plain_copy(state, name, metric.device))
        for name, value in own["attributes"].items():
            setattr(metric, name, plain_copy(value, name, metric.device))
        for name, dtype in own["dtypes"].items():
            setattr(metric, name, getattr(torch, dtype))
    stock_states.mark_updated(worker)


def _merged(worker: Module, parts: list[StockStates]) -> StockStates:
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
