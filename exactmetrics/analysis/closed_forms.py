"""Intervals and tests from formulas: Wilson's for a proportion, and DeLong's for a binary AUROC.

Both need independent samples of one element each, without weights or clusters. Sums are exact in any order.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ..core.state.totalling import stored_term
from ..distributed import ALONE, Peers
from ..errors import InputError
from . import labels
from .population import DerivedUnits, Population, trusts
from .run import BOOTSTRAPS, Run
from .unit_values import has_one_element_each, known_values, own_values
from .values import Layout

_NEEDS = {
    "wilson": "a plain proportion, such as accuracy or recall@k",
    "delong": "a binary AUROC without `thresholds` or `max_fpr`",
}
_RECORD = np.dtype([("key", np.int64), ("value", np.float64), ("positive", bool)])


class Bounds(NamedTuple):
    low: float
    high: float
    stderr: float
    p_value: float = math.nan
    trials: float = 0  # Wilson: how many samples the proportion is of
    wins: float = 0  # Wilson, paired: how many of those only the candidate has right
    losses: float = 0  # and how many only the baseline


class Outcomes(NamedTuple):
    """The value of each unit that has one: 0 or 1 for Wilson, its placement value for DeLong."""

    method: str
    records: np.ndarray  # of `_RECORD`
    peers: Peers  # the ranks that hold the other units


def outcomes_of(population: Population, layout: Layout, run: Run) -> Outcomes | None:
    """Collective. None if the bootstrap is to be used."""
    if run.method in BOOTSTRAPS:
        return None
    metric = population.metric
    method = metric._closed_form() if trusts(metric, "_closed_form") else None
    if method is None or run.method not in ("auto", method):
        obstacle: str | None = f"it is for {_NEEDS.get(run.method)}"
    elif (obstacle := _obstacle(population)) is None:
        if (outcomes := _outcomes(population, method, layout)) is not None:
            return outcomes
        obstacle = "a sample has several scores, which are not independent"
    if run.method == "auto":
        return None
    raise InputError(f'method="{run.method}" does not suit {metric._known_as()}: {obstacle}. Use method="bootstrap".')


def _obstacle(population: Population) -> str | None:
    job = population.job
    if job.weighted or population.clusters is not None:
        return "it knows neither weights nor clusters"
    if isinstance(population, DerivedUnits):
        return None if len(np.unique(population.rows.keys)) == population.size else "some units share an id"
    if population.size != job.samples or (job.has_ids and len(job._ledger.streams) > 1):
        return "a sample may have several rows, parts or views, which are not independent"
    terms = (stored_term(name, spec, chunk) for chunk in job.chunks() for name, spec in job._specs.items())
    if not all(job.gather(has_one_element_each(terms))):
        return "a sample has several tokens, pixels or labels, which are not independent"
    return None


def _outcomes(population: Population, method: str, layout: Layout) -> Outcomes | None:
    keys, peers, positive = population.rows.keys, population.peers, None
    if isinstance(population, DerivedUnits) or population.job.keeps_rows:
        if (known := known_values(population)) is None:
            return None
        (values, positive), keys, peers = known, population.per_unit(keys), Peers(ALONE)
    else:
        values = np.concatenate([np.zeros((0, 1)), *own_values(population, layout)])[:, 0]
    records = np.zeros(len(keys), _RECORD)
    records["key"], records["value"], records["positive"] = keys, values, False if positive is None else positive
    return Outcomes(method, records[~np.isnan(values)], peers)


def single(outcomes: Outcomes, value: float, level: float) -> Bounds:
    """Collective."""
    records = outcomes.records
    if outcomes.method == "delong":
        return normal(value, _delong_stderr(records["value"], records["positive"]), level)
    hits, n = outcomes.peers.reduce(np.array([np.count_nonzero(records["value"]), len(records)])).tolist()
    return wilson(hits / n, n, level)._replace(trials=n) if n else Bounds(math.nan, math.nan, math.nan)


def wilson(share: float, n: float, level: float) -> Bounds:
    z, variance = _z(level), share * (1 - share) / n
    centre, half = share + z * z / (2 * n), z * math.sqrt(variance + (z / (2 * n)) ** 2)
    low, high = ((centre + sign * half) / (1 + z * z / n) for sign in (-1, 1))
    return Bounds(low if share else 0.0, high if share < 1 else 1.0, math.sqrt(variance))


def normal(value: float, stderr: float, level: float, lowest: float = 0.0) -> Bounds:
    """For an area, or with `lowest` at -1 for a difference of two."""
    low, high = np.clip([value - _z(level) * stderr, value + _z(level) * stderr], lowest, 1)
    return Bounds(low, high, stderr)


def mean_of(method: str, mean: float, parts: list[Bounds], level: float) -> Bounds:
    """For the plain mean of independent values.

    Proportions count as one of an equivalent size. Their own variances would be 0 in every slice without an error.
    """
    if not parts:
        return Bounds(math.nan, math.nan, math.nan)
    if method == "wilson":
        return wilson(mean, _equivalent_size(parts), level)
    return normal(mean, math.hypot(*(each.stderr for each in parts)) / len(parts), level)


def have_same_units(first: Outcomes, second: Outcomes) -> bool:
    """Collective. False for two precisions, for example: each is a share of its own model's predicted positives."""
    sums = [sum(each.peers.gather(int(each.records["key"].view(np.uint64).sum()))) % 2**64 for each in (first, second)]
    return sums[0] == sums[1]


