"""The Dice score of segmentation masks."""

from typing import Any, Literal

import numpy as np
import torch

from .._mirror import mirror
from ..core.options import one_of
from ..wrappers._shared.generated_states import Upgraded
from ._shared.base import AggregationLevel, OverlapMetric, Scores, class_sums, divide
from ._shared.pixel_counts import Overlaps
from ._shared.shapes import InputFormat


class DiceScore(OverlapMetric):
    """2 |P ∩ T| / (|P| + |T|), where P and T are the pixels of a class in the prediction and in the target.

    A class that is in neither has no score, and an image without any class has none: both are left out of the means.
    A class that has no score in any image is NaN.

    Args:
        num_classes: with the background.
        include_background: whether class 0 is scored.
        average: "macro" is the mean of the classes' scores, and "weighted" weighs them by their pixels in the target.
            "micro" adds up the counts of all classes first. "none" or None gives a value for each class.
        aggregation_level: "samplewise" scores each image and takes the mean. "global" counts over the whole dataset.
        input_format: "index" for labels of shape (N, ...); "one-hot" for integer or bool masks, or float scores, of
            shape (N, C, ...); "mixed" for one of each.
        ignore_index: pixels with this target are left out. If it is a class, that class gets no score.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> DiceScore(3, average="none", input_format="index")([[0, 0, 1, 1]], [[0, 1, 1, 1]])
        tensor([0.6667, 0.8000,    nan], dtype=torch.float64)
    """

    def __init__(
        self,
        num_classes: int,
        include_background: bool = True,
        average: Literal["micro", "macro", "weighted", "none"] | None = "macro",
        aggregation_level: AggregationLevel = "samplewise",
        input_format: InputFormat = "one-hot",
        *,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, include_background, input_format, ignore_index, **kwargs)
        self.average = one_of(average, ("micro", "macro", "weighted", "none", None), "average")
        self.aggregation_level = one_of(aggregation_level, ("samplewise", "global"), "aggregation_level")

    @property
    def _per_class(self) -> bool:
        return self.average in ("none", None)

    def _scores(self, overlaps: Overlaps, counted: np.ndarray) -> Scores:
        predicted, actual, both = map(class_sums, overlaps) if self.average == "micro" else overlaps
        scores = Scores.of(divide(2 * both, predicted + actual))
        if self.average == "macro":
            return Scores.of(scores.over_classes().mean())
        if self.average == "weighted":  # an image with only false positives scores 0
            mean = divide(class_sums(scores.total * actual), class_sums(actual), 0.0)
            return Scores.of(np.where(scores.number.any(1), mean, np.nan))
        return scores

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        twice_both, sizes, actual = (
            torch.cat([each for row in kept[name] for each in row]).long().numpy()
            for name in ("numerator", "denominator", "support")
        )
        return self._terms(Overlaps(sizes - actual, actual, twice_both // 2), np.ones(len(actual), bool)), {}


mirror(globals())
