"""Metrics over all thresholds. They keep the same statistics, and finish from one `ThresholdCounts` for each class.

Without `thresholds` the rows keep "scores" and "target". With it, "as_probabilities" and "as_logits" count the
entries of each class by (thresholds reached, target); a last bin of the first takes scores outside [0, 1].
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities.plot import plot_curve

from ...core import Count, Data, Job, Units
from ...core.compat.plotting import require_matplotlib
from ...core.state.columns import moved
from ...errors import InputError
from ...kernels.arrays import tensor
from . import batches, logit_rules, score_checks, threshold_counts
from .base import ClassificationMetric, TaskWrapper, divide
from .kept_scores import ClassScores, LabelScores, Pooled
from .options import FEWER_THRESHOLDS, MAX_CLASS_THRESHOLDS, Average, Task, ThresholdsArgument
from .threshold_counts import ThresholdCounts

Points = tuple[np.ndarray, np.ndarray, np.ndarray]


class Ranked(ClassificationMetric):
    """Keeps the statistics. A subclass finishes from `_class_counts`."""

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    thresholds: logit_rules.Thresholds | None = None
    _counts_at: ClassVar[Literal["positives", "every score"]] = "positives"  # the thresholds, if no grid is given
    _returns_thresholds: ClassVar[bool] = True

    def _check_together(self) -> None:
        if self._columns * self._grid_size > MAX_CLASS_THRESHOLDS:
            raise InputError(
                f"{self._grid_size:,} thresholds for each of {self._columns:,} classes or labels are too many: the "
                f"limit is {MAX_CLASS_THRESHOLDS:,} in all. {FEWER_THRESHOLDS}"
            )
        given = self.thresholds if isinstance(self.thresholds, tuple) else (0,)
        if self.from_logits is not False and not 0 <= min(given) <= max(given) <= 1:
            raise InputError(
                f"`thresholds` are probabilities, but these run from {min(given)} to {max(given)}. To compare them "
                "with raw scores, pass from_logits=False."
            )

    @property
    def _grid_size(self) -> int:
        return len(self.thresholds) if isinstance(self.thresholds, tuple) else self.thresholds or 0

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), self.thresholds, None if self.thresholds is None else self.from_logits

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Any]:
        batch = self._read(preds, target)
        multiclass = self.task == "multiclass"
        scores = (batches.class_scores if multiclass else batches.scores)(batch, self.validate_args)
        target, where = tensor(batch.target), batch.where
        if self.thresholds is None:
            target = target.to(torch.int32 if multiclass else torch.int8)
            return {"scores": scores, "target": target if where is None else target.masked_fill(~where, -1)}
        if not multiclass:
            return self._binned(scores, target == 1, where, self.thresholds)
        classes = torch.arange(self.num_classes, device=target.device).view(-1, *[1] * (target.ndim - 1))
        where = None if where is None else where.unsqueeze(1)
        return self._binned(scores, target.unsqueeze(1) == classes, where, self.thresholds)

    def _binned(
        self, scores: Tensor, positive: Tensor, where: Tensor | None, thresholds: logit_rules.Thresholds
    ) -> dict[str, Count]:
        size = 2 * (1 + self._grid_size)
        bins = {}
        if self.from_logits is not True:
            bins["as_probabilities"] = logit_rules.levels(scores, thresholds, logits=False).mul_(2).add_(positive)
        if self.from_logits is None:
            bins["as_probabilities"].masked_fill_(logit_rules.outside(scores), size)
        if self.from_logits is not False:
            multiclass = self.task == "multiclass"
            levels = logit_rules.levels(
                logit_rules.softmax(scores) if multiclass else scores, thresholds, not multiclass
            )
            bins["as_logits"] = levels.to(positive.device).mul_(2).add_(positive)
        return {
            name: Count(each, size + 1, where=where, per_column=self.task != "binary") for name, each in bins.items()
        }

    def derive_key(self) -> tuple[Any, ...]:
        return self.average == "micro", self.from_logits

    def derive(self, job: Job) -> Units:
        """Sorts the scores once for all of `job.metrics`. Each term is a list with one `ThresholdCounts` per class."""
        if self.thresholds is not None:
            return super().derive(job)
        micro, multiclass = self.average == "micro", self.task == "multiclass"
        kept = (ClassScores if multiclass else LabelScores)(
            job.chunks(), 1 if micro and not multiclass else self._columns
        )
        facts = {}
        if multiclass or any(metric._returns_thresholds for metric in job.metrics):  # a sigmoid changes no count
            facts = self._logit_facts(lambda: np.sum(job.gather(kept.count_outside()), 0).tolist())
        if isinstance(kept, ClassScores) and facts["logits"]:
            kept.read_as_logits()
        scores = Pooled(kept) if micro and multiclass else kept
        wanted = {metric._counts_at for metric in job.metrics}
        if "every score" not in wanted:
            return Units({"positives": threshold_counts.at_positives(scores, job)}, facts=facts)
        terms = {"every score": threshold_counts.at_every_score(scores, job)}
        if "positives" in wanted:
            terms["positives"] = list(map(threshold_counts.narrowed_to_positives, terms["every score"]))
        return Units(terms, facts=facts)

    def _count_outside(self, job: Job, rows: Mapping[str, Any]) -> tuple[int, int]:
        if "as_probabilities" not in job:
            return 0, 0
        counts = job["as_probabilities"].numpy()
        return int(counts[..., -1].sum()), int(counts.sum())

    def _class_counts(self, data: Data) -> list[ThresholdCounts]:
        """The counts of each class, or of all together for a micro average. See `_as_returned` for the thresholds."""
        if self.thresholds is None:
            if self.task == "multiclass":  # the scores were ranked by their softmax if they passed for logits
                self._warn_of_stray_scores(data)
            return list(data.ordered(self._counts_at)[self._counts_at])
        logits = self._are_logits(data)
        counts = data["as_logits" if logits else "as_probabilities"].numpy()[..., :-1].reshape(self._columns, -1, 2)
        if self.average == "micro":
            counts = counts.sum(0, keepdims=True)
        grid, reached = np.sort(logit_rules.grid(self.thresholds)), counts[:, ::-1].cumsum(1)[:, ::-1]
        classes = [
            ThresholdCounts(grid, each[1:, 1], each[1:, 0], None, int(each[0, 1]), int(each[0, 0])) for each in reached
        ]
        if not (data.is_batch or data.partial):
            self._warn_if_off_grid(data, classes, logits)
        return classes

    def _warn_if_off_grid(self, data: Data, classes: list[ThresholdCounts], logits: bool) -> None:
        if logits and score_checks.saturated_on_grid(classes, softmax=self.task == "multiclass"):
            cause = f"were read as logits, and the {self._squashing} takes so many of them to nearly 0 or 1"
        elif self.from_logits is False and score_checks.beyond_grid(classes):
            cause = "lie at or beyond the ends of the thresholds, 0 and 1, so often"
        else:
            return
        data.warn(
            f"{type(self).__name__}: the scores {cause} that `thresholds` cannot tell them apart. Pass thresholds=None "
            "and from_logits=False to rank raw scores exactly, or from_logits=False with a list of thresholds on the "
            "scores' own scale. For real logits, pass only thresholds=None."
        )

    def _as_returned(self, data: Data, thresholds: np.ndarray) -> np.ndarray:
        """The thresholds of `_class_counts` as users get them: in a new array, and never as logits."""
        if self._has_logit_thresholds(data):
            return (ClassScores if self.task == "multiclass" else LabelScores).probabilities(thresholds)
        # Adding 0 turns -0 into 0: which of the two stands for both depends on the order of the rows.
        return np.add(thresholds, 0.0, dtype=np.float64) if self.thresholds is None else thresholds.copy()

    def _has_logit_thresholds(self, data: Data) -> bool:
        return self.thresholds is None and self._are_logits(data)

    def _warn_of_saturated_thresholds(self, data: Data) -> None:
        data.warn(
            f"{type(self).__name__}: the scores were read as logits, and are so large that the {self._squashing} turns "
            "the returned thresholds into 0 or 1. Pass from_logits=False to get thresholds on the scores' own scale."
        )

    @property
    def _squashing(self) -> str:
        return "softmax" if self.task == "multiclass" else "sigmoid"

    def _warn_of_absent(self, data: Data, classes: list[ThresholdCounts], side: str, outcome: str) -> None:
        """Warns of the classes that have no `side`, "positives" or "negatives"."""
        ignored = self.ignore_index if self.task == "multiclass" and self.average != "micro" else None
        lacking = [number for number, counts in enumerate(classes) if not getattr(counts, side) and number != ignored]
        if lacking and not data.partial:  # a few batches are expected to lack some
            kind = "classes" if self.task == "multiclass" else "labels"
            which = f" for {len(lacking)} of {len(classes)} {kind}, such as {lacking[0]}" * (len(classes) > 1)
            data.warn(f"{type(self).__name__}: the targets hold no {side}{which}, so {outcome}.")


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
        if single:
            return areas[0]
        empty = 0.0 if self.average == "weighted" and not self.skip_absent else np.nan
        return self._averaged(areas, np.array([counts.positives for counts in classes]), empty=empty)


class Curve(Ranked):
    """Two coordinates and the thresholds, for each class or averaged. A subclass gives `_curve`."""

    _counts_at = "every score"
    _axes: ClassVar[tuple[str, str]]  # the names of the two coordinates
    _descends: ClassVar[bool]  # whether the thresholds do; else the second coordinate is the one to plot along x

    def _curve(self, counts: ThresholdCounts) -> Points:
        raise NotImplementedError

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
            return self._mean_curve(list(itertools.compress(curves, self._not_ignored())))
        first, second, thresholds = map(list, zip(*curves, strict=True))
        return (
            (first, second, thresholds)
            if self.thresholds is None
            else (np.stack(first), np.stack(second), thresholds[0])
        )

    def _mean_curve(self, curves: list[list[np.ndarray]]) -> Points:
        """The mean of the second coordinates, interpolated at every class's first, by TorchMetrics' rule."""
        first, thresholds = (np.sort(np.concatenate([curve[part] for curve in curves])) for part in (0, 2))
        total = np.zeros(len(first))
        for x, y, _ in curves:
            slopes = np.append(divide(np.diff(y), np.diff(x)), 0.0)
            segment = (np.sort(x).searchsorted(first, "right") - 1).clip(0, max(len(x) - 2, 0))
            total += y[segment] + slopes[segment] * (first - x[segment])
        return first, total / len(curves), thresholds[::-1].copy() if self._descends else thresholds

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


class OperatingPoint(Ranked):
    """The best recall that a condition allows, and the threshold that gives it. A subclass gives `_best`."""

    def _best(self, counts: ThresholdCounts) -> int | None:
        """The position of the best threshold, or None if none meets the condition."""
        raise NotImplementedError

    def _no_threshold(self) -> float:
        """What stands for the threshold if none meets the condition."""
        return np.nan

    def finish(self, data: Data) -> tuple[np.ndarray, np.ndarray]:
        classes = self._class_counts(data)
        recalls, thresholds, found = np.zeros(len(classes)), np.zeros(len(classes)), np.zeros(len(classes), bool)
        for number, counts in enumerate(classes):
            if (best := self._best(counts)) is not None:
                recalls[number] = counts.tp[best] / max(counts.positives, 1)
                thresholds[number], found[number] = counts.thresholds[best], True
        if self._has_logit_thresholds(data) and score_checks.saturated(thresholds).any():
            self._warn_of_saturated_thresholds(data)
        return recalls, np.where(found, self._as_returned(data, thresholds), self._no_threshold())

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
        validate_args: bool = True,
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
        validate_args: bool = True,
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
        validate_args: bool = True,
        *,
        from_logits: bool | None = None,
        skip_absent: bool = False,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassCurve(Curve, task="multiclass"):
    _averages = (None, "micro", "macro")

    def __init__(
        self,
        num_classes: int,
        thresholds: ThresholdsArgument = None,
        average: Literal["micro", "macro"] | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelCurve(Curve, task="multilabel"):
    def __init__(
        self,
        num_labels: int,
        thresholds: ThresholdsArgument = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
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
        validate_args: bool = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())
