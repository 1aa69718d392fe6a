"""Two faults of a tracked loop that counts and checksums cannot show: reordered rows, and a second pass.

They are found from the rows that `probes.py` notes. The ranks exchange those only if their reports raise a suspicion.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...distributed import Peers
from ..state.streams import StreamState
from .feeds import grouped
from .fingerprints import TOLERANCE
from .marks import Mark
from .probes import FIRST_ROWS, NO_ID, Noted, Row, are_telling, is_telling
from .reports import Report
from .summary import JobSummary

_ENOUGH_ROWS = 4  # that two passes have in common, to be the same samples


def spot_check(streams: list[StreamState], summary: JobSummary, peers: Peers, keep_first: bool) -> set[str]:
    """Collective. The marks of the faults that were found."""
    unlike = [] if keep_first else _unlike_copies(summary.counted)
    suspects = [] if Mark.REPEATED in summary.marks else _comparable_passes(summary.counted)
    if not (unlike or suspects):
        return set()
    received = peers.gather([list(Noted.of(stream.probes)) for stream in streams])

    def noted(report: Report) -> Noted:
        return Noted(*received[report.rank][report.place])

    found = {
        Mark.REORDERED: any(_was_reordered(noted(first).first, noted(mixed).mixed) for first, mixed in unlike),
        Mark.REPEATED: any(
            _repeats(earlier, later)
            for passes in suspects
            for earlier, later in itertools.combinations([_SeenPass.of(each, noted) for each in passes], 2)
        ),
    }
    return {mark for mark, holds in found.items() if holds}


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=5 * TOLERANCE, abs_tol=1e-30)


# Was the row that was dropped really the padding?


def _unlike_copies(reports: list[Report]) -> list[tuple[Report, Report]]:
    """The pairs of streams where the second dropped a row that is unlike the first's row of the same id."""
    firsts = {(each.key, each.hints.first[0]): (each, each.hints.first) for each in reports if each.hints.first}
    pairs = [(report, report) for report in reports if report.hints.unlike_copies]
    for report in reports:
        if (dropped := report.hints.padding) and (report.key, dropped[0]) in firsts:
            holder, first = firsts[report.key, dropped[0]]
            if first[1] != dropped[1] or not _close(first[2], dropped[2]):
                pairs.append((holder, report))
    return pairs


def _was_reordered(first: list[Row], mixed: list[Row]) -> bool:
    """Whether the copy is in another row of the mixed batch, rather than changed by chance, as by a random crop."""
    rows = first + mixed
    samples = len({row[0] for row in rows})
    if len({row[:2] for row in rows}) > samples:  # one id with two targets
        return not {row[1] for row in first}.isdisjoint(row[1] for row in mixed)
    # Only the inputs can tell. Rows that were moved, not changed, still have one value for each sample.
    values = {row[1:] for row in rows}
    return len(values) == samples and (samples > 2 or all(is_telling(number) for _, number in values))


# Did two passes bring the same samples?


def _comparable_passes(reports: list[Report]) -> list[list[list[Report]]]:
    """Sets of passes whose samplers give the same samples to the same part. A pass is a list of its streams."""

    def samples(report: Report) -> Any:
        source = report.origin.source
        return report.key[1], source.size if source.presharded else (source.dataset, source.rows, source.checksum)

    reports = [report for report in reports if Mark.WINDOW not in report.marks]
    sets = (grouped(same, lambda report: report.key[0]) for same in grouped(reports, samples).values())
    return [[passes[number] for number in sorted(passes)] for passes in sets if len(passes) > 1]


class _SeenPass(NamedTuple):
    """What all ranks noted of one part of one pass."""

    by_id: dict[Any, tuple[int, float]]
    by_arrival: dict[Any, tuple[int, float]]
    openings: dict[Any, Any]  # by first batch, the size and some targets of its update
    telling: set[tuple[int, float]]  # the rows that other data would not have by chance
    roles: set[int]
    epoch: int

    @classmethod
    def of(cls, streams: Sequence[Report], noted: Callable[[Report], Noted]) -> "_SeenPass":
        seen = cls({}, {}, {}, set(), set(), streams[0].origin.epoch)
        for feed in grouped(streams, lambda report: id(report.origin)).values():
            own = feed[0].rank if feed[0].origin.source.presharded else None  # ids that hold on this rank only
            for rows in map(noted, feed):
                # Half may be repeats, from a second view.
                if are_telling([row[1:] for row in rows.first], 0.5) or (
                    len({row[1:] for row in rows.first}) == 1 and len(rows.first) <= 2
                ):
                    seen.telling.update(row[1:] for row in rows.first + rows.landmarks if is_telling(row[2]))
            rows = noted(feed[0])  # the stream that began first
            if rows.batch is None:
                continue
            seen.by_id.update(((own, row[0]), row[1:]) for row in rows.first + rows.landmarks if row[0] != NO_ID)
            seen.by_arrival.update(((own, rows.batch[0], n), row[1:]) for n, row in enumerate(rows.first[:FIRST_ROWS]))
            seen.openings[own, rows.batch] = rows.update_rows, [row[1] for row in rows.spread]
            seen.roles.update(rows.roles)
        return seen


def _repeats(earlier: _SeenPass, later: _SeenPass) -> bool:
    """Equal targets with other inputs are a second view, unless a result was taken in between: then a second epoch."""
    if earlier.roles and earlier.roles.isdisjoint(later.roles):
        return False
    if any(later.openings.get(batch, opening) != opening for batch, opening in earlier.openings.items()):
        return False
    shared = len(earlier.telling & later.telling)
    if shared and shared >= min(_ENOUGH_ROWS, len(earlier.telling), len(later.telling)):
        return True
    by_id = not earlier.by_id.keys().isdisjoint(later.by_id)
    a, b = (earlier.by_id, later.by_id) if by_id else (earlier.by_arrival, later.by_arrival)
    common = a.keys() & b.keys()
    if any(a[key][0] != b[key][0] for key in common):
        return False
    return earlier.epoch != later.epoch or (bool(common) and all(_close(a[key][1], b[key][1]) for key in common))
