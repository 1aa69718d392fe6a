"""The base of the segmentation metrics, which are all functions of three counts for each class."""

import math
import numbers
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from ...core import Data, Job, RowKeywords, Sum
from ...core.compat.delivery import delivered
from ...core.inputs import as_tensor
from ...core.options import flag, one_of, whole_number
from ...core.units import kept_rows
from ...errors import InputError
from ...kernels.dispatch import send
from ...kernels.row_sums import row_sums
from ...wrappers._shared.formerly_generated import FormerlyGenerated
from . import pixel_counts, shapes
from .pixel_counts import Overlaps
from .shapes import InputFormat

AggregationLevel = Literal["samplewise", "global"]

CLASSES = "number of classes"  # a fact of the states of a metric that was built without `num_classes`
_HASHED_WHOLE = 2**18  # elements of an image; stored states hold the hashes, so this must not change


class Scores(NamedTuple):
    """For each image, or each image and class, a sum of scores and their number. Both are 0 where none is defined."""

    total: np.ndarray
    number: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Scores":
        """From single scores, with NaN for those that are undefined."""
        return cls(np.nan_to_num(values), (~np.isnan(values)).astype(np.float64))

    def over_classes(self) -> "Scores":
        return Scores(*map(class_sums, self))

    def mean(self, undefined: float = math.nan) -> np.ndarray:
        return divide(self.total, self.number, undefined)

    def terms(self) -> dict[str, Sum]:
        return _sums(self._asdict())


