"""Reads batches of texts: a string for each prediction, and one or several for its references."""

from collections.abc import Iterable, KeysView, Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor

from ...core.inputs import brief
from ...errors import InputError

_DECODE = "Decode token ids first, and join words with spaces."


def as_list(value: Any) -> list[Any] | None:
    """The entries of a sequence, an array or an iterator; None for a string and for anything else."""
    if type(value) is list:
        return value
    unordered = isinstance(value, (Mapping, Set)) and not isinstance(value, KeysView)
    if unordered or isinstance(value, (str, bytes, Tensor)) or not isinstance(value, Iterable):
        return None
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.tolist() if array.ndim else None
    return list(value)


def as_rows(value: Any, name: str) -> list[Any]:
    """An entry for each sample. A string is one sample."""
    if (rows := [value] if isinstance(value, str) else as_list(value)) is None:
        raise InputError(f"`{name}` must be a string or a list of strings, got {brief(value)}. {_DECODE}")
    return rows


def as_texts(rows: list[Any], name: str) -> list[str]:
    """Checks that every row is a string."""
    for number, row in enumerate(rows):
        if not isinstance(row, str):
            fix = 'For no text, pass "".' if row is None or isinstance(row, float) else _DECODE
            raise InputError(
                f"`{name}` must hold one string for each sample, but row {number} of this batch holds {brief(row)}. "
                + fix
            )
    return rows


def as_references(rows: list[Any]) -> list[str | list[str]]:
    """Each row as a string or a list of strings. As in sacrebleu, None in a list stands for no reference."""
    return [row if isinstance(row, str) else _references(row, number) for number, row in enumerate(rows)]


def _references(row: Any, number: int) -> list[str]:
    references = [each for each in as_list(row) or () if each is not None]
    if not references or not all(isinstance(each, str) for each in references):
        raise InputError(
            f"`target` must hold a string or a list of at least one string for each sample, but row {number} of this "
            f"batch holds {brief(row)}. {_DECODE}"
        )
    return references
