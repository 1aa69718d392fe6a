"""Every retrieval metric, as a pure function of where each query's positives rank.

For one query, R is its number of positives, h(k) how many are in the top k, and S(k) the sum of h(i) / i over the
positives at ranks i <= k.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.inputs import suggestion
from ...errors import InputError
from ...search.pairs import places


@dataclass
class Ranks:
    """The positives of some queries, by query and rank. Those that lie too deep to matter may be missing."""

    query: np.ndarray
    rank: np.ndarray  # from 1
    positives: np.ndarray  # R of each query
    gallery: int | np.ndarray  # how many rows are searched
    gain: np.ndarray | float = 1.0
    ideal: "Ranks | None" = None  # all judged rows, best first; None if every gain is 1
    tied: tuple[np.ndarray, np.ndarray] | None = None  # first and last rank of each one's tie, to average over

    @functools.cached_property
    def found(self) -> np.ndarray:
        """h at each positive's own rank."""
        return places(self.query) + 1

    def sum(self, terms: Any, k: Any = math.inf) -> np.ndarray:
        """For each query, the sum of the terms of its positives in the top k, added in the order of rank."""
        within = self.rank <= (k[self.query] if isinstance(k, np.ndarray) else k)
        return np.bincount(self.query, terms * within, len(self.positives))

    def first(self) -> np.ndarray:
        """The rank of each query's first positive; infinite if none was found."""
        first = np.full(len(self.positives), math.inf)
        first[self.query[self.found == 1]] = self.rank[self.found == 1]
        return first


class Formula(NamedTuple):
    value: Callable[[Ranks, Any], np.ndarray]
    first_only: bool = False  # whether the first positive alone decides
    to_r: bool = False  # whether it looks as deep as R, in place of k
    is_rank: bool = False  # lower is better, and it is not bounded by 1
    median: bool = False  # over queries, in place of the mean


FORMULAS: dict[str, Formula] = {}


def formula(*names: str, **traits: bool) -> Callable[[Any], Any]:
    """Registers a function of the ranks and k. A name without "@k" gets an infinite k."""

    def register(function: Any) -> Any:
        FORMULAS.update(dict.fromkeys(names, Formula(function, **traits)))
        return function

    return register


@formula("recall@k", "hit_rate@k", "cmc@k", first_only=True)
def hit(ranks: Ranks, k: Any) -> np.ndarray:
    """1 if h(k) > 0: recall in metric learning, place recognition and CLIP, the CMC of re-identification."""
    return np.minimum(ranks.sum(1.0, k), 1.0)


@formula("ir_recall@k")
def recall(ranks: Ranks, k: Any) -> np.ndarray:
    """h(k) / R, as in trec_eval and BEIR."""
    return ranks.sum(1.0, k) / ranks.positives


@formula("precision@k")
@formula("r_precision", to_r=True)
def precision(ranks: Ranks, k: Any) -> np.ndarray:
    """h(k) / k, also for a k beyond the gallery, as in trec_eval."""
    return ranks.sum(1.0, k) / k


@formula("map", "map@k")
@formula("map@r", to_r=True)
def average_precision(ranks: Ranks, k: Any) -> np.ndarray:
    """S(k) / R, as in trec_eval and pytorch-metric-learning."""
    return ranks.sum(ranks.found / ranks.rank, k) / ranks.positives


@formula("map_capped@k")
def average_precision_capped(ranks: Ranks, k: Any) -> np.ndarray:
    """S(k) / min(k, R), as in sentence-transformers."""
    return ranks.sum(ranks.found / ranks.rank, k) / np.minimum(k, ranks.positives)


@formula("map_found@k")
def average_precision_found(ranks: Ranks, k: Any) -> np.ndarray:
    """S(k) / h(k), or 0, as in TorchMetrics and open-metric-learning."""
    return ranks.sum(ranks.found / ranks.rank, k) / np.maximum(ranks.sum(1.0, k), 1)


@formula("map_trapezoid")
def average_precision_trapezoid(ranks: Ranks, k: Any) -> np.ndarray:
    """The mean of the precision at each positive and just before it, as in revisited Oxford."""
    before = np.where(ranks.rank > 1, (ranks.found - 1) / np.maximum(ranks.rank - 1, 1), 1.0)
    return ranks.sum((ranks.found / ranks.rank + before) / 2) / ranks.positives


