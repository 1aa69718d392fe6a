"""Counts at thresholds, from NumPy arrays of float32 or float64 scores. No score that counts is NaN."""

import itertools
import math

import numpy as np

from . import extension
from .dispatch import kernel
from .sorting import sort_scores
from .threads import available_threads, in_threads

Labelled = list[tuple[np.ndarray, np.ndarray]]  # one class's scores and their int8 labels, in one or more pieces

_RUN = 2**15  # thresholds that are searched for at a time, so that they stay in the cache
_FEW = 2**9  # below this many thresholds, a plain binary search is the fastest
_IN_CACHE = 2**15  # scores that are partitioned at a time, unless the thresholds are many
_WORTH_PARTITIONING = 2**10  # scores
_WORTH_A_THREAD = 2**18  # scores
_MOST_THREADS = 8  # each reads all scores


def _dtype_of(pieces: Labelled) -> np.dtype:
    return np.result_type(*{scores.dtype for scores, _ in pieces})


def _select(into: np.ndarray, piece: tuple[np.ndarray, np.ndarray], label: int, low: float, high: float) -> int:
    scores, labels = np.ascontiguousarray(piece[0], into.dtype), np.ascontiguousarray(piece[1])
    scores = scores if scores.flags.aligned else scores.copy()
    return extension.functions.select_scores(into, scores, labels, label, low, high)


def _with_label(pieces: Labelled, label: int) -> np.ndarray:
    chosen, count = np.empty(sum(len(scores) for scores, _ in pieces), _dtype_of(pieces)), 0
    for piece in pieces:
        count += _select(chosen[count:], piece, label, -math.inf, math.nan)
    return chosen[:count]


@kernel(compiled=lambda pieces: _with_label(pieces, 1))
def positive_scores(pieces: Labelled) -> np.ndarray:
    """A new array of the scores whose label is 1."""
    return np.concatenate([scores.compress(labels == 1) for scores, labels in pieces])


@kernel(compiled=lambda pieces: sort_scores(_with_label(pieces, 0)))
def sorted_negatives(pieces: Labelled) -> np.ndarray:
    """A new array of the scores whose label is 0, ascending."""
    scores, others = np.concatenate([each for each, _ in pieces]), np.concatenate([each != 0 for _, each in pieces])
    np.putmask(scores, others, -np.inf)  # sorting moves these to the front, where they are cut off
    return sort_scores(scores)[np.count_nonzero(others) :]


def _trimmed(count: int, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """The first entries of each array. A short view would keep a long array alive, so that is copied."""
    return tuple(each[:count] if 2 * count > len(each) else each[:count].copy() for each in arrays)


def _distinct_compiled(ascending: np.ndarray) -> tuple[np.ndarray, ...]:
    values, reaching = np.empty_like(ascending), np.empty(len(ascending), np.int64)
    return _trimmed(extension.functions.list_distinct(values, ascending, reaching), values, reaching)


@kernel(compiled=_distinct_compiled)
def distinct(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and how many values reach each."""
    first = np.ones(len(ascending), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=first[1:])
    starts = np.flatnonzero(first)
    return ascending.take(starts), np.subtract(len(ascending), starts, out=starts)


def _count_at_all_compiled(positives: np.ndarray, negatives: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, ...]:
    size, dtype = len(positives) + len(others), np.result_type(positives, others)
    results = np.empty(size, dtype), np.empty(size, np.int64), np.empty(size, np.int64)
    inputs = positives.astype(dtype, copy=False), others.astype(dtype, copy=False)
    thresholds, tp, fp = _trimmed(extension.functions.merge_distinct(*inputs, *results), *results)
    return thresholds, tp, fp if others is negatives else count_reaching(negatives, thresholds, ties=False)[:-1]


@kernel(compiled=_count_at_all_compiled)
def count_at_all(positives: np.ndarray, negatives: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct values of `positives` and `others`, and how many positives and how many negatives reach each.

    All three are ascending. It is fastest if `others` is `negatives` itself.
    """
    both = np.concatenate([positives, others])
    both.sort(kind="stable")  # it finds the two runs, and merges them in one pass
    thresholds = distinct(both)[0]
    return thresholds, *(count_reaching(each, thresholds, ties=False)[:-1] for each in (positives, negatives))


def counts_without_sorting(rows: int) -> bool:
    """Whether `count_negatives` is faster on so many scores than `count_reaching` after a sort."""
    return rows >= _WORTH_PARTITIONING and extension.level not in (None, "portable")


def _count_negatives_compiled(pieces: Labelled, thresholds: np.ndarray) -> np.ndarray:
    """Partitions the scores around the thresholds, which is less work than sorting them."""
    if extension.level == "portable" or not len(thresholds):
        return NotImplemented
    thresholds = thresholds.astype(np.result_type(_dtype_of(pieces), thresholds), copy=False)
    size, rows = len(thresholds), sum(len(scores) for scores, _ in pieces)
    counts = np.zeros(2 * size + 1, np.int64)
    counts[-1] = rows - sum(np.count_nonzero(labels) for _, labels in pieces)

    def count_between(span: tuple[int, int]) -> None:
        """Counts the scores from the span's first threshold up to the next span's."""
        start, stop = span
        at, high = thresholds[start:stop], thresholds[stop] if stop < size else math.nan
        sums, block = (counts[start:stop], counts[size + start : size + stop]), min(max(_IN_CACHE, 2 * len(at)), 2**30)
        scores, spare = np.empty((2, min(2 * block, rows)), thresholds.dtype)
        held = 0
        for piece in _at_most(block, pieces):
            held += _select(scores[held:], piece, 0, at[0], high)
            if held >= block:
                extension.functions.add_counts(scores[:held], at, spare, *sums)
                held = 0
        extension.functions.add_counts(scores[:held], at, spare, *sums)

    spans = list(itertools.pairwise([0, *_even_cuts(pieces, rows, thresholds), size]))
    in_threads(count_between, spans)
    for start, stop in reversed(spans[:-1]):
        counts[start:stop] += counts[stop]
    return counts


def _at_most(length: int, pieces: Labelled) -> Labelled:
    return [(x[at : at + length], y[at : at + length]) for x, y in pieces for at in range(0, len(x), length)]


def _even_cuts(pieces: Labelled, rows: int, thresholds: np.ndarray) -> list[int]:
    """Places among the thresholds that give each thread about as many scores."""
    threads = min(available_threads(), rows // _WORTH_A_THREAD, _MOST_THREADS)
    if threads < 2:
        return []
    sample = np.concatenate([scores[:: rows // 1021 + 1] for scores, _ in pieces])
    places = np.sort(thresholds.searchsorted(sample[sample >= thresholds[0]]))
    cuts = {int(share[0]) for share in np.array_split(places, threads)[1:] if len(share)}
    return sorted(cuts - {0, len(thresholds)})


@kernel(compiled=_count_negatives_compiled)
def count_negatives(pieces: Labelled, thresholds: np.ndarray) -> np.ndarray:
    """`count_reaching`, with ties, of the scores whose label is 0. The thresholds are distinct."""
    return count_reaching(sorted_negatives(pieces), thresholds, ties=True)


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
