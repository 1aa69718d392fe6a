"""`by_slice`: a metric's value on each group of its samples."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.compat.eager import without_compile_or_autocast
from ..core.options import one_of, suggestion
from ..core.state.columns import SLICE
from ..errors import InputError
from . import labels
from .bootstrap import check_resamplable
from .closed_forms import Bounds, mean_of, outcomes_of
from .population import Population
from .results import Slices
from .run import Method, Run
from .spread import Basis, Spread, Summary, counted, spread_of
from .subjects import Subject, evaluated, for_each, population_or_none, subjects
from .values import UNDEFINED_ERRORS, Layout

MOST_SLICES = 100_000
_SHOWN = 3  # slices that a warning names


@without_compile_or_autocast
def by_slice(
    metric: Any,
    *names: str | Sequence[str],
    interval: bool = False,
    level: float = 0.95,
    method: Method = "auto",
    replicates: int = 1000,
    seed: int = 0,
    higher_is_better: bool | None = None,
    max_memory: int | str | None = None,
    progress: bool = True,
) -> Any:
    """The metric's value on the samples of each key, as `Slices`: a dict with sorted keys. Collective.

    A collection, or a metric that returns a dict, gives a dict of them. A retrieval slice selects queries, and keeps
    the whole gallery.

    Args:
        metric: an exact metric or a collection, whose updates had `slices=`.
        *names: names in `slices=`. Several cross, and give tuples as keys. If there is only one, it may be left out.
        interval: give an `Estimate` for each slice.
        level: as for `interval`.
        method: as for `interval`.
        replicates: as for `interval`.
        seed: as for `interval`.
        higher_is_better: which slice is the worst, for a metric that does not say, such as `MeanMetric`.
        max_memory: as for `interval`.
        progress: as for `interval`.

    Examples:
        >>> import exactmetrics as em
        >>> accuracy = em.BinaryAccuracy()
        >>> accuracy.update([1, 1, 0, 1], [1, 1, 1, 1], slices={"site": ["a", "a", "b", "b"]})
        >>> sites = em.by_slice(accuracy, "site")
        >>> sites["b"], sites.macro, sites.worst_key
        (tensor(0.5000, dtype=torch.float64), tensor(0.7500, dtype=torch.float64), 'b')
    """
    given: list[Any] = [each for name in names for each in (name if isinstance(name, (list, tuple)) else [name])]
    if not all(isinstance(name, str) for name in given):
        raise InputError(
            f"by_slice() takes names from slices=, such as 'site', got {given!r}. Pass options by keyword."
        )
    one_of(interval, (False, True), "interval")
    one_of(higher_is_better, (None, False, True), "higher_is_better")
    run = Run("by_slice", level, method, replicates, seed, max_memory, progress, details=[*given, interval])

    def analyse(subject: Subject) -> Any:
        higher = subject.metric.higher_is_better if higher_is_better is None else higher_is_better
        with evaluated(run, subject) as (evaluation,):
            whole = subject.metric._value_of(evaluation.data)
            population = population_or_none(subject, evaluation, run)
            chosen = given if population is None else checked_names(population, given)
            found, macro = ({}, None) if population is None else _sliced(population, chosen, whole, interval, run)
        partial = population is not None and population.job.partial
        return _as_slices(subject, chosen, whole, found, macro, higher, partial, run)

    return for_each(subjects(metric, "by_slice"), analyse)


class _Slice(NamedTuple):
    value: Any
    row: np.ndarray | None  # NaN where the value is undefined; None if it has another shape than the whole dataset's
    samples: int
    summary: Summary | None


def checked_names(population: Population, given: list[str]) -> list[str]:
    known = population.slice_names()
    if not given and len(known) == 1:
        return known
    unknown = [name for name in given if name not in known]
    if unknown or not given:
        asked = f"has no slices named {unknown[0]!r}" if unknown else "needs the name of the slices to take"
        fix = f"Its updates had {known}." if known else 'Pass them to update, as in slices={"site": sites}.'
        raise InputError(
            f"{population.metric._known_as()} {asked}. {fix}{suggestion(unknown[0], known) if unknown else ''}"
        )
    return given


def slice_rows(population: Population, names: list[str]) -> tuple[list[Any], Iterator[np.ndarray]]:
    """Collective. The keys that occur on any rank, sorted, and for each the numbers of this rank's rows."""
    keys, codes = zip(*(population.coded(SLICE + name, f"slices[{name!r}]") for name in names), strict=True)
    for name, each in zip(names, codes, strict=True):
        population.require_all(each != labels.MISSING, f"slices[{name!r}]", 'Give the others a key such as "other".')
    order = np.lexsort(codes[::-1])
    table = np.column_stack(codes)[order]
    starts = np.flatnonzero(np.append(True, (table[1:] != table[:-1]).any(1))[: len(table)])
    own = dict(zip(map(tuple, table[starts].tolist()), np.split(order, starts[1:]), strict=False))
    combinations = np.unique(np.concatenate(population.peers.gather(table[starts])), axis=0).tolist()
    if len(combinations) > MOST_SLICES:
        raise InputError(
            f"{names} make {len(combinations):,} slices; the limit is {MOST_SLICES:,}. For each sample's value, use "
            "per_sample."
        )
    found = [tuple(each[code] for each, code in zip(keys, codes, strict=True)) for codes in combinations]
    rows = (own.get(tuple(codes), order[:0]) for codes in combinations)
    return found if len(names) > 1 else [key for (key,) in found], rows


