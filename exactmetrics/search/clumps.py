"""Finds clumps of rows that lie far closer to each other than to the rest, as those of a collapsed model do.

The error of an estimate grows with the rows' distance from the centre, so no one centre serves several clumps. Each is
searched by itself instead. Only true keys decide what a clump is, so all parts of a search find the same.
"""

from typing import NamedTuple

import numpy as np

from .space import Space

_TIGHT = 2.0**-20  # the keys within a clump, relative to the usual ones
_PAIRS_A_SAMPLE = 2**16  # a search samples one row for so many of its pairs
_FEWEST_SAMPLES, _MOST_SAMPLES, _TRIES = 32, 512, 8


class Clump(NamedTuple):
    """For each of these queries, these gallery rows have keys below `reach`, and all others have higher ones."""

    queries: np.ndarray
    rows: np.ndarray
    reach: float


def find_clumps(space: Space) -> list[Clump]:
    """Disjoint clumps that hold a noticeable share of the gallery. Rows that are simply equal make no clump.

    Members lie within r of a central row, and no other gallery row lies within 4 r. So a member is within 2 r of every
    member, and over 3 r away from all other rows.
    """
    samples = min(_MOST_SAMPLES, len(space.queries) * len(space.gallery) // _PAIRS_A_SAMPLE)
    if not space.distance.euclidean or samples < _FEWEST_SAMPLES:  # products of clumped rows do not cancel
        return []
    within = space.between(space.gallery, space.gallery)
    untried = np.random.default_rng(0).permutation(len(space.gallery))[:samples]
    taken, radius = np.zeros(len(space.queries), bool), None
    clumps: list[Clump] = []
    while len(untried):
        centres, found = untried[:_TRIES], len(clumps)
        keys = within.keys(np.repeat(centres, len(untried)), np.tile(untried, len(centres))).reshape(len(centres), -1)
        radius = radius or _TIGHT * np.quantile(keys, 0.9)  # squared, as keys are
        covered = np.zeros(len(untried), bool)
        for number, (centre, away) in enumerate(zip(centres, keys, strict=True)):
            if covered[number] or np.count_nonzero((away > 0) & (away <= radius)) < 2:
                continue
            covered |= away <= 16 * radius
            to_rows = _keys_with(within, centre)
            to_queries = to_rows if space.queries is space.gallery else _keys_with(space, centre)
            queries, rows = np.flatnonzero((to_queries <= radius) & ~taken), np.flatnonzero(to_rows <= radius)
            if len(queries) and len(rows) == np.count_nonzero(to_rows <= 16 * radius):
                clumps.append(Clump(queries, rows, 6 * radius))
                taken[queries] = True
        if len(clumps) == found:
            break
        untried = untried[_TRIES:][~covered[_TRIES:]]
    return clumps


def _keys_with(space: Space, row: int) -> np.ndarray:
    return space.keys(np.arange(len(space.queries)), np.full(len(space.queries), row))
