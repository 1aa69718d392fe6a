"""Reduces a stock metric: feeds it each sample alone, and turns the states that the sample leaves into contributions.

States that are sums or extremes become exact totals. What a sample appends to the list states is kept as its row.
The value comes from the metric's own `compute`, on states that are put together from those.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._nested import leaves
from ...core import Data, Max, Sum
from ...core.identity.hashing import digest
from ...core.random_state import seeded_random_state
from ...core.state.columns import Chunk
from ...core.terms import MOST_REDUCED_ELEMENTS
from ...errors import InputError, warn
from ...kernels.dispatch import send, where_float64_works, widest_float
from ...kernels.threads import THREAD_SETTINGS, one_thread
from . import packing, stock_classes, stock_states
from .arguments import Arguments, update_with
from .isolation import (
    in_eval_mode,
    light_copy,
    metrics_in,
    repeatable,
    takes_half_precision,
)
from .stand_ins import StandIn
from .stock_states import Slot

REDUCED = "way of accumulating"  # a fact of every reduced state
_SHAPE, _ATTRIBUTES = "shape of the state ", "set of attributes that update changes"  # further facts
_FORMS, _BYTES = "forms", "bytes"  # the columns of the list states; see `packing`
_REPLAY = "Leave out reduce=True, and the inputs are kept and replayed."


def contributions(template: Any, call: Arguments, device: torch.device) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the samples of one update contribute, and the facts that all updates must share."""
    worker, proved = _worker(template), stock_classes.is_reducible(template)
    before = stock_states.attributes(worker)
    slots = stock_states.slots(worker)
    declared, seen = {slot.key for slot in slots}, list[dict[str, Any]]()
    widen = not takes_half_precision(template)
    seeds = None if proved else (digest(call.inputs()) % 2**32).tolist()  # in case `update` draws random numbers

    def feed(row: int) -> None:
        nonlocal slots
        for slot in slots:
            if slot.kind == "list":
                slot.set([])
            elif slot.kind != "constant":
                slot.set(_start(slot, proved))
        with nullcontext() if seeds is None else seeded_random_state(seeds[row], device):
            update_with(worker, call.rows(slice(row, row + 1), device, widen))
        if not seen:  # `MeanIoU` registers its states again once it knows the classes
            slots = stock_states.slots(worker)
        seen.append({slot.key: slot.get() for slot in slots})

    with _isolated(template, device):
        feed(0)
        changed = stock_states.changed_attributes(worker, before)
        for row in range(1, call.size) or range(bool(changed)):  # a second update shows attributes that accumulate
            feed(row)
    if (later := stock_states.changed_attributes(worker, before)) != changed or None in changed.values():
        name = next(name for name, value in later.items() if value is None or value != changed.get(name))
        raise _refusal(template, f"its update keeps `{name}` outside the states that add_state has registered")
    if added := {slot.key for slot in slots} - declared:
        raise _refusal(template, f"it adds the state `{min(added)}` in update, not in its constructor")
    terms, facts = _terms(template, slots, seen[: call.size])
    return terms, {**facts, REDUCED: "reduce=True", _ATTRIBUTES: json.dumps(changed, sort_keys=True)}


def changed_attributes(facts: dict[str, Any]) -> dict[str, str]:
    return json.loads(facts.get(_ATTRIBUTES, "{}"))


def kept_lists(chunk: Chunk, device: torch.device) -> list[dict[str, list[Any]]]:
    """For each row, what its sample has appended to the list states."""
    return packing.unpacked(chunk[_FORMS], chunk[_BYTES], device) if _FORMS in chunk else []


def has_lists(template: Any) -> bool:
    return any(slot.kind == "list" for slot in stock_states.slots(stock_classes.as_reduced(template)))


def value(template: Any, data: Data, device: torch.device) -> Any:
    worker = _filled(template, data, device)
    with _isolated(template, device):
        return worker.compute()


def as_stock(template: Any, data: Data, device: torch.device) -> Any:
    """A copy of the metric whose states are those of all samples in `data`."""
    worker = _filled(template, data, device)
    return worker.as_stock() if isinstance(worker, StandIn) else worker


def _filled(template: Any, data: Data, device: torch.device) -> Any:
    worker, proved = _worker(template), stock_classes.is_reducible(template)
    stock_states.set_attributes(worker, changed_attributes(data.facts))
    rows = kept_lists(data.ordered(_FORMS, _BYTES) if _FORMS in data else {}, device)
    for slot in stock_states.slots(worker):
        if slot.kind == "list":
            slot.set([item for row in rows for item in row.get(slot.key, ())])
        elif slot.kind != "constant":
            total = data[slot.key].reshape(json.loads(data.facts[_SHAPE + slot.key]))
            slot.set(_state_from(total, slot, proved, device))
    stock_states.mark_updated(worker)
    return worker


