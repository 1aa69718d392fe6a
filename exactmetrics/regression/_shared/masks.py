"""`mask=`: checking it, and leaving the masked elements out of what a metric contributes.

Masked elements are never removed from a batch. It keeps a row per sample, which tracking and `index=` need, and no
update waits for the device to count them.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.identity.hashing import digest
from ...core.inputs import as_tensor_and_mask, refuse
from ...core.terms import Term
from ...errors import InputError
from ...kernels.dispatch import send, where_float64_works

MASK = "mask"  # the column that is kept beside a metric's own columns, for masked updates only

_SKIPPED = -(2**61)  # a target that nobody has, and that float64 and int64 both hold


def as_mask(mask: Any, values: Tensor) -> Tensor:
    """A bool tensor with the shape and device of `values`."""
    mask, known = as_tensor_and_mask(mask, "mask")
    if known is not None:  # `depth > 0` is a masked array if `depth` is one
        mask = mask.masked_fill(~known, 0)
    if mask.dtype != torch.bool:
        fix = "Pass a comparison, such as target > 0."
        refuse((mask != 0) & (mask != 1), mask, "`mask` must hold bools, or 0 and 1", fix)
    if not values.numel():
        return torch.ones_like(values, dtype=torch.bool)
    return send(mask.bool(), values.device).reshape(_lined_up(mask.shape, values.shape)).expand(values.shape)


def _lined_up(mask: torch.Size, inputs: torch.Size) -> tuple[int, ...]:
    """The mask's shape with as many axes as the inputs have."""
    ones = (1,) * (len(inputs) - len(mask))
    if mask[:1] == inputs[:1] and [n for n in mask[1:] if n != 1] == [n for n in inputs[1:] if n != 1]:
        return inputs
    if len(mask) > len(inputs):
        readings = set()
    elif len(mask) <= 1:  # always one per sample, or a square batch would change its meaning
        readings = {(*mask, *ones)}
    else:  # the missing axes are the last, as for tokens; the first; or those after the samples, as for channels
        readings = {(*mask, *ones), (*ones, *mask), (mask[0], *ones, *mask[1:])}
    fitting = [shape for shape in readings if all(n in (1, size) for n, size in zip(shape, inputs, strict=True))]
    if len(fitting) != 1:
        raise InputError(
            f"`mask` has shape {tuple(mask)}, which {'fits in several ways' if fitting else 'does not fit'} the shape "
            f"{tuple(inputs)} of the inputs. Pass one entry per sample, or give it all {len(inputs)} axes, with size 1 "
            "where it is the same throughout, as in mask[None] or mask[:, None]."
        )
    return fitting[0]


def blanked(values: Tensor, mask: Tensor, keep_integers: bool) -> Tensor:
    """With NaN under the mask, so that a subclass that mixes elements gets NaN and not a wrong number."""
    if not values.is_floating_point():
        if keep_integers:
            return values.masked_fill(~mask, 0)
        values = where_float64_works(values).double()
    return torch.where(send(mask, values.device), values, math.nan)


def valid_targets(target: Tensor, mask: Tensor) -> Tensor:
    """A number per sample that stands for its valid targets when copies of the sample are compared.

    It has the digest that those targets would have alone, so copies may also be padded to different sizes.
    """
    wide = where_float64_works(target).double() if target.is_floating_point() else target.long()
    return digest(torch.where(send(mask, wide.device), wide, _SKIPPED), _SKIPPED) - 1


def restricted(contributions: Mapping[str, Any], mask: Tensor, metric: str) -> dict[str, Any]:
    """The contributions without the masked elements. Kept columns get the mask as one more column."""
    result: dict[str, Any] = {}
    for name, item in contributions.items():
        elements = item.elements if isinstance(item, Term) else item
        if not isinstance(elements, Tensor) or elements.numel() != mask.numel():
            raise InputError(
                f"{metric} cannot apply a mask, because its contribution {name!r} does not have one entry for each "
                "element of the inputs. Contribute each element's value, and leave the adding to Sum."
            )
        valid = send(mask, elements.device).reshape(elements.shape)
        result.update({name: _restricted_term(item, valid)} if isinstance(item, Term) else {name: item, MASK: valid})
    return result


def _restricted_term(term: Term, valid: Tensor) -> Term:
    left_out = ~valid
    values, factors = (None if part is None else part.masked_fill(left_out, 0) for part in (term.values, term.factors))
    bins = left_out if term.bins is None else term.bins.long().masked_fill(left_out, term.spec.size or 1)
    return Term(term.spec, values, bins, factors)


def regrouped(contribution: Any, samples: int) -> Any:
    """A contribution that has a row per element, with a row per sample again. The elements become the last axis."""

    def by_sample(part: Tensor) -> Tensor:
        return part.unflatten(0, (samples, -1)).movedim(1, -1)

    if isinstance(contribution, Term):
        parts: list[Any] = [None if part is None else by_sample(part) for part in contribution.parts]
        return Term(contribution.spec, *parts)
    return by_sample(contribution)
