"""The three kinds of result of a metric over all thresholds: an area, a curve, and an operating point."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities.plot import plot_curve

from ...core import Data
from ...core.checks import ValidateArgs
from ...core.compat.plotting import require_matplotlib
from ...core.hints import CURVE
from ...core.state.columns import moved
from ...errors import InputError
from . import score_checks
from .base import TaskWrapper, divide
from .options import Average, Task, ThresholdsArgument
from .ranked import Ranked
from .threshold_counts import ThresholdCounts

Points = tuple[np.ndarray, np.ndarray, np.ndarray]


class Area(Ranked):
    """One number for each class's curve, or their average."""

    higher_is_better = True
    skip_absent = False
    _returns_thresholds = False
    _area_name: ClassVar[str]

    def _summarised(
        self, data: Data, area: Callable[[ThresholdCounts], float], needs: tuple[str, ...], absent: float
    ) -> np.ndarray:
        """The areas, or their average.

        Args:
            data: as given to `finish`.
            area: the area of a class that has all that it `needs`.
            needs: "positives", and perhaps "negatives".
            absent: the value of any other class, unless `skip_absent` makes that NaN.
        """
        classes, single = self._class_counts(data), self.task == "binary" or self.average == "micro"
        absent = np.nan if self.skip_absent else absent
        defined = [all(getattr(counts, side) for side in needs) for counts in classes]
        areas = np.array([area(counts) if ok else absent for counts, ok in zip(classes, defined, strict=True)], float)
        if not all(defined) and not (self.skip_absent and any(defined)):
            outcome = "is NaN there and left out of averages" if np.isnan(absent) else "counts as 0"
            advice = ". Pass skip_absent=True to leave those out without this warning" * (not single and any(defined))
            for side in needs:
                self._warn_of_absent(data, classes, side, f"the {self._area_name} {outcome}{advice}")
        support, lacking = np.array([counts.positives for counts in classes]), ~np.array(defined)
        if single or self._per_class:
            areas[lacking] = data.undefined(absent)
            return areas[0] if single else areas
        counted = self._not_ignored() & (support > 0 if self.average == "weighted" else True)
        if np.isnan(data.undefined(0.0)) and not np.isnan(absent) and (lacking & counted).any():
            return np.array(np.nan)  # a 0 in a replicate's average would drag the interval down
        empty = data.undefined(0.0) if self.average == "weighted" and not self.skip_absent else np.nan
        return self._averaged(areas, support, empty=empty)


class Curve(Ranked):
    """A curve as two coordinates and the thresholds, for each class or averaged. A subclass gives `_curve`."""

    _counts_at = "every score"
    _axes: ClassVar[tuple[str, str]]  # the names of the two coordinates
    _descends: ClassVar[bool]  # whether the thresholds descend; if not, plots put the second coordinate along x

    def _curve(self, counts: ThresholdCounts) -> Points:
        raise NotImplementedError

    def _why_no_interval(self) -> str:
        return CURVE

    def _curves(self, data: Data, classes: list[ThresholdCounts]) -> Any:
        if (
            not data.is_batch
            and self._has_logit_thresholds(data)
            and any(map(score_checks.saturated_thresholds, classes))
        ):
            self._warn_of_saturated_thresholds(data)
        classes = [each._replace(thresholds=self._as_returned(data, each.thresholds)) for each in classes]
        if isinstance(self.thresholds, tuple):  # back in the order in which they were given
            given = np.argsort(np.argsort(self.thresholds))
            classes = [c._replace(thresholds=c.thresholds[given], tp=c.tp[given], fp=c.fp[given]) for c in classes]
        curves = [[np.ascontiguousarray(each) for each in self._curve(counts)] for counts in classes]
        if self.task == "binary" or self.average == "micro":
            return tuple(curves[0])
        if self.average == "macro":
            kept = list(itertools.compress(curves, self._not_ignored()))
            ascending = np.sort(np.concatenate([curve[2] for curve in kept]))
            return *mean_curve(kept), ascending[::-1].copy() if self._descends else ascending
        first, second, thresholds = map(list, zip(*curves, strict=True))
        return (
            (first, second, thresholds)
            if self.thresholds is None
            else (np.stack(first), np.stack(second), thresholds[0])
        )

    def undefined_value(self) -> Any:
        if self.thresholds is None:
            return tuple([[np.nan] * self._columns] * 3 if self._per_class else [np.nan] * 3)
        thresholds = np.full(self._grid_size, np.nan)
        points = len(thresholds) + (not self._descends)
        return *np.full((2, self._columns, points) if self._per_class else (2, points), np.nan), thresholds

    def plot(  # type: ignore[override]
        self, curve: Any = None, score: Tensor | bool | None = None, ax: Any = None, labels: Any = None
    ) -> Any:
        """Draws a curve, by default the last result, or one for each class. Returns the figure and the axes.

        Args:
            curve: a result of this metric.
            score: the areas to show in the legend; `True` for those under the lines drawn.
            ax: the axes to draw on.
            labels: the names of the classes or labels.
        """
        require_matplotlib()
        order = 1 if self._descends else -1
        x_name, y_name = self._axes[::order]
        x, y = moved((self._to_plot() if curve is None else curve)[:2], "cpu")[::order]
        single = isinstance(x, Tensor) and x.ndim < 2
        xs, ys = ([torch.atleast_1d(line) for line in ([lines] if single else lines)] for lines in (x, y))
        if score is True:
            areas = [(a.diff() * (b[1:] + b[:-1]) / 2).nansum().abs() for a, b in zip(xs, ys, strict=True)]
            score = torch.stack(areas)
        figure, ax = plot_curve(
            (xs[0], ys[0]) if single else (xs, ys),  # type: ignore[arg-type]
            score=None if score is None or score is False else torch.as_tensor(score),
            ax=ax,
            label_names=(x_name, y_name),
            legend_name=self.plot_legend_name if labels is None else None,
            name=type(self).__name__,
            labels=labels,
        )
        return figure or ax.get_figure(), ax