def _sliced(
    population: Population, names: list[str], whole: Any, interval: bool, run: Run
) -> tuple[dict[Any, _Slice], "Macro"]:
    """Collective."""
    metric, layout = population.metric, Layout(whole)
    keys, groups = slice_rows(population, names)
    basis, closed_form = None, False
    if interval:  # one method for all slices, or their mean would have no interval
        check_resamplable(population, run)
        basis, closed_form = Basis.of(population), outcomes_of(population, layout, run) is not None
    run.expect(len(keys) * (1 + run.replicates * interval))
    found, macro, doubts = {}, Macro(layout.row(whole)), Doubts(population)
    for key, rows in zip(keys, groups, strict=True):
        part = population.subset(rows)
        value, data = slice_value(part, key, layout), part.data
        row = layout.strict_row(metric, data) if layout.fits(value) else None
        spread = spread_of(part, value, run, closed_form) if interval else None
        found[key] = _Slice(
            value, row, counted(part) if spread is None else spread.basis.samples, spread and spread.summary(run)
        )
        macro.add(row, spread, found[key].summary)
        doubts.add(key, data._warnings, found[key].summary, run)
        run.advance(1)
    doubts.report(run)
    return found, macro.over(basis, run)


def slice_value(part: Population, key: Any, whole: Layout) -> Any:
    """Collective. The metric's value on one slice. If that is undefined, NaN in the layout of the `whole` dataset's."""
    try:
        data = part.data
    except Exception as error:
        error.args = (f"In the slice {key!r}: {error}",)
        raise
    try:
        return part.metric._value_of(data)
    except UNDEFINED_ERRORS as error:
        data.warn(f"the value is NaN. {error}")
        return whole.rebuilt(lambda field: field.of(whole.row(None)))


class Doubts:
    """The warnings of all slices. Those that differ only in their numbers are given once."""

    def __init__(self, population: Population) -> None:
        self._known, self._name = set(population.data._warnings), type(population.metric).__name__
        self._found: dict[str, tuple[str, type[Warning], list[Any]]] = {}

    def add(self, key: Any, warnings: dict[str, type[Warning]], summary: Summary | None, run: Run) -> None:
        doubts = dict.fromkeys(summary.doubts(run) if summary else (), UserWarning)
        for message, category in {**warnings, **doubts}.items():
            if message not in self._known:
                kind = "".join(filter(str.isalpha, message))
                self._found.setdefault(kind, (message.removeprefix(f"{self._name}: "), category, []))[2].append(key)

    def report(self, run: Run) -> None:
        for message, category, keys in self._found.values():
            more = f" and {len(keys) - _SHOWN} more" * (len(keys) > _SHOWN)
            others = f" The like holds for {', '.join(map(repr, keys[1:_SHOWN]))}{more}." * (len(keys) > 1)
            run.warn(f"in the slice {keys[0]!r}, {message}{others}", category)