class OverlapMetric(FormerlyGenerated):
    """A subclass gives `_scores`, and says in `_per_class` whether they have an axis of classes.

    With aggregation_level="samplewise" the totals are the images' `Scores`. With "global" they are the images'
    `Overlaps`, and the dataset is scored as one image.
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    aggregation_level: AggregationLevel = "samplewise"

    def __init__(
        self,
        num_classes: int | None,
        include_background: bool,
        input_format: InputFormat,
        ignore_index: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.include_background = flag(include_background, "include_background")
        self.input_format = one_of(input_format, ("one-hot", "index", "mixed"), "input_format")
        if num_classes is None and input_format == "index":
            raise InputError("Labels do not tell how many classes there are: input_format='index' needs `num_classes`.")
        self.num_classes = num_classes
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral | None):
            raise InputError(f"`ignore_index` must be an integer or None, got {ignore_index!r}.")
        self.ignore_index = None if ignore_index is None else int(ignore_index)

    @property
    def num_classes(self) -> int | None:
        """As it was given, or else as the batches so far have shown."""
        return self._num_classes or self._state.facts.get(CLASSES)

    @num_classes.setter
    def num_classes(self, value: int | None) -> None:
        self._num_classes = None if value is None else shapes.checked_classes(whole_number(value, "num_classes"))

    def _described_arguments(self) -> dict[str, str]:
        """For `config`. The number of classes that the batches show is unknown to a rank without rows."""
        return {"num_classes": repr(self._num_classes)}

    # What a subclass supplies.

    @property
    def _per_class(self) -> bool:
        raise NotImplementedError

    def _scores(self, overlaps: Overlaps, counted: np.ndarray) -> Scores:
        """From the overlaps of the classes that are scored. `counted` is False for images that are ignored whole."""
        raise NotImplementedError

    def _undefined_score(self) -> float:
        return math.nan

    def _as_batch(self, preds: Any, target: Any, rows: RowKeywords) -> tuple[Tensor, Tensor]:
        return as_tensor(preds, "preds"), as_tensor(target, "target")

    # Accumulating.

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds predictions and targets in the metric's `input_format`: two batches, or two lists of images."""
        preds, target = self._as_batch(preds, target, rows)
        if _are_empty(preds, target):
            self.accumulate({}, target=target, **rows)
            return
        images = self._checked(preds, target)
        weighted_preds, weighted_target = self._blanked(rows, preds, target)
        overlaps, counted = self._count(images._replace(preds=weighted_preds, target=weighted_target))
        # These two only identify the samples. Hashing all their channels would cost several one-hot copies.
        if _has_large_channels(preds, images):
            preds = preds[:, 0]
        if _has_large_channels(target, images):
            preds, target = preds.flatten(1), send(torch.from_numpy(overlaps.actual), target.device)
        terms = self._terms(overlaps, counted)
        self.accumulate(terms, preds=preds, target=target, facts=self._facts(images.classes), **rows)

    def _checked(self, preds: Tensor, target: Tensor) -> shapes.Images:
        return shapes.checked(preds, target, self.input_format, self._num_classes)

    def _count(self, images: shapes.Images) -> tuple[Overlaps, np.ndarray]:
        """The arguments of `_scores`."""
        overlaps, counted = pixel_counts.count(images, self.ignore_index)
        scored = np.arange(images.classes) != self.ignore_index
        return Overlaps(*((each * scored)[:, self._first_class(images.classes) :] for each in overlaps)), counted

    def _first_class(self, classes: int) -> int:
        """A single class is no background."""
        return int(not self.include_background and classes > 1)

    def _terms(self, overlaps: Overlaps, counted: np.ndarray) -> dict[str, Sum]:
        if self.aggregation_level == "global":
            return _sums(overlaps._asdict())
        return self._scores(overlaps, counted).terms()

    def _facts(self, classes: int | None) -> dict[str, Any]:
        return {} if self._num_classes else {CLASSES: classes}

    # Computing.

    def finish(self, data: Data) -> np.ndarray:
        return self._total_scores(data).mean(data.undefined(self._undefined_score()))[0]

    def _total_scores(self, data: Data) -> Scores:
        if self.aggregation_level == "global":
            return self._as_one_image(Overlaps(*(data[name].numpy()[None] for name in Overlaps._fields)))
        return Scores(*(data[name].numpy()[None] for name in Scores._fields))

    def _stock_state(self, name: str, job: Job | None) -> Tensor:
        """TorchMetrics keeps the sum of the scores as `score`, and their number as `samples` or `num_batches`."""
        if job is None:
            total, number = np.zeros((2, len(self.undefined_value())))
        else:
            total, number = (each.reshape(-1) for each in self._total_scores(Data(job, kept_rows(job))))
        classes = self.num_classes or 1
        states = {
            "score": total,
            "samples": number.max(keepdims=True),
            "num_batches": np.resize(number, classes - self._first_class(classes)),  # even without `per_class`
        }
        return delivered(states[name], self.device, squeeze=False)

    def _as_one_image(self, overlaps: Overlaps) -> Scores:
        return self._scores(Overlaps(*(each.sum(0, keepdims=True) for each in overlaps)), np.ones(1, bool))

    def undefined_value(self) -> Any:
        classes = (self.num_classes if self._per_class else None) or 1
        return np.full(classes - self._first_class(classes), math.nan)

    def _value_alone(self, *inputs: Any) -> tuple[Any, dict[str, type[Warning]]]:
        """TorchMetrics' segmentation functions give each image's value, and not their mean."""
        preds, target = inputs
        preds, target = self._as_batch(preds, target, {})
        if _are_empty(preds, target):
            return None, {}
        overlaps, counted = self._count(self._checked(preds, target))
        scores = self._as_one_image(overlaps) if self.aggregation_level == "global" else self._scores(overlaps, counted)
        return scores.mean(self._undefined_score()), {}


def divide(numerator: np.ndarray, denominator: np.ndarray, undefined: float = math.nan) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, undefined), where=denominator != 0)


def class_sums(values: np.ndarray) -> np.ndarray:
    """The sum of each row in float64, with the same bits whatever the other rows are."""
    return row_sums(torch.from_numpy(values.astype(np.float64))).numpy()


def _sums(columns: dict[str, np.ndarray]) -> dict[str, Sum]:
    return {name: Sum(torch.from_numpy(each), per_column=each.ndim > 1) for name, each in columns.items()}


def _has_large_channels(values: Tensor, images: shapes.Images) -> bool:
    return values.ndim > len(images.shape) and values.shape[1:].numel() > _HASHED_WHOLE


def _are_empty(preds: Tensor, target: Tensor) -> bool:
    return preds.shape[:1] == target.shape[:1] == (0,)