def mean_curve(curves: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The first coordinates of all curves, and the mean second coordinate, interpolated there as in TorchMetrics."""
    first = np.sort(np.concatenate([curve[0] for curve in curves]))
    total = np.zeros(len(first))
    for x, y, *_ in curves:
        slopes = np.append(divide(np.diff(y), np.diff(x)), 0.0)
        segment = (np.sort(x).searchsorted(first, "right") - 1).clip(0, max(len(x) - 2, 0))
        total += y[segment] + slopes[segment] * (first - x[segment])
    return first, total / len(curves)


class OperatingPoint(Ranked):
    """The best rate that a condition allows, and the threshold that gives it. A subclass gives `_best`."""

    # What the targets of a class must hold, with what follows otherwise. In a replicate, such a class has no rate.
    _needs: ClassVar[dict[str, str]] = {"positives": "the recall is 0"}

    def _best(self, counts: ThresholdCounts) -> int | None:
        """The position of the best threshold, or None if none meets the condition."""
        raise NotImplementedError

    def _rate(self, counts: ThresholdCounts, best: int | None) -> float:
        """The rate at the result of `_best`; by default the recall."""
        return 0.0 if best is None else counts.tp[best] / (counts.positives or 1)

    def _no_threshold(self) -> float:
        """What stands for the threshold if none meets the condition."""
        return np.nan

    def finish(self, data: Data) -> tuple[np.ndarray, np.ndarray]:
        classes = self._class_counts(data)
        for side, outcome in self._needs.items():
            self._warn_of_absent(data, classes, side, outcome)
        rates, thresholds, found = np.zeros(len(classes)), np.zeros(len(classes)), np.zeros(len(classes), bool)
        for number, counts in enumerate(classes):
            if (best := self._best(counts)) is not None:
                thresholds[number], found[number] = counts.thresholds[best], True
            rate = self._rate(counts, best)
            rates[number] = rate if all(getattr(counts, side) for side in self._needs) else data.undefined(rate)
        if self._has_logit_thresholds(data) and score_checks.saturated(thresholds).any():
            self._warn_of_saturated_thresholds(data)
        return rates, np.where(found, self._as_returned(data, thresholds), data.undefined(self._no_threshold()))

    def undefined_value(self) -> Any:
        return super().undefined_value(), super().undefined_value()

    def _to_plot(self) -> Any:
        return super()._to_plot()[0]


# The constructors that several of these metrics have.


class BinaryRanked(Ranked, task="binary"):
    normalization: Literal["sigmoid"] | None

    def __init__(
        self,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        normalization: Literal["sigmoid"] | None = "sigmoid",
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())

    def _check_together(self) -> None:
        if self.normalization is None:
            if self.from_logits:
                raise InputError("normalization=None takes the scores as they are, so from_logits cannot be True.")
            self.from_logits = False
        super()._check_together()


class MulticlassArea(Area, task="multiclass"):
    _averages = ("macro", "weighted", "none", None)

    def __init__(
        self,
        num_classes: int,
        average: Average = "macro",
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelArea(Area, task="multilabel"):
    def __init__(
        self,
        num_labels: int,
        average: Average = "macro",
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassRanked(Ranked, task="multiclass"):
    _averages = (None, "micro", "macro")

    def __init__(
        self,
        num_classes: int,
        thresholds: ThresholdsArgument = None,
        average: Literal["micro", "macro"] | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelRanked(Ranked, task="multilabel"):
    def __init__(
        self,
        num_labels: int,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class CurveTask(TaskWrapper):
    def __new__(
        cls,
        task: Task,
        thresholds: ThresholdsArgument = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
