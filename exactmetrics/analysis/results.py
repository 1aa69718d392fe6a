"""What `interval`, `compare` and `by_slice` return. Their numbers are tensors, like those of `compute`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._nested import leaves, map_leaves
from ..errors import InputError
from . import tables
from .forest import Line, forest
from .tables import label

_MACRO = "macro mean"


class _Interval:
    """What an `Estimate` and a `Comparison` have in common."""

    low: Tensor
    high: Tensor
    method: str
    samples: int
    clusters: int | None
    level: float
    replicates: int | None
    undefined: int
    name: str

    def to_dict(self) -> dict[str, Any]:
        """The fields as numbers, lists and strings, for `json.dumps`. NaN and infinity become None."""
        return {name: _plain(value) for name, value in vars(self).items()}

    def __eq__(self, other: object) -> bool:
        """Whether all fields are equal. NaN equals NaN."""
        return type(other) is type(self) and _spelt(vars(self)) == _spelt(vars(other))

    __hash__ = None  # type: ignore[assignment]

    def _lines(self, key: str = "") -> list[Line]:
        """One for each number of the value."""
        raise NotImplementedError

    def _numbers(self, key: str, *fields: Tensor) -> list[tuple[Any, ...]]:
        labels = [" ".join(filter(None, [key, label(place)])) for place in np.ndindex(*self.low.shape)]
        return list(zip(labels, *(field.flatten().tolist() for field in fields), strict=True))

    def _basis(self) -> str:
        clusters = "" if self.clusters is None else f" in {self.clusters:,} cluster{'s' * (self.clusters != 1)}"
        undefined = f", undefined in {self.undefined:,} of {self.replicates:,} replicates" if self.undefined else ""
        return f"{self.method}, {self.samples:,} sample{'s' * (self.samples != 1)}{clusters}{undefined}"

    def _interval_name(self) -> str:
        return f"{tables.percent(self.level)} interval"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate(_Interval):
    """A value with its confidence interval. A value of several numbers has an interval for each.

    Attributes:
        value: what `compute` gives.
        low: the lower bound.
        high: the upper bound.
        stderr: the standard error.
        method: `"bootstrap"`, `"basic"`, `"centered"`, `"delong"` or `"wilson"`.
        samples: how many samples, queries or problems counted.
        clusters: how many clusters those lie in; None without `cluster=`.
        level: as it was asked for.
        replicates: how many the bootstrap took; None for another method.
        undefined: in how many of those the value was undefined. They are left out.
        name: of the metric.
    """

    value: Tensor
    low: Tensor
    high: Tensor
    stderr: Tensor
    method: str
    samples: int
    clusters: int | None
    level: float
    replicates: int | None
    undefined: int
    name: str

    def _lines(self, key: str = "") -> list[Line]:
        lines = [Line(*each) for each in self._numbers(key, self.value, self.low, self.high)]
        return [line._replace(note="{} ({})".format(*tables.with_interval(*line[1:4]))) for line in lines]

    def __repr__(self) -> str:
        rows = [(line.label, *tables.with_interval(*line[1:4])) for line in self._lines()]
        if not self.value.ndim:
            return f"{rows[0][1]} ({self._interval_name()} {rows[0][2]}; {self._basis()})"
        return f"{tables.table(['', label(self.name), self._interval_name()], rows)}\n({self._basis()})"

    def plot(self, ax: Any = None) -> Any:
        """Draws the value with its interval. Returns the figure and the axes."""
        return forest(self._lines(), f"{label(self.name)}, with {self._interval_name()}", ax)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(_Interval):
    """The difference between two models on the same samples. The fields that are not listed are as in `Estimate`.

    Attributes:
        difference: candidate minus baseline. For a loss, a better candidate makes it negative.
        p_value: two-sided, for the hypothesis that there is no difference. Among several pairs or slices it has
            Holm's correction, which `unadjusted_p_value` and the bounds have not.
        baseline: the baseline's value.
        candidate: the candidate's value.
    """

    difference: Tensor
    low: Tensor
    high: Tensor
    stderr: Tensor
    p_value: Tensor
    method: str
    baseline: Tensor
    candidate: Tensor
    unadjusted_p_value: Tensor
    samples: int
    clusters: int | None
    level: float
    replicates: int | None
    undefined: int
    name: str

    def _lines(self, key: str = "") -> list[Line]:
        numbers = self._numbers(key, self.difference, self.low, self.high, self.p_value)
        return [Line(name, value, low, high, f"p = {tables.p_value(p)}") for name, value, low, high, p in numbers]

    def _rows(self, key: str = "") -> list[tuple[str, ...]]:
        numbers = self._numbers(key, self.difference, self.low, self.high, self.p_value)
        return [
            (name, *tables.with_interval(value, low, high, "+"), tables.p_value(p))
            for name, value, low, high, p in numbers
        ]

    def __repr__(self) -> str:
        rows = self._rows()
        if not self.difference.ndim:
            return f"{rows[0][1]} ({self._interval_name()} {rows[0][2]}; p = {rows[0][3]}; {self._basis()})"
        return f"{tables.table(['', 'difference', self._interval_name(), 'p'], rows)}\n({self._basis()})"

    def plot(self, ax: Any = None) -> Any:
        """Draws the difference with its interval. Returns the figure and the axes."""
        return forest(self._lines(), self._axis_name(), ax, reference=0)

    def _axis_name(self) -> str:
        return f"Difference in {label(self.name)}, with {self._interval_name()}"


class Comparisons(dict[Any, Comparison]):
    """A dict of the `Comparison`s of several models, whose p-values have Holm's correction. It prints as a table.

    Attributes:
        estimates: each model's own `Estimate`, by its name.
    """

    def __init__(
        self, comparisons: Mapping[Any, Comparison], pairs: Mapping[Any, Any], estimates: dict[Any, Estimate]
    ) -> None:
        super().__init__(comparisons)
        self._pairs, self.estimates = dict(pairs), estimates

    def _label(self, key: Any) -> str:
        return " - ".join(map(label, self._pairs[key][::-1]))

    def __repr__(self) -> str:
        first = next(iter(self.values()))
        lines = [line for name, estimate in self.estimates.items() for line in estimate._lines(label(name))]
        models = [(line.label, *tables.with_interval(*line[1:4])) for line in lines]
        pairs = [row for key, comparison in self.items() for row in comparison._rows(self._label(key))]
        return "\n".join(
            [
                tables.table(["model", label(first.name), first._interval_name()], models),
                "",
                tables.table(["", "difference", first._interval_name(), "p (Holm)"], pairs),
                f"({max(self.values(), key=lambda each: each.undefined)._basis()})",
            ]
        )

    def to_dict(self) -> dict[str, Any]:
        """The lists `"models"` and `"comparisons"`, for `json.dumps`."""
        return {
            "models": [{"model": _plain(name), **each.to_dict()} for name, each in self.estimates.items()],
            "comparisons": [{"models": _plain(self._pairs[key]), **each.to_dict()} for key, each in self.items()],
        }

    def plot(self, ax: Any = None, differences: bool = False) -> Any:
        """Draws each model's value with its interval, or else the `differences`. Returns the figure and the axes."""
        first = next(iter(self.values()))
        if differences:
            lines = [line for key, each in self.items() for line in each._lines(self._label(key))]
            return forest(lines, first._axis_name(), ax, reference=0)
        lines = [line for name, each in self.estimates.items() for line in each._lines(label(name))]
        return forest(lines, f"{label(first.name)}, with {first._interval_name()}", ax)


