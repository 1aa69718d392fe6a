"""Exact counts at the thresholds of a curve, from scores that stay on their ranks.

Only the positives' scores travel. Each rank sorts its own negatives, a few classes at a time, and counts
those that reach each positive; the counts are then added up over the ranks.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..distributed import Peers

_BLOCK = 2**21  # scores that one thread sorts at a time, unless one class has more
_WINDOW = 2**11


class Tally(NamedTuple):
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
    rows: int

    def positives(self) -> list[np.ndarray]:
        """For each class, in memory of their own and in any order."""

    def negatives(self, columns: range) -> list[np.ndarray]:
        """For each of these classes, ascending."""


def tally(scores: Scores, peers: Peers, every_score: bool) -> list[Tally]:
    """Collective. The thresholds of a class are its positives' distinct scores, or else all its distinct scores."""
    width = max(1, _BLOCK // max(scores.rows, 1))
    blocks = [range(start, min(start + width, scores.columns)) for start in range(0, scores.columns, width)]
    positives = _merged(scores.positives(), peers)
    if every_score:
        held = _flat(in_threads(scores.negatives, blocks))
        others = _merged([_distinct(negatives)[0] for negatives in held], peers)
        cuts = [_distinct(np.sort(np.concatenate(both)))[0] for both in zip(positives, others, strict=True)]
        missed = list(map(_below, positives, cuts))
        counts = list(map(_count, held, cuts))
    else:
        cuts, missed = map(list, zip(*map(_distinct, positives), strict=True))
        counts = _flat(in_threads(lambda block: [*map(_count, scores.negatives(block), cuts[block.start :])], blocks))
    if peers.size > 1:
        counts = np.split(peers.reduce(np.concatenate(counts)), np.cumsum([*map(len, counts)])[:-1])
    return [
        Tally(cut, len(own) - lower, count[: len(cut)], count[len(cut) : -1], len(own), int(count[-1]))
        for own, cut, lower, count in zip(positives, cuts, missed, counts, strict=True)
    ]


def in_threads(function: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """`map`, on as many threads as torch may use. NumPy lets go of the interpreter while it sorts."""
    threads = min(torch.get_num_threads(), len(jobs))
    if threads < 2:
        return list(map(function, jobs))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, jobs))


def _flat(lists: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    return [array for arrays in lists for array in arrays]


def _merged(columns: list[np.ndarray], peers: Peers) -> list[np.ndarray]:
    """Each column's values on all ranks, ascending."""
    if peers.size > 1:
        mine = np.concatenate(columns), np.cumsum([*map(len, columns)])[:-1]
        ranks = [np.split(flat.numpy(), ends.numpy()) for flat, ends in peers.gather([*map(torch.from_numpy, mine)])]
        columns = [np.concatenate(pieces) for pieces in zip(*ranks, strict=True)]
    for column in columns:
        column.sort()
    return columns


def _distinct(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and how many values lie below each."""
    first = np.ones(len(ascending), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=first[1:])
    starts = np.flatnonzero(first)
    return ascending.take(starts), starts


def _count(negatives: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """In one array: how many negatives reach each cut, how many equal each, and how many there are."""
    counts = np.zeros(2 * len(cuts) + 1, np.int64)
    if total := len(negatives):
        below = _below(negatives, cuts)
        ties = np.flatnonzero(negatives.take(below, mode="clip") == cuts)
        np.subtract(total, below, out=counts[: len(cuts)])
        counts[len(cuts) + ties] = _below(negatives, cuts[ties], "right") - below[ties]
        counts[-1] = total
    return counts


def _below(values: np.ndarray, cuts: np.ndarray, side: Any = "left") -> np.ndarray:
    """`searchsorted` for ascending cuts. A run of them is looked up in the window that it spans, in cache."""
    if len(cuts) <= _WINDOW:
        return values.searchsorted(cuts, side)
    places = np.empty(len(cuts), np.int64)
    edges = [*values.searchsorted(cuts[::_WINDOW], side).tolist(), len(values)]
    for start, low, high in zip(range(0, len(cuts), _WINDOW), edges, edges[1:], strict=False):
        run = slice(start, start + _WINDOW)
        np.add(values[low:high].searchsorted(cuts[run], side), low, out=places[run])
    return places
