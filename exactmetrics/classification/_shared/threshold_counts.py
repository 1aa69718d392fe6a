"""Exact counts at the thresholds of a curve, from scores that stay on their ranks.

Each rank counts its own negatives that reach each threshold, a few classes at a time. The counts are then added up over
the ranks. Only the scores that serve as thresholds are sent.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from ...core import Job
from ...kernels.sorted_counts import (
    Labelled,
    count_at_all,
    count_negatives,
    count_reaching,
    counts_without_sorting,
    distinct,
    sorted_negatives,
)
from ...kernels.sorting import sort_scores
from ...kernels.threads import in_threads

_BLOCK = 2**21  # scores that one thread sorts at a time, unless one class has more


class ThresholdCounts(NamedTuple):
    """One class against the rest, at ascending thresholds. Metrics share these arrays, so never write to them.

    The counts are integers, or float64 if the samples have real weights.

    Attributes:
        thresholds: the scores at which the counts are taken.
        tp: how many positives reach each threshold.
        fp: how many negatives reach each threshold.
        tied: how many negatives equal each threshold, if the thresholds are the positives' scores; else None.
        positives: the number of positives.
        negatives: the number of negatives.
    """

    thresholds: np.ndarray
    tp: np.ndarray
    fp: np.ndarray
    tied: np.ndarray | None
    positives: float
    negatives: float

    def as_rates(self) -> "ThresholdCounts":
        """With the positives' counts scaled to add up to 1, and the negatives' likewise."""
        tied = None if self.tied is None else self.tied / self.negatives
        return ThresholdCounts(self.thresholds, self.tp / self.positives, self.fp / self.negatives, tied, 1, 1)

    def gained(self) -> np.ndarray:
        """How many positives reach each threshold but not the next."""
        gained = np.empty_like(self.tp)
        np.subtract(self.tp[:-1], self.tp[1:], out=gained[:-1])
        gained[-1:] = self.tp[-1:]
        return gained

    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and true positives at the corners of the ROC curve, from left to right."""
        if self.tied is None:
            return self.fp[::-1], self.tp[::-1]
        fp = np.column_stack([self.fp, self.fp - self.tied]).ravel()[::-1]
        tp = np.column_stack([self.tp, self.tp - self.gained()]).ravel()[::-1]
        return np.append(fp, self.negatives), np.append(tp, self.positives)


class Scores(Protocol):
    """One rank's scores, class by class."""

    def positives(self) -> list[np.ndarray]:
        """The scores of each class's positives, in any order. The caller may overwrite them."""

    def count_negatives(self, thresholds: list[np.ndarray]) -> list[np.ndarray]:
        """For each class, `count_reaching` of its negatives at its thresholds, with ties."""


class HostScores(Scores):
    """Scores in NumPy, whose negatives can also be listed."""

    columns: int

    @property
    def rows(self) -> int:
        """At most how many scores a class has."""
        raise NotImplementedError

    def labelled(self, columns: range) -> list[Labelled]:
        """The scores of each of these classes, with the label 0 for its negatives."""
        raise NotImplementedError

    def negatives(self, columns: range) -> list[np.ndarray]:
        """The scores of the negatives of each of these classes, ascending."""
        return list(map(sorted_negatives, self.labelled(columns)))

    def count_negatives(self, thresholds: list[np.ndarray]) -> list[np.ndarray]:
        def count_block(block: range) -> list[np.ndarray]:
            own = thresholds[block.start : block.stop]
            if counts_without_sorting(self.rows):
                return list(map(count_negatives, self.labelled(block), own))
            return [count_reaching(*pair, ties=True) for pair in zip(self.negatives(block), own, strict=True)]

        return _flat(in_threads(count_block, blocks(self.rows, self.columns)))


def at_positives(scores: Scores, job: Job) -> list[ThresholdCounts]:
    """Collective. Each class's counts at the distinct scores of its positives, which is all that an area needs."""
    positives = _from_all_ranks(scores.positives(), job)
    thresholds, tps = zip(*map(distinct, positives), strict=True)
    counts = _summed(scores.count_negatives(list(thresholds)), job)
    return [
        ThresholdCounts(at, tp, count[: len(at)], count[len(at) : -1], len(own), int(count[-1]))
        for own, at, tp, count in zip(positives, thresholds, tps, counts, strict=True)
    ]


def at_every_score(scores: HostScores, job: Job) -> list[ThresholdCounts]:
    """Collective. Each class's counts at all its distinct scores."""
    positives = _from_all_ranks(scores.positives(), job)
    negatives = _flat(in_threads(scores.negatives, blocks(scores.rows, scores.columns)))
    others = negatives if job.peers.size == 1 else _from_all_ranks([distinct(own)[0] for own in negatives], job)
    thresholds, tps, fps = zip(*map(count_at_all, positives, negatives, others), strict=True)
    return [  # every score reaches the lowest threshold
        ThresholdCounts(at, tp, fp, None, int(tp[:1].sum()), int(fp[:1].sum()))
        for at, tp, fp in zip(thresholds, tps, _summed(list(fps), job), strict=True)
    ]


def narrowed_to_positives(counts: ThresholdCounts) -> ThresholdCounts:
    """What `at_positives` gives for a class, from what `at_every_score` gave."""
    places = np.flatnonzero(np.append(counts.tp[:-1] != counts.tp[1:], counts.tp[-1:] > 0))
    fp = counts.fp.take(places)
    higher = counts.fp.take(places + 1, mode="clip") * (places + 1 < len(counts.fp))
    return counts._replace(
        thresholds=counts.thresholds.take(places), tp=counts.tp.take(places), fp=fp, tied=fp - higher
    )


def blocks(rows: int, columns: int, scores: int | None = None) -> list[range]:
    """Runs of classes with about so many scores in each; by default, as many as one thread sorts at a time."""
    width = max(1, (scores or _BLOCK) // max(rows, 1))
    return [range(start, min(start + width, columns)) for start in range(0, columns, width)]


def _flat(lists: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    return [array for arrays in lists for array in arrays]


def _from_all_ranks(columns: list[np.ndarray], job: Job) -> list[np.ndarray]:
    """Collective. Each column's values on all ranks, ascending."""
    if job.peers.size > 1:
        ranks = [np.split(flat, ends) for flat, ends in job.gather([np.concatenate(columns), _ends(columns)])]
        columns = [np.concatenate(pieces) for pieces in zip(*ranks, strict=True)]
    return list(map(sort_scores, columns))


def _summed(counts: list[np.ndarray], job: Job) -> list[np.ndarray]:
    """Collective. The sum of each array over the ranks."""
    return counts if job.peers.size == 1 else np.split(job.sum(np.concatenate(counts)), _ends(counts))


def _ends(arrays: list[np.ndarray]) -> np.ndarray:
    """Where to split the concatenation of these arrays to get them back."""
    return np.cumsum([*map(len, arrays)])[:-1]
