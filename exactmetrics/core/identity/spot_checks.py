"""Faults of a loop that counts and checksums cannot show, found from the fingerprints of a few rows.

A tracked stream notes its first rows, a few landmarks of the dataset, and the batch that is partly padding. Every
rank's report carries short hints; only if those raise a suspicion do the ranks exchange the fingerprints themselves.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...kernels.arrays import host
from .fingerprints import TOLERANCE, Fingerprints
from .marks import Mark

FIRST_ROWS = 16
NO_ID = -(2**63)

Kind = Literal["first", "landmarks", "spread", "mixed"]
Row = tuple[int, int, float]  # an id, and the fingerprints of the target and the inputs


class Probe(NamedTuple):
    """The fingerprints of some rows of one update."""

    kind: Kind
    ids: np.ndarray
    values: Fingerprints
    padding: int = 0  # in a mixed batch, the first row that is padding
    roles: frozenset[int] = frozenset()  # see `columns.ROLE`

    def rows(self) -> list[Row]:
        return list(zip(self.ids.tolist(), *(host(each).tolist() for each in self.values), strict=True))


class Hints(NamedTuple):
    first: Row | None = None  # the stream's first row, which padding repeats
    padding: Row | None = None  # the row that was dropped as padding
    content: int = 0  # rows without ids: a hash of those noted
    variety: int = 0  # of those rows: 0 if all are alike, 2 if too varied to agree by chance, else 1


class Noted(NamedTuple):
    """A stream's probes as they travel between ranks."""

    first: list[Row]
    others: list[Row]
    mixed: list[Row]
    roles: list[int]


def hints(probes: Sequence[Probe], has_ids: bool) -> Hints:
    if not probes:
        return Hints()
    if has_ids:
        first = next((_short(probe.rows()[0]) for probe in probes if probe.kind == "first"), None)
        return Hints(first, next((_short(p.rows()[p.padding]) for p in probes if p.kind == "mixed"), None))
    rows = [row[1:] for probe in probes for row in probe.rows()]
    fractions = {number for _, number in rows if not number.is_integer()}
    content = int.from_bytes(hashlib.blake2b(repr(rows).encode(), digest_size=4).digest(), "little")
    return Hints(None, None, content, 2 if len(fractions) >= 8 else int(len(set(rows)) > 1))


def noted(probes: Sequence[Probe]) -> Noted:
    def rows(*kinds: Kind) -> list[Row]:
        return [row for probe in probes if probe.kind in kinds for row in probe.rows()]

    return Noted(rows("first"), rows("landmarks"), rows("mixed"), sorted({r for probe in probes for r in probe.roles}))


def _short(row: Row) -> Row:
    return row[0], row[1] % 65521, float(f"{row[2]:.7g}")


def _same_inputs(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=5 * TOLERANCE, abs_tol=1e-30)


# Was the row that was dropped really the padding?


def unlike_copies(all_hints: Sequence[Hints]) -> list[tuple[int, int]]:
    """The pairs of streams where the second dropped a row that is unlike the first's row of the same id."""
    firsts = {each.first[0]: (place, each.first) for place, each in enumerate(all_hints) if each.first}
    pairs = []
    for place, each in enumerate(all_hints):
        if each.padding and each.padding[0] in firsts:
            holder, first = firsts[each.padding[0]]
            if first[1] != each.padding[1] or not _same_inputs(first[2], each.padding[2]):
                pairs.append((holder, place))
    return pairs


def was_reordered(first: list[Row], mixed: list[Row]) -> bool:
    """Whether the copy is in another row of the mixed batch, rather than changed by chance, as by a random crop."""
    copies = {row[0] for row in first} & {row[0] for row in mixed}
    targets = [{row[0]: row[1] for row in rows if row[0] in copies} for rows in (first, mixed)]
    if targets[0] != targets[1]:
        return not {row[1] for row in first}.isdisjoint(row[1] for row in mixed)
    # With equal targets only the inputs can tell, and only if different samples have different inputs.
    here, there = ({row[1:] for row in rows} for rows in (first, mixed))
    distinct = len(here | there) == len({row[0] for row in first + mixed}) > 2
    return distinct and not here.isdisjoint(there)


# Did two passes bring the same samples?


class SeenPass(NamedTuple):
    """What all ranks noted of one part of one pass."""

    by_id: dict[Any, tuple[int, float]]
    by_arrival: dict[Any, tuple[int, float]]
    roles: set[int]
    epoch: int

    @classmethod
    def of(cls, streams: Iterable[tuple[Any, Any, Noted]], epoch: int) -> "SeenPass":
        """Each stream comes with the scope of its ids, and with the shard within which its rows arrived."""
        seen = cls({}, {}, set(), epoch)
        for scope, shard, rows in streams:
            seen.by_id.update(((scope, row[0]), row[1:]) for row in rows.first + rows.others if row[0] != NO_ID)
            seen.by_arrival.update(((shard, place), row[1:]) for place, row in enumerate(rows.first[:FIRST_ROWS]))
            seen.roles.update(rows.roles)
        return seen


def second_pass(passes: Sequence[SeenPass]) -> set[str]:
    """Equal targets with other inputs are a second view, unless a result was taken in between: then a second epoch."""
    for earlier, later in itertools.combinations(passes, 2):
        if earlier.roles and earlier.roles.isdisjoint(later.roles):
            continue
        a, b = (earlier.by_id, later.by_id) if earlier.by_id and later.by_id else (earlier.by_arrival, later.by_arrival)
        common = a.keys() & b.keys()
        if not common or any(a[key][0] != b[key][0] for key in common):
            continue
        if earlier.epoch != later.epoch or all(_same_inputs(a[key][1], b[key][1]) for key in common):
            return {Mark.REPEATED}
    return set()