class SliceComparisons(dict[Any, Comparison]):
    """A dict from each slice's key to the `Comparison` of two models on it, with sorted keys. It prints as a table.

    The slices' p-values have Holm's correction for the number of slices.

    Attributes:
        names: those in `slices=` that the keys are of.
        macro: the `Comparison` of the models' plain means over the slices. It leaves out a slice on which either
            model's value is undefined. Its p-value is a single test, and has no correction.
    """

    def __init__(
        self, comparisons: Mapping[Any, Comparison], names: tuple[str, ...], macro: Comparison, undefined: list[Any]
    ) -> None:
        super().__init__(comparisons)
        self.names, self.macro, self._undefined = names, macro, undefined

    def _labelled(self) -> list[tuple[str, Comparison]]:
        return [*((label(key), each) for key, each in self.items()), (_MACRO, self.macro)]

    def __repr__(self) -> str:
        rows = [
            (name, tables.number(before), tables.number(after), *test, f"{each.samples:,}")
            for key, each in self._labelled()
            for (name, before, after), (_, *test) in zip(
                each._numbers(key, each.baseline, each.candidate), each._rows(), strict=True
            )
        ]
        header = [label(self.names), "baseline", "candidate", "difference", self.macro._interval_name(), "p", "samples"]
        notes = [label(self.macro.name), *_left_out(self._undefined), self.macro.method]
        return f"{tables.table(header, rows)}\n({'; '.join(notes)}; the slices' p-values have Holm's correction)"

    def to_dict(self) -> dict[str, Any]:
        """`"names"`, a list of `"slices"`, each with its `"key"`, and `"macro"`, for `json.dumps`."""
        slices = [{"key": _plain(key), **each.to_dict()} for key, each in self.items()]
        return {"names": list(self.names), "slices": slices, "macro": self.macro.to_dict()}

    def plot(self, ax: Any = None) -> Any:
        """Draws each slice's difference and the macro mean's, with intervals. Returns the figure and the axes."""
        lines = [
            line._replace(is_summary=each is self.macro) for key, each in self._labelled() for line in each._lines(key)
        ]
        return forest(lines, self.macro._axis_name(), ax, reference=0)


