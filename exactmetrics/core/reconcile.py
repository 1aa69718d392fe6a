"""Reconcile and reduce: the ranks settle who owns which rows, then add up their totals."""

from typing import Any, NamedTuple

import numpy as np

from ..distributed import Peers
from ..errors import SyncError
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
        expected: `num_samples`, or else what the tracked samplers give one process; None if neither is known.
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
    partial: bool = False  # whether a loop was cut short on purpose
    unguarded: bool = False  # whether rows on several ranks came with nothing to tell padding by
    warnings: tuple[str, ...] = ()


def reconcile(state: State, peers: Peers, whole_job: bool, keep_first: bool) -> Ledger:
    """Collective. Tracked and anonymous rows take one header and one reduction."""
    shares = state.shares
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
    totals, samples = _reduce(owned, specs, peers, announced=mode != "indexed") if reports else ({}, 0)

    replayable = sum(report.rows if report.restored else report.padding for report in reports)
    replayable += any(report.restored for report in reports)
    if mode == "indexed" and not keep_first and arrived - samples >= max(replayable, 1):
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
        any("partial" in report.marks for report in reports),
        mode == "anonymous" and peers.size > 1 and any("training" not in report.marks for report in reports),
        tuple(warnings),
    )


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
    shares: list[Share], specs: dict[str, Spec], peers: Peers, announced: bool
) -> tuple[dict[str, np.ndarray], int]:
    """The whole job's totals and its number of rows."""
    totals = {name: local_total(shares, name, spec) for name, spec in specs.items()}
    rows = sum(share.rows for share in shares)
    if peers.size == 1:
        return totals, rows
    sums = [name for name, spec in specs.items() if spec.kind != "max"]
    flat = peers.reduce(np.concatenate([[rows], *(totals[name].ravel() for name in sums)]), announced=announced)
    pieces = iter(np.split(flat[1:], np.cumsum([totals[name].size for name in sums], dtype=int)))
    for name, spec in specs.items():
        whole = next(pieces) if name in sums else peers.reduce(totals[name], "max", announced=True)
        totals[name] = whole.reshape(spec.shape)
    return totals, int(flat[0])


def local_total(shares: list[Share], name: str, spec: Spec) -> np.ndarray:
    total = None
    for share in shares:
        stored = (stored_total(name, spec, chunk) for chunk in share.chunks) if share.mode == "indexed" else ()
        for part in [share.totals[name]] if name in share.totals else stored:
            total = part if total is None else spec.combine(total, part)
    return spec.identity() if total is None else columns.host(total)
