"""Which rank holds which embeddings during a search, and how the ranks share the work.

If all fit within half of `max_memory`, every rank gets all and takes a part of the work. Otherwise the gallery
stays sharded as it arrived, and queries travel to it in blocks. Without a `max_memory`, larger sets are
gathered too where sharding would cost much: a set searched against itself, or rankings that have to be sorted.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ...core import Job
from ...core.memory import default_memory, usable
from ...errors import InputError
from ...kernels.dispatch import portable_name, where_float64_works
from ...search import DISTANCES, Exclusions, PackedBits, Pairs, Space, Vectors, choose_backend, nearest
from ...search.vectors import spans
from .table import Table

_PAIR = np.dtype([("query", np.int64), ("row", np.int64), ("key", np.float64)])
_BYTES_A_ROW = 40  # used by the table of ids and labels, and deducted from `max_memory`
_MOST_GATHERED = 2**30  # without a `max_memory`, up to this many bytes may be copied to every rank
_LONG = 5  # seconds, after which a search shows its progress


class GalleryPlacement:
    """The gallery as this rank searches it. Building one is collective, and so is every method that searches.

    It reads the first `width` columns of the stored embeddings.

    Attributes:
        rows: the gallery rows that this rank searches, ascending.
        whole: whether those are all of them.
    """

    def __init__(
        self, job: Job, table: Table, width: int, distance: str, backend: str, memory: int | None, bar: bool
    ) -> None:
        self.peers, self.table, self.metric = job.peers, table, distance
        kind = PackedBits if distance == "hamming" else Vectors
        self.dim = width * kind.PER_ELEMENT
        pieces: list[Any] = [where_float64_works(chunk["embeddings"][:, :width]) for chunk in job.chunks()]  # type: ignore
        device = pieces[0].device if pieces else torch.device("cpu")
        pieces = [piece.to(device) for piece in pieces] or [
            torch.empty(0, width, dtype=torch.uint8 if kind is PackedBits else torch.float32, device=device)
        ]
        own = kind(pieces)
        size = sum(piece.nbytes for piece in pieces)
        # The ranks must take the same steps, so they agree on one memory budget, backend and type of device.
        reports = self.peers.gather(
            [size, *own.extent, own.signs_only, memory, default_memory(device), backend, portable_name(device)]
        )
        sizes, lows, highs, signs, given, defaults, backends, devices = zip(*reports, strict=True)
        if not all(map(math.isfinite, lows + highs)):
            raise InputError("Some embeddings are NaN or infinite. With validate_args=True, update names the row.")
        with_rows = [rank for rank, size in enumerate(sizes) if size]
        self.memory, self.backend = usable(min(given[rank] or defaults[rank] for rank in with_rows)), backends[0]
        self.tuned_for = torch.device(devices[with_rows[0]])
        if not size:  # a rank without rows works where the others do
            device = self.tuned_for
        self.distance = DISTANCES[distance](list(zip(lows, highs, signs, strict=True)))
        self._device, small = device, 2 * sum(sizes) <= self.memory
        self.memory = usable(self.memory - min(_BYTES_A_ROW * job.samples, self.memory * 3 // 4))
        self.whole = self.peers.size == 1
        self.may_gather = self.whole or small or (not any(given) and sum(sizes) <= _MOST_GATHERED)
        self._set_embeddings(own)
        if small or (self.may_gather and table.symmetric):
            self.gather()
        self._bar = tqdm(
            desc="Searching",
            total=len(table.queries),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            delay=_LONG,
            leave=False,
            disable=not bar or self.peers.rank != 0,
        )

    def _set_embeddings(self, vectors: Vectors) -> None:
        worth_a_copy = 4 * sum(p.nbytes for p in vectors.pieces) <= self.memory
        self.embeddings = vectors.joined() if worth_a_copy else vectors
        self.start = 0 if self.whole else int(self.table.starts[self.peers.rank])
        self.rows = np.flatnonzero(self._holds(self.table.gallery))
        self.gallery = self.embeddings.subset(self.table.gallery[self.rows] - self.start)

    def gather(self) -> None:
        """Gives every rank all embeddings."""
        if not self.whole:
            received = self.peers.gather(self.embeddings.joined().pieces[0] if len(self.embeddings) else None)
            self.whole = True
            pieces = [piece.to(self._device) for piece in received if piece is not None]
            self._set_embeddings(type(self.embeddings)(pieces))

    def close(self) -> None:
        self._bar.close()

    def _holds(self, places: np.ndarray) -> np.ndarray:
        return (places >= self.start) & (places < self.start + len(self.embeddings))

    def local_numbers(self, rows: np.ndarray) -> np.ndarray:
        """The place of each gallery row among `rows`, or -1 if another rank holds it."""
        return rows if self.whole else self._local_numbers[rows].astype(np.int64)

    @functools.cached_property
    def _local_numbers(self) -> np.ndarray:
        numbers = np.full(len(self.table.gallery), -1, np.min_scalar_type(-1 - len(self.rows)))
        numbers[self.rows] = np.arange(len(self.rows))
        return numbers

    def most_queries(self) -> int:
        """How many queries may be searched at once, given the memory that their embeddings take."""
        return len(self.table.queries) if self.whole else max(1, self.memory // (128 * self.dim))

    def space(self, queries: np.ndarray) -> Space:
        """These queries against this rank's gallery rows."""
        places = self.table.queries[queries]
        if self.whole:
            everyone = self.table.symmetric and np.array_equal(queries, self.rows)
            vectors = self.gallery if everyone else self.embeddings.subset(places)
        else:
            own = np.flatnonzero(self._holds(places))
            pieces = self.peers.gather(self.embeddings.take(places[own] - self.start))
            holders = np.searchsorted(self.table.starts, places, side="right")
            received = [piece.to(self.embeddings.device) for piece in pieces if len(piece)]
            vectors = Vectors(received, np.argsort(np.argsort(holders, kind="stable"))).joined()
        part = (self.peers.rank, self.peers.size) if self.whole else (0, 1)

        def advance(fraction: float) -> None:
            self._bar.update(min(fraction * len(queries), len(self.table.queries) - self._bar.n))

        return Space(vectors, self.gallery, self.distance, self.memory, self.tuned_for, part, advance)

    def keys(self, space: Space, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The true keys of queries of a space with rows of the whole gallery."""
        keys = np.zeros(len(rows))
        if self.whole:
            own = np.array_split(np.arange(len(rows)), self.peers.size)[self.peers.rank]
            keys[own] = space.keys(queries[own], rows[own])
        else:
            own = np.flatnonzero((rows := self.local_numbers(rows)) >= 0)
            keys[own] = space.keys(queries[own], rows[own])
        return self.pool(keys)

    def pool(self, values: np.ndarray) -> np.ndarray:
        """Merges float64 arrays in which each entry is set on one rank and +0.0 on the rest, by adding their bits."""
        return self.peers.reduce(values.view(np.int64)).view(np.float64)

    def choose_backend(self, k: int, exclusions: Exclusions) -> str:
        sizes = len(self.table.queries), len(self.table.gallery), self.dim
        return choose_backend(self.backend, *sizes, k + exclusions.most, self.metric, self.tuned_for)

    def neighbours(
        self, chosen: np.ndarray, k: int, exclusions: Exclusions, other: Exclusions | None = None
    ) -> Iterator[tuple[np.ndarray, Pairs]]:
        """Yields blocks of this rank's queries with their k nearest rows. A pair's query is its place in the block.

        With `other`, the k nearest of a second search are added to each list.
        """
        peers, backend = self.peers, self.choose_backend(k, exclusions)
        for span in spans(len(chosen), min(self.most_queries(), max(1, self.memory // (160 * k)))):
            queries = chosen[span]
            space = self.space(queries)
            lists = []
            for rule in [exclusions] if other is None else [exclusions, other]:
                found = nearest(space, k, rule.within(queries, self.rows), backend)
                found = found._replace(row=self.rows[found.row])
                if peers.size > 1:
                    sent = np.rec.fromarrays(found, dtype=_PAIR)
                    received = peers.route(np.asarray(sent), found.query % peers.size)[0]
                    found = Pairs(received["query"] // peers.size, received["row"], received["key"]).best(k)
                lists.append(found)
            yield queries[peers.rank :: peers.size], lists[0] if other is None else Pairs.join(lists)
