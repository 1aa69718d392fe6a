"""Every retrieval metric, as a pure function of the positions of each query's positives.

For one query, R is its number of positives, h(k) how many are in the top k, and S(k) the sum of h(i) / i over the
positives at positions i <= k.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.options import suggestion
from ...errors import InputError
from ...search.pairs import places


@dataclass
class Hits:
    """Where the positives of some queries lie, by query and position. Those too far down to matter may be missing."""

    query: np.ndarray
    position: np.ndarray  # from 1
    positives: np.ndarray  # R of each query
    gallery: int | np.ndarray  # how many rows are searched
    gain: np.ndarray | float = 1.0
    ideal: "Hits | None" = None  # all judged rows, best first; None if every gain is 1
    tied: tuple[np.ndarray, np.ndarray] | None = None  # first and last position of each tie, to average over

    @functools.cached_property
    def found(self) -> np.ndarray:
        """For each positive, h at its own position: 1 for a query's first positive, and so on."""
        return places(self.query) + 1

    def sum(self, terms: Any, k: Any = math.inf) -> np.ndarray:
        """For each query, the sum of the terms of its positives in the top k, added in the order of position."""
        within = self.position <= (k[self.query] if isinstance(k, np.ndarray) else k)
        return np.bincount(self.query, terms * within, len(self.positives))

    def first(self) -> np.ndarray:
        """The position of each query's first positive; infinite if none was found."""
        first = np.full(len(self.positives), math.inf)
        first[self.query[self.found == 1]] = self.position[self.found == 1]
        return first


class Formula(NamedTuple):
    value: Callable[[Hits, Any], np.ndarray]
    first_only: bool = False  # whether the first positive alone decides
    to_r: bool = False  # whether its cut-off is R, in place of k
    is_position: bool = False  # lower is better, and it is not bounded by 1
    median: bool = False  # over queries, in place of the mean


FORMULAS: dict[str, Formula] = {}


def formula(*names: str, **traits: bool) -> Callable[[Any], Any]:
    """Registers a function of the `Hits` and k. A name without "@k" gets an infinite k."""

    def register(function: Any) -> Any:
        FORMULAS.update(dict.fromkeys(names, Formula(function, **traits)))
        return function

    return register


@formula("recall@k", "hit_rate@k", "cmc@k", first_only=True)
def hit(hits: Hits, k: Any) -> np.ndarray:
    """1 if h(k) > 0: recall in metric learning, place recognition and CLIP, the CMC of re-identification."""
    return np.minimum(hits.sum(1.0, k), 1.0)


@formula("ir_recall@k")
def recall(hits: Hits, k: Any) -> np.ndarray:
    """h(k) / R, as in trec_eval and BEIR."""
    return hits.sum(1.0, k) / hits.positives


@formula("precision@k")
@formula("r_precision", to_r=True)
def precision(hits: Hits, k: Any) -> np.ndarray:
    """h(k) / k, also for a k beyond the gallery, as in trec_eval."""
    return hits.sum(1.0, k) / k


@formula("map", "map@k")
@formula("map@r", to_r=True)
def average_precision(hits: Hits, k: Any) -> np.ndarray:
    """S(k) / R, as in trec_eval and pytorch-metric-learning."""
    return hits.sum(hits.found / hits.position, k) / hits.positives


@formula("map_capped@k")
def average_precision_capped(hits: Hits, k: Any) -> np.ndarray:
    """S(k) / min(k, R), as in sentence-transformers."""
    return hits.sum(hits.found / hits.position, k) / np.minimum(k, hits.positives)


@formula("map_found@k")
def average_precision_found(hits: Hits, k: Any) -> np.ndarray:
    """S(k) / h(k), or 0, as in TorchMetrics and open-metric-learning."""
    return hits.sum(hits.found / hits.position, k) / np.maximum(hits.sum(1.0, k), 1)


@formula("map_trapezoid")
def average_precision_trapezoid(hits: Hits, k: Any) -> np.ndarray:
    """The mean of the precision at each positive and just before it, as in revisited Oxford."""
    before = np.where(hits.position > 1, (hits.found - 1) / np.maximum(hits.position - 1, 1), 1.0)
    return hits.sum((hits.found / hits.position + before) / 2) / hits.positives


@formula("mrr", "mrr@k", first_only=True)
def reciprocal_rank(hits: Hits, k: Any) -> np.ndarray:
    """1 / the position of the first positive, or 0 beyond k."""
    return hits.sum((hits.found == 1) / hits.position, k)


@formula("ndcg@k")
def ndcg(hits: Hits, k: Any) -> np.ndarray:
    """Gains over log2(position + 1), relative to the best order of all judged rows, as in trec_eval."""
    if hits.ideal is not None:
        best = _dcg(hits.ideal, k)
    else:
        depths = np.minimum(hits.positives, k).astype(np.int64)
        best = np.cumsum(_discounts(int(depths.max(initial=0)), k))[depths]
    return np.divide(_dcg(hits, k), best, out=np.zeros(len(best)), where=best != 0)


def _dcg(hits: Hits, k: Any) -> np.ndarray:
    first, last = hits.tied or (hits.position, hits.position)
    discounts = _discounts(int(min(last.max(initial=0), k + 1)), k)
    sums, end = np.cumsum(discounts), len(discounts) - 1
    shared = (sums[last.clip(max=end)] - sums[(first - 1).clip(max=end)]) / (last - first + 1)
    return hits.sum(hits.gain * np.where(first == last, discounts[first.clip(max=end)], shared))


def _discounts(deepest: int, k: float) -> np.ndarray:
    return np.array([1 / math.log2(position + 1) if 0 < position <= k else 0.0 for position in range(deepest + 1)])


@formula("minp")
def inverse_negative_penalty(hits: Hits, k: Any) -> np.ndarray:
    """R / the position of the last positive, as in fast-reid; 0 if one is not in the gallery."""
    return hits.sum((hits.found == hits.positives[hits.query]) * hits.found / hits.position)


@formula("mean_rank", first_only=True, is_position=True)
@formula("median_rank", first_only=True, is_position=True, median=True)
def first_position(hits: Hits, k: Any) -> np.ndarray:
    """The position of the first positive, from 1; one beyond the gallery if there is none."""
    return np.minimum(hits.first(), hits.gallery + 1)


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
        """The last position that the formula looks at."""
        if self.formula.to_r:
            return positives
        return max(1, round(gallery * self.k / 100)) if self.percent else self.k

    def __call__(self, hits: Hits) -> np.ndarray:
        """The value of each query; undefined where R is 0."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.formula.value(hits, self.depth(hits.positives, hits.gallery))


EMPTY_ACTIONS = ("skip", "neg", "pos", "error")


def fill_empty(values: np.ndarray, empty: np.ndarray, action: str, worst: float = 0.0) -> np.ndarray:
    """Gives queries without a positive their value: NaN, which marks them as skipped, the worst or the best."""
    return np.where(empty, {"neg": worst, "pos": 1.0}.get(action, math.nan), values)


def no_positive(query: Any) -> InputError:
    return InputError(
        f'Query {query!r} has no positive, and empty_target_action is "error". To leave such queries out pass '
        '"skip", to count them as misses "neg".'
    )
