"""Verification metrics by name: how well one threshold on the distance tells genuine pairs from impostors."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ..core import Data, Job, Units
from ..core.repetition import repeats
from ..core.state import columns, config
from ..errors import InputError
from ._engine.all_pairs import AllPairs
from ._engine.named import NamedMetric, NamedMetrics
from ._engine.placement import GalleryPlacement
from ._engine.relevance import Relevance
from ._engine.roc import Point, Roc
from .embeddings import EmbeddingMetric

_OUTCOME = "outcome"  # the fact that holds each name's value and details, or says why there are none
_TAR = re.compile(r"tar@((?:\d{1,20}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,2})?)")


class PairMetric(NamedMetric, EmbeddingMetric):
    """One named verification metric: a member of `VerificationMetrics`."""

    def __init__(self, measure: str, **options: Any) -> None:
        _false_accept_rate(measure)
        super().__init__(**options)
        self.measure = measure
        if measure == "eer":
            self._set(higher_is_better=False)

    def derive_key(self) -> tuple[Any, ...]:
        return tuple(getattr(self, option) for option in config.own_parameters(EmbeddingMetric))

    def derive(self, job: Job) -> Units:
        if _OUTCOME in job.facts:  # a slice, which like a batch need not have every row that the options name
            job = copy.copy(job)
            job.is_batch = True
        units = super().derive(job)
        return units if units.facts else Units(facts={_OUTCOME: "There is no genuine pair among these rows."})

    def derive_per_unit(self, job: Job) -> None:
        """Pairs are no units to select from. Each slice is derived from its own rows, and gets the whole's facts."""

    def _search(self, job: Job, relevance: Relevance, placement: GalleryPlacement) -> Units:
        originals = None
        if job.weighted:
            own = np.concatenate([np.zeros(0), *map(columns.weights, job.with_weights().chunks())])
            originals = repeats(np.concatenate(job.gather(own)))
        pairs = AllPairs(relevance, placement, self.min_time_gap is not None, originals)
        return Units(facts={_OUTCOME: _outcome(pairs, {metric.measure for metric in job.metrics})})

    def finish(self, data: Data) -> float:
        if isinstance(data.facts[_OUTCOME], str) and (data.is_batch or data.partial):
            return math.nan
        return self._result(data.facts)[0]

    def _result(self, facts: Mapping[str, Any]) -> tuple[float, dict[str, float]]:
        if isinstance(facts[_OUTCOME], str):
            raise InputError(facts[_OUTCOME])
        return facts[_OUTCOME][self.measure]

    def _why_no_interval(self) -> str:
        return (
            "each sample is in many pairs, so pairs are not independent, and a resampled embedding would match its "
            "own copies. Split the identities into folds, pass slices={'fold': folds}, and read the spread of by_slice"
        )

    def _values_within_set(self, job: Job) -> np.ndarray:
        raise InputError(f"{self._known_as()} judges pairs, so a single sample has no value. Use by_slice for groups.")


class VerificationMetrics(NamedMetrics):
    """Verification metrics over all pairs of one set, or all pairs of a query and a gallery row.

    A pair is *genuine* if the protocol makes one row a positive of the other, and otherwise an *impostor*. A threshold
    accepts all pairs that are at least as near, so pairs at one distance are accepted together.

    | Name | Value |
    |---|---|
    | `tar@f` | the largest true accept rate at a false accept rate of at most f, such as `"tar@1e-4"` |
    | `eer` | the mean of the false accept and false reject rates where they are closest, as in `BinaryEER` |
    | `auc` | the chance that a genuine pair is nearer than an impostor pair, with ties counted half |

    Without a genuine pair or without an impostor pair, `compute` raises an error and `forward` gives NaN.

    Args:
        names: the metrics, which are also the keys of the results.
        prefix: put before each key, as in any `MetricCollection`.
        postfix: put after each key.
        dims: use only this many leading dimensions; or a list of such numbers, as in `RetrievalMetrics`.
        **options: those of `EmbeddingMetric`, which also has the arguments of `update`.

    Examples:
        >>> metrics = VerificationMetrics(["tar@0.1", "auc"])
        >>> metrics.update([[0.0], [1.0], [3.0], [7.0]], ["ann", "ann", "bob", "bob"])
        >>> {name: value.item() for name, value in metrics.compute().items()}
        {'tar@0.1': 0.5, 'auc': 0.75}
        >>> metrics.details()["tar@0.1"]
        {'threshold': 1.0, 'tar': 0.5, 'far': 0.0, 'genuine_pairs': 2, 'impostor_pairs': 4}
    """

    def __init__(
        self,
        names: Sequence[str],
        *,
        prefix: str | None = None,
        postfix: str | None = None,
        dims: int | Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        names = self._names(names, ["tar@1e-3", "eer"])
        super().__init__(PairMetric._for_each(names, dims, options), prefix, postfix)

    def details(self) -> dict[str, dict[str, float]]:
        """For each key of the last `compute`, the numbers of `"genuine_pairs"` and `"impostor_pairs"`.

        `tar@f` and `eer` also have their `"threshold"`, with the `"tar"` and `"far"` that it gives. It is the distance
        or similarity of the farthest pair that is accepted, and infinite if none is. Not collective.
        """
        members = zip(self.keys(), self._members(), strict=True)
        return {str(key): dict(each._result(each._last_result("details").facts)[1]) for key, each in members}


def _false_accept_rate(name: str) -> Fraction | None:
    """The f of `tar@f`, exactly as it was typed; None for the other names."""
    match = _TAR.fullmatch(name) if isinstance(name, str) else None
    if match and Fraction(match[1]) <= 1:
        return Fraction(match[1])
    if name in ("eer", "auc"):
        return None
    raise InputError(
        f"{name!r} is not a verification metric. The names are 'eer', 'auc' and 'tar@f', where f is a false accept "
        "rate from 0 to 1, as in 'tar@1e-3' or 'tar@0.01'."
    )


def _outcome(pairs: AllPairs, names: set[str]) -> dict[str, Any] | str:
    """Collective."""
    impostors, genuine = pairs.totals
    if not genuine:
        return (
            f"There is no genuine pair, only {impostors:,} impostor pairs. Check that some identity has two rows, that "
            "labels or ids are spelt alike on both sides, and what the protocol leaves out."
        )
    if not impostors:
        return (
            f"There is no impostor pair, only {genuine:,} genuine pairs. Check that the rows have more than one "
            "identity, and what the protocol leaves out."
        )
    rates = {name: rate for name in sorted(names) if (rate := _false_accept_rate(name)) is not None}
    points, area = Roc(pairs).solve(list(rates.values()), "eer" in names, "auc" in names)
    counts = {"genuine_pairs": genuine, "impostor_pairs": impostors}
    results: dict[str, Any] = {"auc": (area, counts)}
    for name, point in zip([*rates, "eer"], points, strict=False):
        tar, far = point.genuine / genuine, point.impostors / impostors
        errors = point.impostors * genuine + (genuine - point.genuine) * impostors
        value = errors / (2 * impostors * genuine) if name == "eer" else tar
        results[name] = value, {"threshold": _threshold(point, pairs), "tar": tar, "far": far, **counts}
    return results


def _threshold(point: Point, pairs: AllPairs) -> float:
    measure = pairs.placement.distance.measure
    if point.key > -math.inf:
        return measure(np.array([point.key])).item()
    near, far = measure(np.array([0.0, 1.0]))
    return math.copysign(math.inf, near - far)
