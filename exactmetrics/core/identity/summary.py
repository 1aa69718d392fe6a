"""The first step of reconciling: every rank says what it holds, and all draw the same conclusions."""

import functools
import os
from typing import Any, NamedTuple

from ...distributed import Peers
from ...errors import SyncError
from ..state.columns import is_bookkeeping
from ..state.state import Mode, State, Stream, StreamState, difference, mixed_modes
from ..state.totalling import Spec
from . import coverage
from .coverage import Report
from .cursor import Source


class JobSummary(NamedTuple):
    """What follows from the ranks' reports alone. Do not write to it."""

    mode: Mode | None
    specs: dict[str, Spec]
    facts: dict[str, Any]
    streams: dict[Stream, int]  # numbered in their order
    counted: dict[int, list[int]]  # by rank, the places of the shares that count
    arrived: int  # rows, padding included
    expected: int | None
    too_many_copies: int
    partial: bool
    unguarded: bool
    warnings: tuple[str, ...]
    keeps_rows: bool
    token: int  # names this meeting of the ranks
    agreed: list[Any]  # each of the `claims` that all ranks made alike, else None


def summarise_job(state: State, peers: Peers, whole_job: bool, keep_first: bool, claims: list[Any]) -> JobSummary:
    """Collective, in one header as a rule."""
    manifest: list[Any] = [state.mode, state.specs, state.facts, [_report(share) for share in state.shares]]
    chunks = (chunk for share in state.shares for chunk in share.chunks[:1])
    keeps_rows = any(not is_bookkeeping(name, state.specs) for chunk in chunks for name in chunk)
    manifest += [int(keeps_rows), int.from_bytes(os.urandom(4), "little"), claims]
    return peers.decide(manifest, functools.partial(_conclude, whole_job=whole_job, keep_first=keep_first))


def _conclude(manifests: list[list[Any]], whole_job: bool, keep_first: bool) -> JobSummary:
    mode, specs, facts = _common_form(manifests)
    reports = _once_each(manifests)
    verdict = (
        coverage.judge(reports, whole_job, keep_first) if mode == "tracked" else coverage.Verdict(reports, None, [])
    )
    counted: dict[int, list[int]] = {}
    for rank, place in (report.holder for report in verdict.counted):
        counted.setdefault(rank, []).append(place)
    return JobSummary(
        mode,
        specs,
        facts,
        streams={stream: n for n, stream in enumerate(sorted({r.stream for r in reports}, key=_stream_order))},
        counted=counted,
        arrived=sum(report.rows + (report.padding if mode == "tracked" else 0) for report in reports),
        expected=verdict.expected,
        too_many_copies=_too_many_copies(reports),
        partial=any("partial" in report.marks for report in reports),
        unguarded=mode == "anonymous" and _unguarded(reports, len(manifests)),
        warnings=tuple(verdict.warnings),
        keeps_rows=any(manifest[4] for manifest in manifests),
        token=manifests[0][5],
        agreed=[made[0] if len(set(made)) == 1 else None for made in zip(*(m[6] for m in manifests), strict=True)],
    )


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


def _report(share: StreamState) -> list[Any]:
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
