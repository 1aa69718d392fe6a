"""`Exact(replay=False)`: the rows of each batch go straight into the stock metric's own states."""

from typing import Any

import torch

from ..._nested import leaves
from ...core import Job
from ...core.identity.reconcile import as_given
from ...core.state import columns
from ...core.state.columns import Chunk
from ...core.state.state import State
from ...core.state.streams import StreamState
from ...distributed import ALONE, Peers
from . import replay, stock_states
from .isolation import fresh_copy, repeatable
from .stock_states import StockStates

_STATES = "states"  # the one column, of one item


def drained(state: State, template: Any, chunking: replay.Chunking, device: torch.device) -> State:
    """The state, with the metric's states after seeing the rows that have just come in place of those rows."""
    for stream in state.live.values():
        if not (arrived := [chunk for chunk in stream.chunks if _STATES not in chunk]):
            continue
        worker = filled(template, held(stream.chunks), device)
        with repeatable(device, seed=(stream.checksum + stream.rows) % 2**32):  # not one seed for all batches
            for chunk in arrived:
                rows = StreamState.of("anonymous", (), columns.length(chunk), 0, {}).holding([chunk])
                replay.feed(worker, Job(as_given([rows], {}, state.facts), Peers(ALONE), []), chunking, device)
        state = state.with_stream(stream.holding([{_STATES: [stock_states.read(worker, template)]}]))
    return state


def held(chunks: list[Chunk]) -> list[StockStates]:
    return [each for chunk in chunks for each in chunk.get(_STATES, ())]


def filled(template: Any, parts: list[StockStates], device: torch.device, backwards: bool = False) -> Any:
    """A copy of the metric with the merged states of all parts, and perhaps with the items of its lists reversed."""
    worker = fresh_copy(template)
    if parts:
        stock_states.write(
            worker, stock_states.merged(worker, columns.moved(parts, device) if len(parts) > 1 else parts)
        )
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