@formula("mrr", "mrr@k", first_only=True)
def reciprocal_rank(ranks: Ranks, k: Any) -> np.ndarray:
    """1 / the rank of the first positive, or 0 beyond k."""
    return ranks.sum((ranks.found == 1) / ranks.rank, k)


@formula("ndcg@k")
def ndcg(ranks: Ranks, k: Any) -> np.ndarray:
    """Gains over log2(rank + 1), relative to the best order of all judged rows, as in trec_eval."""
    if ranks.ideal is not None:
        best = _dcg(ranks.ideal, k)
    else:
        depths = np.minimum(ranks.positives, k).astype(np.int64)
        best = np.cumsum(_discounts(int(depths.max(initial=0)), k))[depths]
    return np.divide(_dcg(ranks, k), best, out=np.zeros(len(best)), where=best != 0)


def _dcg(ranks: Ranks, k: Any) -> np.ndarray:
    first, last = ranks.tied or (ranks.rank, ranks.rank)
    discounts = _discounts(int(min(last.max(initial=0), k + 1)), k)
    sums, end = np.cumsum(discounts), len(discounts) - 1
    shared = (sums[last.clip(max=end)] - sums[(first - 1).clip(max=end)]) / (last - first + 1)
    return ranks.sum(ranks.gain * np.where(first == last, discounts[first.clip(max=end)], shared))


def _discounts(deepest: int, k: float) -> np.ndarray:
    return np.array([1 / math.log2(rank + 1) if 0 < rank <= k else 0.0 for rank in range(deepest + 1)])


@formula("minp")
def inverse_negative_penalty(ranks: Ranks, k: Any) -> np.ndarray:
    """R / the rank of the last positive, as in fast-reid; 0 if one is not in the gallery."""
    return ranks.sum((ranks.found == ranks.positives[ranks.query]) * ranks.found / ranks.rank)


@formula("mean_rank", first_only=True, is_rank=True)
@formula("median_rank", first_only=True, is_rank=True, median=True)
def first_rank(ranks: Ranks, k: Any) -> np.ndarray:
    """The rank of the first positive, from 1; one beyond the gallery if there is none."""
    return np.minimum(ranks.first(), ranks.gallery + 1)


class Measure(NamedTuple):
    """A formula with its k."""

    formula: Formula
    k: float = math.inf
    percent: bool = False

    @staticmethod
    def named(name: Any) -> "Measure":
        match = re.fullmatch(r"(\w+)@(-?\d+)(%?)", name) if isinstance(name, str) else None
        if match and (found := FORMULAS.get(f"{match[1]}@k")):
            if int(match[2]) < 1:
                raise InputError(f"k must be at least 1, got {name!r}.")
            if match[3] and (found.value is not hit or int(match[2]) > 100):
                raise InputError(f"Only recall, hit_rate and cmc take a percentage, from 1% to 100%; got {name!r}.")
            return Measure(found, int(match[2]), bool(match[3]))
        if isinstance(name, str) and name in FORMULAS and not name.endswith("@k"):
            return Measure(FORMULAS[name])
        digits = re.search(r"[1-9]\d*", str(name))
        spelt = [known.replace("@k", f"@{digits[0] if digits else 10}") for known in FORMULAS]
        raise InputError(
            f"There is no retrieval metric {name!r}.{suggestion(name, spelt)} The names are "
            f"{', '.join(FORMULAS)}, with a whole number for k, or a whole percentage as in recall@1%."
        )

    def depth(self, positives: np.ndarray, gallery: Any) -> Any:
        """How far down the ranking it looks."""
        if self.formula.to_r:
            return positives
        return max(1, round(gallery * self.k / 100)) if self.percent else self.k

    def __call__(self, ranks: Ranks) -> np.ndarray:
        """The value of each query; undefined where R is 0."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.formula.value(ranks, self.depth(ranks.positives, ranks.gallery))


EMPTY_ACTIONS = ("skip", "neg", "pos", "error")


def fill_empty(values: np.ndarray, empty: np.ndarray, action: str, worst: float = 0.0) -> np.ndarray:
    """Gives queries without a positive their value: NaN, which marks them as skipped, the worst or the best."""
    return np.where(empty, {"neg": worst, "pos": 1.0}.get(action, math.nan), values)


def no_positive(query: Any) -> InputError:
    return InputError(
        f'Query {query!r} has no positive, and empty_target_action is "error". To leave such queries out pass '
        '"skip", to count them as misses "neg".'
    )
