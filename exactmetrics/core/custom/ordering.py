"""Puts the list states of all ranks in the order of their samples.

An update may add one *item* for each sample, as with `extend`, or one item with a *row* for each, as with `append`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .states import Held


class Update(NamedTuple):
    """One tracked update of a metric with list states."""

    batch: tuple[int, int]  # its pass and its step
    samples: np.ndarray | None  # for each real row, its sample's index and position; None if they are not known
    shuffled: bool  # whether the sampler's order is random
    sharded: bool  # whether positions hold across the ranks
    growth: dict[str, tuple[int, int]]  # each state's length before and after


def lengths(states: dict[str, Held]) -> dict[str, int]:
    """Of the states that are joined end to end: lists, and tensors with `dist_reduce_fx="cat"`."""
    values = ((path, held.value) for path, held in states.items() if is_joined(held.value, held.reduction))
    return {path: _length(value) for path, value in values}


def _length(state: Any) -> int:
    return len(state) if getattr(state, "ndim", 1) else 1


def is_joined(value: Any, reduction: str | None) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and reduction == "cat")


def layout(path: str, value: Any, updates: list[Update]) -> dict[str, Any] | None:
    """Which samples a state's entries belong to on this rank, and how to read it; None if that is not known."""
    keys, readings, end = [np.empty((0, 4), np.int64)], {"items", "rows"}, 0
    fed: dict[tuple[int, int], set[int]] = {}
    for update in updates:
        start, stop = update.growth.get(path, (end, end))
        if start != end or stop < start or (stop > start and update.samples is None):
            return None
        if stop > start and update.samples is not None:
            size, positions = len(update.samples), set(update.samples[:, 1].tolist())
            if not fed.setdefault(update.batch, set()).isdisjoint(positions):  # a second view of the samples
                return None
            fed[update.batch] |= positions
            if stop - start != size:
                readings.discard("items")
            if not (stop - start == 1 and isinstance(value, list) and _rows(value[start]) == size):
                readings.discard("rows")
            own_order = update.samples[:, 0 if update.shuffled else 1]
            shared_order = own_order if update.sharded else update.samples[:, 0]
            keys.append(np.stack([np.full(size, update.batch[0]), own_order, shared_order, update.samples[:, 1]], 1))
        end = stop
    passes = {number for number, _ in fed}
    skipped = any(update.batch[0] in passes and update.batch not in fed for update in updates)
    if skipped or not readings or end != _length(value):
        return None
    return {"keys": np.concatenate(keys), "readings": sorted(readings)}


def _rows(item: Any) -> int | None:
    return len(item) if type(item) is list or (isinstance(item, (Tensor, np.ndarray)) and item.ndim) else None


def can_order(layouts: list[dict[str, Any] | None]) -> bool:
    return any(all(each and reading in each["readings"] for each in layouts) for reading in ("items", "rows"))


def in_order(values: list[Any], layouts: list[Any]) -> Any:
    """One state from those of the ranks. Rows are regrouped into items as large as the largest batch."""
    keys = np.concatenate([each["keys"] for each in layouts])
    order = np.lexsort((keys[:, 3], keys[:, 1 if len(values) == 1 else 2], keys[:, 0]))
    whole = end_to_end(values)
    if isinstance(whole, Tensor):
        return whole[torch.from_numpy(order)]
    if all("items" in each["readings"] for each in layouts):
        return [whole[place] for place in order.tolist()]
    return _regrouped(whole, order, keys[order, 0])


def end_to_end(values: list[Any]) -> Any:
    """The ranks' lists or tensors, one after the other."""
    if not (tensors := [torch.atleast_1d(value) for value in values if isinstance(value, Tensor)]):
        return [item for value in values for item in value]
    return torch.cat([tensor for tensor in tensors if tensor.numel()] or tensors[:1])


def _regrouped(items: list[Any], order: np.ndarray, passes: np.ndarray) -> list[Any]:
    """Batches of the rows in this order. A new batch also begins with each pass, and where rows change their shape."""
    forms: dict[Any, list[int]] = {}
    for number, item in enumerate(items):
        form = (type(item), getattr(item, "shape", ())[1:], getattr(item, "dtype", None), getattr(item, "device", None))
        forms.setdefault(form, []).append(number)
    sizes = np.array(list(map(len, items)))
    starts = np.cumsum(sizes) - sizes
    table_of, place_of, tables = np.empty(len(order), np.int64), np.empty(len(order), np.int64), []
    for table, numbers in enumerate(forms.values()):
        rows = np.concatenate([np.arange(starts[number], starts[number] + sizes[number]) for number in numbers])
        table_of[rows], place_of[rows] = table, np.arange(len(rows))
        tables.append(_joined([items[number] for number in numbers]))
    table_of, place_of, size = table_of[order], place_of[order], int(sizes.max())
    edges = [0, *(np.flatnonzero((np.diff(table_of) != 0) | (np.diff(passes) != 0)) + 1), len(order)]
    return [
        _taken(tables[table_of[start]], place_of[first : min(first + size, stop)])
        for start, stop in itertools.pairwise(edges)
        for first in range(start, stop, size)
    ]


def _joined(items: list[Any]) -> Any:
    if isinstance(items[0], list):
        return [row for item in items for row in item]
    return torch.cat(items) if isinstance(items[0], Tensor) else np.concatenate(items)


def _taken(table: Any, rows: np.ndarray) -> Any:
    if isinstance(table, list):
        return [table[row] for row in rows.tolist()]
    return table[torch.from_numpy(rows)] if isinstance(table, Tensor) else table[rows]
