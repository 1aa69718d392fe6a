"""Reconciling indexed rows: of the copies of an id, the first in rank-major order counts.

Each id has a home rank, by its hash. A row sends 16 bytes there and hears back in one.
"""

import hashlib

import numpy as np
from torch import Tensor

from ...distributed import Peers
from ...errors import CoverageError
from ..state import columns
from ..state.columns import DIGEST, ID, ROLE, Chunk
from .hashing import mix

# An integer id is its own key, salted with its stream and role; a string is hashed to all 96 bits.
_KEY = [("key", "<i8"), ("salt", "<i4")]
_RECORD = np.dtype([*_KEY, ("digest", "<u4")])
_FIRST, _COPY, _CLASH = range(3)


def first_copies(chunks: list[Chunk], streams: list[int], peers: Peers, keep_first: bool) -> list[Chunk]:
    """Each chunk, which came in the stream of the given number, without the rows that are copies."""
    ends = np.cumsum([0, *map(columns.length, chunks)]).tolist()
    records = np.zeros(ends[-1], _RECORD)
    for chunk, stream, start, end in zip(chunks, streams, ends, ends[1:], strict=False):
        _describe(chunk, stream, records[start:end])
    if peers.size == 1:
        verdicts = _judge(records)
    else:
        homes = (mix(records["key"]) % np.uint64(peers.size)).astype(np.min_scalar_type(peers.size))
        received, senders = peers.route(records, homes)
        verdicts = np.empty(len(records), np.uint8)
        verdicts[np.argsort(homes, kind="stable")] = peers.route(_judge(received), senders)[0]
    kept = []
    for chunk, start, end in zip(chunks, ends, ends[1:], strict=False):
        verdict = verdicts[start:end]
        if not keep_first and (verdict == _CLASH).any():
            sample = chunk[ID][int(np.argmax(verdict == _CLASH))]
            raise _clash(int(sample) if isinstance(sample, Tensor) else sample)
        kept.append(columns.take_all(chunk, np.flatnonzero(verdict == _FIRST)) if verdict.any() else chunk)
    return kept


def _describe(chunk: Chunk, stream: int, records: np.ndarray) -> None:
    records["salt"] = 4 * stream + (columns.host(chunk[ROLE]).astype(np.int32) if ROLE in chunk else 0)
    if DIGEST in chunk:
        records["digest"] = mix(columns.host(chunk[DIGEST])) >> np.uint64(32)
    if isinstance(ids := chunk[ID], Tensor):
        records["key"] = columns.host(ids)
        return
    texts = (f"{salt}:{string}" for salt, string in zip(records["salt"].tolist(), ids, strict=True))
    hashes = b"".join(hashlib.blake2b(t.encode(errors="surrogatepass"), digest_size=12).digest() for t in texts)
    hashed = np.frombuffer(hashes, np.dtype(_KEY))
    records["key"], records["salt"] = hashed["key"], hashed["salt"]


def _judge(records: np.ndarray) -> np.ndarray:
    verdicts = np.full(len(records), _FIRST, np.uint8)
    # Copies are few as a rule: one plain sort finds the suspects, and only they are put in order.
    blend = records["key"] + records["salt"].astype(np.int64) * 0x2545F4914F6CDD1D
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


def _clash(sample: int | str) -> CoverageError:
    return CoverageError(
        f"The id {sample!r} arrived with different targets or labels, so different samples share it. Ids must "
        "hold across ranks (em.Indexed gives such ids; a counter on each rank does not), and a second loader or "
        "view needs its own part=. If copies differ by chance (random crops or masks), build the metric with "
        'duplicates="first".'
    )
