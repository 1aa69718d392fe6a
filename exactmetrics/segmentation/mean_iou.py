"""The mean intersection over union of segmentation masks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._mirror import mirror
from ..core import RowKeywords
from ..core.inputs import has_rows
from ..core.options import flag, one_of
from ..core.rows import given_row_keywords
from ..wrappers._shared.generated_states import Upgraded
from ._shared.base import AggregationLevel, OverlapMetric, Scores, divide
from ._shared.pixel_counts import Overlaps
from ._shared.shapes import InputFormat


class MeanIoU(OverlapMetric):
    """|P ∩ T| / (|P| + |T| - |P ∩ T|), where P and T are the pixels of a class in the prediction and in the target.

    A class that is in neither has no score, and is left out of the means. With `per_class`, a class that has no score
    at all is -1, as in TorchMetrics.

    Args:
        num_classes: with the background. Without it, the inputs' channels give the number.
        include_background: whether class 0 is scored.
        per_class: give a value for each class.
        input_format: as in `DiceScore`. Labels of shape (H, W) are one image.
        aggregation_level: "samplewise" scores each class in each image, and takes the mean of all those scores, as
            TorchMetrics does. "global" counts over the whole dataset and takes the mean of the classes: that is the
            mIoU of papers on ADE20K, Cityscapes and Pascal VOC.
        ignore_index: pixels with this target are left out. If it is a class, that class gets no score.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> miou = MeanIoU(3, input_format="index", aggregation_level="global", ignore_index=255)
        >>> miou([[[0, 0], [1, 1]]], [[[0, 255], [0, 1]]])
        tensor(0.5000, dtype=torch.float64)
    """

    _stock_states = ("score", "num_batches")

    def __init__(
        self,
        num_classes: int | None = None,
        include_background: bool = True,
        per_class: bool = False,
        input_format: InputFormat = "one-hot",
        *,
        aggregation_level: AggregationLevel = "samplewise",
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, include_background, input_format, ignore_index, **kwargs)
        self.per_class = flag(per_class, "per_class")
        self.aggregation_level = one_of(aggregation_level, ("samplewise", "global"), "aggregation_level")

    @property
    def _per_class(self) -> bool:
        return self.per_class

    def _scores(self, overlaps: Overlaps, counted: np.ndarray) -> Scores:
        scores = Scores.of(divide(overlaps.both, overlaps.predicted + overlaps.actual - overlaps.both))
        return scores if self.per_class else scores.over_classes()

    def _undefined_score(self) -> float:
        return -1.0 if self.per_class else math.nan

    def _as_batch(self, preds: Any, target: Any, rows: RowKeywords) -> tuple[Tensor, Tensor]:
        """As in TorchMetrics, labels with fewer than three axes are one image, unless their rows are known samples."""
        is_list = isinstance(target, (list, tuple)) and any(hasattr(each, "ndim") and each.ndim for each in target)
        preds, target = super()._as_batch(preds, target, rows)
        if self.input_format == "mixed" and {preds.ndim, target.ndim} == {2, 4}:
            return (preds[None], target) if preds.ndim == 2 else (preds, target[None])
        if self.input_format != "index" or preds.shape != target.shape or target.ndim > 2 or not target.numel():
            return preds, target
        said = given_row_keywords(self._waiting_rows, rows)
        if target.ndim == 2 and (is_list or len(target) in (self._tracked_samples(), *_lengths(said))):
            return preds, target
        return preds[None], target[None]

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        """Without `per_class`, each element of a stock state holds the sum over all classes."""
        scores = Scores(*(kept[name].cpu().numpy() for name in ("score", "num_batches")))
        scores = scores if self.per_class else Scores(*(each[:, 0] for each in scores))
        return scores.terms(), self._facts(kept.get("num_classes"))


def _lengths(keywords: Mapping[str, Any]) -> list[int]:
    """The numbers of samples that the row keywords speak of."""
    values = [value for each in keywords.values() for value in (each.values() if isinstance(each, Mapping) else [each])]
    return [len(value) for value in values if has_rows(value)]


mirror(globals())
