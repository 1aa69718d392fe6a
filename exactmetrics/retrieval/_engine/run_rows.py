"""The stored rows of a run. All rows of a query are brought to one rank, where each pair then counts once."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.identity.hashing import mix
from ...core.state import columns
from ...core.state.columns import ID, Chunk
from ...core.state.streams import Stream, StreamState
from ...distributed import Peers
from ...errors import InputError
from ...kernels.arrays import host
from .packed_ids import ODD, WIDEST, as_array, hashed, numbered, rows_among, unpacked

# The columns, beside any weights, slices and clusters. The core's `ID` is 0 throughout.
QUERY, DOCUMENT, SCORE, STATUS = "query", "document", "score", "status"
_OWN = QUERY, DOCUMENT, SCORE, STATUS
# A row is scored; or it came where a tracked sampler pads, and so gives way to any other copy of its pair; or it only
# says that its query retrieved nothing. Stored states hold these numbers.
SCORED, PADDING, NO_DOCUMENT = range(3)

_NOISE = 1e-4  # by which the scores of one pair may differ in two batches; see `_check_copies`


class Rows(NamedTuple):
    """The columns of some chunks on the CPU, end to end. Ids are arrays of `packed_ids`."""

    queries: np.ndarray  # the distinct ids, in order
    query: np.ndarray  # each row's place in `queries`
    documents: np.ndarray
    scores: Tensor
    status: np.ndarray

    @staticmethod
    def of(chunks: list[Chunk]) -> "Rows":
        def ids(name: str) -> np.ndarray:
            parts = [as_array(chunk[name]) for chunk in chunks]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        joined: Any = [columns.join([chunk[name] for chunk in chunks]) for name in (SCORE, STATUS)]
        return Rows(*numbered(ids(QUERY)), ids(DOCUMENT), joined[0], host(joined[1]))


def without_copies(
    streams: list[StreamState], numbers: dict[Stream, int], peers: Peers, keep_first: bool
) -> list[StreamState]:
    """Collective. In place of the core's function of this name: one stream with the rows of this rank's queries."""
    chunks = _joined_by_form([columns.moved(chunk, "cpu") for stream in streams for chunk in stream.chunks])
    if peers.size > 1:
        chunks = _joined_by_form(_routed(chunks, peers))
    return [stream_of(distinct_pairs(chunks, keep_first))] if chunks else []


def stream_of(chunks: list[Chunk]) -> StreamState:
    rows = sum(map(columns.length, chunks))
    return StreamState.of("indexed", (None,), rows, rows, {}).holding(chunks)


def few_rows(chunks: list[Chunk], query: np.ndarray, numbers: np.ndarray) -> list[Chunk]:
    """A row of each query in each chunk, and any others with a different weight, slice or cluster; see `FEW_ROWS`.

    `query` has each row's place in `numbers`, or -1 to leave it out. Those numbers become the rows' ids.
    """
    few = []
    for chunk, own in zip(chunks, _by_chunk(query, chunks), strict=True):
        annotations = {name: column for name, column in chunk.items() if name not in (ID, *_OWN)}
        chosen = np.full(len(numbers) + 1, -1)
        chosen[own] = np.arange(len(own))
        rows = chosen[:-1][chosen[:-1] >= 0]
        for codes in map(columns.codes, annotations.values()):
            rows = np.union1d(rows, np.flatnonzero((codes != codes[chosen[own]]) & (own >= 0)))
        if len(rows):
            few.append({ID: torch.from_numpy(numbers[own[rows]]), **columns.take_all(annotations, rows)})
    return few


def _by_chunk(values: np.ndarray, chunks: list[Chunk]) -> list[np.ndarray]:
    """Splits an array that has an entry for each row of the chunks."""
    return np.split(values, np.cumsum([columns.length(chunk) for chunk in chunks])[:-1])


def _joined_by_form(chunks: list[Chunk]) -> list[Chunk]:
    """One chunk for each set of columns and their types: as a rule, one in all."""

    def form(column: Any) -> Any:
        return (column.dtype, column.shape[1:]) if isinstance(column, Tensor) else type(column[0])

    groups: dict[Any, list[Chunk]] = {}
    for chunk in chunks:
        groups.setdefault(frozenset((name, form(column)) for name, column in chunk.items()), []).append(chunk)
    return [columns.join_all(alike) for alike in groups.values()]


def _routed(chunks: list[Chunk], peers: Peers) -> list[Chunk]:
    """Collective. A hash of the query's id chooses the rank."""
    parts: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        queries = as_array(chunk[QUERY])
        hashes = mix(hashed(queries.astype(f"S{WIDEST}") if queries.dtype == object else queries))
        homes = (hashes % np.uint64(peers.size)).astype(np.min_scalar_type(peers.size))
        for rank, rows in enumerate(np.split(np.argsort(homes, kind="stable"), np.cumsum(np.bincount(homes))[:-1])):
            if len(rows):
                parts.setdefault(rank, []).append(columns.take_all(chunk, rows))
    return list(itertools.chain.from_iterable(peers.send(parts).values()))


