"""Reconcile and reduce: the ranks settle who owns which rows, then add up their totals."""

from typing import Any, NamedTuple

import numpy as np

from ..distributed import Peers
from ..errors import CoverageError, SyncError
from . import columns, passes
from .copies import first_copies
from .cursor import Source
from .passes import Report
from .state import Mode, Share, State, Stream, difference, mixed_modes
from .terms import Spec, stored_total


class Coverage(NamedTuple):
    """Which rows went into a result.

    Attributes:
        samples: the rows that counted. A sample that came in two parts or views counts in each.
        duplicates: the rows that did not: padding and other copies.
        expected: the rows that `num_samples`, or else the tracked samplers, call for; None if neither is known.
        skipped: the queries that a retrieval metric left out for having no positive.
    """

    samples: int
    duplicates: int
    expected: int | None
    skipped: int


class Ledger(NamedTuple):
    """The outcome of reconciling. Only `shares` differs between ranks."""

    mode: Mode | None
    specs: dict[str, Spec]
    facts: dict[str, Any]
    streams: dict[Stream, int]  # numbered in their order
    shares: list[Share]  # this rank's, cut down to the rows that it owns
    totals: dict[str, np.ndarray]  # of the whole job
    coverage: Coverage
    rows: tuple[int, ...] = ()  # of each stream, in the whole job
    partial: bool = False  # whether a loop was cut short on purpose
    unguarded: bool = False  # whether rows on several ranks came with nothing to tell padding by
    warnings: tuple[str, ...] = ()


def reconcile(state: State, peers: Peers, whole_job: bool, keep_first: bool) -> Ledger:
    """Collective. Tracked and anonymous rows take one header and one reduction."""
    # Whatever can fail on one rank alone must come before a header, and the reduction has none of its own.
    shares = [share._replace(totals=columns.moved(share.sums(), "cpu")) for share in state.shares]
    manifests = peers.gather([state.mode, state.specs, state.facts, [_report(share) for share in shares]])
    mode, specs, facts = _common_form(manifests)
    reports = _once_each(manifests)
    streams = {stream: n for n, stream in enumerate(sorted({r.stream for r in reports}, key=_stream_order))}
    arrived = sum(report.rows + (report.padding if mode == "tracked" else 0) for report in reports)
    counted, expected, warnings = passes.Verdict(reports, None, [])
    if mode == "tracked":
        counted, expected, warnings = passes.judge(reports, whole_job, keep_first)
    owned = [shares[report.holder[1]] for report in counted if report.holder[0] == peers.rank]
    if mode == "indexed":
        owned = _drop_copies(owned, streams, peers, keep_first)
    totals, rows = _reduce(owned, specs, streams, peers, announced=mode != "indexed") if reports else ({}, ())
    samples = sum(rows)
    if mode == "indexed" and not keep_first and arrived - samples >= _too_many_copies(reports):
        warnings.append(
            f"{arrived - samples} of {arrived} rows repeat an id, more than any sampler pads; the first of each "
            "counts. Call reset() between epochs, and use ids that hold across ranks. If the repeats are meant, "
            'build the metric with duplicates="first".'
        )
    return Ledger(
        mode,
        specs,
        facts,
        streams,
        owned,
        totals,
        Coverage(samples, arrived - samples, expected, 0),
        rows,
        any("partial" in report.marks for report in reports),
        mode == "anonymous" and _unguarded(reports, peers.size),
        tuple(warnings),
    )


def as_given(shares: list[Share], specs: dict[str, Spec], facts: dict[str, Any]) -> Ledger:
    """The ledger of anonymous rows that need no reconciling, such as the batch of a `forward`."""
    totals = {name: _local_total(shares, name, spec) for name, spec in specs.items()}
    coverage = Coverage(sum(share.rows for share in shares), 0, None, 0)
    return Ledger("anonymous", specs, facts, {(): 0}, shares, totals, coverage)


def counted_against(ledger: Ledger, num_samples: int) -> Coverage:
    """The coverage, if the ledger has `num_samples` rows in all, or that many in each part or view."""
    samples = ledger.coverage.samples
    one_pass = ledger.mode != "tracked" or len({stream[0] for stream in ledger.streams}) == 1
    if samples == num_samples or (one_pass and set(ledger.rows) == {num_samples}):
        return ledger.coverage._replace(expected=samples)
    if samples < num_samples:
        fix = "Look for drop_last=True, a loop that ended early, or ids that repeat across ranks."
    elif len(ledger.rows) > 1:
        fix = f"They came in parts, views or passes of {list(ledger.rows[:8])} rows. Is a reset() missing?"
    else:
        fix = "Drop a sampler's padding with em.track or index=, and call reset() between epochs."
    raise CoverageError(f"num_samples is {num_samples}, but {samples} samples arrived. {fix}")


