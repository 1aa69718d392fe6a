"""Reconcile and reduce: the ranks settle who owns which rows, then add up their totals."""

from typing import Any, NamedTuple

import numpy as np

from ...distributed import Peers
from ...errors import CoverageError
from ..state import columns
from ..state.state import Mode, State, Stream, StreamState
from ..state.totalling import Spec, stored_total
from .duplicates import first_copies
from .summary import summarise_job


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
    shares: list[StreamState]  # this rank's, cut down to the rows that it owns
    totals: dict[str, np.ndarray]  # of the whole job
    coverage: Coverage
    rows: tuple[int, ...] = ()  # of each stream, in the whole job
    partial: bool = False  # whether a loop was cut short on purpose
    unguarded: bool = False  # whether rows on several ranks came with nothing to tell padding by
    warnings: tuple[str, ...] = ()
    keeps_rows: bool = False  # whether the metric has columns of its own
    token: int = 0  # the same on the ranks that made this ledger together
    agreed: tuple[Any, ...] = ()


def reconcile(
    state: State, peers: Peers, whole_job: bool, keep_first: bool, claims: list[Any], earlier: Ledger | None
) -> Ledger:
    """Collective. Tracked and anonymous rows take one header and one reduction."""
    # Whatever can fail on one rank alone must come before a header, and the reduction has none of its own.
    shares = [share._replace(totals=columns.moved(share.sums(), "cpu")) for share in state.shares]
    summary = summarise_job(state, peers, whole_job, keep_first, [earlier and earlier.token, *claims])
    if earlier is not None and summary.agreed[0] is not None:
        return earlier
    mode, specs, streams, warnings = summary.mode, summary.specs, summary.streams, summary.warnings
    owned = [shares[place] for place in summary.counted.get(peers.rank, ())]
    if mode == "indexed":
        owned = _drop_copies(owned, streams, peers, keep_first)
    totals, rows = _reduce(owned, specs, streams, peers, announced=mode != "indexed") if streams else ({}, ())
    copies = summary.arrived - sum(rows)
    if mode == "indexed" and not keep_first and copies >= summary.too_many_copies:
        warnings += (
            f"{copies} of {summary.arrived} rows repeat an id, more than any sampler pads; the first of each "
            "counts. Call reset() between epochs, and use ids that hold across ranks. If the repeats are meant, "
            'build the metric with duplicates="first".',
        )
    coverage = Coverage(sum(rows), copies, summary.expected, 0)
    facts = dict(summary.facts)
    return Ledger(
        mode,
        specs,
        facts,
        streams,
        owned,
        totals,
        coverage,
        rows,
        summary.partial,
        summary.unguarded,
        warnings,
        summary.keeps_rows,
        summary.token,
        tuple(summary.agreed[1:]),
    )


def as_given(shares: list[StreamState], specs: dict[str, Spec], facts: dict[str, Any]) -> Ledger:
    """The ledger of anonymous rows that need no reconciling, such as the batch of a `forward`."""
    totals = {name: _local_total(shares, name, spec) for name, spec in specs.items()}
    coverage = Coverage(sum(share.rows for share in shares), 0, None, 0)
    return Ledger(
        "anonymous", specs, facts, {(): 0}, shares, totals, coverage, keeps_rows=any(share.fresh for share in shares)
    )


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


def _drop_copies(
    shares: list[StreamState], streams: dict[Stream, int], peers: Peers, keep_first: bool
) -> list[StreamState]:
    chunks = [share.chunks for share in shares]
    numbers = [streams[share.stream] for share, run in zip(shares, chunks, strict=True) for _ in run]
    kept = iter(first_copies([chunk for run in chunks for chunk in run], numbers, peers, keep_first))
    owned = []
    for share, run in zip(shares, chunks, strict=True):
        left = [chunk for chunk in (next(kept) for _ in run) if columns.length(chunk)]
        owned.append(share.holding(left)._replace(rows=sum(map(columns.length, left))))
    return owned


def _reduce(
    shares: list[StreamState], specs: dict[str, Spec], streams: dict[Stream, int], peers: Peers, announced: bool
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


def _local_total(shares: list[StreamState], name: str, spec: Spec) -> np.ndarray:
    total = None
    for share in shares:
        stored = (stored_total(name, spec, chunk) for chunk in share.chunks) if share.mode == "indexed" else ()
        for part in [share.totals[name]] if name in share.totals else stored:
            total = part if total is None else spec.combine(total, part)
    return spec.identity() if total is None else columns.host(total)
