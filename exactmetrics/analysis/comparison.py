"""`compare`: whether one model is better than another, on the same samples."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.nn import ModuleDict
from torchmetrics import MetricCollection

from .._nested import leaves
from ..core.compat.eager import without_compile_or_autocast
from ..core.evaluation import Evaluation
from ..errors import InputError
from . import closed_forms
from .bootstrap import check_resamplable
from .pairing import check_paired, check_same_arguments
from .results import Comparison, Comparisons, SliceComparisons
from .run import Method, Run
from .slices import Doubts, Macro, checked_names, slice_rows, slice_value
from .spread import Basis, Spread, Summary, spread_of
from .subjects import Subject, evaluated, merged, population_or_none, subjects, without_affixes
from .values import Field, Layout

MOST_MODELS = 100
_BASELINE, _CANDIDATE = "baseline", "candidate"

Pairs = dict[Any, tuple[Any, Any]]  # by the key of each comparison, the names of its baseline and its candidate


@without_compile_or_autocast
def compare(
    baseline: Any,
    candidate: Any = None,
    level: float = 0.95,
    method: Method = "auto",
    replicates: int = 1000,
    seed: int = 0,
    *,
    by: str | Sequence[str] | None = None,
    max_memory: int | str | None = None,
    progress: bool = True,
) -> Any:
    """Candidate minus baseline, with an interval and a paired, two-sided test. Collective, like `interval`.

    The metrics must have the same arguments, and have seen the same ids, targets, weights and clusters. Either may
    have been restored from a snapshot. The keywords other than `by` are those of `interval`.

    | Call | Result |
    |---|---|
    | `compare(a, b)` | a `Comparison` |
    | `compare(a, {"b": b, "c": c})` | `Comparisons` of each with `a`, by name |
    | `compare({"a": a, "b": b, "c": c})` | `Comparisons` of all pairs, by (baseline, candidate) |
    | `compare(a, b, by="task")` | `SliceComparisons`: one for each key of `slices={"task": ...}`, and their `macro` |

    Several names in `by` cross, as in `by_slice`. The p-values of several pairs or slices have Holm's correction.
    Two collections, or two dicts of metrics, give a dict with a result for each member.

    Examples:
        >>> import exactmetrics as em
        >>> old, new = em.BinaryAccuracy(keep_samples=True), em.BinaryAccuracy(keep_samples=True)
        >>> old.update([1] * 80 + [0] * 20, [1] * 100)
        >>> new.update([0] * 2 + [1] * 88 + [0] * 10, [1] * 100)
        >>> em.compare(old, new)
        +0.0800 (95% interval +0.0143 to +0.1580; p = 0.021; wilson, 100 samples)
    """
    models, pairs = _models(baseline, candidate)
    several = _is_dict_of_models(baseline) != _is_dict_of_models(candidate)  # two dicts are two models' metrics
    names = [] if by is None else _slice_names(by, several)
    run = Run("compare", level, method, replicates, seed, max_memory, progress, details=[*map(str, models), *names])
    found = {name: subjects(model, "compare") for name, model in models.items()}
    if len({frozenset(each) for each in found.values() if isinstance(each, dict)}) > 1:  # the prefixes name the models
        found = {name: without_affixes(each) for name, each in found.items()}
    first = next(iter(found.values()))
    members: dict[Any, Any] = {
        name: {"": each} if isinstance(each, Subject) else {one.base_name: one for one in each.values()}
        for name, each in found.items()
    }
    for name, each in members.items():
        if each.keys() != (expected := next(iter(members.values()))).keys():
            raise InputError(
                f"compare() needs the same metrics for every model, but {name!r} has {_listed(each)} and "
                f"{next(iter(members))!r} has {_listed(expected)}."
            )

    def analyse(key: str) -> Any:
        metrics = {name: each[key] for name, each in members.items()}
        check_same_arguments(metrics)
        return _compared_by_slice(metrics, names, run) if names else _compared(metrics, pairs, several, run)

    if isinstance(first, Subject):
        return analyse("")
    return merged(first, {name: analyse(each.base_name) for name, each in first.items()})


def _is_dict_of_models(value: Any) -> bool:
    return isinstance(value, (Mapping, ModuleDict)) and not isinstance(value, MetricCollection)


def _listed(members: dict[str, Subject]) -> str:
    return "a single metric" if "" in members else str(list(members))


def _models(baseline: Any, candidate: Any) -> tuple[dict[Any, Any], Pairs]:
    if candidate is None and _is_dict_of_models(baseline):
        models = dict(baseline.items())
        pairs: Pairs = {pair: pair for pair in itertools.combinations(list(models)[: MOST_MODELS + 1], 2)}
    elif candidate is None or (_is_dict_of_models(baseline) and not _is_dict_of_models(candidate)):
        raise InputError(
            "compare() takes two metrics, two collections or two dicts of metrics; or a baseline and a dict of "
            "candidates; or one dict of models."
        )
    elif _is_dict_of_models(candidate) and not _is_dict_of_models(baseline):
        if _BASELINE in candidate:
            raise InputError(f"The name {_BASELINE!r} is taken by the first argument. Give the candidate another.")
        models = {_BASELINE: baseline, **dict(candidate.items())}
        pairs = {name: (_BASELINE, name) for name in candidate}
    else:
        models, pairs = {_BASELINE: baseline, _CANDIDATE: candidate}, {_CANDIDATE: (_BASELINE, _CANDIDATE)}
    if not 2 <= len(models) <= MOST_MODELS:
        raise InputError(f"compare() takes from 2 to {MOST_MODELS} models, got {len(models)}.")
    return models, pairs


def _slice_names(by: Any, several: bool) -> list[str]:
    names = list(by) if isinstance(by, (list, tuple)) else [by]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"`by` takes a name from slices=, such as 'task', or a list of names, got {by!r}.")
    if several:
        raise InputError(
            "compare() takes two models with by=, got a dict of models. Call "
            f"compare(baseline, candidate, by={by!r}) for each pair."
        )
    return names


class _Test(NamedTuple):
    """The rows of two models' values, and the interval and p-values of their difference."""

    baseline: np.ndarray
    candidate: np.ndarray
    summary: Summary
    p_values: np.ndarray

    @classmethod
    def from_formula(cls, baseline: Spread, candidate: Spread, bounds: closed_forms.Bounds, method: str) -> "_Test":
        summary = Summary.from_formula(bounds, method, baseline.basis)
        return cls(baseline.value, candidate.value, summary, np.array([bounds.p_value]))

    def comparison(self, field: Field, adjusted: np.ndarray, subject: Subject, run: Run) -> Comparison:
        with np.errstate(invalid="ignore"):
            rows = {"difference": self.candidate - self.baseline, "baseline": self.baseline}
        rows.update(candidate=self.candidate, p_value=adjusted, unadjusted_p_value=self.p_values)
        tensors: Any = {name: field.of(row) for name, row in rows.items()}
        return Comparison(**tensors, **self.summary.details(field, subject, run))


