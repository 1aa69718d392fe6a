"""What the samples of a batch add to a metric's totals. Every total is an int64 array."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from . import floats
from .columns import Chunk, take

_LOWEST = -(2**63)


class Spec(NamedTuple):
    """The form of a total: (columns, size + 1) cells, the last of each row for what is left out."""

    kind: Literal["count", "float", "int", "max"]
    columns: int | None
    size: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        cells = (1 if self.columns is None else self.columns, (self.size or 1) + 1)
        return (*cells, floats.WIDTH) if self.kind in ("float", "int") else cells

    def identity(self) -> np.ndarray:
        return np.full(self.shape, _LOWEST if self.kind == "max" else 0, np.int64)

    def combine(self, a: Tensor, b: Tensor) -> Tensor:
        """Never in place: states share their tensors, and those made in inference mode are frozen."""
        if a.device != b.device:
            a = a.to(b.device)
        if self.kind == "count":
            return a + b
        return torch.maximum(a, b) if self.kind == "max" else floats.carry(a + b)

    def visible(self, totals: Any) -> Any:
        """Drops the cell for what was left out, and the axes that the term did not ask for."""
        rows = slice(None) if self.columns is not None else 0
        return totals[rows, slice(self.size) if self.size is not None else 0, ...]


class Term:
    """Elements with a leading axis of samples: `values` to add up (or ones), and the `bins` that they go to."""

    __slots__ = ("bins", "spec", "values")

    def __init__(self, spec: Spec, values: Tensor | None, bins: Tensor | None) -> None:
        self.spec, self.values, self.bins = spec, values, bins

    @property
    def elements(self) -> Tensor:
        elements = self.bins if self.values is None else self.values
        assert elements is not None
        return elements

    def __len__(self) -> int:
        return self.elements.shape[0]

    def take(self, rows: np.ndarray) -> "Term":
        values, bins = (None if part is None else take(part, rows) for part in (self.values, self.bins))
        return Term(self.spec, values, bins)  # type: ignore[arg-type]

    def total(self) -> Tensor:
        """The total over all samples, of shape `spec.shape`."""
        return self._totals(None)

    def per_sample(self) -> Tensor:
        """The total of each sample, of shape (samples, *spec.shape)."""
        return self._totals(len(self))

    def _totals(self, samples: int | None) -> Tensor:
        kind, shape = self.spec.kind, self.spec.shape
        columns, slots = shape[:2]
        cells, elements = self.bins, self.elements
        if samples is not None or columns > 1:
            starts = torch.arange(0, (samples or 1) * columns * slots, slots, device=elements.device)
            starts = starts.view(-1, columns, *[1] * (elements.ndim - 2)) if elements.ndim > 1 else starts
            cells = starts.expand_as(elements) if cells is None else cells + starts
        size = (1 if samples is None else samples) * columns * slots
        if samples is not None:
            shape = (samples, *shape)
        if self.values is None:
            assert cells is not None
            return _histogram(cells, size, shape)
        values, cells = self.values.reshape(-1), None if cells is None else cells.reshape(-1).long()
        if kind == "max":
            return _maxima(values, cells, size).view(shape)
        if kind == "float" or values.dtype != torch.int64:
            return floats.accumulate(values, cells, size).view(shape)
        # An int64 may not fit a float64, but its two halves do.
        low = values & (2**32 - 1)
        totals = floats.accumulate(low, cells, size)
        totals[:, : floats.LIMBS] += floats.accumulate(values - low, cells, size)[:, : floats.LIMBS]
        return floats.carry(totals).view(shape)

    def stored(self, name: str) -> Chunk:
        """Columns from which any subset of the samples can be totalled later, in the smaller of two forms."""
        elements = self.elements
        if elements.ndim > 1 and (width := elements.shape[1:].numel()) > math.prod(self.spec.shape):
            totals = self.per_sample()
            return {f"{name}.totals": totals.int() if self.values is None and width < 2**31 else totals}
        chunk: Chunk = {}
        if self.values is not None:
            chunk[f"{name}.values"] = self.values.clone(memory_format=torch.contiguous_format)
        if self.bins is not None:
            size = self.spec.size or 1
            narrow = torch.uint8 if size < 2**8 else torch.int16 if size < 2**15 else torch.int32
            chunk[f"{name}.bins"] = self.bins.to(narrow if size < 2**31 else torch.int64, copy=True)
        return chunk


def stored_total(name: str, spec: Spec, chunk: dict[str, Any]) -> Tensor:
    """The total of the samples in a chunk that `Term.stored` made."""
    totals = chunk.get(f"{name}.totals")
    if totals is None:
        return Term(spec, chunk.get(f"{name}.values"), chunk.get(f"{name}.bins")).total()
    if spec.kind == "max":
        return totals.amax(0)
    return totals.sum(0) if spec.kind == "count" else floats.carry(totals.sum(0))


class Count(Term):
    """Counts how many elements fall in each of `size` bins. The total is int64, of shape (size,).

    Args:
        bins: integers from 0 to `size - 1`, of shape (samples, ...).
        size: the number of bins. An element whose bin is `size` itself is left out.
        where: a mask of the elements that count.
        per_column: keep the second axis apart; the total then has shape (columns, size).
    """

    __slots__ = ()

    def __init__(self, bins: Tensor, size: int, *, where: Tensor | None = None, per_column: bool = False) -> None:
        super().__init__(Spec("count", _columns(bins, per_column), size), None, _bins(bins, bins, size, where))


class Sum(Term):
    """Adds up all elements exactly: floats equal `math.fsum`, integers cannot wrap. The total is a scalar.

    Args:
        values: of shape (samples, ...). Compute them element by element, in float64, and leave the adding
            to this class: a float sum of your own, even along a row, can vary with threads and layout.
        where: a mask of the elements that count.
        per_column: keep the second axis apart; the total then has shape (columns,).
        bins: with `size`, the bin of each element as in `Count`; the total gains a last axis of `size`.
        size: the number of bins.
    """

    __slots__ = ()

    def __init__(
        self,
        values: Tensor,
        *,
        where: Tensor | None = None,
        per_column: bool = False,
        bins: Tensor | None = None,
        size: int | None = None,
    ) -> None:
        if (bins is None) != (size is None):
            raise InputError("Sum takes `bins` and `size` together, or neither.")
        spec = Spec("float" if values.is_floating_point() else "int", _columns(values, per_column), size)
        super().__init__(spec, values.detach(), _bins(values, bins, size, where))


class Max(Term):
    """The largest of all elements, as a float64: NaN if one is NaN, minus infinity if none counts."""

    __slots__ = ()

    def __init__(self, values: Tensor, *, where: Tensor | None = None, per_column: bool = False) -> None:
        spec = Spec("max", _columns(values, per_column), None)
        super().__init__(spec, values.detach(), _bins(values, None, None, where))


def _columns(elements: Tensor, per_column: bool) -> int | None:
    if elements.ndim <= per_column:
        raise InputError(
            f"A term needs one row per sample, shape (samples, {'columns, ' * per_column}...), got shape "
            f"{tuple(elements.shape)}. Do not reduce over the batch yourself."
        )
    return elements.shape[1] if per_column else None


def _bins(elements: Tensor, bins: Tensor | None, size: int | None, where: Tensor | None) -> Tensor | None:
    if bins is not None:
        if bins.is_floating_point():
            raise InputError(f"`bins` must be integers, got {bins.dtype}.")
        bins = bins if bins is elements else bins.expand_as(elements)
    if where is None:
        return bins
    if bins is None or size is None:
        return ~where.expand_as(elements)
    return torch.where(where, bins if size <= 127 and bins.dtype != torch.bool else bins.long(), size)


def _histogram(cells: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    if not cells.is_cpu:  # bincount would wait for the device, to learn the largest bin
        flat = cells.reshape(-1).long()
        return flat.new_zeros(size).index_add_(0, flat, flat.new_ones(1).expand_as(flat)).view(shape)
    try:
        return torch.from_numpy(np.bincount(cells.numpy().ravel(), minlength=size).reshape(shape))
    except (ValueError, MemoryError):
        raise InputError(
            f"Bins must lie in 0 to {shape[-1] - 2}, but some lie outside. For a classification metric this is "
            "a label outside the classes: validate_args=True names it."
        ) from None


def _flip(bits: Any) -> Any:
    """Maps the bits of floats to integers of the same order, and back."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


def _maxima(values: Tensor, cells: Tensor | None, size: int) -> Tensor:
    wide = values.cpu().double() if values.device.type == "mps" else values.double()
    keys = torch.where(wide.isnan(), 2**63 - 1, _flip(wide.view(torch.int64)))
    cells = torch.zeros_like(keys) if cells is None else cells.to(keys.device)
    return keys.new_full((size,), _LOWEST).scatter_reduce_(0, cells, keys, "amax")


def largest(keys: np.ndarray) -> np.ndarray:
    """The floats that the totals of a `Max` stand for."""
    return np.where(keys == _LOWEST, -np.inf, np.asarray(_flip(keys)).view(np.float64))
