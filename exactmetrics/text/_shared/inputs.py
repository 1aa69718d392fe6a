"""Reads batches of texts: a string for each prediction, and one or several for its references."""

import itertools
from collections.abc import Iterable, KeysView, Mapping, Set
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from ...core.inputs import brief
from ...errors import InputError

_DECODE = "Decode token ids first, and join words with spaces."
_COMPARED_SAMPLES, _COMPARED_CHARACTERS = 6, 500
_CHANCE_MATCHES = 4  # 4-grams that unrelated sentences may share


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


def as_symbols(rows: list[Any]) -> list[list[str | int]] | None:
    """Each row as a list of symbols, such as phonemes or label ids; None if a row is anything else."""
    lists = []
    for row in rows:
        symbols = row.tolist() if isinstance(row, Tensor) and row.ndim else as_list(row)
        if symbols is None and not (isinstance(row, str) and not row):
            return None
        lists.append(symbols or [])
    return lists if all(map(_is_symbol, itertools.chain.from_iterable(lists))) else None


def _is_symbol(value: Any) -> bool:
    """A string of several words is a text in a list too many."""
    return len(value.split()) < 2 if isinstance(value, str) else isinstance(value, Integral)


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


def looks_transposed(preds: list[str], target: list[str | list[str]]) -> bool:
    """Whether `target` evidently has a row for each set of references, and not for each sample.

    Its shape tells the two apart unless it is square. Then the texts do. Prediction i and the reference `target[i][i]`
    belong to sample i in either layout, and share more character 4-grams with its other references than with the rest.
    """
    if len(preds) < 2 or any(isinstance(row, str) or len(row) != len(preds) for row in target):
        return False
    samples = range(min(len(preds), _COMPARED_SAMPLES))
    grams = [[_grams(target[row][column]) for column in samples] for row in samples]

    def fit_columns(texts: list[set[str]]) -> bool:
        with_row = np.array([sum(len(texts[i] & grams[i][j]) for j in samples if j != i) for i in samples])
        with_column = np.array([sum(len(texts[i] & grams[j][i]) for j in samples if j != i) for i in samples])
        return bool((with_column >= with_row).all() and with_column.sum() > 2 * with_row.sum() + _CHANCE_MATCHES)

    return fit_columns([_grams(preds[i]) for i in samples]) and fit_columns([grams[i][i] for i in samples])


def _grams(text: str) -> set[str]:
    return {text[start : start + 4] for start in range(min(len(text), _COMPARED_CHARACTERS) - 3)}