def warn_if_batch_matters(template: Any, call: Arguments, reduced: Any, device: torch.device) -> None:
    """For a class that `stock_classes.py` does not list. `reduced` gives the reduced value of the batch in `call`."""
    worker = light_copy(template)
    try:
        with _isolated(template, device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            update_with(worker, call.rows(slice(None), device, not takes_half_precision(template)))
            values = [
                [torch.as_tensor(leaf).cpu().double() for _, leaf in leaves(each)]
                for each in (worker.compute(), reduced())
            ]
    except Exception:  # a metric need not have a value for one batch
        return
    if len(values[0]) != len(values[1]) or not all(map(_are_close, *values)):
        warn(
            f"{type(template).__name__} gives a batch another value when it sees the samples one by one, so its update "
            f"depends on the batch as a whole, and reduce=True changes what it measures. {_REPLAY}"
        )


def _are_close(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and torch.allclose(a.flatten(), b.flatten(), rtol=1e-3, atol=1e-5, equal_nan=True)


def _worker(template: Any) -> Any:
    return light_copy(stock_classes.as_reduced(template))


@contextmanager
def _isolated(template: Any, device: torch.device) -> Iterator[None]:
    with THREAD_SETTINGS, one_thread(), repeatable(device), in_eval_mode(template):
        yield


def _start(slot: Slot, proved: bool) -> Tensor:
    """A sum starts from 0, since its default is added once, at the end. The `proved` classes can work in float64."""
    default = slot.default
    if slot.kind != "sum":
        return default.clone()
    wide = proved and default.is_floating_point()
    return torch.zeros_like(default, dtype=widest_float(default.device) if wide else None)


def _terms(template: Any, slots: list[Slot], seen: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    terms: dict[str, Any] = {}
    facts: dict[str, Any] = {}
    for slot in slots:
        states = [each[slot.key] for each in seen]
        if not all(isinstance(state, list if slot.kind == "list" else (Tensor, int, float)) for state in states):
            raise _refusal(template, f"its update changes the type of the state `{slot.name}`")
        if slot.kind == "constant" and not stock_states.are_equal(states[-1], slot.default):
            raise _refusal(template, f'the state `{slot.name}` is no list, and is not reduced by "sum", "max" or "min"')
        if slot.kind in ("list", "constant"):
            continue
        tensors = [
            state if isinstance(state, Tensor) else slot.default.new_tensor(state, dtype=float) for state in states
        ]
        values = where_float64_works(torch.stack(torch.broadcast_tensors(*tensors)))
        if values.is_complex():
            raise _refusal(template, f"the state `{slot.name}` is complex")
        facts[_SHAPE + slot.key] = json.dumps(values.shape[1:])
        values = values.double().reshape(len(values), -1)
        terms[slot.key] = (Sum if slot.kind == "sum" else Max)(
            -values if slot.kind == "min" else values, per_column=True
        )
    if (elements := sum(term.spec.columns for term in terms.values())) > MOST_REDUCED_ELEMENTS:
        raise _refusal(template, f"its states have {elements:,} elements, and the limit is {MOST_REDUCED_ELEMENTS:,}")
    if lists := [slot.key for slot in slots if slot.kind == "list"]:
        terms[_FORMS], terms[_BYTES] = packing.packed([{key: each[key] for key in lists} for each in seen])
    if not terms:
        raise _refusal(template, "it has no state that is a sum, an extreme or a list")
    return terms, facts


def _state_from(total: Tensor, slot: Slot, proved: bool, device: torch.device) -> Tensor:
    """In float64 for the `proved` classes, else in the state's own dtype, if that can hold the total."""
    default = slot.default.cpu()
    if slot.kind == "min":
        total = -total
    elif slot.kind == "sum" and default.any():
        total = total + default
    if proved:
        return send(total, device)
    if default.is_floating_point():
        return total.to(device, default.dtype)
    return total.to(device, torch.float32 if total.frac().any() else torch.int64)


def _refusal(template: Any, reason: str) -> InputError:
    name = type(metrics_in(template)[0]).__name__
    return InputError(f"{name} cannot be reduced sample by sample: {reason}. {_REPLAY}")
