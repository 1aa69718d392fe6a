"""The terms that `contribute` returns: what each sample of a batch adds to a metric's totals.

This file checks the arguments. `state/totalling.py` does the adding.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .state.totalling import Spec, Term

__all__ = ["Count", "Max", "Sum", "Term", "moments", "weighted"]

_WEIGHTED = Spec("weighted", None, 2)

# The limit on the elements in the sum, max and min states under `Exact(reduce=True)`. Each takes a kilobyte as a total.
MOST_REDUCED_ELEMENTS = 2**16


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
        spec = Spec("float" if _real(values).is_floating_point() else "int", _columns(values, per_column), size)
        super().__init__(spec, values.detach() if values.requires_grad else values, _bins(values, bins, size, where))


class Max(Term):
    """The largest of all elements, as a float64: NaN if one is NaN, minus infinity if none counts."""

    __slots__ = ()

    def __init__(self, values: Tensor, *, where: Tensor | None = None, per_column: bool = False) -> None:
        spec = Spec("max", _columns(_real(values), per_column), None)
        super().__init__(spec, values.detach() if values.requires_grad else values, _bins(values, None, None, where))


def weighted(values: Tensor, weights: Tensor | None) -> Term:
    """Two exact totals: the sum of values times weights (by default ones), and the sum of the weights."""
    return Term(_WEIGHTED, values, None, weights)


def moments(x: Tensor, y: Tensor) -> Term:
    """Five exact totals for each column of two (samples, columns) tensors: the sums of x, y, xx, xy and yy."""
    return Term(Spec("moments", x.shape[1], 5), x, None, y)


def _real(values: Any) -> Tensor:
    if not isinstance(values, Tensor) or values.is_complex():
        found = values.dtype if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(f"A term takes a tensor of real numbers, with one row per sample, got {found}.")
    return values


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
    if where.dtype != torch.bool:
        raise InputError(f"`where` must be a bool mask, got {where.dtype}.")
    if bins is None or size is None:
        return ~where.expand_as(elements)
    return torch.where(where, bins if size <= 127 and bins.dtype != torch.bool else bins.long(), size)
