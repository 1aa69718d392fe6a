"""What each row adds to a total, as a sparse matrix of integers.

A total is the sum of the matrix's rows. With each row multiplied by a whole number, it is the total of physically
repeated rows. Weights and the bootstrap both rest on that.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import floats, weights
from ...kernels.dispatch import kernel, send, tuned, where_float64_works
from ...kernels.histograms import add_by_bin

if TYPE_CHECKING:
    from .totalling import Term

_ROWS = 2**14  # the digits of so many weights stay in the cache


class Entries(NamedTuple):
    """Row i adds `amounts[i, j]` to the cell `cells[i, j]` of the flattened total. Both are int64 matrices.

    An amount for a limb has at most 33 bits, or with weights 53.
    """

    rows: slice  # which of the term's rows these are
    place: int  # of the weights' digits; 0 without weights
    cells: Tensor
    amounts: Tensor


def entries(term: "Term") -> Iterator[Entries]:
    """The entries of a term of any kind but "max", a block of rows and a place at a time."""
    width = min(term.elements.shape[1:].numel(), math.prod(term.spec.shape))
    step = max(1, tuned(term.elements.device, host=2**14, accelerator=2**19) // max(width, 1))
    for start in range(0, len(term), step):
        rows = slice(start, start + step)
        block = term.take(rows)
        cells, amounts = _of_totals(block) if block.is_wide else _of_elements(block)
        if block.weights is None:
            yield Entries(rows, 0, cells, amounts)
            continue
        for place, digit in weights.digits(block.weights.cpu().numpy()).items():
            yield Entries(rows, place, cells, amounts * send(torch.from_numpy(digit), amounts.device)[:, None])


def _weighted_total_compiled(term: "Term") -> dict[int, Tensor]:
    if term.weights is None or not term.suits_compiled() or term.is_wide:
        return NotImplemented
    totals = defaultdict(term.spec.identity, {0: term.spec.identity()})
    for start in range(0, len(term), _ROWS):
        block: Any = term.take(slice(start, start + _ROWS))
        for place, digit in weights.digits(block.weights.cpu().numpy()).items():
            block.add_compiled(totals[place], digit)
    return {place: torch.from_numpy(total) for place, total in totals.items()}


@kernel(compiled=_weighted_total_compiled)
def weighted_total(term: "Term") -> dict[int, Tensor]:
    """The total of a term with weights, by place. Place 0 is always there."""
    shape = term.spec.shape
    totals: dict[int, Tensor] = {}
    for _, place, cells, amounts in entries(term):
        if place not in totals:
            totals[place] = amounts.new_zeros(shape)
        if term.spec.kind == "count":
            add_by_bin(totals[place].view(1, -1), cells.reshape(-1), amounts.reshape(-1))
        else:
            floats.add_large_entries(totals[place], cells.reshape(-1), amounts.reshape(-1))
    return {0: torch.zeros(shape, dtype=torch.int64, device=term.elements.device), **totals}


def _of_totals(term: "Term") -> tuple[Tensor, Tensor]:
    totals = term.per_sample().flatten(1)
    return torch.arange(totals.shape[1], device=totals.device).expand_as(totals), totals


def _of_elements(term: "Term") -> tuple[Tensor, Tensor]:
    """An element makes one entry in a count, and a few in a sum: some limbs and a counter."""
    kind, shape = term.spec.kind, term.spec.shape
    values, bins, factors = (
        None if part is None else term.by_sample(part) for part in (term.values, term.checked_bins(), term.factors)
    )
    if values is None:
        assert bins is not None
        cells = bins + torch.arange(shape[0], device=bins.device)[:, None] * shape[1]
        return cells.flatten(1), cells.new_ones(()).expand(len(cells), cells.shape[1:].numel())
    values = where_float64_works(values)
    starts = torch.arange(shape[0], device=values.device)[:, None] * (shape[1] * shape[2])
    if kind in ("float", "int"):
        starts = starts if bins is None else starts + bins.to(values.device, torch.int64) * shape[2]
        found = list(floats.value_entries(values, shape[2]))
    else:
        factors = torch.ones_like(values) if factors is None else factors.to(values.device)
        found = list(floats.product_entries(values, factors, term.spec.pairs))
        if bins is not None:  # it marks the elements that are left out
            found = [(cells, amounts * ~bins.to(values.device, torch.bool)) for cells, amounts in found]
    cells, amounts = (torch.stack(side, -1) for side in zip(*found, strict=True))
    return (cells + starts[..., None]).flatten(1), amounts.flatten(1)
