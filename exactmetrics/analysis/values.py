"""A metric's value as one row of numbers, and back."""

import functools
import itertools
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._nested import Path, leaves, map_leaves
from ..core import Data, ExactMetric
from ..kernels import floats
from ..kernels.arrays import host
from ..kernels.dispatch import widest_float

# What a `finish`, or a wrapped metric or function, raises for data on which it is not defined.
UNDEFINED_ERRORS = (ArithmeticError, ValueError, IndexError)


class Field(NamedTuple):
    """One tensor within a value."""

    path: Path
    numbers: slice  # its place in the row
    shape: torch.Size
    device: torch.device

    def of(self, row: np.ndarray) -> Tensor:
        """This field of a row, as a tensor like those that `compute` returns."""
        dtype = widest_float(self.device) if row.dtype.kind == "f" else torch.int64
        return torch.tensor(row[self.numbers], dtype=dtype, device=self.device).reshape(self.shape)


class Layout:
    """Where the numbers of one value lie in its row. Values of the same metric on other data have the same layout."""

    def __init__(self, value: Any) -> None:
        self.value = value
        found = [(path, leaf) for path, leaf in leaves(value) if isinstance(leaf, Tensor)]
        ends = list(itertools.accumulate((leaf.numel() for _, leaf in found), initial=0))
        self.size = ends[-1]
        self.fields = [
            Field(path, slice(start, end), leaf.shape, leaf.device)
            for (path, leaf), start, end in zip(found, ends, ends[1:], strict=False)
        ]

    def row(self, value: Any) -> np.ndarray:
        """The numbers of a value, or of what `finish` returned. NaN for a field that is absent or of another size."""
        row, found = np.full(self.size, np.nan), dict(leaves(value))
        for field in self.fields:
            numbers = _as_array(found.get(field.path, np.nan))
            if numbers.size == field.shape.numel():
                row[field.numbers] = numbers.ravel()
        return row

    def leaf(self, field: Field) -> Tensor:
        return functools.reduce(operator.getitem, field.path, self.value)

    def fits(self, value: Any) -> bool:
        return [(f.path, f.shape.numel()) for f in self.fields] == [
            (f.path, f.shape.numel()) for f in Layout(value).fields
        ]

    def strict_row(self, metric: ExactMetric, data: Data) -> np.ndarray:
        """The row of the metric's value on this data, with NaN wherever that is undefined."""
        try:
            with np.errstate(all="ignore"):
                return self.row(metric._value_of(data if data._strict else data._strictly(), as_tensors=False))
        except UNDEFINED_ERRORS:
            return np.full(self.size, np.nan)

    def rebuilt(self, make: Callable[[Field], Any]) -> Any:
        """The value with `make(field)` in place of each tensor."""
        fields = iter(self.fields)
        return map_leaves(lambda leaf: make(next(fields)) if isinstance(leaf, Tensor) else leaf, self.value)


def _as_array(leaf: Any) -> np.ndarray:
    if isinstance(leaf, Tensor):
        return host(leaf)
    return np.asarray(floats.rounded(leaf) if isinstance(leaf, Fraction) else np.nan if leaf is None else leaf)
