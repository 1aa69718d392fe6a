"""The positions of a query's marked pairs, found by sorting only those and counting the other rows between them."""

from collections.abc import Callable

import numpy as np

from ..kernels.neighbors import place_values
from .pairs import Exclusions

# `positions_by_sorting` describes both.
Marked = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Block = tuple[np.ndarray, ...]


def by_estimates(
    marked: Marked, exclusions: Exclusions, queries: np.ndarray, values: np.ndarray, slack: np.ndarray
) -> Block:
    """For those queries whose estimates, one for each gallery row, leave no doubt."""
    size, (place, rows) = values.shape[1], marked(queries)
    at = place * size + rows
    counts = rows_between(values, skipped(exclusions, queries, size, at), slack, place, values.take(at))
    return decided(queries, place, counts)


def by_keys(marked: Marked, exclusions: Exclusions, ties: str, queries: np.ndarray, keys: np.ndarray) -> Block:
    """For all queries, from the true key of every gallery row."""
    size, (place, rows) = keys.shape[1], marked(queries)
    at, used = place * size + rows, _filled(place, len(keys))
    # A row with the key of a marked pair is ahead of it if its number is below that pair's cut.
    levels, cuts = np.full(used.shape, np.inf), np.full(used.shape, 0 if ties == "optimistic" else size)
    levels[used] = keys.take(at)
    if ties == "index":
        cuts[used] = rows
        cuts = _in_order_of(levels, cuts)
    levels.sort()
    counts, _ = place_values(keys, skipped(exclusions, queries, size, at), np.zeros(len(keys)), levels, cuts, 0)
    return queries, *_positions(used, counts), np.ones(len(queries), bool)


def skipped(exclusions: Exclusions, queries: np.ndarray, size: int, marked: np.ndarray) -> np.ndarray:
    """A mask of the pairs that are excluded or marked. The latter are given as places in the flattened mask."""
    skip = np.ascontiguousarray(exclusions.holds(queries[:, None], np.arange(size)))
    skip.reshape(-1)[marked] = True
    return skip


def rows_between(
    values: np.ndarray, skip: np.ndarray, slack: np.ndarray, place: np.ndarray, marked: np.ndarray
) -> np.ndarray:
    """For each of a query's marked estimates, in order, how many values lie between it and the one before.

    The last column is positive for the queries that have a value too close to a marked one to tell which comes first.
    """
    used = _filled(place, len(values))
    levels = np.full(used.shape, np.inf)
    levels[used] = marked
    levels.sort()
    # Both keys of a comparison are uncertain. Twice the slack also covers the rounding of the estimates here.
    levels += 2 * slack[:, None]
    counts, doubts = place_values(values, skip, 4 * slack, levels, None, 16 * len(values))
    counts[:, -1] = 1 if doubts is None else np.bincount(doubts[:, 0], minlength=len(values))
    return counts


def decided(queries: np.ndarray, place: np.ndarray, counts: np.ndarray) -> Block:
    """The result for those queries whose `rows_between` are not in doubt."""
    sure = counts[:, -1] == 0
    used = _filled(place, len(queries), counts.shape[1] - 1)[sure]
    return queries[sure], *_positions(used, counts[sure]), np.zeros(len(used), bool)


def _positions(used: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = counts[:, :-1] + 1
    return np.repeat(np.arange(len(used)), used.sum(1)), steps.cumsum(1, out=steps)[used]


def _filled(place: np.ndarray, queries: int, width: int | None = None) -> np.ndarray:
    """A mask with a row for each query, which starts with as many true entries as the query has marked pairs."""
    sizes = np.diff(np.searchsorted(place, np.arange(queries + 1)))
    return np.arange(sizes.max(initial=0) if width is None else width) < sizes[:, None]


def _in_order_of(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each row's numbers, sorted by key and then by number. Two plain sorts are several times faster than a lexsort."""
    order = keys.argsort()
    keys, runs = np.take_along_axis(keys, order, 1), np.zeros_like(numbers)
    np.cumsum(keys[:, 1:] != keys[:, :-1], 1, out=runs[:, 1:])
    runs *= numbers.max(initial=0) + 1
    return np.sort(np.take_along_axis(numbers, order, 1) + runs) - runs
