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
    # From judgments, other selections of the same rankings. In each, `positives` counts the rows of that kind.
    graded: "Hits | None" = None  # the rows of a grade above 0, whatever the relevance level
    negatives: "Hits | None" = None  # the rows that are judged not relevant; a grade below 0 is no such judgment
    judged: "Hits | None" = None  # the rows of any grade

    @staticmethod
    def from_judgments(
        found: tuple[np.ndarray, np.ndarray, np.ndarray],
        judgments: tuple[np.ndarray, np.ndarray],
        queries: int,
        gallery: int | np.ndarray,
        level: float | None = None,
    ) -> "Hits":
        """The hits of rankings whose rows have grades.

        Args:
            found: query, position and grade of the judged rows that were ranked, by query and position. Rows that no
                requested formula needs may be missing.
            judgments: query and grade of all judgments, in any order.
            queries: how many there are. They are numbered from 0.
            gallery: how many rows were ranked, for all queries or for each.
            level: the least grade of a positive. By default, every grade above 0 is one.
        """
        (query, position, grade), (owner, grades) = found, judgments

        def relevant(grade: np.ndarray) -> np.ndarray:
            return grade > 0 if level is None else grade >= level

        def rows(test: Callable[[np.ndarray], np.ndarray], **more: Any) -> Hits:
            counts, kept = np.bincount(owner[test(grades)], minlength=queries), test(grade)
            return Hits(query[kept], position[kept], counts, gallery, grade[kept], **more)

        best = np.flatnonzero(grades > 0)
        best = best[np.lexsort((-grades[best], owner[best]))]
        counts = np.bincount(owner[best], minlength=queries)
        ideal = Hits(owner[best], places(owner[best]) + 1, counts, gallery, grades[best])
        return rows(
            relevant,
            graded=rows(lambda grade: grade > 0, ideal=ideal),
            negatives=rows(lambda grade: (grade >= 0) & ~relevant(grade)),
            judged=rows(np.isfinite),
        )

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
    graded: bool = False  # whether it needs all rows of a grade above 0, whatever the relevance level
    all_judged: bool = False  # whether it needs the judged rows that are not relevant, too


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


@formula("ndcg", "ndcg@k", graded=True)
def ndcg(hits: Hits, k: Any) -> np.ndarray:
    """Gains over log2(position + 1), relative to the best order of all judged rows, as in trec_eval."""
    hits = hits.graded or hits
    if hits.ideal is not None:
        best = _dcg(hits.ideal, k)
    else:
        depths = np.minimum(hits.positives, k).astype(np.int64)
        best = np.cumsum(_discounts(int(depths.max(initial=0)), k))[depths]
    return np.divide(_dcg(hits, k), best, out=np.zeros(len(best)), where=best != 0)


def _dcg(hits: Hits, k: Any) -> np.ndarray:
    first, last = hits.tied or (hits.position, hits.position)
    discounts = _discounts(int(min(last.max(initial=0), k + 1)), k)
    end = len(discounts) - 1
    if hits.tied is None:
        return hits.sum(hits.gain * discounts[first.clip(max=end)])
    sums = np.cumsum(discounts)
    shared = (sums[last.clip(max=end)] - sums[(first - 1).clip(max=end)]) / (last - first + 1)
    return hits.sum(hits.gain * np.where(first == last, discounts[first.clip(max=end)], shared))


def _discounts(deepest: int, k: float) -> np.ndarray:
    """The discount of each position from 0 to `deepest`. It is 0 at position 0 and beyond k."""
    discounts, counted = np.zeros(deepest + 1), int(min(deepest, k))
    discounts[1 : counted + 1] = _first_discounts(1 << counted.bit_length())[:counted]
    return discounts


@functools.cache
def _first_discounts(count: int) -> np.ndarray:
    return 1 / np.fromiter(map(math.log2, range(2, count + 2)), float, count)  # NumPy's log2 varies with the processor