class Slices(dict[Any, Any]):
    """A dict from each slice's key to its value or `Estimate`, with sorted keys. It prints as a table.

    `macro` and `worst` leave out the slices on which the metric is undefined, whatever value its rule gives those. A
    NaN among the samples is not left out: it makes both NaN, as it does the whole dataset's value.

    Attributes:
        names: those in `slices=` that the keys are of.
        samples: by key, how many samples or queries a slice has.
    """

    def __init__(
        self,
        values: Mapping[Any, Any],
        names: tuple[str, ...],
        metric: str,
        samples: dict[Any, int],
        macro: Any,
        scores: dict[Any, float] | None,
        higher_is_better: bool | None,
        absent: Any = None,
    ) -> None:
        super().__init__(values)
        self._absent = absent
        self.names, self.samples = names, samples
        self._metric, self._macro, self._scores, self._higher_is_better = metric, macro, scores, higher_is_better

    def __missing__(self, key: Any) -> Any:
        """NaN if the evaluation was cut short on purpose, as a sanity check is, since that may not meet every key."""
        if self._absent is None:
            raise KeyError(key)
        return self._absent

    @property
    def macro(self) -> Any:
        """The plain mean of the slices' values, in which a small slice counts as much as a large one."""
        if self._macro is None:
            raise InputError(
                f"The slices of {self._metric} have no mean: there are none, or their values differ in shape."
            )
        return self._macro

    @property
    def worst(self) -> Any:
        """The value or `Estimate` of the worst slice. It was picked for being the worst, so it errs on the bad side."""
        key = self.worst_key
        return self.macro if key is None else self[key]  # if no slice is defined, the mean is NaN too

    @property
    def worst_key(self) -> Any:
        """The key of the worst slice; of several, the first; None if the metric is undefined on all."""
        if self._scores is None:
            raise InputError(
                f"The slices of {self._metric} have no worst: there are none, or a value is not one number."
            )
        if self._higher_is_better is None:
            raise InputError(
                f"{self._metric} does not say whether higher is better. Pass by_slice higher_is_better=True or False."
            )
        defined = {key: score for key, score in self._scores.items() if not math.isnan(score)}
        return (min if self._higher_is_better else max)(defined, key=defined.__getitem__, default=None)

    def _has_worst(self) -> bool:
        return self._scores is not None and self._higher_is_better is not None and self.worst_key is not None

    def _lines(self) -> list[tuple[Line, str]]:
        """Each with its number of samples."""
        entries = [(label(key), value, f"{self.samples[key]:,}", False) for key, value in self.items()]
        if self._macro is not None:
            entries.append((_MACRO, self._macro, "", True))
        return [
            (line._replace(is_summary=is_summary), samples)
            for key, value, samples, is_summary in entries
            for path, leaf in leaves(value)
            for line in _lines_of(leaf, " ".join([key, *map(label, path)]))
        ]

    def _first_estimate(self) -> Estimate | None:
        return next((leaf for _, leaf in leaves(list(self.values())[:1]) if isinstance(leaf, Estimate)), None)

    def __repr__(self) -> str:
        if self._macro is None:
            return super().__repr__()
        estimate = self._first_estimate()
        header = [label(self.names), label(self._metric), *([estimate._interval_name()] if estimate else []), "samples"]
        rows = [
            (line.label, *tables.with_interval(*line[1:4])[: 2 if estimate else 1], samples)
            for line, samples in self._lines()
        ]
        notes = [f"worst: {label(self.worst_key)}"] if self._has_worst() else []
        notes += _left_out([key for key, score in (self._scores or {}).items() if math.isnan(score)])
        notes += [estimate.method] if estimate else []
        return tables.table(header, rows) + (f"\n({'; '.join(notes)})" if notes else "")

    def to_dict(self) -> dict[str, Any]:
        """`"names"`, a list of `"slices"`, and `"macro"`, `"worst"` and `"worst_key"` or None, for `json.dumps`."""
        slices = [{"key": key, "samples": self.samples[key], "value": value} for key, value in self.items()]
        worst = (self.worst, self.worst_key) if self._has_worst() else (None, None)
        return _plain(
            {"names": self.names, "slices": slices, "macro": self._macro, "worst": worst[0], "worst_key": worst[1]}
        )

    def plot(self, ax: Any = None) -> Any:
        """Draws a forest plot: each slice's value, with its interval if it has one. Returns the figure and the axes."""
        self.macro  # noqa: B018  refuses curves
        lines = [line._replace(note=f"{line.note}, n = {n}" if n else line.note) for line, n in self._lines()]
        estimate, summaries = self._first_estimate(), [line.value for line in lines if line.is_summary]
        name = f"{label(self._metric)} by {label(self.names)}" + (
            f", with {estimate._interval_name()}" if estimate else ""
        )
        return forest(lines, name, ax, reference=summaries[0] if len(summaries) == 1 else None)


