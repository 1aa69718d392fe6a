"""The ranks agree on which of them counts each row, and then add up their totals."""

from typing import Any, NamedTuple

from ...distributed import ALONE, Peers
from ...distributed.transport import world_size
from ...errors import CoverageError
from ..checks import refuse_invalid
from ..state import columns
from ..state.reduction import local_totals, reduced
from ..state.state import State
from ..state.streams import NO_IDS, Mode, Stream, StreamState
from ..state.totalling import Spec
from . import duplicates, reports
from .coverage import missing_samples
from .marks import ERRORS, Mark, warnings_for
from .spot_checks import spot_check
from .summary import JobSummary, Request, summarise_job


class Coverage(NamedTuple):
    """Which samples went into a result.

    Attributes:
        samples: those that counted. A sample that came in two parts or views counts in each. Of updates that did not
            line up with their batch and had no `owner=`, every row counts as a sample.
        duplicates: those that did not count: padding and other copies.
        expected: how many `num_samples`, or else the tracked samplers, call for; None if neither is known.
        skipped: the queries that a retrieval metric left out for having no positive.
    """

    samples: int
    duplicates: int
    expected: int | None
    skipped: int


class Ledger(NamedTuple):
    """The rows that count, and their totals. Only `owned` differs between ranks."""

    mode: Mode | None
    specs: dict[str, Spec]
    facts: dict[str, Any]
    keeps_rows: bool  # whether the metric has columns of its own
    streams: dict[Stream, int]  # numbered in their order
    owned: list[StreamState]  # this rank's, cut down to the rows that it owns
    totals: dict[str, Any]  # of the whole job, in NumPy. If any row has a weight, they are by place, with `WEIGHT`.
    rows: int
    samples: tuple[int, ...] = ()  # of each stream, in the whole job
    token: int = 0  # the same on the ranks that made this ledger together
    counted: Any = None  # which streams it was made from

    @property
    def has_ids(self) -> bool:
        return self.mode == "indexed" or (self.mode == "tracked" and all(key[2] != NO_IDS for key in self.streams))


class Reconciled(NamedTuple):
    summary: JobSummary
    ledger: Ledger
    coverage: Coverage
    marks: frozenset[str]
    warnings: list[str]


def reconcile(state: State, peers: Peers, request: Request, earlier: Ledger | None = None) -> Reconciled:
    """Collective. Without `index=`, it takes two collectives: one gather of headers and one sum.

    `earlier` is reused if all ranks got theirs from the same call of `reconcile` and the same streams still count.
    """
    # Ranks report errors in a header, and the reduction sends none. So do what may fail before `summarise_job`.
    refuse_invalid(state.invalid)
    streams = [stream._replace(totals=columns.moved(stream.sums(), "cpu")) for stream in state.streams]
    summary = summarise_job(state, peers, request._replace(claims=(*request.claims, earlier and earlier.token)))
    if reasons := [reason for mark, reason in ERRORS.items() if mark in summary.marks]:
        raise CoverageError(f"This metric has no value for the whole dataset. {reasons[0]}")
    counted = [report[:4] for report in summary.counted]
    if earlier is not None and summary.agreed[-1] is not None and earlier.counted == counted:
        ledger = earlier
    else:
        ledger = _settle(streams, summary, peers, request)._replace(counted=counted)
    marks, warnings = summary.marks, list(summary.warnings)
    copies = summary.arrived - sum(ledger.samples)
    if summary.mode == "tracked":
        marks |= spot_check(streams, summary, peers, request.keep_first)
    elif request.without_copies:
        if request.whole_job and marks.isdisjoint((Mark.PARTIAL, Mark.MERGED)):  # merged rows may fill any gap
            warnings += missing_samples(reports.read(peers.gather(reports.describe_passes(state, request.metric)))[0])
    elif summary.mode == "indexed" and copies and not request.keep_first:
        warnings += duplicates.too_many(streams, summary, copies, peers)
    if request.whole_job and Mark.DISTRIBUTED in marks and world_size() == peers.size == 1:
        warnings.append(
            "its rows came while several ranks were running, but the process group is gone, so this is the value of "
            "this rank's rows alone. Call compute() before destroy_process_group()."
        )
    coverage = Coverage(sum(ledger.samples), copies, summary.expected, 0)
    return Reconciled(summary, ledger, coverage, marks, warnings + warnings_for(marks))


def as_given(streams: list[StreamState], specs: dict[str, Spec], facts: dict[str, Any]) -> Ledger:
    """The ledger of anonymous rows that need no reconciling, such as the batch of a `forward`."""
    rows = sum(stream.rows for stream in streams)
    if any(Mark.WEIGHTED in stream.marks for stream in streams):
        totals = reduced(streams, specs, True, [], Peers(ALONE))[0]
    else:
        totals = local_totals(streams, specs)
    return Ledger("anonymous", specs, facts, bool(streams[0].fresh), {(): 0}, streams, totals, rows)


def _settle(streams: list[StreamState], summary: JobSummary, peers: Peers, request: Request) -> Ledger:
    mine = [report for report in summary.counted if report.rank == peers.rank]
    owned = [streams[report.place]._replace(key=report.key, samples=report.samples) for report in mine]
    if summary.mode == "indexed":
        owned = (request.without_copies or duplicates.without_copies)(owned, summary.streams, peers, request.keep_first)
    totals, counts = _reduce(owned, summary, peers) if summary.streams else ({}, [0])
    form = summary.mode, summary.specs, dict(summary.facts), summary.keeps_rows, summary.streams
    return Ledger(*form, owned, totals, counts[-1], tuple(counts[:-1]), summary.token)


def _reduce(owned: list[StreamState], summary: JobSummary, peers: Peers) -> tuple[dict[str, Any], list[int]]:
    """The whole job's totals; and its number of samples in each stream, followed by that of all rows."""
    counts = [0] * (len(summary.streams) + 1)
    for stream in owned:
        counts[summary.streams[stream.key]] += stream.samples
        counts[-1] += stream.rows
    return reduced(owned, summary.specs, Mark.WEIGHTED in summary.marks, counts, peers, summary.mode != "indexed")
