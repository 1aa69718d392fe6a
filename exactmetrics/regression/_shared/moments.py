"""Variances and covariances in rational arithmetic, so that a large mean costs no precision."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor

from ...core import Data
from ...core.terms import Term, moments
from ...errors import InputError
from .base import Regression, in_columns

ROW_SHAPE = "shape of a row"  # a fact


class Moments(NamedTuple):
    """For one output, the number or weight of the valid elements, and exact sums. One that is not finite is a float."""

    n: int | Fraction
    preds: Fraction
    target: Fraction
    preds_squared: Fraction
    products: Fraction
    target_squared: Fraction

    @property
    def defined(self) -> bool:
        """Whether there are elements, all of them finite."""
        return self.n > 0 and isinstance(self.preds, Fraction) and isinstance(self.target, Fraction)

    # Sums of products of deviations from the mean.

    @property
    def preds_variation(self) -> Fraction:
        return self.preds_squared - self.preds**2 / self.n

    @property
    def target_variation(self) -> Fraction:
        return self.target_squared - self.target**2 / self.n

    @property
    def joint_variation(self) -> Fraction:
        return self.products - self.preds * self.target / self.n

    @property
    def squared_error(self) -> Fraction | float:
        """The sum of (pred - target)**2. It is infinite if only predictions are, and NaN if otherwise undefined."""
        if self.defined:
            return self.preds_squared - 2 * self.products + self.target_squared
        return math.inf if self.preds_squared == math.inf and isinstance(self.target, Fraction) else math.nan

    def correlation(self) -> float | None:
        """Pearson's r; None if either side is constant."""
        if not self.defined:
            return math.nan
        if not (scale := self.preds_variation * self.target_variation):
            return None
        joint = self.joint_variation
        size = math.sqrt(joint**2 / scale)
        return -size if joint < 0 else size


def output_moments(data: Data) -> list[Moments]:
    """The `Moments` of each output, from the total "moments"."""
    counts = data.exact_count("moments")[:, 0].tolist()
    return [Moments(n, *sums) for n, sums in zip(counts, data.exact("moments"), strict=True)]


class MomentMetric(Regression):
    """Keeps the `Moments` of each output. All subclasses keep the same, so a collection updates them once."""

    _pools_maps = True

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Term]:
        shape = preds.shape[0], math.prod(preds.shape[1:])
        return {"moments": moments(preds.reshape(*shape), target.reshape(*shape))}

    def _facts(self, preds: Tensor) -> dict[str, Any]:
        shape = list(preds.shape[1:] or [1])
        earlier = self._state.facts.get(ROW_SHAPE, shape)
        if earlier != shape and len(preds) and max(len(earlier), len(shape)) > 1:  # maps, masked and unmasked
            raise InputError(
                f"The shape of a row was {earlier} in earlier rows, but is {shape} now. Without a mask each position "
                "in a row is an output of its own; with a mask all are one output. To score maps as one output, call "
                "reset() and pass a mask in every update: mask=True where all elements count."
            )
        return {ROW_SHAPE: shape}

    def update_key(self) -> tuple[Any, ...]:
        return ("moments",)


class ColumnMoments(MomentMetric):
    """For inputs that must have exactly `num_outputs` columns."""

    def _facts(self, preds: Tensor) -> dict[str, Any]:
        in_columns(preds, self.num_outputs)
        return super()._facts(preds)