class Macro:
    """The plain mean over the slices on which the value is defined, and its interval.

    Where the `whole` dataset's value is NaN, a slice's NaN comes from the samples, and the mean is NaN too.
    """

    def __init__(self, whole: np.ndarray) -> None:
        self._sum, self._count, self._fits = np.where(np.isnan(whole), np.nan, 0), np.zeros(len(whole), int), True
        self._replicates: np.ndarray | None = None  # the sum of the slices'
        self._summaries: list[Summary] = []
        self.row: np.ndarray | None = None
        self.summary: Summary | None = None

    def add(self, row: np.ndarray | None, spread: Spread | None, summary: Summary | None) -> None:
        if row is None:
            self._fits = False
            return
        defined = ~np.isnan(row)
        with np.errstate(invalid="ignore"):
            self._sum, self._count = self._sum + np.where(defined, row, 0), self._count + defined
            if spread is None or summary is None:
                return
            self._summaries += [summary] * bool(defined.any())
            if spread.replicates is not None:
                # Where a small slice was not drawn, its own value stands in, or most replicates would be lost. A slice
                # without an interval leaves the mean without one.
                drawn = np.where(np.isnan(spread.replicates), row, spread.replicates)
                drawn = np.where(defined, np.where(np.isnan(summary.low), np.nan, drawn), 0)
                self._replicates = drawn if self._replicates is None else self._replicates + drawn

    def spread(self, basis: Basis) -> Spread:
        """The mean, with its replicates if the slices have any."""
        with np.errstate(all="ignore"):
            replicates = None if self._replicates is None else self._replicates / self._count
            return Spread(self._sum / self._count, basis, replicates)

    def bounds(self) -> list[Bounds]:
        """Those of the slices in the mean, if they come from a formula."""
        return [summary.bounds for summary in self._summaries if summary.bounds is not None]

    def over(self, basis: Basis | None, run: Run) -> "Macro":
        """Finishes the sums. `basis` is that of the whole dataset, or None if no interval is wanted."""
        if not self._fits:
            return self
        with np.errstate(all="ignore"):
            self.row = row = self._sum / self._count
            if basis is not None and self._replicates is not None:
                self.summary = Summary.from_replicates(self._replicates / self._count, row, basis, run)
            elif basis is not None:
                method = self._summaries[0].method if self._summaries else run.method
                self.summary = Summary.from_formula(mean_of(method, row[0], self.bounds(), run.level), method, basis)
        return self


def _as_slices(
    subject: Subject,
    names: list[str],
    whole: Any,
    found: dict[Any, _Slice],
    macro: "Macro | None",
    higher: Any,
    partial: bool,
    run: Run,
) -> Any:
    """`Slices`, or one for each key of a value that is a dict."""
    layout = Layout(whole)

    def shown(value: Any, summary: Summary | None) -> Any:
        return subject.present(value) if summary is None else summary.estimates(subject, value, run)

    def from_row(row: np.ndarray) -> Any:
        return layout.rebuilt(lambda field: field.of(row))

    values = {key: shown(each.value, each.summary) for key, each in found.items()}
    mean = None if macro is None or macro.row is None else shown(from_row(macro.row), macro.summary)
    nan, absent = layout.row(None), None
    if partial and (first := next(iter(found.values())).summary) is not None:
        absent = shown(
            from_row(nan), first._replace(low=nan, high=nan, stderr=nan, basis=first.basis._replace(samples=0))
        )
    elif partial:
        absent = shown(from_row(nan), None)
    presented, samples = Layout(subject.present(whole)), {key: each.samples for key, each in found.items()}

    def slices(path: tuple[Any, ...]) -> Slices:
        def within(value: Any) -> Any:
            return value[path[0]] if path else value

        fields = [field for field in presented.fields if field.path[: len(path)] == path]
        scores = None
        if fields and fields[0].shape.numel() == 1 and mean is not None:  # of a tuple, the first entry decides
            scores = {key: each.row[fields[0].numbers].item() for key, each in found.items() if each.row is not None}
            if presented.leaf(fields[0]).isnan():  # a slice on which the model has diverged is the worst
                scores = {key: (-math.inf if higher else math.inf) if math.isnan(x) else x for key, x in scores.items()}
        own = {key: within(value) for key, value in values.items() if not path or path[0] in value}
        name = " ".join([subject.name, *map(str, path)])
        own_mean, own_absent = (None if each is None else within(each) for each in (mean, absent))
        return Slices(own, tuple(names), name, samples, own_mean, scores, higher, own_absent)

    return {key: slices((key,)) for key in presented.value} if isinstance(presented.value, dict) else slices(())
