"""How `EpochMetric` stores its two inputs, and in which form its function gets them.

Whether a column is one of numbers may show only in another batch, or on another rank. So the form is settled when the
whole column is there, by rules that do not depend on how it was cut into batches.
"""

from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._nested import map_leaves
from ..core.identity.fingerprints import Fingerprints, fingerprints
from ..core.inputs import as_column, as_strings, as_tensor, has_rows
from ..core.masked_arrays import warn_if_masked
from ..core.state.columns import Column, join
from ..errors import InputError
from ._shared.arguments import plain_copy


def stored(value: Any, name: str, as_lists: bool) -> Column:
    """One batch of an input: a tensor, or a list with an item for each row."""
    if getattr(getattr(value, "dtype", None), "kind", "") == "O":  # an array or a pandas column of Python objects
        warn_if_masked(value, name)
        value = np.asarray(value).tolist()
    if not isinstance(value, (list, tuple)):
        return as_column(value, name)
    if as_lists:
        return list(plain_copy(value, name))
    if set(map(type, value)) <= {int, float} or as_strings(value) or all(map(_is_number, value)):
        return as_column(value, name)
    return [_stored_row(row, name) for row in value]


def _stored_row(row: Any, name: str) -> Any:
    if _is_number(row):
        return as_tensor(row, name).item()
    if has_rows(row):
        with suppress(InputError):
            if not _holds_tuples(row):
                return as_tensor(row, name)
    return plain_copy(row, name)


def _holds_tuples(row: Any) -> bool:
    """Whether a row has tuples within it, as one of spans has."""
    items = row if isinstance(row, (list, tuple)) and not set(map(type, row)) <= {int, float} else ()
    return any(isinstance(item, tuple) or _holds_tuples(item) for item in items)


def _is_number(row: Any) -> bool:
    return isinstance(row, (Real, np.bool_)) or (isinstance(row, (Tensor, np.ndarray)) and not row.ndim)


def comparable(preds: Column, target: Column) -> tuple[Column | None, Column]:
    """The `preds` and `target` of `accumulate`, by which the copies of a sample are compared.

    A number is in a tensor in one batch, and in a list beside None in another. For such a list this returns
    stand-ins whose fingerprints are those that each row would have in a batch of its own.
    """
    if not any(isinstance(column, list) and any(map(_is_number, column)) for column in (preds, target)):
        return None, target
    first, second = _fingerprints(preds), _fingerprints(target)
    return first.inputs + second.inputs * 2**0.5, second.targets - 1  # an integer's digest is one more than it


def _fingerprints(column: Column) -> Fingerprints:
    found = Fingerprints(*(each.cpu() for each in fingerprints([column], column, None)))
    for kind in (int, float) if isinstance(column, list) else ():
        if rows := [place for place, row in enumerate(column) if isinstance(row, kind)]:
            numbers = as_tensor([column[place] for place in rows], "a row")
            found.targets[rows], found.inputs[rows] = fingerprints([numbers], numbers, None)
    return found


def for_function(preds: Column, target: Column, as_lists: bool) -> tuple[Any, Any]:
    """Copies of the two whole columns, since the function may write to them."""
    if as_lists:
        return map_leaves(_as_list, preds), map_leaves(_as_list, target)
    return _settled(preds, target), _settled(target, preds)


def _as_list(leaf: Any) -> Any:
    return leaf.tolist() if isinstance(leaf, Tensor) else leaf


def _settled(column: Column, other: Column) -> Any:
    """In one tensor if possible."""
    if isinstance(column, Tensor):
        return _for_numpy(column)  # `ordered` has copied it
    rows = _with_empty_lists(column, other)
    if all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows):
        return _for_numpy(join([row[None].clone() for row in rows]))  # type: ignore[arg-type]
    if not all(isinstance(row, Tensor) for row in rows):
        # Numbers get one type, as they have in a batch that holds nothing else.
        numbers = as_tensor([_as_list(row) for row in rows if _is_number(row)], "a row")
        if len(numbers) == len(rows):
            return numbers
        remaining = iter(numbers.tolist())
        rows = [next(remaining) if _is_number(row) else row for row in rows]
    return [_for_numpy(row.clone()) if isinstance(row, Tensor) else plain_copy(row, "a row") for row in rows]


def _with_empty_lists(rows: list[Any], other: Column) -> list[Any]:
    """An empty list is stored as a tensor. Among lists of strings or spans, it becomes a list again.

    If all rows are empty, as when a model has found no span at all, the other column decides.
    """
    if any(isinstance(row, Tensor) and row.ndim and row.numel() for row in rows):
        return rows
    filled = [row for row in rows if not isinstance(row, Tensor) or row.numel()]
    lists = [row for row in filled or (other if isinstance(other, list) else ()) if isinstance(row, (list, tuple))]
    if not (filled or lists):
        return rows
    kind = tuple if lists and all(isinstance(row, tuple) for row in lists) else list
    return [kind(row.tolist()) if isinstance(row, Tensor) and not row.numel() else row for row in rows]


def _for_numpy(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.bfloat16 else values
