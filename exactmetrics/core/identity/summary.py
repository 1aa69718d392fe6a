"""The first step of reconciling: every rank says what it holds, and all draw the same conclusions."""

import functools
import os
from typing import Any, NamedTuple

from ...distributed import Peers
from ...distributed.transport import world_size
from ...errors import SyncError
from ..state.columns import is_bookkeeping
from ..state.state import State, difference, mixed_modes
from ..state.streams import Mode, Stream
from ..state.totalling import Spec
from . import coverage, reports
from .feeds import Verdict
from .marks import Mark
from .reports import PassReport, Report


class Request(NamedTuple):
    """What a metric brings to reconciling, besides its state."""

    metric: int  # its `id`
    whole_job: bool  # False if this rank computes alone, and so expects no rows from other ranks
    keep_first: bool  # duplicates="first"
    path: str | None = None  # of the metric in its module or collection, if known
    claims: tuple[Any, ...] = ()  # each comes back in `JobSummary.agreed` if it is equal on all ranks
    without_copies: Any = None  # see `ExactMetric._without_copies`


class JobSummary(NamedTuple):
    """What follows from the ranks' reports alone. Simulated ranks share one, so do not write to it."""

    mode: Mode | None
    specs: dict[str, Spec]
    facts: dict[str, Any]
    keeps_rows: bool  # whether the metric has columns of its own
    streams: dict[Stream, int]  # numbered in their order
    passes: list[tuple[int, int, PassReport]]  # each with its rank, and its place in that rank's state
    counted: list[Report]
    arrived: int  # samples, padding included
    expected: int | None
    covered: int
    explained_copies: int | None  # indexed: how many padding or a resume could explain; None in a lone process
    marks: frozenset[str]
    warnings: tuple[str, ...]
    token: int  # random, and the same on the ranks that took part in this call
    agreed: tuple[Any, ...]


class _Manifest(NamedTuple):
    mode: Mode | None
    specs: dict[str, Any]
    facts: dict[str, Any]
    keeps_rows: bool
    rows: list[Any]
    path: str | None
    token: int
    claims: list[Any]


def summarise_job(state: State, peers: Peers, request: Request) -> JobSummary:
    """Collective. The reports usually fit in the header of a single gather."""
    chunks = (chunk for stream in state.streams for chunk in stream.chunks[:1])
    keeps_rows = any(not is_bookkeeping(name, state.specs) for chunk in chunks for name in chunk)
    token = int.from_bytes(os.urandom(4), "little")
    described = reports.describe(state, request.metric)
    manifest = [state.mode, state.specs, state.facts, keeps_rows, described, request.path, token, list(request.claims)]
    return peers.decide(manifest, functools.partial(_conclude, request=request, alone=world_size() == 1))


def _conclude(received: list[list[Any]], request: Request, alone: bool) -> JobSummary:
    manifests = [_Manifest(*fields) for fields in received]
    _check_paths(manifests)
    mode, specs, facts = _common_form(manifests)
    passes, streams = reports.read([manifest.rows for manifest in manifests])
    if mode == "tracked":
        verdict = coverage.judge(passes, streams, request.whole_job, request.keep_first)
    else:
        verdict = Verdict()
        verdict.counted, verdict.expected = streams, None
    marks = verdict.marks.union(*(stream.marks for stream in streams))
    if mode == "anonymous" and _unguarded(streams, len(manifests)):
        marks.add(Mark.UNGUARDED)
    counted = {(stream.rank, stream.place): stream for stream in verdict.counted}
    samples = sum(counted.get((stream.rank, stream.place), stream).samples for stream in streams)
    return JobSummary(
        mode,
        specs,
        facts,
        keeps_rows=any(manifest.keeps_rows for manifest in manifests),
        streams={key: n for n, key in enumerate(sorted({stream.key for stream in streams}, key=_stream_order))},
        passes=passes,
        counted=verdict.counted,
        arrived=samples + (sum(stream.padding for stream in streams) if mode == "tracked" else 0),
        expected=verdict.expected,
        covered=verdict.covered,
        explained_copies=None if alone and Mark.MERGED not in marks else _explained_copies(streams),
        marks=frozenset(marks),
        warnings=tuple(dict.fromkeys(verdict.warnings)),
        token=manifests[0].token,
        agreed=tuple(
            made[0] if len(set(made)) == 1 else None for made in zip(*(each.claims for each in manifests), strict=True)
        ),
    )


def _explained_copies(streams: list[Report]) -> int:
    """Padding is less than a batch on each rank, and after a resume any restored row may come again."""
    replayable = sum(stream.samples for stream in streams if stream.restored)
    return replayable + max(0, sum(stream.padding for stream in streams if not stream.restored) - 1)


def _unguarded(streams: list[Report], ranks: int) -> bool:
    if len(streams) == 1 and streams[0].restored:  # the rows of one process, however many ranks restored them
        return False
    return ranks > 1 and any(Mark.TRAINING not in stream.marks for stream in streams)


def _check_paths(manifests: list[_Manifest]) -> None:
    """One rank may have reached a metric from further up in the module than another, so only the ends must agree."""
    known = [(rank, manifest.path) for rank, manifest in enumerate(manifests) if manifest.path]
    first, longest = max(known, key=lambda entry: len(entry[1]), default=(0, ""))
    for rank, path in known:
        if not f".{longest}".endswith(f".{path}"):
            raise SyncError(
                f"The ranks disagree: rank {first} is computing {longest!r}, but rank {rank} is computing {path!r}. "
                "Every rank must compute the same metrics in the same order, also those that got no rows on it: loop "
                "over all of them, sorted by name."
            )


def _common_form(manifests: list[_Manifest]) -> tuple[Mode | None, dict[str, Spec], dict[str, Any]]:
    """The mode, specs and facts of the ranks that have rows. Ranks without learn them here."""
    fed = [(rank, manifest) for rank, manifest in enumerate(manifests) if manifest.mode is not None]
    if not fed:
        return None, {}, {}
    first, ours = fed[0]
    for rank, theirs in fed[1:]:
        if theirs.mode != ours.mode:
            raise mixed_modes(ours.mode, theirs.mode)  # type: ignore[arg-type]
        if (found := difference((ours.specs, ours.facts), (theirs.specs, theirs.facts))) is not None:
            what, here, there = found
            raise SyncError(f"{what} is {here} on rank {first} but {there} on rank {rank}. It must be the same.")
    return ours.mode, {name: Spec(*spec) for name, spec in ours.specs.items()}, ours.facts


def _stream_order(key: Stream) -> list[tuple[int, Any]]:
    return [(0, 0) if item is None else (2 if isinstance(item, str) else 1, item) for item in key]
