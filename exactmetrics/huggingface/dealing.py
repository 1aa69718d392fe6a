"""Deals the batches of a stream to the ranks.

Accelerate fills up a stream's last batches with repeats, and does not always say how many. So rank 0 reads the stream
here, in the batches of one process, and hands out whole batches in turn. A rank that gets none in the last round
repeats one as padding.
"""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ..core import ExactMetric
from ..core.identity.cursor import Cursor, Placement, Samples, Source
from ..core.identity.hashing import MODULUS, checksum
from ..distributed import Peers, Transport
from ..loaders.datasets import length
from ..loaders.presharded import samples_in

TOPIC = "the Trainer's evaluation loop"


def packed(batch: Any) -> np.ndarray:
    """A batch as bytes for the other ranks. A collator may put objects of any class in it."""
    return np.frombuffer(bytearray(pickle.dumps(batch)), np.uint8)


def unpacked(raw: np.ndarray) -> Any:
    return pickle.loads(raw.tobytes())


class _DealtPlan:
    """A `Plan` in which a sample's id is its position in the stream. It holds only the batch in hand."""

    padded = trimmed = True
    shuffled = False

    def __init__(self, shard: int, shards: int) -> None:
        self.source = Source(-1, 0, (shard, shards), 1, None, False)  # the rows are counted when the stream has ended
        self._handed: Samples = (0, 0)

    def take(self, first: int, size: int, is_padding: bool) -> None:
        ids = np.arange(first, first + size)
        real = ids[:0] if is_padding else ids
        self._placement = Placement(ids, real if is_padding else None, real, checksum(real), first == 0)
        self._handed = self._handed[0] + len(real), (self._handed[1] + checksum(real)) % MODULUS

    def __getitem__(self, step: int) -> Placement:
        return self._placement

    def handed(self, steps: int) -> Samples:
        return self._handed


def dealt(
    loader: DataLoader[Any],
    shard: int,
    shards: int,
    metrics: list[tuple[ExactMetric, str | None]],
    transport: Transport,
) -> Iterator[Any]:
    """Collective. This shard's batches of `loader`, with the metrics tracking them as under `track`."""
    plan, total = _DealtPlan(shard, shards), 0
    cursor = Cursor(draw=lambda: plan)
    batches = iter(loader)  # on every rank, since it draws from the global random generator
    for metric, path in metrics:
        metric._follow(cursor, path)
    try:
        while True:
            with Peers(transport, TOPIC, confirm=False) as peers:
                read = [] if peers.rank else list(itertools.islice(batches, shards))
                sizes = [samples_in(batch, loader.batch_size) for batch in read]
                if peers.size > 1:
                    sizes, read = peers.from_first_rank((sizes, [packed(batch) for batch in read]))
            if not sizes:
                break
            own = shard % len(sizes)
            batch = unpacked(read[own]) if transport.size > 1 else read[own]
            cursor.advance(batch)
            plan.take(total + sum(sizes[:own]), sizes[own], is_padding=shard >= len(sizes))
            total += sum(sizes)
            yield batch
        cursor.close(finished=True)
        expected = total if isinstance(loader.dataset, IterableDataset) else max(total, length(loader.dataset))
        cursor.origin.source = plan.source._replace(rows=expected)
    finally:
        cursor.close(finished=False)
        for metric, _ in metrics:
            metric._follow(None)
