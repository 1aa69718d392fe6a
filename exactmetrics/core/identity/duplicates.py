"""Reconciling indexed rows: of the copies of an id, the first in rank-major order counts.

Each id has a home rank, by its hash. A sample sends 16 bytes there and hears back in one.
"""

import hashlib
import itertools
from typing import Any

import numpy as np
from torch import Tensor

from ...distributed import Peers
from ...errors import CoverageError
from ...kernels.arrays import host
from ..state import columns
from ..state.columns import DIGEST, ID, ROLE, SUBROW, Chunk
from ..state.streams import Stream, StreamState
from .fingerprints import disagreement, evidence_of, fingerprints
from .hashing import MODULUS, checksum, mix
from .ids import fits_int64
from .marks import Mark
from .summary import JobSummary

# An int64 id is its own key, salted with its stream and role; any other id is hashed to all 96 bits.
_KEY = [("key", "<i8"), ("salt", "<i4")]
_RECORD = np.dtype([*_KEY, ("digest", "<u4")])
_FIRST, _COPY, _CLASH = range(3)
_BLEND = 0x2545F4914F6CDD1D  # mixes a salt into a key


def without_copies(
    streams: list[StreamState], numbers: dict[Stream, int], peers: Peers, keep_first: bool
) -> list[StreamState]:
    """Collective. The streams without the samples that are copies. A sample's rows stay or go together."""
    chunks = [stream.chunks for stream in streams]
    verdicts = iter(
        _verdicts([(chunk, numbers[s.key]) for s, run in zip(streams, chunks, strict=True) for chunk in run], peers)
    )
    owned = []
    for stream, run in zip(streams, chunks, strict=True):
        kept, samples = [], 0
        for chunk, verdict in zip(run, verdicts, strict=False):
            if not keep_first and (verdict == _CLASH).any():
                raise _clash(_first_rows(chunk, (ID,))[ID], int(np.argmax(verdict == _CLASH)))
            samples += int(np.count_nonzero(verdict == _FIRST))
            if verdict.any():
                by_row = verdict[np.cumsum(host(chunk[SUBROW]) == 0) - 1] if SUBROW in chunk else verdict
                chunk = columns.take_all(chunk, np.flatnonzero(by_row == _FIRST))
            kept += [chunk] if columns.length(chunk) else []
        owned.append(stream.holding(kept)._replace(rows=sum(map(columns.length, kept)), samples=samples))
    return owned


def too_many(streams: list[StreamState], summary: JobSummary, copies: int, peers: Peers) -> list[str]:
    """Collective. The warning for more copies than padding explains, unless ranks that are replicas hold them."""
    found = f"{copies} of {summary.arrived} rows repeat an id"
    advice = (
        "Only the first of each counts. Call reset() between epochs. An id must name one sample, alike on every rank: "
        "for several rows of one sample, such as a patient's, pass each id once and add owner=; for a second view, "
        'add part=. Only if the repeats are copies of one sample, build the metric with duplicates="first".'
    )
    if summary.explained_copies is None:
        return [f"{found}, and one process has no padding. {advice}"]
    if copies <= summary.explained_copies:
        own = [chunk for each in streams if Mark.MERGED not in each.marks for chunk in each.chunks]
        if peers.size > 1 and any(peers.gather(any(map(_repeats_in_a_row, own)))):
            return [f"{found}, and some follow each other on one rank, which padding does not. {advice}"]
        return []
    if peers.size > 1:
        copies -= peers.decide(_contents(streams, summary), _rows_of_replicas)
    return [f"{found}, more than any sampler pads. {advice}"] if copies > summary.explained_copies else []


def _repeats_in_a_row(chunk: Chunk) -> bool:
    """Whether neighbouring samples have one id and one role. Padding does that only to a dataset of one sample."""
    first = _first_rows(chunk, (ID, ROLE))
    same = np.logical_and.reduce([codes[1:] == codes[:-1] for codes in map(columns.codes, first.values())])
    return bool(same.any()) and not same.all()


