"""Merges the ranks' states of a user's `Metric` by their `dist_reduce_fx`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from ...distributed import Peers
from ...errors import InputError
from ..evaluation import request
from ..identity.reconcile import reconcile
from . import ordering
from .doubts import Doubts, may_be_settings
from .recorder import Recorder, spelt
from .shares import Share, gathered, share_of, state_tensor
from .states import Held, states_of, stock_parts, syncs_by_itself


class Merged(NamedTuple):
    attributes: dict[str, Any]  # by path: the states, and the settings that an empty rank lacks
    updates: dict[str, int]
    warnings: list[str]


def merged(metric: Any, recorder: Recorder, peers: Peers) -> Merged:
    """Collective. The whole job's states. One process keeps its own, unless a shuffled loader has filled its lists."""
    parts, state, history = stock_parts(metric), recorder._state, recorder.history
    outcome = reconcile(state, peers, request(recorder, peers))
    for _, origin in state.passes:
        origin.note_result(id(recorder))
    if peers.size == 1:
        constant = filter(history.settings.has_repeated, history.settings.cut_in_doubt)
        warnings = outcome.warnings + may_be_settings(sorted(spelt(path, metric) for path in constant))
        return Merged(_sorted_alone(states_of(parts), history.updates), {}, warnings)

    history.changes.check(parts)
    held, counted = (sum(stream.rows for stream in each) for each in (state.streams, outcome.ledger.owned))
    share = None
    if counted or (not held and (history.changes.updates or history.changes.foreign)):
        share = share_of(parts, recorder, partly_replica=counted < held)
    if share is not None and syncs_by_itself(metric):
        share = share._replace(states={})
    shares = gathered(share, parts, peers)
    doubts = Doubts(metric, shares, outcome)
    attributes = _merged_states(states_of(parts), shares, doubts)
    for path, value in shares[0].settings.items() if shares and share is None else ():
        attributes.setdefault(path, value)
    return Merged(attributes, _updates(parts, shares), outcome.warnings + doubts.warnings())


def merged_batch(metric: Any, peers: Peers) -> Merged:
    """Collective. Every rank's states as they are, for `dist_sync_on_step`."""
    parts = stock_parts(metric)
    shares = gathered(share_of(parts, None, False), parts, peers)
    return Merged(_merged_states(states_of(parts), shares, None), _updates(parts, shares), [])


def _updates(parts: dict[str, Any], shares: list[Share]) -> dict[str, int]:
    return {prefix: sum(share.updates.get(prefix, 0) for share in shares) for prefix in parts}


def _sorted_alone(states: dict[str, Held], updates: list[ordering.Update]) -> dict[str, Any]:
    layouts = {path: ordering.layout(path, states[path].value, updates) for path in ordering.lengths(states)}
    if not updates or not all(layouts.values()):
        return {}
    return {path: ordering.in_order([states[path].value], [each]) for path, each in layouts.items()}


def _merged_states(own: dict[str, Held], shares: list[Share], doubts: Doubts | None) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for share in shares:
        for path, value in share.states.items():
            values.setdefault(path, []).append(value)
    if missing := [path for path in values if path not in own]:
        raise InputError(
            f"Other ranks have the state `{missing[0]}`, but this one has not. Call add_state in __init__."
        )
    joined = [path for path in values if any(ordering.is_joined(each, own[path].reduction) for each in values[path])]
    layouts = {path: [share.layouts.get(path) for share in shares if path in share.states] for path in joined}
    unordered = [path for path in joined if not ordering.can_order(layouts[path])]
    # The entries of different lists may belong together, so all are put in order or none is.
    sort = not unordered and not any(share.findings["accumulating"] for share in shares if share.findings)
    result = {}
    for path, each in values.items():
        if path in joined:
            whole = ordering.in_order(each, layouts[path]) if sort else ordering.end_to_end(each)
            result[path] = own[path].function(whole) if own[path].reduction == "custom" and len(whole) else whole
        else:
            result[path] = _reduced(path, own[path], [state_tensor(path, value) for value in each])
        if doubts is not None:
            doubts.judge(path, own[path].reduction, each, path in joined, path in unordered)
    return result


def _reduced(path: str, held: Held, tensors: list[Tensor]) -> Tensor:
    shapes = {tuple(tensor.shape) for tensor in tensors}
    if len({shape for shape in shapes if shape not in ((), (1,))}) > 1:
        raise InputError(
            f"The state `{path}` has the shapes {sorted(shapes)} on different ranks, so they cannot be merged. Give it "
            f"one shape, or use em.Exact({type(held.metric).__name__}(...))."
        )
    stack = torch.stack(torch.broadcast_tensors(*tensors))
    if held.is_sum_from_nonzero and len(tensors) > 1:
        stack[1:] -= held.default.to(stack)  # as in one process, the starting value counts once
    return stack if held.function is None else held.function(stack)


def as_synced(attributes: dict[str, Any], metric: Any) -> dict[str, Tensor]:
    """The metric's lists with `dist_reduce_fx="cat"`, each as the one tensor that TorchMetrics' sync makes of it."""
    result = {}
    for name, held in states_of({"": metric}).items():
        items = attributes.get(name)
        if held.reduction == "cat" and isinstance(items, list) and all(isinstance(item, Tensor) for item in items):
            filled = [item for item in items if item.numel()]
            if len({(item.shape[1:], item.device) for item in filled}) == 1:
                result[name] = dim_zero_cat(filled)
    return result