def paired(baseline: Outcomes, candidate: Outcomes, difference: float, level: float) -> Bounds:
    """Collective. For two models with outcomes on the same units."""
    peers = baseline.peers
    a, b = _by_key(baseline.records), _by_key(candidate.records)
    if not all(peers.gather(np.array_equal(a["key"], b["key"]))):  # the models were evaluated on different splits
        a, b = (_by_key(labels.to_homes(each, each["key"], peers)) for each in (a, b))
    gains = b["value"] - a["value"]
    if baseline.method == "delong":
        stderr = _delong_stderr(gains, a["positive"])
        p_value = 1.0 if len(gains) and not gains.any() else _two_sided(difference, stderr)
        return normal(difference, stderr, level, lowest=-1)._replace(p_value=p_value)
    wins, losses, n = peers.reduce(np.array([(gains > 0).sum(), (gains < 0).sum(), len(gains)])).tolist()
    return _mcnemar(wins, losses, n, level) if n else Bounds(math.nan, math.nan, math.nan)


def paired_mean(method: str, difference: float, parts: list[Bounds], level: float) -> Bounds:
    """For the plain mean of independent differences, each from `paired`.

    Proportions get McNemar's test with each part's samples weighted by one over its size. They count as one table, of
    the size at which it has that test's variance. Their own variances would be 0 wherever two models agree.
    """
    if not parts or math.isnan(difference):
        return Bounds(math.nan, math.nan, math.nan)
    if method == "delong":
        stderr = mean_of(method, difference, parts, level).stderr
        return normal(difference, stderr, level, lowest=-1)._replace(p_value=_two_sided(difference, stderr))
    wins = math.fsum(each.wins / each.trials for each in parts) / len(parts)
    losses = math.fsum(each.losses / each.trials for each in parts) / len(parts)
    variance = math.fsum((each.wins + each.losses) / each.trials**2 for each in parts) / len(parts) ** 2
    n = (wins + losses) / variance if variance else _equivalent_size(parts)
    return _mcnemar(wins * n, losses * n, n, level)


def _equivalent_size(parts: list[Bounds]) -> float:
    return len(parts) ** 2 / math.fsum(1 / each.trials for each in parts)


def _mcnemar(wins: float, losses: float, n: float, level: float) -> Bounds:
    """McNemar's test, with Tango's interval."""
    low, high = (_tango_bound(wins, losses, n, _z(level), end) for end in (-1.0, 1.0))
    stderr = math.sqrt(max((wins + losses) * n - (wins - losses) ** 2, 0)) / n**1.5
    return Bounds(low, high, stderr, _two_sided(wins - losses, math.sqrt(wins + losses)), n, wins, losses)


def _by_key(records: np.ndarray) -> np.ndarray:
    return records[np.lexsort((records["value"], records["key"]))]


def _delong_stderr(values: np.ndarray, positive: np.ndarray) -> float:
    """The variances of the means of the positives' and of the negatives' placement values add up."""
    variance = 0.0
    for side in values[positive], values[~positive]:
        if (n := len(side)) < 2:
            return math.nan
        variance += math.fsum((side - math.fsum(side) / n) ** 2) / (n - 1) / n
    return math.sqrt(variance)


def _tango_bound(wins: float, losses: float, n: float, z: float, end: float) -> float:
    """Towards `end`, the last difference that the score test accepts. That is Wilson's method for paired samples."""
    accepted, rejected = (wins - losses) / n, end
    for _ in range(80):
        delta = (accepted + rejected) / 2
        linear = (2 * n - wins + losses) * delta - wins - losses
        loss_rate = (math.sqrt(max(linear**2 + 8 * n * losses * delta * (1 - delta), 0)) - linear) / (4 * n)
        if (wins - losses - n * delta) ** 2 <= z * z * n * (2 * loss_rate + delta * (1 - delta)):
            accepted = delta
        else:
            rejected = delta
    return accepted


def _z(level: float) -> float:
    return -NormalDist().inv_cdf((1 - level) / 2)


def _two_sided(difference: float, stderr: float) -> float:
    return math.erfc(abs(difference) / stderr / math.sqrt(2)) if stderr else math.nan if difference else 1.0