@formula("bpref", all_judged=True)
def binary_preference(hits: Hits, k: Any) -> np.ndarray:
    """The mean over the positives of 1 - min(n, R) / min(N, R), as in trec_eval; 0 for a positive that is not found.

    N rows are judged not relevant, and n of them are ahead of the positive.
    """
    negatives, r = hits.negatives, hits.positives[hits.query]
    assert negatives is not None
    span = max(hits.position.max(initial=0), negatives.position.max(initial=0)) + 1
    keys, start = negatives.query * np.int64(span) + negatives.position, hits.query * np.int64(span)
    ahead = keys.searchsorted(start + hits.position) - keys.searchsorted(start)
    most = np.minimum(negatives.positives[hits.query], r).clip(min=1)
    return hits.sum(1 - np.minimum(ahead, r) / most) / hits.positives


@formula("judged@k", all_judged=True)
def judged(hits: Hits, k: Any) -> np.ndarray:
    """The share of the top k, or of a shorter ranking, that has a judgment of any grade, as in ir_measures."""
    assert hits.judged is not None
    return hits.judged.sum(1.0, k) / np.clip(hits.judged.gallery, 1, k)


@formula("minp")
def inverse_negative_penalty(hits: Hits, k: Any) -> np.ndarray:
    """R / the position of the last positive, as in fast-reid; 0 if one is not in the gallery."""
    return hits.sum((hits.found == hits.positives[hits.query]) * hits.found / hits.position)


@formula("mean_rank", first_only=True, is_position=True)
@formula("median_rank", first_only=True, is_position=True, median=True)
def first_position(hits: Hits, k: Any) -> np.ndarray:
    """The position of the first positive, from 1; one beyond the gallery if there is none."""
    return np.minimum(hits.first(), hits.gallery + 1)


# The names of trec_eval, and those of ir_measures, BEIR and MTEB. trec_eval prints `P_10` and is asked for `P.10`.
_SPELLINGS = {
    "precision@k": "P_k P.k P@k Precision@k precision_at_k",
    "ir_recall@k": "recall_k recall.k R@k Recall@k recall_at_k",
    "hit_rate@k": "success_k success.k success@k Success@k",
    "r_precision": "Rprec RPrec",
    "map": "AP MAP",
    "map@k": "map_cut_k map_cut.k AP@k MAP@k map_at_k",
    "mrr": "recip_rank RR MRR",
    "mrr@k": "RR@k MRR@k mrr_at_k",
    "ndcg": "nDCG NDCG",
    "ndcg@k": "ndcg_cut_k ndcg_cut.k nDCG@k NDCG@k ndcg_at_k",
    "bpref": "Bpref BPref",
    "judged@k": "Judged@k",
}
_SYNONYMS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}


class Measure(NamedTuple):
    """A formula with its k."""

    formula: Formula
    k: float = math.inf
    percent: bool = False
    needs_qrels: bool = False  # also for spellings such as "R@1", which mean the hit rate where labels are used

    @staticmethod
    def named(name: Any, has_qrels: bool = False) -> "Measure":
        match = re.fullmatch(r"(\w+[@._])(-?\d+)(%?)", name) if isinstance(name, str) else None
        key = f"{match[1]}k" if match else name if isinstance(name, str) and not re.search("[@._]k$", name) else ""
        if found := FORMULAS.get(_SYNONYMS.get(key, key)):
            needs_qrels = found.all_judged or (found.value is recall and key in _SYNONYMS)
            if not match:
                return Measure(found, needs_qrels=needs_qrels)
            if int(match[2]) < 1:
                raise InputError(f"k must be at least 1, got {name!r}.")
            if match[3] and (found.value is not hit or int(match[2]) > 100):
                raise InputError(f"Only recall, hit_rate and cmc take a percentage, from 1% to 100%; got {name!r}.")
            if has_qrels and key == "recall@k":
                k = match[2] + match[3]
                raise InputError(
                    f"With `qrels`, {name!r} is ambiguous. Ask RetrievalMetrics or RunMetrics for 'ir_recall@{k}', the "
                    f"fraction of a query's positives in the top k, or for 'hit_rate@{k}', whether any is."
                )
            return Measure(found, int(match[2]), bool(match[3]), needs_qrels)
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

    def empty(self, hits: Hits) -> np.ndarray:
        """Which queries have no positive, as this formula sees it. Their values are undefined."""
        if self.formula.value is judged and hits.judged:
            return hits.judged.positives == 0
        return (hits.graded if self.formula.graded and hits.graded else hits).positives == 0

    def __call__(self, hits: Hits) -> np.ndarray:
        """The value of each query; see `empty`."""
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