def _contents(streams: list[StreamState], summary: JobSummary) -> list[Any]:
    """How many samples this rank holds, a checksum of their ids, evidence of their values, and whether those vary."""
    samples, total, sums, lowest, highest = 0, 0, None, np.inf, -np.inf
    for stream, chunk in ((each, chunk) for each in streams if not each.restored for chunk in each.chunks):
        records = np.zeros(columns.length(chunk), _RECORD)
        _describe(chunk, summary.streams[stream.key], records)
        ids = records["key"] + records["salt"].astype(np.int64) * _BLEND
        values = [column for name, column in chunk.items() if name not in (*columns.KEYS, SUBROW, DIGEST)]
        rows = fingerprints(values or [chunk[ID]], chunk.get(DIGEST), None)
        sums = evidence_of(rows, ids) if sums is None else sums.plus(evidence_of(rows, ids))
        mixed = host(rows.inputs) + host(rows.targets) % 65521
        lowest, highest = min(lowest, mixed.min()), max(highest, mixed.max())
        samples, total = samples + len(_first_rows(chunk, (ID,))[ID]), (total + checksum(ids)) % MODULUS
    return [samples, total, sums and sums.numbers(), bool(lowest < highest)]


def _rows_of_replicas(contents: list[list[Any]]) -> int:
    """How many samples lie on ranks that hold just what an earlier rank does, as in a tensor-parallel group."""
    first: dict[tuple[int, int], Any] = {}
    # Ids from a counter on each rank are the same on all. With constant values, nothing tells that from replicas.
    counters = len({(samples, total) for samples, total, _, _ in contents}) == 1
    count = 0
    for samples, total, sums, varied in contents:
        earlier = first.setdefault((samples, total), sums)
        if earlier is not sums and (varied or not counters) and disagreement(earlier, sums, by_id=True) is None:
            count += samples
    return count


def _first_rows(chunk: Chunk, names: tuple[str, ...]) -> Chunk:
    """Those of the named columns that exist, for the first row of each sample."""
    named = {name: chunk[name] for name in names if name in chunk}
    return columns.take_all(named, np.flatnonzero(host(chunk[SUBROW]) == 0)) if SUBROW in chunk else named


def _verdicts(chunks: list[tuple[Chunk, int]], peers: Peers) -> list[np.ndarray]:
    """Collective. For each chunk, which comes with its stream's number, the verdict on each of its samples."""
    samples = [(_first_rows(chunk, (ID, ROLE, DIGEST)), stream) for chunk, stream in chunks]
    ends = np.cumsum([0, *(columns.length(chunk) for chunk, _ in samples)]).tolist()
    if peers.size == 1 and _surely_distinct([chunk[ID] for chunk, _ in samples]):
        return [np.full(end - start, _FIRST, np.uint8) for start, end in itertools.pairwise(ends)]
    records = np.zeros(ends[-1], _RECORD)
    for (chunk, stream), start, end in zip(samples, ends, ends[1:], strict=False):
        _describe(chunk, stream, records[start:end])
    if peers.size == 1:
        verdicts = _judge(records)
    else:
        homes = (mix(records["key"]) % np.uint64(peers.size)).astype(np.min_scalar_type(peers.size))
        received, senders = peers.route(records, homes)
        verdicts = np.empty(len(records), np.uint8)
        verdicts[np.argsort(homes, kind="stable")] = peers.route(_judge(received), senders)[0]
    return [verdicts[start:end] for start, end in itertools.pairwise(ends)]


