"""Variances and covariances in rational arithmetic, so that a large mean cancels without a trace."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor

from ...core import Data
from ...core.terms import Term, moments
from .base import Regression


class Moments(NamedTuple):
    """The number of samples and, for one output, the exact sums over them. A sum that is not finite is a float."""

    n: int
    preds: Fraction
    target: Fraction
    preds_squared: Fraction
    products: Fraction
    target_squared: Fraction

    @property
    def finite(self) -> bool:
        return isinstance(self.preds, Fraction) and isinstance(self.target, Fraction)

    # Sums of products of deviations from the mean.

    @property
    def preds_spread(self) -> Fraction:
        return self.preds_squared - self.preds**2 / self.n

    @property
    def target_spread(self) -> Fraction:
        return self.target_squared - self.target**2 / self.n

    @property
    def joint_spread(self) -> Fraction:
        return self.products - self.preds * self.target / self.n

    def correlation(self) -> float | None:
        """Pearson's r; None if either side is constant."""
        if not self.finite:
            return math.nan
        if not (scale := self.preds_spread * self.target_spread):
            return None
        joint = self.joint_spread
        size = math.sqrt(joint**2 / scale)
        return -size if joint < 0 else size


class MomentMetric(Regression):
    """Keeps the `Moments` of each output. All subclasses keep the same, so a collection updates them once."""

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Term]:
        shape = len(preds), preds.shape[1:].numel()
        return {"moments": moments(preds.reshape(shape), target.reshape(shape))}

    def _facts(self, preds: Tensor) -> dict[str, Any]:
        return {"shape of a row": list(preds.shape[1:] or [1])}

    def update_key(self) -> tuple[Any, ...]:
        return ("moments",)

    @staticmethod
    def _moments(data: Data) -> list[Moments]:
        return [Moments(data.samples, *sums) for sums in data.exact("moments")]
