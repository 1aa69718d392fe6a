"""Reconcile and reduce: the ranks settle who owns which rows, then add up their totals."""

from typing import Any, NamedTuple

import numpy as np

from ...distributed import Peers
from ...distributed.transport import world_size
from ...errors import CoverageError
from ...kernels.arrays import host
from ..state import columns
from ..state.state import State
from ..state.streams import NO_IDS, Mode, Stream, StreamState
from ..state.totalling import Spec, stored_total
from . import duplicates
from .marks import Mark, warnings_for
from .spot_checks import spot_check
from .summary import JobSummary, Request, summarise_job

NO_SAMPLE_IDS = (
    "These rows have no sample ids, so that order depends on the ranks. Where an update does not have one row for each "
    "sample of its batch, pass owner=; with presharded=True or without tracking, pass index=."
)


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
    totals: dict[str, np.ndarray]  # of the whole job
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
    """Collective. Tracked and anonymous rows take one header and one reduction.

    If every rank brings the `earlier` ledger of one meeting, and the same streams count, that ledger stands.
    """
    # Whatever can fail on one rank alone must come before a header, and the reduction has none of its own.
    streams = [stream._replace(totals=columns.moved(stream.sums(), "cpu")) for stream in state.streams]
    summary = summarise_job(state, peers, request._replace(claims=(*request.claims, earlier and earlier.token)))
    counted = [report[:4] for report in summary.counted]
    if earlier is not None and summary.agreed[-1] is not None and earlier.counted == counted:
        ledger = earlier
    else:
        ledger = _settle(streams, summary, peers, request.keep_first)._replace(counted=counted)
    marks, warnings = summary.marks, list(summary.warnings)
    copies = summary.arrived - sum(ledger.samples)
    if summary.mode == "tracked":
        marks |= spot_check(streams, summary, peers, request.keep_first)
    elif summary.mode == "indexed" and not request.keep_first and copies > (summary.explained_copies or 0):
        warnings += duplicates.too_many(streams, summary, copies, peers)
    if request.whole_job and Mark.DISTRIBUTED in marks and world_size() == 1:
        warnings.append(
            "its rows came while several ranks were running, but the process group is gone, so this is the value of "
            "this rank's rows alone. Call compute() before destroy_process_group()."
        )
    coverage = Coverage(sum(ledger.samples), copies, summary.expected, 0)
    return Reconciled(summary, ledger, coverage, marks, warnings + warnings_for(marks))


def as_given(streams: list[StreamState], specs: dict[str, Spec], facts: dict[str, Any]) -> Ledger:
    """The ledger of anonymous rows that need no reconciling, such as the batch of a `forward`."""
    totals = {name: _local_total(streams, name, spec) for name, spec in specs.items()}
    rows = sum(stream.rows for stream in streams)
    return Ledger("anonymous", specs, facts, bool(streams[0].fresh), {(): 0}, streams, totals, rows)


def counted_against(job: Reconciled, num_samples: int) -> Coverage:
    """The coverage, if there are `num_samples` samples in all, or that many in each part or view."""
    ledger, samples = job.ledger, job.coverage.samples
    one_pass = ledger.mode != "tracked" or len({key[0] for key in ledger.streams}) == 1
    if samples == num_samples or (one_pass and set(ledger.samples) == {num_samples}):
        return job.coverage._replace(expected=samples)
    if ledger.mode == "tracked" and not ledger.has_ids and job.summary.covered == num_samples:
        return job.coverage._replace(expected=num_samples)  # the rows are not the samples, but their batches held them
    if samples < num_samples:
        fix = "Look for drop_last=True, a loop that ended early, or ids that repeat across ranks."
    elif len(ledger.samples) > 1:
        fix = f"They came in parts, views or passes of {list(ledger.samples[:8])} rows. Is a reset() missing?"
    else:
        fix = "Drop a sampler's padding with em.track or index=, and call reset() between epochs."
    raise CoverageError(f"num_samples is {num_samples}, but {samples} samples arrived. {fix}")


def doubts_about_order(
    job: Reconciled, depends_on_order: bool | None, coverage: Coverage, reads_rows: bool
) -> tuple[list[str], bool]:
    """The warnings for rows without ids on several ranks; and whether, without a warning, their order is arbitrary."""
    if Mark.UNGUARDED in job.marks:
        if coverage.expected is not None and not depends_on_order:
            return [], True
        return [
            "rows came on several ranks with nothing to say who they are, so a sampler's padding counts and their "
            "order depends on the ranks. Loop over em.track(loader, metric), with presharded=True if each rank has its "
            "own data, or pass index= to update. In Lightning, add the ExactEvaluation() callback for the Trainer's "
            "loops; a loop of your own in a hook still needs track. That sees only the metrics that exist when its "
            "loop begins, and those in a module only if a ModuleList or ModuleDict holds them, not a plain list or "
            "dict. Update within the loop, with each rank's own rows, without gathering them."
        ], False
    holders = {id(report.origin) for report in job.summary.counted if report.samples}
    if (
        job.ledger.mode != "tracked"
        or job.ledger.has_ids
        or len(holders) <= len({key[0] for key in job.ledger.streams})
    ):
        return [], False
    if depends_on_order or (depends_on_order is None and reads_rows and job.ledger.keeps_rows):
        return [f"its value can depend on the order of its rows. {NO_SAMPLE_IDS}"], False
    return [], True


def _settle(streams: list[StreamState], summary: JobSummary, peers: Peers, keep_first: bool) -> Ledger:
    mine = [report for report in summary.counted if report.rank == peers.rank]
    owned = [streams[report.place]._replace(key=report.key, samples=report.samples) for report in mine]
    if summary.mode == "indexed":
        owned = duplicates.without_copies(owned, summary.streams, peers, keep_first)
    totals, counts = _reduce(owned, summary, peers) if summary.streams else ({}, [0])
    form = summary.mode, summary.specs, dict(summary.facts), summary.keeps_rows, summary.streams
    return Ledger(*form, owned, totals, counts[-1], tuple(counts[:-1]), summary.token)


def _reduce(owned: list[StreamState], summary: JobSummary, peers: Peers) -> tuple[dict[str, np.ndarray], list[int]]:
    """The whole job's totals; and its number of samples in each stream, followed by that of all rows."""
    specs = summary.specs
    totals = {name: _local_total(owned, name, spec) for name, spec in specs.items()}
    counts = np.zeros(len(summary.streams) + 1, np.int64)
    for stream in owned:
        counts[summary.streams[stream.key]] += stream.samples
        counts[-1] += stream.rows
    if peers.size == 1:
        return totals, counts.tolist()
    sums = [name for name, spec in specs.items() if spec.kind != "max"]
    flat = np.concatenate([counts, *(totals[name].ravel() for name in sums)])
    flat = peers.reduce(flat, announced=summary.mode != "indexed")
    pieces = iter(np.split(flat[len(counts) :], np.cumsum([totals[name].size for name in sums], dtype=int)))
    for name, spec in specs.items():
        whole = next(pieces) if name in sums else peers.reduce(totals[name], "max", announced=True)
        totals[name] = whole.reshape(spec.shape)
    return totals, flat[: len(counts)].tolist()


def _local_total(streams: list[StreamState], name: str, spec: Spec) -> np.ndarray:
    total = None
    for stream in streams:
        stored = (stored_total(name, spec, chunk) for chunk in stream.chunks) if stream.mode == "indexed" else ()
        for part in [stream.totals[name]] if name in stream.totals else stored:
            total = part if total is None else spec.combine(total, part)
    return spec.identity() if total is None else host(total)