class Tables(dict[str, Any]):
    """The results of a collection's members, where those are tables. It prints each under its key."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{key}:\n{result!r}" for key, result in self.items())


def printable(results: dict[str, Any]) -> dict[str, Any]:
    """As `Tables` if any result is a table, which a plain dict would print out of line."""
    has_table = any(isinstance(each, (Comparisons, SliceComparisons, Slices)) for each in results.values())
    return Tables(results) if has_table else results


def _left_out(keys: list[Any]) -> list[str]:
    """The note under a table, if the macro mean leaves out any slices."""
    return [f"undefined, so left out: {', '.join(map(label, keys[:10]))}{' and more' * (len(keys) > 10)}"] * bool(keys)


def _lines_of(value: Any, key: str) -> list[Line]:
    if not isinstance(value, Tensor):
        return value._lines(key) if isinstance(value, Estimate) else []
    numbers = zip(np.ndindex(*value.shape), value.flatten().tolist(), strict=True)
    return [Line(f"{key} {label(place)}".rstrip(), number, note=tables.number(number)) for place, number in numbers]


def _plain(value: Any) -> Any:
    def leaf(item: Any) -> Any:
        if isinstance(item, (Tensor, Estimate)):
            return _plain(item.tolist()) if isinstance(item, Tensor) else item.to_dict()
        if isinstance(item, float):
            return item if math.isfinite(item) else None
        return item if item is None or isinstance(item, (str, int)) else str(item)

    return map_leaves(leaf, value)


def _spelt(fields: dict[str, Any]) -> str:
    return repr([value.tolist() if isinstance(value, Tensor) else value for value in fields.values()])