def _surely_distinct(pieces: list[Any]) -> bool:
    """True if these are integers without a repeat that lie close together, as positions in a dataset do. No sort."""
    if any(isinstance(piece, list) for piece in pieces):
        return False
    arrays = [host(piece) if isinstance(piece, Tensor) else piece for piece in pieces if len(piece)]
    ends = [end for ids in arrays for end in (int(ids[0]), int(ids[-1]))]
    if all(a < b for a, b in zip(ends[1::2], ends[2::2], strict=False)) and all((a[:-1] < a[1:]).all() for a in arrays):
        return True
    count, low, high = sum(map(len, arrays)), min(int(a.min()) for a in arrays), max(int(a.max()) for a in arrays)
    if high - low > _RECORD.itemsize * count:
        return False
    seen = np.zeros(high - low + 1, bool)
    for ids in arrays:
        seen[ids - low] = True
    return np.count_nonzero(seen) == count


def _describe(chunk: Chunk, stream: int, records: np.ndarray) -> None:
    records["salt"] = 4 * stream + (host(chunk[ROLE]).astype(np.int32) if ROLE in chunk else 0)
    if DIGEST in chunk:
        records["digest"] = mix(host(chunk[DIGEST])) >> np.uint64(32)
    if isinstance(ids := chunk[ID], Tensor):
        records["key"] = host(ids)
        return
    texts = (f"{salt}:{string}" for salt, string in zip(records["salt"].tolist(), ids, strict=True))
    hashes = b"".join(hashlib.blake2b(t.encode(errors="surrogatepass"), digest_size=12).digest() for t in texts)
    hashed = np.frombuffer(hashes, np.dtype(_KEY))
    if ids and isinstance(ids[0], int):  # those within int64 must get the keys that they have in a tensor
        small = np.fromiter(map(fits_int64, ids), bool)
        hashed = hashed.copy()
        hashed["key"][small], hashed["salt"][small] = list(itertools.compress(ids, small)), records["salt"][small]
    records["key"], records["salt"] = hashed["key"], hashed["salt"]


def _judge(records: np.ndarray) -> np.ndarray:
    verdicts = np.full(len(records), _FIRST, np.uint8)
    # Copies are few as a rule: one plain sort finds the suspects, and only they are put in order.
    blend = records["key"] + records["salt"].astype(np.int64) * _BLEND
    if _surely_distinct([blend]):
        return verdicts
    ordered = np.sort(blend)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return verdicts
    suspects = np.flatnonzero(repeated[np.searchsorted(repeated, blend).clip(max=len(repeated) - 1)] == blend)
    suspects = suspects[np.lexsort((records["key"][suspects], records["salt"][suspects]))]
    key, salt, digest = (records[field][suspects] for field in ("key", "salt", "digest"))
    first = np.concatenate([[True], (key[1:] != key[:-1]) | (salt[1:] != salt[:-1])])
    agrees = digest == digest[first][np.cumsum(first) - 1]
    verdicts[suspects] = np.where(first, _FIRST, np.where(agrees, _COPY, _CLASH))
    return verdicts


def _clash(ids: columns.Column, place: int) -> CoverageError:
    """The advice depends on whether the id repeats within the rows that this rank was given, or only across ranks."""
    codes = columns.codes(ids)
    sample = ids[place]
    found = f"The id {int(sample) if isinstance(sample, Tensor) else sample!r} arrived with different targets or labels"
    if np.count_nonzero(codes == codes[place]) > 1:
        return CoverageError(
            f"{found}, so different rows share it. If they are parts of one sample, such as a graph's nodes, pass each "
            "sample's id once in index=, and owner= with the position in `index` of each row's sample. A second view "
            "needs its own part=, and a second epoch a reset()."
        )
    return CoverageError(
        f"{found}, so different samples share it. Ids must hold across ranks, which a counter does not, nor em.Indexed "
        "around a dataset that is already split by rank: for that, leave out index= and loop over em.track(loader, "
        "metric, presharded=True). A second loader or view needs its own part=, and a second epoch a reset(). If "
        'copies of one sample differ by chance (random crops or masks), build the metric with duplicates="first".'
    )
