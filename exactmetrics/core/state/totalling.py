"""Adds up terms into totals. Every total is an int64 array, so totals can be merged exactly and in any order.

A weighted total is a dict of such arrays, by the places of the weights' digits: see `kernels/weights.py`.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels import compiled_sums, differences, extension, floats, maxima
from ...kernels.arrays import Array, has_array, host, native, tensor
from ...kernels.dispatch import can_read
from ...kernels.floats import ONE, X, Y
from ...kernels.histograms import check_bins, histogram
from ...kernels.weights import digits
from .columns import WEIGHT, Chunk, take
from .entries import weighted_total

_ROOM, _PENDING_TERMS = 2**15, 128  # how many elements, and batches, may wait to be totalled
_DEVICE_ROOM = 2**22  # an accelerator totals millions of elements in the time that it takes to start the operators
_PAIRS = {"weighted": ((X, Y), (ONE, Y)), "moments": ((ONE, X), (ONE, Y), (X, X), (X, Y), (Y, Y))}


class Spec(NamedTuple):
    """The kind and shape of a total. It has (columns, size + 1) cells; masked elements go to the last of each row.

    Totals of products (`weighted`, `moments`) have no such cell.
    """

    kind: Literal["count", "float", "int", "max", "weighted", "moments"]
    columns: int | None
    size: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        kind, columns, size = self
        columns, size = 1 if columns is None else columns, size or 1
        if kind in ("count", "max"):
            return columns, size + 1
        return (columns, size, floats.WIDE) if kind in _PAIRS else (columns, size + 1, floats.WIDTH)

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        """For totals of products, the two factors of each."""
        return _PAIRS[self.kind]

    def identity(self) -> np.ndarray:
        """The total of no samples."""
        return np.full(self.shape, maxima.EMPTY if self.kind == "max" else 0, np.int64)

    def combine(self, a: "Total", b: "Total") -> Any:
        """Merges two totals. Never in place: states share tensors, and inference-mode tensors are read-only."""
        if isinstance(a, Pending):
            return a.plus(b)
        if isinstance(b, Pending):
            return b.plus(a)
        if isinstance(a, dict) or isinstance(b, dict):
            a, b = by_place(a), by_place(b)
            merged = {**a, **b, **{place: self.combine(a[place], b[place]) for place in a.keys() & b.keys()}}
            return dict(sorted(merged.items()))
        if a.device != b.device:
            a = a.to(b.device)
        if self.kind == "count":
            return a + b
        return torch.maximum(a, b) if self.kind == "max" else floats.add(a, b)

    def visible(self, totals: Any) -> Any:
        """The total as `finish` sees it: without the cell of masked elements, or axes the term did not ask for."""
        rows = slice(None) if self.columns is not None else 0
        return totals[rows, slice(self.size) if self.size is not None else 0, ...]


# The form of the total named `WEIGHT`: how much more the rows weigh than their number.
EXTRA_WEIGHT = Spec("count", None, 1)


class Term:
    """What a batch adds to one total. Each tensor has a row per sample.

    Attributes:
        values: the numbers to add up; None to count elements.
        bins: the cell of each element; None if all go to the first.
        factors: for totals of products, what the values are multiplied by.
        weights: one for each row, from `sample_weight=`.
    """

    __slots__ = ("bins", "factors", "spec", "values", "weights")

    def __init__(
        self,
        spec: Spec,
        values: Tensor | None,
        bins: Tensor | None,
        factors: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        self.spec, self.values, self.bins, self.factors, self.weights = spec, values, bins, factors, weights

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.values, self.bins, self.factors, self.weights

    @property
    def elements(self) -> Tensor:
        elements = self.bins if self.values is None else self.values
        assert elements is not None
        return elements

    def __len__(self) -> int:
        return self.elements.shape[0]

    @property
    def is_wide(self) -> bool:
        """Whether a row has more elements than its total has cells."""
        return len(shape := self.elements.shape) > 1 and math.prod(shape[1:]) > math.prod(self.spec.shape)

    def take(self, rows: np.ndarray | slice) -> "Term":
        parts: list[Any] = [
            None if part is None else part[rows] if isinstance(rows, slice) else take(part, rows) for part in self.parts
        ]
        return self._like(*parts)

    def weighted_by(self, weights: Any) -> "Term":
        return self._like(self.values, self.bins, self.factors, weights)

    def _like(self, *parts: Any) -> "Term":
        return Term(self.spec, *parts)

    def total(self) -> Any:
        """The total over all samples, of shape `spec.shape`; with weights, a dict of those."""
        if self.weights is None:
            return self._totals(False)
        if self.spec.kind == "max":
            return self.take(np.flatnonzero(self.weights.cpu().numpy()))._totals(False)
        return weighted_total(self)

    def deferred(self) -> "Total":
        """The total or, for a small batch, a copy of its elements to be totalled together with later batches."""
        size, on_host = self.elements.numel(), can_read(self.elements)
        room = _room(self.spec) if on_host else _DEVICE_ROOM
        few_counts = self.values is None and self.weights is None and 4 * math.prod(self.spec.shape) <= _ROOM
        if (on_host and few_counts) or 4 * size > room:
            return self.total()
        values = None if self.values is None else self._copy_of_values()
        bins = None if (bins := self.checked_bins()) is None else bins.clone()
        factors = None if self.factors is None else self.factors.clone()
        return Pending(None, (Term(self.spec, values, bins, factors, self.weights),), size, room)

    def suits_compiled(self) -> bool:
        """Whether `add_compiled` can take this term: floats on the host, and for products without a mask."""
        kind, values = self.spec.kind, self.values
        is_sum = kind == "float" or (kind in _PAIRS and self.bins is None)
        are_floats = is_sum and values is not None and has_array(values) and values.is_floating_point()
        return are_floats and (self.factors is None or has_array(self.factors))

    def add_compiled(self, total: np.ndarray, repeats: np.ndarray | None = None) -> None:
        """For compiled versions of kernels: adds the elements to a total in place, each row `repeats` times."""
        values = self.elements
        if repeats is not None:
            repeats = self._lined_up(
                np.broadcast_to(repeats.reshape(-1, *[1] * (values.ndim - 1)), values.shape), False
            )
        if self.spec.kind == "float":
            cells = None if self.bins is None else self._as_rows(self.checked_bins())
            compiled_sums.add_sums(total, self._as_rows(values), cells, repeats)
        else:
            factors = None if self.factors is None else self._as_rows(self.factors)
            compiled_sums.add_products(total, self._as_rows(values), factors, _PAIRS[self.spec.kind], repeats)

    def _copy_of_values(self) -> Tensor:
        return self.elements.clone(memory_format=torch.contiguous_format)

    def _as_rows(self, part: Tensor) -> np.ndarray:
        return native(part).reshape(1, -1) if self.spec.columns in (None, 1) else self._lined_up(native(part), False)

    def per_sample(self) -> Tensor:
        """The total of each sample, of shape (samples, *spec.shape), without its weight."""
        totals = self._totals(True)
        return totals if self.spec.kind in ("count", "max") else floats.carry(totals)

    def _totals(self, per_sample: bool) -> Tensor:
        slots = (self.spec.size or 1) + 1
        if self.values is None:
            return self._counts(per_sample)
        values = self._lined_up(self.values, per_sample)
        if self.spec.kind in _PAIRS:
            factors = None if self.factors is None else self._lined_up(self.factors, per_sample)
            totals = floats.products(values, factors, _PAIRS[self.spec.kind])
            if self.bins is not None:  # it marks elements that were set to zero, and must not be counted either
                totals[..., floats.COUNT] -= self._lined_up(self.bins, per_sample).sum(-1, True).to(totals.device)
            return totals
        cells = None if (bins := self.checked_bins()) is None else self._lined_up(bins, per_sample)
        return (maxima.max_keys if self.spec.kind == "max" else floats.accumulate)(values, cells, slots)

    def by_sample(self, elements: Tensor) -> Tensor:
        """One of the parts, with shape (samples, columns, n)."""
        return self._lined_up(elements, True)

    def _lined_up(self, elements: Array, per_sample: bool) -> Array:
        """Reshapes to ([samples,] columns, n), so that the elements of each total lie along the last axis."""
        columns = self.spec.columns
        if columns is None and not per_sample:
            return elements.reshape(1, -1)
        samples, rest = elements.shape[0], math.prod(elements.shape[1 if columns is None else 2 :])
        columns = 1 if columns is None else columns
        if per_sample:
            return elements.reshape(samples, columns, rest)
        return elements.swapaxes(0, 1).reshape(columns, samples * rest)

    def _counts(self, per_sample: bool) -> Tensor:
        columns, slots = shape = self.spec.shape
        if not per_sample and columns == 1:
            return histogram(self.elements, slots, shape)
        bins, samples = self.checked_bins(), len(self) if per_sample else 1
        starts = torch.arange(0, samples * columns * slots, slots, device=bins.device)
        starts = starts.view(samples, columns, *[1] * (bins.ndim - 2)) if bins.ndim > 1 else starts
        return histogram(
            tensor(native(bins) + native(starts)), starts.numel() * slots, (samples, *shape) if per_sample else shape
        )

    def checked_bins(self) -> Any:
        """The bins, if any, checked, since one out of range would be counted in another column's or sample's total."""
        if self.bins is not None:
            check_bins(self.bins, self.spec.size or 1)
        return self.bins

    def stored(self, name: str) -> Chunk:
        """Columns from which any subset of the samples can be totalled later.

        They hold either the elements or each sample's total, whichever is smaller.
        """
        if self.is_wide:
            totals, width = self.per_sample(), self.elements.shape[1:].numel()
            return {f"{name}.totals": totals.int() if self.values is None and width < 2**31 else totals}
        chunk: Chunk = {}
        if self.values is not None:
            chunk[f"{name}.values"] = self._copy_of_values()
        if self.factors is not None:
            chunk[f"{name}.factors"] = self.factors.clone(memory_format=torch.contiguous_format)
        if self.bins is not None:
            size = self.spec.size or 1
            narrow = torch.uint8 if size < 2**8 else torch.int16 if size < 2**15 else torch.int32
            chunk[f"{name}.bins"] = self.checked_bins().to(dtype=narrow if size < 2**31 else torch.int64, copy=True)
        return chunk


class Errors(Term):
    """A `Sum` of `differences.errors`, which are worked out only if something asks for them.

    Until then it reads the caller's tensors, so it must not outlive the update. Those must be on the host.
    """

    __slots__ = ("_errors", "_inputs")

    def __init__(self, spec: Spec, preds: Tensor, target: Tensor, squared: bool) -> None:
        self.spec, self._inputs = spec, (preds, target, squared)
        self.bins = self.factors = self.weights = None
        self._errors: Tensor | None = None

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        if self._errors is None:
            self._errors = differences.errors(*self._inputs)
        return self._errors

    def __len__(self) -> int:
        return self._inputs[0].shape[0]

    def suits_compiled(self) -> bool:
        return True

    def add_compiled(self, total: np.ndarray, repeats: np.ndarray | None = None) -> None:
        assert repeats is None  # `weighted_by` gives a plain term
        preds, target, squared = self._inputs
        compiled_sums.add_errors(total, self._as_rows(preds), self._as_rows(target), squared)

    def _copy_of_values(self) -> Tensor:
        return self.values.contiguous()  # nothing writes to them

    def stored(self, name: str) -> Chunk:
        return {f"{name}.values": values} if (values := self._copy_of_values()).ndim == 1 else super().stored(name)


class BinnedArrays(Term):
    """A `Sum` with bins, from two NumPy vectors that nothing else holds: float64 values, and uint8 bins in range.

    It spares a small batch the conversions, checks and copies, which would take longer than the adding.
    """

    __slots__ = ("_bins", "_values")

    def __init__(self, spec: Spec, values: np.ndarray, bins: np.ndarray) -> None:
        self.spec, self._values, self._bins = spec, values, bins
        self.factors = self.weights = None

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._values)

    @property
    def bins(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._bins)

    def __len__(self) -> int:
        return len(self._values)

    def suits_compiled(self) -> bool:
        return True

    def add_compiled(self, total: np.ndarray, repeats: np.ndarray | None = None) -> None:
        assert repeats is None  # `weighted_by` gives a plain term
        extension.functions.add_sums(total, self._values[None], self._bins[None], None)

    def stored(self, name: str) -> Chunk:
        return {f"{name}.values": self.values, f"{name}.bins": self.bins}


class _SampleTotals(Term):
    """A term whose `values` are the total of each sample."""

    __slots__ = ()

    @property
    def is_wide(self) -> bool:
        return True

    def _like(self, *parts: Any) -> Term:
        return _SampleTotals(self.spec, *parts)

    def _totals(self, per_sample: bool) -> Tensor:
        totals = self.elements
        if per_sample:
            return totals.to(torch.int64, copy=True)
        if self.spec.kind == "max":
            return totals.amax(0) if len(totals) else totals.new_full(self.spec.shape, maxima.EMPTY)
        return totals.sum(0) if self.spec.kind == "count" else floats.carry(totals.sum(0))


class Pending(NamedTuple):
    """A total, and a bounded number of small batches that have not been added to it yet.

    Totalling costs about as much for a few elements as for thousands. It is exact, so postponing it changes no result.
    """

    total: Any
    terms: tuple[Term, ...]
    size: int
    room: int

    def plus(self, other: "Total") -> "Total":
        total, terms, size, _ = other if isinstance(other, Pending) else (other, (), 0, 0)
        if self.total is not None:
            total = self.total if total is None else self.terms[0].spec.combine(self.total, total)
        both = Pending(total, self.terms + terms, self.size + size, self.room)
        return both if both.size < both.room and len(both.terms) < _PENDING_TERMS else settled(both)


Total = Tensor | dict[int, Tensor] | Pending


def by_place(total: Any) -> dict[int, Any]:
    """A plain or weighted total as a weighted one."""
    return total if isinstance(total, dict) else {0: total}


def extra_weight(weights: Tensor) -> "Total":
    """The total named `WEIGHT` for rows with these weights."""
    if 4 * len(weights) > _ROOM:  # too many to be set aside, and a sum is quicker than a count by bin
        sums = {0: 0} | {place: int(digit.sum()) for place, digit in digits(host(weights)).items()}
        sums[0] -= len(weights)
        return {place: torch.from_numpy(np.array([[whole, 0]])) for place, whole in sorted(sums.items())}
    ones = Term(EXTRA_WEIGHT, None, torch.zeros(len(weights), dtype=torch.uint8, device="cpu"), None, weights)
    return EXTRA_WEIGHT.combine(ones.deferred(), torch.from_numpy(np.array([[-len(weights), 0]])))


def settled(total: Total) -> Any:
    """A total with any pending batches added."""
    if not isinstance(total, Pending):
        return total
    spec, by_form = total.terms[0].spec, dict[Any, list[tuple[Any, ...]]]()
    for term in total.terms:
        form = tuple(None if part is None else (part.dtype, part.shape[1:], part.device) for part in term.parts)
        by_form.setdefault(form, []).append(term.parts)
    totals = [] if total.total is None else [total.total]
    for group in by_form.values():
        parts: list[Any] = [None if pieces[0] is None else torch.cat(pieces) for pieces in zip(*group, strict=True)]
        totals.append(Term(spec, *parts).total())
    return functools.reduce(spec.combine, totals)


@functools.lru_cache(maxsize=256)
def _room(spec: Spec) -> int:
    return max(_ROOM, math.prod(spec.shape))


def stored_term(name: str, spec: Spec, chunk: dict[str, Any]) -> Term:
    """The term of the samples in a chunk that `Term.stored` made, with their weights."""
    if (totals := chunk.get(f"{name}.totals")) is not None:
        return _SampleTotals(spec, totals, None, None, chunk.get(WEIGHT))
    values, bins, factors = (chunk.get(f"{name}.{key}") for key in ("values", "bins", "factors"))
    return Term(spec, values, bins, factors, chunk.get(WEIGHT))


def stored_total(name: str, spec: Spec, chunk: dict[str, Any]) -> Any:
    if name == WEIGHT:
        return settled(extra_weight(chunk[WEIGHT])) if WEIGHT in chunk else torch.from_numpy(spec.identity())
    return stored_term(name, spec, chunk).total()


def has_term(name: str, chunk: Chunk) -> bool:
    """Whether a chunk has the columns of `Term.stored`."""
    return any(f"{name}.{key}" in chunk for key in ("totals", "values", "bins"))
