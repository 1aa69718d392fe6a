"""Metrics that give each row of two matrices one score, such as a similarity or a divergence."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor
from typing_extensions import Unpack

from ...core import Data, RowKeywords, Sum
from ...core.options import flag, one_of
from ...core.terms import Term
from ...errors import InputError
from ...kernels.arrays import host
from ...kernels.row_sums import row_sums
from .base import Regression, in_float64

Reduction = Literal["mean", "sum", "none"] | None


class RowScore(Regression):
    """The mean or the sum of `_scores`, or all of them in id order."""

    plot_lower_bound = 0.0
    _strict = True

    def __init__(self, reduction: Reduction, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reduction = one_of(reduction, ("mean", "sum", "none", None), "reduction")

    def _scores(self, first: Tensor, second: Tensor) -> Tensor:
        """The score of each row, from float64 matrices that it must not write to. Add along rows with `row_sums`."""
        raise NotImplementedError

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Any]:
        if not len(preds):
            preds = target = preds.reshape(0, 1)
        if preds.ndim != 2 or not preds.shape[1]:
            raise InputError(
                f"{type(self).__name__} takes a vector for each sample, shape (N, D), got shape {tuple(preds.shape)}. "
                "For a single vector pass x[None], and for more axes x.flatten(0, -2)."
            )
        scores = self._scores(in_float64(preds), in_float64(target))
        return {"scores": scores if self.lists_samples() else Sum(scores)}

    def _restricted(self, contributions: Mapping[str, Any], mask: Tensor) -> Mapping[str, Any]:
        raise InputError(
            f"{type(self).__name__} scores whole rows, so it takes no mask. To leave rows out, give them a "
            "`sample_weight` of 0."
        )

    def finish(self, data: Data) -> Any:
        if self.lists_samples():
            return data.ordered("scores")["scores"]
        return data.mean("scores") if self.reduction == "mean" else data["scores"]

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        return host(terms["scores"].elements)

    def lists_samples(self) -> bool:
        return self.reduction in ("none", None)


class Divergence(RowScore):
    """A score of two distributions."""

    higher_is_better = False

    def __init__(self, log_prob: bool = False, reduction: Reduction = "mean", **kwargs: Any) -> None:
        super().__init__(reduction, **kwargs)
        self.log_prob = flag(log_prob, "log_prob")

    def update(self, p: Any, q: Any, *, mask: None = None, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch.

        Args:
            p: the true distribution of each sample, of shape (N, D).
            q: the distribution that approximates it, of the same shape.
            mask: refused, so that a collection cannot drop it silently.
        """
        super().update(p, q, mask=mask, **rows)

    def _probabilities(self, rows: Tensor) -> Tensor:
        """A new tensor. Rows of logarithms are taken as they are, and others are scaled to add up to 1."""
        return rows.exp() if self.log_prob else rows / row_sums(rows.clone())[:, None]
