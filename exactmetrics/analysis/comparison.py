"""`compare`: whether one model is better than another, on the same samples."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.nn import ModuleDict
from torchmetrics import MetricCollection

from .._nested import leaves
from ..core.compat.eager import without_compile_or_autocast
from ..errors import InputError
from . import closed_forms
from .bootstrap import check_resamplable
from .pairing import check_paired, check_same_arguments
from .results import Comparison, Comparisons
from .run import Method, Run
from .spread import Spread, Summary, spread_of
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
    max_memory: int | str | None = None,
    progress: bool = True,
) -> Any:
    """Candidate minus baseline, with an interval and a paired, two-sided test. Collective, like `interval`.

    The metrics must have the same arguments, and have seen the same ids, targets, weights and clusters. Either may
    have been restored from a snapshot. The keywords are those of `interval`.

    | Call | Result |
    |---|---|
    | `compare(a, b)` | a `Comparison` |
    | `compare(a, {"b": b, "c": c})` | `Comparisons` of each with `a`, by name |
    | `compare({"a": a, "b": b, "c": c})` | `Comparisons` of all pairs, by (baseline, candidate) |

    The p-values of `Comparisons` have Holm's correction. Collections give a dict with a result for each member.

    Examples:
        >>> import exactmetrics as em
        >>> old, new = em.BinaryAccuracy(keep_samples=True), em.BinaryAccuracy(keep_samples=True)
        >>> old.update([1] * 80 + [0] * 20, [1] * 100)
        >>> new.update([0] * 2 + [1] * 88 + [0] * 10, [1] * 100)
        >>> em.compare(old, new)
        +0.0800 (95% interval +0.0143 to +0.1580; p = 0.021; wilson, 100 samples)
    """
    models, pairs = _models(baseline, candidate)
    run = Run("compare", level, method, replicates, seed, max_memory, progress, details=list(map(str, models)))
    found = {name: subjects(model, "compare") for name, model in models.items()}
    several = _is_dict_of_models(baseline) or _is_dict_of_models(candidate)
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
        return _compared({name: each[key] for name, each in members.items()}, pairs, several, run)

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
    elif candidate is None or _is_dict_of_models(baseline):
        raise InputError(
            "compare() takes two metrics, or a baseline and a dict of candidates, or one dict of models. To compare "
            "several metrics of two models, put each model's in a MetricCollection."
        )
    elif _is_dict_of_models(candidate):
        if _BASELINE in candidate:
            raise InputError(f"The name {_BASELINE!r} is taken by the first argument. Give the candidate another.")
        models = {_BASELINE: baseline, **dict(candidate.items())}
        pairs = {name: (_BASELINE, name) for name in candidate}
    else:
        models, pairs = {_BASELINE: baseline, _CANDIDATE: candidate}, {_CANDIDATE: (_BASELINE, _CANDIDATE)}
    if not 2 <= len(models) <= MOST_MODELS:
        raise InputError(f"compare() takes from 2 to {MOST_MODELS} models, got {len(models)}.")
    return models, pairs


def _compared(models: dict[Any, Subject], pairs: Pairs, several: bool, run: Run) -> Any:
    check_same_arguments(models)
    subject = next(iter(models.values()))
    with evaluated(run, *models.values()) as evaluations:
        populations, values = {}, {}
        for (name, each), evaluation in zip(models.items(), evaluations, strict=True):
            populations[name] = population_or_none(each, evaluation, run)
            if (population := populations[name]) is not None:
                check_resamplable(population, run)
            values[name] = each.metric._value_of(evaluation.data)
        values = subject.metric._comparable(values)
        check_paired(populations, values, run)
        run.expect(run.replicates * len(models))
        spreads = {name: spread_of(populations[name], values[name], run) for name in models}
        if not _share_a_formula(list(spreads.values()), populations, run):
            run.expect(run.replicates * sum(spread.outcomes is not None for spread in spreads.values()))
            for name in [name for name, spread in spreads.items() if spread.outcomes is not None]:
                spreads[name] = spread_of(populations[name], values[name], run, closed_form=False)
        tests = {key: _tested(spreads[a], spreads[b], run) for key, (a, b) in pairs.items()}
        singles = {name: spread.summary(run) for name, spread in spreads.items()} if several else {}
        summaries = [*(summary for summary, _ in tests.values()), *singles.values()]
        for doubt in max((summary.doubts(run) for summary in summaries), key=len):
            run.warn(doubt)
        needed = math.ceil(2 * len(pairs) / (1 - run.level))
        if len(pairs) > 1 and summaries[0].bounds is None and run.replicates < needed:
            run.warn(
                f"with {run.replicates:,} replicates, Holm's correction for {len(pairs)} pairs leaves no p-value below "
                f"{1 - run.level:.2g}, however large a difference is. Pass replicates={5 * needed}, or compare each "
                "model with one baseline."
            )
    adjusted = dict(zip(tests, holm(np.stack([p_values for _, p_values in tests.values()])), strict=True))
    estimates = {name: dict(leaves(each.estimates(models[name], values[name], run))) for name, each in singles.items()}

    def result(field: Field) -> Any:
        found = {}
        for key, (a, b) in pairs.items():
            summary, p_values = tests[key]
            before, after = spreads[a].value, spreads[b].value
            with np.errstate(invalid="ignore"):
                rows = {"difference": after - before, "baseline": before, "candidate": after}
            rows.update(p_value=adjusted[key], unadjusted_p_value=p_values)
            tensors: Any = {name: field.of(row) for name, row in rows.items()}
            found[key] = Comparison(**tensors, **summary.details(field, subject, run))
        if not several:
            return found[_CANDIDATE]
        return Comparisons(found, pairs, {name: each[field.path] for name, each in estimates.items()})

    return Layout(subject.present(next(iter(values.values())))).rebuilt(result)


def _share_a_formula(spreads: list[Spread], populations: dict[Any, Any], run: Run) -> bool:
    """Collective. Whether all models have outcomes on the same units."""
    outcomes = [spread.outcomes for spread in spreads if spread.outcomes is not None]
    if len(outcomes) < len(spreads):
        return False
    for population in populations.values():
        population.require_ids(run, "Or pass cluster=.")
    if all(closed_forms.have_same_units(outcomes[0], other) for other in outcomes[1:]):
        return True
    if run.method != "auto":
        raise InputError(
            f'method="{run.method}" pairs proportions of the same samples, but these are of different ones, as two '
            'precisions are. Use method="bootstrap".'
        )
    return False


def _tested(baseline: Spread, candidate: Spread, run: Run) -> tuple[Summary, np.ndarray]:
    """Collective. The interval of the difference, and its p-values."""
    if baseline.outcomes is not None and candidate.outcomes is not None:
        difference = candidate.value[0] - baseline.value[0]
        bounds = closed_forms.paired(baseline.outcomes, candidate.outcomes, difference, run.level)
        return Summary.from_formula(bounds, baseline.outcomes.method, baseline.basis), np.array([bounds.p_value])
    assert baseline.replicates is not None and candidate.replicates is not None
    with np.errstate(invalid="ignore"):
        differences = candidate.replicates - baseline.replicates
        summary = Summary.from_replicates(differences, candidate.value - baseline.value, baseline.basis, run)
        differences -= summary.offset
    # Twice the smaller tail. The observed data counts as one more replicate, so p is never 0.
    tail, count = np.minimum((differences <= 0).sum(0), (differences >= 0).sum(0)), (~np.isnan(differences)).sum(0)
    return summary, np.where(np.isnan(summary.low), np.nan, np.minimum(2 * (tail + 1) / (count + 1), 1))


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
