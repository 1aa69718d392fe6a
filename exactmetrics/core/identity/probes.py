"""The few rows of a tracked stream whose fingerprints are noted, for the checks in `spot_checks.py`."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...kernels.arrays import host
from .cursor import Cursor, Placement
from .fingerprints import Fingerprints

FIRST_ROWS = 16
_DENOMINATORS = np.array([*range(13, 25), 1000])  # rounded scores and small ratios are fractions over these
NO_ID = -(2**63)
_MOST_ROWS, _MOST_PROBES = 256, 64

# first: the stream's first rows. spread: rows from all over its first update, if those have no ids. landmarks: see
# `cursor.landmarks`; without ids, the rows of the batches that hold them. mixed: the batch that is partly padding.
Kind = Literal["first", "spread", "landmarks", "mixed"]
Row = tuple[int, int, float]  # an id, and the fingerprints of the target and the inputs


class Probe(NamedTuple):
    """The fingerprints of some rows of one update."""

    kind: Kind
    ids: np.ndarray
    values: Fingerprints
    batch: tuple[int, int]  # the first index of the update's batch, and its size
    update_rows: int
    padding: int  # in a mixed batch, the first row that is padding
    roles: frozenset[int]  # see `columns.ROLE`

    def rows(self) -> list[Row]:
        return list(zip(self.ids.tolist(), *(host(each).tolist() for each in self.values), strict=True))


def rows_to_note(
    cursor: Cursor, placement: Placement, ids: np.ndarray, rows_before: int, probes_before: int, by_position: bool
) -> Iterator[tuple[Kind, np.ndarray]]:
    """Which rows of an update to note; usually none. `by_position` is whether padding is dropped by its position."""
    size, without_ids = len(ids), ids[0] == NO_ID
    if rows_before < FIRST_ROWS:
        yield "first", np.arange(size if by_position and not rows_before else min(size, FIRST_ROWS - rows_before))
    if without_ids and not rows_before and size > FIRST_ROWS:
        yield "spread", np.linspace(0, size - 1, FIRST_ROWS).astype(np.int64)
    if probes_before < _MOST_PROBES and cursor.has_landmark:  # a sampler may repeat a landmark without end
        rows = np.arange(size) if without_ids else np.flatnonzero(cursor.landmarks(ids) & (ids != NO_ID))
        if len(rows):
            yield "landmarks", rows[:_MOST_ROWS]
    if by_position and placement.real is not None:
        yield "mixed", np.arange(size)


class Hints(NamedTuple):
    """A short summary of a stream's probes, sent to the other ranks in its `Report`."""

    first: Row | None = None  # the stream's first row, which padding repeats; if presharded, the row of the index 0
    padding: Row | None = None  # the row that was dropped as padding
    content: int = 0  # rows without ids: a hash of the first ones
    variety: int = 0  # of the first rows: 0 if all are alike, 2 if too varied to agree by chance, else 1
    unlike_copies: bool = False  # whether the mixed batch itself holds one id with different rows

    @property
    def is_telling(self) -> bool:
        """Whether the first rows vary too much for another stream's to agree with them by chance."""
        return self.variety == 2

    @classmethod
    def of(cls, probes: Sequence[Probe], has_ids: bool) -> "Hints":
        if not probes:
            return cls()
        if has_ids:
            padding = next((_short(probe.rows()[probe.padding]) for probe in probes if probe.kind == "mixed"), None)
            mixed = [row for probe in probes if probe.kind == "mixed" for row in probe.rows()]
            first = [row for probe in probes if probe.kind == "first" for row in probe.rows()]
            return cls(
                _short(first[0]),
                padding,
                0,
                2 * are_telling([row[1:] for row in first]),
                len(set(mixed)) > len({row[0] for row in mixed}),
            )
        rows: list[tuple[int, float]] = []
        for probe in probes:  # stop as early as possible, since a later update may have been ignored on some ranks
            if probe.kind == "first" and are_telling(rows):
                break
            rows += [] if probe.kind == "landmarks" else [row[1:] for row in probe.rows()]
        content = int.from_bytes(hashlib.blake2b(repr(rows).encode(), digest_size=4).digest(), "little")
        zero = next((_short(row) for probe in probes if 0 in probe.ids for row in probe.rows() if row[0] == 0), None)
        return cls(zero, None, content, 2 if are_telling(rows) else int(len(set(rows)) > 1))


class Noted(NamedTuple):
    """A stream's probes, as they travel between ranks when a check needs them."""

    first: list[Row]
    spread: list[Row]
    landmarks: list[Row]
    mixed: list[Row]
    batch: Any  # as in `Probe`, of the stream's first update
    update_rows: int
    roles: list[int]

    @classmethod
    def of(cls, probes: Sequence[Probe]) -> "Noted":
        def rows(kind: Kind) -> list[Row]:
            return [row for probe in probes if probe.kind == kind for row in probe.rows()]

        opening = (probes[0].batch, probes[0].update_rows, sorted(probes[0].roles)) if probes else (None, 0, [])
        return cls(rows("first"), rows("spread"), rows("landmarks"), rows("mixed"), *opening)


def is_telling(number: float) -> bool:
    """Whether a fingerprint has so many digits that another row is unlikely to have it by chance."""
    if (math.frexp(number)[0] * 2**12).is_integer():
        return False
    scaled = number * _DENOMINATORS
    return bool((np.abs(scaled - scaled.round()) > 3e-7 * np.abs(scaled)).all())


def are_telling(rows: list[tuple[int, float]], distinct_share: float = 0.6) -> bool:
    """Whether rows vary too much for other rows to be the same by chance, as they could with a few distinct scores."""
    distinct = {number for _, number in rows}
    mostly_distinct = sum(map(is_telling, distinct)) >= max(2, distinct_share * len(rows))
    return mostly_distinct or sum(not number.is_integer() for number in distinct) >= 8


def _short(row: Row) -> Row:
    return row[0], row[1] % 65521, float(f"{row[2]:.8g}")
