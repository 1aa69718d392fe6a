"""The generalized Dice score of segmentation masks."""

import math
import numbers
from typing import Any, Literal

import numpy as np

from .._mirror import mirror
from ..core.options import flag, one_of
from ..errors import InputError
from ..wrappers._shared.generated_states import Upgraded
from ._shared.base import OverlapMetric, Scores, class_sums, divide
from ._shared.pixel_counts import Overlaps
from ._shared.shapes import InputFormat


class GeneralizedDiceScore(OverlapMetric):
    """The mean over the images of 2 Σ w |P ∩ T| / Σ w (|P| + |T|), with a weight w for each class.

    P and T are the pixels of a class in the prediction and in the target. The weights come from the image's own target,
    and never from the rest of its batch.

    Args:
        num_classes: with the background.
        include_background: whether class 0 is scored.
        per_class: give the mean Dice score of each class. The weights then play no part.
        weight_type: "square" is 1 / |T|², "simple" is 1 / |T|, and "linear" is 1.
        input_format: as in `DiceScore`.
        absent_weight: the weight of a class that the image's target lacks, in place of 1 / 0. With "zero",
            predicting such a class adds nothing to the denominator, as in TorchMetrics with batches of one image.
            "max" is the largest of the image's other weights, as in MONAI.
        zero_division: the score of an image, or with `per_class` of a class in an image, that has no pixel in either
            the prediction or the target. 0 is TorchMetrics' rule, 1 is MONAI's, and NaN leaves it out of the mean.
        ignore_index: pixels with this target are left out. If it is a class, that class gets no score.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> dice = GeneralizedDiceScore(3, weight_type="simple", input_format="index", absent_weight="max")
        >>> dice([[0, 0, 2, 1]], [[0, 0, 0, 1]])
        tensor(0.7143, dtype=torch.float64)
    """

    _stock_states = ("score", "samples")

    def __init__(
        self,
        num_classes: int,
        include_background: bool = True,
        per_class: bool = False,
        weight_type: Literal["square", "simple", "linear"] = "square",
        input_format: InputFormat = "one-hot",
        *,
        absent_weight: Literal["zero", "max"] = "zero",
        zero_division: float = 0.0,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, include_background, input_format, ignore_index, **kwargs)
        self.per_class = flag(per_class, "per_class")
        self.weight_type = one_of(weight_type, ("square", "simple", "linear"), "weight_type")
        self.absent_weight = one_of(absent_weight, ("zero", "max"), "absent_weight")
        if not isinstance(zero_division, numbers.Real) or not (zero_division in (0, 1) or math.isnan(zero_division)):
            raise InputError(f"`zero_division` must be 0, 1 or NaN, got {zero_division!r}.")
        self.zero_division: float = float(zero_division)

    @property
    def _per_class(self) -> bool:
        return self.per_class

    def _scores(self, overlaps: Overlaps, counted: np.ndarray) -> Scores:
        both, sizes = 2 * overlaps.both, overlaps.predicted + overlaps.actual
        if self.per_class:
            scores = divide(both, sizes, self.zero_division)
            classes = np.arange(sizes.shape[1]) + self._first_class(self.num_classes or sizes.shape[1])
            scores[:, classes == self.ignore_index] = np.nan
        else:
            weights = self._weights(overlaps.actual.astype(np.float64))
            scores = divide(class_sums(weights * both), class_sums(weights * sizes), 0.0)
            scores[~sizes.any(1)] = self.zero_division
        scores[~counted] = np.nan
        return Scores.of(scores)

    def _weights(self, actual: np.ndarray) -> np.ndarray:
        ones = np.ones_like(actual)
        if self.weight_type == "linear":
            return ones
        weights = divide(ones, actual if self.weight_type == "simple" else actual * actual, 0.0)
        return np.where(actual > 0, weights, weights.max(1, keepdims=True)) if self.absent_weight == "max" else weights

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        if "score" in kept:
            total, number = kept["score"].cpu().numpy(), kept["samples"].cpu().numpy()
            scores = Scores(total, number.repeat(total.shape[1], 1))
            return (scores if self.per_class else scores.over_classes()).terms(), {}
        images = zip(kept["preds"], kept["target"], strict=True)  # they may differ in size
        overlaps, counted = zip(*(self._count(self._checked(p[None], t[None])) for p, t in images), strict=True)
        return self._terms(Overlaps(*map(np.concatenate, zip(*overlaps, strict=True))), np.concatenate(counted)), {}


mirror(globals())
