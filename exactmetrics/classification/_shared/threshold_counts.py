"""Exact counts at the thresholds of a curve, from scores that stay on their ranks.

Only the positives' scores travel. Each rank sorts its own negatives, a few classes at a time, and counts
those that reach each positive; the counts are then added up over the ranks.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ...distributed import Peers
from ...kernels.threads import in_threads, sort

_BLOCK = 2**21  # scores that one thread sorts at a time, unless one class has more
_RUN = 2**15  # cuts that are placed at a time, in cache
_FEW = 2**9


class ThresholdCounts(NamedTuple):
    """One class against the rest, at ascending thresholds.

    Attributes:
        cuts: the thresholds.
        tp: the positives that reach each.
        fp: the negatives that reach each.
        tied: the negatives that equal each; None on a fixed grid.
        positives: all positives.
        negatives: all negatives.
    """

    cuts: np.ndarray
    tp: np.ndarray
    fp: np.ndarray
    tied: np.ndarray | None
    positives: int
    negatives: int

    def gained(self) -> np.ndarray:
        """The positives that reach each threshold and not the next."""
        gained = self.tp.copy()
        gained[:-1] -= self.tp[1:]
        return gained


class Scores(Protocol):
    """One rank's scores, class by class."""

    columns: int

    @property
    def rows(self) -> int:
        """At most how many scores a class has."""

    def positives(self) -> list[np.ndarray]:
        """For each class, in memory of their own and in any order."""

    def negatives(self, columns: range) -> list[np.ndarray]:
        """For each of these classes, ascending."""


def tally(scores: Scores, peers: Peers, every_score: bool) -> list[ThresholdCounts]:
    """Collective. The thresholds of a class are its positives' distinct scores, or else all its distinct scores."""
    width = max(1, _BLOCK // max(scores.rows, 1))
    blocks = [range(start, min(start + width, scores.columns)) for start in range(0, scores.columns, width)]
    positives = _merged(scores.positives(), peers)
    if every_score:
        held = _flat(in_threads(scores.negatives, blocks))
        others = _merged([_distinct(negatives)[0] for negatives in held], peers)
        cuts = [_distinct(sort(np.concatenate(both)))[0] for both in zip(positives, others, strict=True)]
        missed = list(map(_below, positives, cuts))
        counts = list(map(_count, held, cuts))
    else:
        cuts, missed = map(list, zip(*map(_distinct, positives), strict=True))
        counts = _flat(in_threads(lambda block: [*map(_count, scores.negatives(block), cuts[block.start :])], blocks))
    if peers.size > 1:
        counts = np.split(peers.reduce(np.concatenate(counts)), np.cumsum([*map(len, counts)])[:-1])
    return [
        ThresholdCounts(cut, len(own) - lower, count[: len(cut)], count[len(cut) : -1], len(own), int(count[-1]))
        for own, cut, lower, count in zip(positives, cuts, missed, counts, strict=True)
    ]


def _flat(lists: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    return [array for arrays in lists for array in arrays]


def _merged(columns: list[np.ndarray], peers: Peers) -> list[np.ndarray]:
    """Each column's values on all ranks, ascending."""
    if peers.size > 1:
        mine = np.concatenate(columns), np.cumsum([*map(len, columns)])[:-1]
        ranks = [np.split(flat.numpy(), ends.numpy()) for flat, ends in peers.gather([*map(torch.from_numpy, mine)])]
        columns = [np.concatenate(pieces) for pieces in zip(*ranks, strict=True)]
    return list(map(sort, columns))


def _distinct(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and how many values lie below each."""
    first = np.ones(len(ascending), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=first[1:])
    starts = np.flatnonzero(first)
    return ascending.take(starts), starts


def _count(negatives: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """In one array: how many negatives reach each cut, how many equal each, and how many there are."""
    counts = np.zeros(2 * len(cuts) + 1, np.int64)
    counts[-1] = len(negatives)
    negatives = negatives.astype(np.result_type(negatives, cuts), copy=False)  # once, not in every search
    reaching, tied = counts[: len(cuts)], counts[len(cuts) : -1]

    def count_run(start: int) -> None:
        run = cuts[start : start + _RUN]
        below = _below(negatives, run)
        ties = np.flatnonzero(negatives.take(below, mode="clip") == run)
        np.subtract(len(negatives), below, out=reaching[start : start + _RUN])
        tied[start + ties] = negatives.searchsorted(run[ties], "right") - below[ties]

    if len(negatives):
        in_threads(count_run, range(0, len(cuts), _RUN))
    return counts


def _below(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """`searchsorted` for ascending cuts."""
    if len(cuts) < _FEW:
        return values.searchsorted(cuts)
    low, high = values.searchsorted(cuts[[0, -1]])
    between = values[low:high]
    if len(between) > 4 * len(cuts):
        return between.searchsorted(cuts) + low
    # A stable sort merges the two runs in one pass, and puts a cut before the values that equal it.
    order = np.argsort(np.concatenate([cuts, between]), kind="stable")
    return np.flatnonzero(order < len(cuts)) - np.arange(-low, len(cuts) - low)