def _paired(
    models: dict[Any, Subject], evaluations: list[Evaluation], by: list[str], run: Run
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Collective. Each model's population, or None if it is empty, and its value. Refuses models that do not pair."""
    populations, values = {}, {}
    for (name, each), evaluation in zip(models.items(), evaluations, strict=True):
        populations[name] = population_or_none(each, evaluation, run)
        if (population := populations[name]) is not None:
            check_resamplable(population, run)
            if by:
                checked_names(population, by)
        values[name] = each.metric._value_of(evaluation.data)
    values = next(iter(models.values())).metric._comparable(values)
    check_paired(populations, values, by, run)
    return populations, values


def _compared(models: dict[Any, Subject], pairs: Pairs, several: bool, run: Run) -> Any:
    subject = next(iter(models.values()))
    with evaluated(run, *models.values()) as evaluations:
        populations, values = _paired(models, evaluations, [], run)
        run.expect(run.replicates * len(models))
        spreads = {name: spread_of(populations[name], values[name], run) for name in models}
        if _shared_formula([spread.outcomes for spread in spreads.values()], populations, run) is None:
            run.expect(run.replicates * sum(spread.outcomes is not None for spread in spreads.values()))
            for name in [name for name, spread in spreads.items() if spread.outcomes is not None]:
                spreads[name] = spread_of(populations[name], values[name], run, closed_form=False)
        tests = {key: _tested(spreads[a], spreads[b], run) for key, (a, b) in pairs.items()}
        singles = {name: spread.summary(run) for name, spread in spreads.items()} if several else {}
        summaries = [*(test.summary for test in tests.values()), *singles.values()]
        for doubt in max((summary.doubts(run) for summary in summaries), key=len):
            run.warn(doubt)
        adjusted = _adjusted(tests, "pairs", "compare each model with one baseline", run)
    estimates = {name: dict(leaves(each.estimates(models[name], values[name], run))) for name, each in singles.items()}

    def result(field: Field) -> Any:
        found = {key: test.comparison(field, adjusted[key], subject, run) for key, test in tests.items()}
        if not several:
            return found[_CANDIDATE]
        return Comparisons(found, pairs, {name: each[field.path] for name, each in estimates.items()})

    return Layout(subject.present(next(iter(values.values())))).rebuilt(result)


def _compared_by_slice(models: dict[Any, Subject], by: list[str], run: Run) -> Any:
    subject = models[_BASELINE]
    with evaluated(run, *models.values()) as evaluations:
        populations, values = _paired(models, evaluations, by, run)
        tests, macro, left_out = _tested_by_slice(populations, values, by, run)
        adjusted = _adjusted(tests, "slices", "use fewer slices", run)

    def result(field: Field) -> SliceComparisons:
        found = {key: test.comparison(field, adjusted[key], subject, run) for key, test in tests.items()}
        undefined = [key for key, numbers in left_out.items() if numbers[field.numbers].all()]
        return SliceComparisons(found, tuple(by), macro.comparison(field, macro.p_values, subject, run), undefined)

    return Layout(subject.present(values[_BASELINE])).rebuilt(result)


def _tested_by_slice(
    populations: dict[Any, Any], values: dict[Any, Any], by: list[str], run: Run
) -> tuple[dict[Any, _Test], _Test, dict[Any, np.ndarray]]:
    """Collective. Each slice's test, that of the macro mean, and which of each slice's numbers the mean leaves out."""
    before, after = populations.values()
    if before is None or not before.size:
        return {}, _tested(spread_of(None, values[_BASELINE], run), spread_of(None, values[_CANDIDATE], run), run), {}
    layout = Layout(values[_BASELINE])
    (keys, rows_before), (_, rows_after) = slice_rows(before, by), slice_rows(after, by)
    # One method for all slices, or their mean would have no interval.
    formula = _shared_formula(
        [closed_forms.outcomes_of(each, layout, run) for each in (before, after)], populations, run
    )
    wholes = [layout.row(value) for value in values.values()]
    macros, doubts = [Macro(whole) for whole in wholes], [Doubts(before), Doubts(after)]
    run.expect(2 * len(keys) * run.replicates)

    def slice_spread(part: Any, key: Any) -> Spread:
        row = layout.row(slice_value(part, key, layout))  # only the entries that both models have
        return spread_of(part, layout.rebuilt(lambda field: field.of(row)), run, closed_form=formula is not None)

    tests: dict[Any, _Test] = {}
    left_out: dict[Any, Any] = {}
    for key, *parts in zip(keys, map(before.subset, rows_before), map(after.subset, rows_after), strict=True):
        spreads = [slice_spread(part, key) for part in parts]
        tests[key] = test = _tested(spreads[0], spreads[1], run)
        undefined = np.isnan([layout.strict_row(part.metric, part.data) for part in parts]).any(0)
        left_out[key] = undefined & ~np.isnan(wholes).any(0)  # a NaN among the samples makes the mean NaN instead
        for part, spread, macro, doubt in zip(parts, spreads, macros, doubts, strict=True):
            macro.add(np.where(left_out[key], np.nan, spread.value), spread, test.summary)
            doubt.add(key, part.data._warnings, test.summary, run)
    for doubt in doubts:
        doubt.report(run)
    baseline, candidate = (macro.spread(Basis.of(before)) for macro in macros)
    if formula is None:
        return tests, _tested(baseline, candidate, run), left_out
    bounds = closed_forms.paired_mean(formula, candidate.value[0] - baseline.value[0], macros[0].bounds(), run.level)
    return tests, _Test.from_formula(baseline, candidate, bounds, formula), left_out


def _shared_formula(found: list[closed_forms.Outcomes | None], populations: dict[Any, Any], run: Run) -> str | None:
    """Collective. The method's name, if all models have outcomes on the same units."""
    outcomes = [each for each in found if each is not None]
    if len(outcomes) < len(found):
        return None
    for population in populations.values():
        population.require_ids(run, "Or pass cluster=.")
    if all(closed_forms.have_same_units(outcomes[0], other) for other in outcomes[1:]):
        return outcomes[0].method
    if run.method != "auto":
        raise InputError(
            f'method="{run.method}" pairs proportions of the same samples, but these are of different ones, as two '
            'precisions are. Use method="bootstrap".'
        )
    return None


def _tested(baseline: Spread, candidate: Spread, run: Run) -> _Test:
    """Collective."""
    if baseline.outcomes is not None and candidate.outcomes is not None:
        difference = candidate.value[0] - baseline.value[0]
        bounds = closed_forms.paired(baseline.outcomes, candidate.outcomes, difference, run.level)
        return _Test.from_formula(baseline, candidate, bounds, baseline.outcomes.method)
    assert baseline.replicates is not None and candidate.replicates is not None
    with np.errstate(invalid="ignore"):
        differences = candidate.replicates - baseline.replicates
        summary = Summary.from_replicates(differences, candidate.value - baseline.value, baseline.basis, run)
        differences -= summary.offset
    # Twice the smaller tail. The observed data counts as one more replicate, so p is never 0.
    tail, count = np.minimum((differences <= 0).sum(0), (differences >= 0).sum(0)), (~np.isnan(differences)).sum(0)
    p_values = np.where(np.isnan(summary.low), np.nan, np.minimum(2 * (tail + 1) / (count + 1), 1))
    return _Test(baseline.value, candidate.value, summary, p_values)


def _adjusted(tests: dict[Any, _Test], what: str, or_else: str, run: Run) -> dict[Any, np.ndarray]:
    """Each test's p-values with Holm's correction. Warns if there are too few replicates for so many tests."""
    needed = math.ceil(2 * len(tests) / (1 - run.level))
    if len(tests) > 1 and next(iter(tests.values())).summary.bounds is None and run.replicates < needed:
        run.warn(
            f"with {run.replicates:,} replicates, Holm's correction for {len(tests)} {what} leaves no p-value below "
            f"{1 - run.level:.2g}, however large a difference is. Pass replicates={5 * needed}, or {or_else}."
        )
    return dict(zip(tests, holm(np.array([test.p_values for test in tests.values()])), strict=True))


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's correction along the first axis. NaN is no test, and stays NaN.

    Examples:
        >>> holm(np.array([0.04, 0.01, 0.03]))
        array([0.06, 0.03, 0.06])
    """
    order = np.argsort(p_values, 0, kind="stable")
    ascending = np.take_along_axis(p_values, order, 0)
    remaining = np.cumsum(~np.isnan(ascending[::-1]), 0)[::-1]
    adjusted = np.empty_like(p_values)
    np.put_along_axis(adjusted, order, np.minimum(np.maximum.accumulate(ascending * remaining, 0), 1), 0)
    return adjusted
