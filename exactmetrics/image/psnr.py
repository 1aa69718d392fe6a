"""The peak signal-to-noise ratio."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._mirror import mirror
from ..core import Data, ExactMetric, RowKeywords, Sum
from ..core.options import one_of, positive_number
from ..errors import InputError, warn
from ..kernels import differences
from ..kernels.arrays import has_array
from ..kernels.dispatch import tuned, where_float64_works
from ..kernels.powers import divided
from ..kernels.row_sums import row_sums
from ._shared.inputs import as_images, checked_range, width


class PeakSignalNoiseRatio(ExactMetric):
    """10 log(data_range**2 / mean squared error). Equal images give infinity. Images may differ in size.

    Args:
        data_range: the distance from the least possible value to the greatest; or those two, to which the inputs are
            then clamped.
        base: of the logarithm.
        reduction: with `dim`, how the ratios are combined: their mean, their sum, or all of them in id order.
        dim: the axes over which one mean squared error is taken. By default there is one for the whole dataset; papers
            mostly report the mean of each image's ratio, `dim=(1, 2, 3)`. With axis 0, an update is one sample.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> PeakSignalNoiseRatio(data_range=1.0)([[0.5, 0.5]], [[0.6, 0.4]])
        tensor(20., dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0

    def __init__(
        self,
        data_range: float | tuple[float, float],
        base: float = 10.0,
        reduction: Literal["elementwise_mean", "sum", "none"] | None = "elementwise_mean",
        dim: int | tuple[int, ...] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data_range, self.base = checked_range(data_range), positive_number(base, "base")
        self.reduction = one_of(reduction, ("elementwise_mean", "sum", "none", None), "reduction")
        self.dim = tuple(dim) if isinstance(dim, Sequence) else dim
        if dim is None and reduction != "elementwise_mean":
            warn(f"Without `dim` there is only one ratio, so `reduction={reduction}` has no effect.", UserWarning)

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch of images or other signals, or a list of them in different sizes, and their references."""
        preds, target = as_images(preds, target)
        axes = [] if preds.shape == (0,) else self._axes(preds.ndim)  # an empty list has no axes to name
        if self.dim is not None and 0 in axes and len(preds):
            self._warn_if_several_samples(preds)
            preds, target, axes = preds[None], target[None], [axis + 1 for axis in axes]
        terms = self._terms(preds, target, [axis for axis in axes if axis])
        self.accumulate(terms, preds=preds, target=target, **rows)

    def _axes(self, ndim: int) -> list[int]:
        if self.dim is None or self.dim == ():
            return list(range(ndim))
        given = self.dim if isinstance(self.dim, tuple) else (self.dim,)
        if not all(-ndim <= axis < ndim for axis in given):
            raise InputError(f"`dim` is {self.dim}, but the inputs have only the axes 0 to {ndim - 1}.")
        return sorted({axis % ndim for axis in given})

    def _warn_if_several_samples(self, preds: Tensor) -> None:
        """A first axis that is not the batch's belongs to a single image, such as its channels."""
        tracked = self._tracked_samples()
        if len(preds) > 1 and (preds.ndim > 3 if tracked is None else tracked == len(preds)):
            warn(
                f"{self._known_as()}: dim={self.dim} takes one error over a whole batch, so the value depends on the "
                "batch size and the ranks. Leave axis 0 out of `dim`, or pass dim=None for the whole dataset."
            )

    def _terms(self, preds: Tensor, target: Tensor, axes: list[int]) -> dict[str, Any]:
        at_once = tuned(preds.device, host=2**18, accelerator=2**24)  # elements that are held in float64
        step = max(1, at_once // max(1, preds.shape[1:].numel()))
        pieces = zip(preds.split(step), target.split(step), strict=True)
        sums = torch.cat([_sums(self._squared_errors(*piece), axes) for piece in pieces])
        size = math.prod(preds.shape[axis] for axis in axes)
        if self.dim is None:
            return {"error": Sum(sums), "size": Sum(torch.full_like(sums, size))}
        ratios = self._ratio(divided(sums, size))
        return {"ratio": ratios if self.lists_samples() else Sum(ratios)}

    def _squared_errors(self, preds: Tensor, target: Tensor) -> Tensor:
        if has_array(preds) and has_array(target) and not isinstance(self.data_range, tuple):
            return differences.errors(preds, target, True)
        errors, target = where_float64_works(preds).to(torch.float64, copy=True), where_float64_works(target)
        if isinstance(self.data_range, tuple):
            errors, target = errors.clamp_(*self.data_range), target.double().clamp(*self.data_range)
        return errors.sub_(target.view(torch.uint8) if target.dtype == torch.bool else target).mul_(errors)

    def _ratio(self, error: Tensor) -> Tensor:
        return (2 * math.log(width(self.data_range)) - error.log()) * (10 / math.log(self.base))

    def finish(self, data: Data) -> Tensor:
        if self.dim is None:
            return self._ratio(data["error"] / data["size"])
        if self.lists_samples():
            ratios = data.ordered("ratio")["ratio"]
            return ratios.flatten() if isinstance(ratios, Tensor) else torch.cat(ratios)
        return data["ratio"] if self.reduction == "sum" else data.mean("ratio")

    def lists_samples(self) -> bool:
        return self.dim is not None and self.reduction in ("none", None)


def _sums(errors: Tensor, axes: list[int]) -> Tensor:
    """Over the axes, in a fixed order. The result has a row for each sample."""
    others = [axis for axis in range(errors.ndim) if axis not in axes]
    size, shape = math.prod(errors.shape[axis] for axis in axes), [errors.shape[axis] for axis in others]
    rows = errors.permute(*others, *axes).reshape(math.prod(shape), size)
    return (row_sums(rows).clone() if size else rows.sum(1)).reshape(shape[0], math.prod(shape[1:]))


mirror(globals())