def distinct_pairs(chunks: list[Chunk], keep_first: bool) -> list[Chunk]:
    """Of the copies of a pair, the one with the highest score stays, since no order of arrival holds for every split.

    Unless `keep_first`, the copies must agree, and those that may be padding come last.
    """
    rows = Rows.of(chunks)
    if not len(suspects := _sharing_a_hash(rows)):
        return chunks
    status, documents = rows.status[suspects], rows.documents[suspects]
    precedence = -host(rows.scores[suspects].double()), status == NO_DOCUMENT if keep_first else status
    order = np.lexsort((*precedence, documents, rows.query[suspects]))
    suspects, documents = suspects[order], documents[order]
    is_first = np.append(True, (np.diff(rows.query[suspects]) != 0) | (documents[1:] != documents[:-1]))
    if not keep_first:
        checked = ~is_first & (status[order] == SCORED)
        _check_copies(rows, suspects[is_first][np.cumsum(is_first) - 1][checked], suspects[checked])
    stays = np.ones(len(rows.query), bool)
    stays[suspects[~is_first]] = False
    kept = zip(chunks, _by_chunk(stays, chunks), strict=True)
    return [columns.take_all(chunk, np.flatnonzero(own)) for chunk, own in kept if own.any()]


def _sharing_a_hash(rows: Rows) -> np.ndarray:
    keys = hashed(rows.documents)
    keys *= ODD
    keys += rows.query
    ordered = np.sort(keys)
    return rows_among(keys, ordered[1:][ordered[1:] == ordered[:-1]])


def _check_copies(rows: Rows, firsts: np.ndarray, copies: np.ndarray) -> None:
    """A model gives one pair slightly different scores in different batches. Any greater difference is refused.

    The noise is relative to the scores; and for scores near 0, to the largest of their query, up to 1.
    """
    scores = host(rows.scores.double())
    if not (unequal := scores[firsts] != scores[copies]).any():
        return
    copies, high, low = copies[unequal], scores[firsts[unequal]], scores[copies[unequal]]
    largest = np.zeros(len(rows.queries))
    np.fmax.at(largest, rows.query, np.abs(scores))
    scale = np.maximum(np.minimum(np.abs(high), np.abs(low)), largest[rows.query[copies]].clip(max=1))
    noise = max(_NOISE, 4 * torch.finfo(rows.scores.dtype).eps) if rows.scores.is_floating_point() else 0
    if len(at := np.flatnonzero((high - low > noise * scale) | np.isinf(high - low))[:1]):
        (query,), (document,) = unpacked(rows.queries[rows.query[copies[at]]]), unpacked(rows.documents[copies[at]])
        raise InputError(
            f"The document {document!r} has two scores for the query {query!r}, {high[at[0]]} and {low[at[0]]}. Call "
            "reset() between runs and epochs, and check that ids hold across ranks. If the copies are meant, as for "
            'the passages of one document or under dropout, build the metric with duplicates="first", which keeps the '
            "one that ranks first."
        )