def _too_many_copies(reports: list[Report]) -> int:
    """Padding is less than a batch on each rank, and after a resume any restored row may come again."""
    replayable = sum(report.rows for report in reports if report.restored)
    return replayable + max(1, sum(report.padding for report in reports if not report.restored))


def _unguarded(reports: list[Report], ranks: int) -> bool:
    if any("unguarded" in report.marks for report in reports):
        return True
    if len(reports) == 1 and reports[0].restored:  # the rows of one process, however many ranks restored them
        return False
    return ranks > 1 and any("training" not in report.marks for report in reports)


def _report(share: Share) -> list[Any]:
    common = [list(share.stream), share.rows, share.padding, sorted(share.marks), share.restored]
    if share.origin is None or share.origin.source is None:
        return common
    evidence = None if share.evidence is None else int(share.evidence)
    return [*common, share.checksum, evidence, share.origin.finished, share.origin.source]


def _once_each(manifests: list[list[Any]]) -> list[Report]:
    """Every rank's reports, in rank order; a restored share only from the first rank that holds it."""
    reports: dict[Any, Report] = {}
    for rank, manifest in enumerate(manifests):
        for place, (stream, *fields) in enumerate(manifest[3]):
            if len(fields) > 4:
                fields[-1] = Source(*fields[-1])
            report = Report((rank, place), tuple(stream), *fields)
            reports.setdefault(report.restored or report.holder, report)
    return list(reports.values())


def _common_form(manifests: list[list[Any]]) -> tuple[Mode | None, dict[str, Spec], dict[str, Any]]:
    """The mode, specs and facts of the ranks that have rows. Ranks without learn them here."""
    fed = [(rank, manifest[:3]) for rank, manifest in enumerate(manifests) if manifest[0] is not None]
    if not fed:
        return None, {}, {}
    first, (mode, specs, facts) = fed[0]
    for rank, (other_mode, other_specs, other_facts) in fed[1:]:
        if other_mode != mode:
            raise mixed_modes(mode, other_mode)
        if (found := difference((specs, facts), (other_specs, other_facts))) is not None:
            what, here, there = found
            raise SyncError(f"{what} is {here} on rank {first} but {there} on rank {rank}. It must be the same.")
    return mode, {name: Spec(*spec) for name, spec in specs.items()}, facts


def _stream_order(stream: Stream) -> list[tuple[int, Any]]:
    return [(0, 0) if item is None else (2 if isinstance(item, str) else 1, item) for item in stream]


def _drop_copies(shares: list[Share], streams: dict[Stream, int], peers: Peers, keep_first: bool) -> list[Share]:
    chunks = [share.chunks for share in shares]
    numbers = [streams[share.stream] for share, run in zip(shares, chunks, strict=True) for _ in run]
    kept = iter(first_copies([chunk for run in chunks for chunk in run], numbers, peers, keep_first))
    owned = []
    for share, run in zip(shares, chunks, strict=True):
        left = [chunk for chunk in (next(kept) for _ in run) if columns.length(chunk)]
        owned.append(share.holding(left)._replace(rows=sum(map(columns.length, left))))
    return owned


def _reduce(
    shares: list[Share], specs: dict[str, Spec], streams: dict[Stream, int], peers: Peers, announced: bool
) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """The whole job's totals, and its number of rows in each stream."""
    totals = {name: _local_total(shares, name, spec) for name, spec in specs.items()}
    rows = np.zeros(len(streams), np.int64)
    for share in shares:
        rows[streams[share.stream]] += share.rows
    if peers.size == 1:
        return totals, tuple(rows.tolist())
    sums = [name for name, spec in specs.items() if spec.kind != "max"]
    flat = peers.reduce(np.concatenate([rows, *(totals[name].ravel() for name in sums)]), announced=announced)
    pieces = iter(np.split(flat[len(rows) :], np.cumsum([totals[name].size for name in sums], dtype=int)))
    for name, spec in specs.items():
        whole = next(pieces) if name in sums else peers.reduce(totals[name], "max", announced=True)
        totals[name] = whole.reshape(spec.shape)
    return totals, tuple(flat[: len(rows)].tolist())


def _local_total(shares: list[Share], name: str, spec: Spec) -> np.ndarray:
    total = None
    for share in shares:
        stored = (stored_total(name, spec, chunk) for chunk in share.chunks) if share.mode == "indexed" else ()
        for part in [share.totals[name]] if name in share.totals else stored:
            total = part if total is None else spec.combine(total, part)
    return spec.identity() if total is None else columns.host(total)
