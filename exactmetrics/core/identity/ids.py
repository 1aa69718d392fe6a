"""The ids that an int64 tensor cannot hold: strings, bytes, tuples and very large integers.

A column of such ids is a list of Python values. Paths and UUIDs become their strings. Integers are a list only in the
batches that hold one beyond int64, so one metric may have columns of both forms, and both have the kind "integers".
"""

import math
import os
from collections.abc import Sequence
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from ...distributed.meshes import whole_tensor
from ...errors import InputError
from ..masked_arrays import warn_if_masked

Id = int | str | bytes | tuple[Any, ...]

ID_KIND = "kind of id"  # the fact that holds the `id_kind` of a state's ids. Stored states have this spelling.
_KINDS = {int: "integers", str: "strings", bytes: "bytes", tuple: "tuples"}
_TEXT = (str, bytes, bytearray, os.PathLike, UUID)


def fits_int64(value: Id) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63


def id_kind(ids: Tensor | list[Any]) -> str:
    if isinstance(ids, Tensor):
        return "integers"
    return _KINDS.get(type(ids[0])) or next(kind for base, kind in _KINDS.items() if isinstance(ids[0], base))


def as_id(value: Any, name: str) -> Id:
    """One id as a plain Python value. A tuple of one field is that field, as (N, 1) is (N,)."""
    if type(value) in (int, str, bytes):
        return value
    if isinstance(value, (str, os.PathLike, UUID)):
        return str(value)
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and not isinstance(value, np.longdouble):
        return as_id(_as_python(value), name)
    if isinstance(value, (list, tuple)) and value:
        fields = tuple([as_id(field, name) for field in value])
        return fields if len(fields) > 1 else fields[0]
    raise InputError(
        f"An id in `{name}` must be an integer, a string, bytes, a UUID or a tuple of them, got {value!r}."
    )


def listed_ids(value: Any, name: str, rows: int | None = None, *, tables: bool = False) -> list[Any] | None:
    """A list with one id per row, or None if `value` should be read as a tensor of numbers.

    Args:
        value: what the user passed.
        name: the argument's name, for messages.
        rows: how many ids are expected, if that is known. It tells a list of tuples from the list of their fields.
        tables: read integers of shape (N, k) as tuples. Labels of that shape are more likely one-hot by mistake.
    """
    entries = _entries(value, rows, name, tables)
    if not entries:
        return None
    types = set(map(type, entries))
    if types not in ({int}, {str}, {bytes}):
        if all(map(_is_ordinary_number, entries)):
            return None
        entries = [as_id(entry, name) for entry in entries]
        types = set(map(type, entries))
    if len(types) > 1:
        examples = list({type(entry): entry for entry in entries}.values())
        raise InputError(
            f"`{name}` mixes ids of different kinds, such as {examples}. Convert all to one kind or, if this is one "
            f"sample's tuple, put it in a list: [tuple({name})]."
        )
    if types == {int} and fits_int64(min(entries)) and fits_int64(max(entries)):
        return None
    warn_if_masked(value, name)
    return list(entries)


def _entries(value: Any, rows: int | None, name: str, tables: bool) -> Sequence[Any] | None:
    """One entry per row, or None for what is certainly a tensor of ordinary numbers."""
    if isinstance(value, (int, *_TEXT)):
        return [value]
    if isinstance(value, Tensor) or hasattr(value, "__array__"):
        array = value if isinstance(value, Tensor) else np.asarray(value)
        if array.ndim > 2 or not _may_need_list(array, tables):
            return None
        entries = _as_python(array if array.ndim == 2 and array.shape[1] > 1 else array.reshape(-1))
    elif isinstance(value, (list, tuple, range)) and value:
        entries = value
        if _holds_fields(value, rows, name):
            return list(zip(*map(_as_python, value), strict=True))
    else:
        return None
    is_table = entries and isinstance(entries[0], list) and len(entries[0]) > 1
    return None if is_table and not tables and all(map(_is_ordinary_number, entries[0])) else entries


def _may_need_list(array: Any, tables: bool) -> bool:
    is_table = tables and array.ndim == 2 and array.shape[1] > 1
    if isinstance(array, Tensor):
        return array.dtype == torch.uint64 or (is_table and not array.is_floating_point())
    kind = array.dtype.kind
    return kind in "USOTV" or (kind == "u" and array.itemsize == 8) or (is_table and kind in "iu")


def _holds_fields(value: Sequence[Any], rows: int | None, name: str) -> bool:
    """Whether `value` has an entry per field of the ids, as `default_collate` makes of tuples, and not one per row."""
    first = value[0]
    if len(value) < 2 or not all(map(_is_sequence, value)) or any(len(entry) != len(first) for entry in value):
        return False
    if len(first) == 1:  # either one row of several fields, or several ids of shape (1,)
        return rows == 1
    if hasattr(value, "_fields") or hasattr(first, "_fields"):  # the named tuple is the id
        return not hasattr(first, "_fields")
    if any(isinstance(entry, Tensor) for entry in value):
        return True
    only_text = all(isinstance(item, _TEXT) for entry in value for item in entry)
    may_be_columns = any(
        hasattr(entry, "ndim") or (isinstance(value, tuple) and isinstance(entry, list)) for entry in value
    )
    if not only_text and not may_be_columns:  # collating would have made tensors of the numbers
        return False
    if (rows == len(value)) == (rows == len(first)):
        raise InputError(
            f"`{name}` has {len(value)} entries of {len(first)} items. It could hold a tuple for each row or, as a "
            f"DataLoader collates tuples, a sequence for each field. Pass np.array({name}, dtype=object) for the "
            "first, and its transpose, .T, for the second."
        )
    return rows == len(first)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _is_ordinary_number(value: Any) -> bool:
    """Whether converting to a tensor is enough. It also decides whether floats and bools are allowed."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and math.prod(value.shape) == 1:
        if not _may_need_list(value, tables=False):
            return True
        value = _as_python(value)
    if isinstance(value, (list, tuple)) and len(value) == 1:
        return _is_ordinary_number(value[0])
    return isinstance(value, float) or fits_int64(value)


def _as_python(values: Any) -> Any:
    values = whole_tensor(values) if isinstance(values, Tensor) else values
    return (
        np.asarray(values).tolist() if isinstance(values, np.ndarray) else getattr(values, "tolist", lambda: values)()
    )


def numbered(ids: list[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct ids in order, and each id's position among them. Rows that came from a tensor may be 0-d tensors."""
    if ids and isinstance(ids[0], (int, Tensor)):
        ids = list(map(int, ids))
    distinct = sorted(set(ids), key=_tuple_order if ids and isinstance(ids[0], tuple) else None)
    position = {each: place for place, each in enumerate(distinct)}
    return distinct, np.fromiter(map(position.__getitem__, ids), np.int64, len(ids))


def _tuple_order(fields: tuple[Any, ...]) -> list[Any]:
    """Python's own order, extended to fields of different types."""
    return [(_KINDS[type(field)], _tuple_order(field) if type(field) is tuple else field) for field in fields]


def comparable(ids: Any) -> Any:
    """Ids in a form whose digest is the same whether or not their batch held an integer beyond int64."""
    if isinstance(ids, list) and ids and isinstance(ids[0], int):
        return torch.from_numpy(np.array([each % 2**64 for each in ids], np.uint64).view(np.int64))
    return ids
