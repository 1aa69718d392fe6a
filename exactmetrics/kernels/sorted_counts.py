"""Counts at thresholds, from sorted NumPy arrays of scores."""

import numpy as np

from .threads import in_threads

_RUN = 2**15  # thresholds that are searched for at a time, so that they stay in the cache
_FEW = 2**9  # below this many thresholds, a plain binary search is the fastest


def distinct(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and how many values lie below each."""
    first = np.ones(len(ascending), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=first[1:])
    starts = np.flatnonzero(first)
    return ascending.take(starts), starts


def count_below(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many scores lie below each threshold. Both arrays are ascending."""
    if len(thresholds) < _FEW:
        return scores.searchsorted(thresholds)
    low, high = scores.searchsorted(thresholds[[0, -1]])
    between = scores[low:high]
    if len(between) > 4 * len(thresholds):
        return between.searchsorted(thresholds) + low
    # A stable sort merges the two runs in one pass, and puts a threshold before the scores that equal it.
    order = np.argsort(np.concatenate([thresholds, between]), kind="stable")
    return np.flatnonzero(order < len(thresholds)) - np.arange(-low, len(thresholds) - low)


def count_reaching(scores: np.ndarray, thresholds: np.ndarray, ties: bool) -> np.ndarray:
    """In one array: how many scores reach each threshold; with `ties`, how many equal each; and how many there are.

    Both arrays are ascending. The results for parts of the scores add up to the result for all of them.
    """
    counts = np.zeros((1 + ties) * len(thresholds) + 1, np.int64)
    counts[-1] = len(scores)
    scores = scores.astype(np.result_type(scores, thresholds), copy=False)  # once, not in every search
    reaching, tied = counts[: len(thresholds)], counts[len(thresholds) : -1]

    def count_run(start: int) -> None:
        run = thresholds[start : start + _RUN]
        below = count_below(scores, run)
        np.subtract(len(scores), below, out=reaching[start : start + _RUN])
        if ties:
            equal = np.flatnonzero(scores.take(below, mode="clip") == run)
            tied[start + equal] = scores.searchsorted(run[equal], "right") - below[equal]

    if len(scores):
        in_threads(count_run, range(0, len(thresholds), _RUN))
    return counts
