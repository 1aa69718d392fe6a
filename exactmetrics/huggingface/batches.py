"""The batches that the Trainer's loop sees: as many on every rank, and each either all samples or all padding."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn import Module

from .._nested import map_leaves
from ..distributed import Peers, Transport, all_gather
from ..loaders import track
from ..loaders.internals import plain_loader
from ..loaders.paths import exact_metrics, metrics_with_paths
from ..loaders.watch import loader_fault
from . import internals
from .dealing import TOPIC, dealt, packed, unpacked

_ENDED: Any = object()


class Batches:
    """Stands in for the Trainer's loader, and has the metrics in `holder` track it. Looping over it is collective.

    Attributes:
        rows: how many samples this rank's batch holds; 0 if it is padding.
        is_filler: whether this rank's loader has ended, and the batch only keeps the model in step with other ranks.
        samples: how many the whole job has had so far.
    """

    def __init__(self, loader: Any, holder: Module, transport: Transport) -> None:
        self._loader, self._holder, self._transport = loader, holder, transport
        self.rows, self.is_filler, self.samples = 0, False, 0
        self._job_rows, self._distinct = 0, np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        latest, step = _ENDED, 0
        with closing(self._own_batches()) as batches:  # type: ignore[type-var]
            while True:
                with Peers(self._transport, TOPIC, confirm=False) as peers:
                    batch = next(batches, _ENDED)
                    keys = peers.gather(None if batch is _ENDED else self._keys())
                    if not (active := [rank for rank, each in enumerate(keys) if each is not None]):
                        return
                    if step == 0 and len(active) < peers.size:  # a rank without any batch borrows one
                        lent = packed(send_to_device(batch, "cpu")) if peers.rank == active[0] else None
                        latest = unpacked(peers.gather(lent)[active[0]])
                self.is_filler = batch is _ENDED
                self.rows = 0 if self.is_filler else len(keys[peers.rank])
                joined = np.concatenate([keys[rank] for rank in active])
                self._job_rows, self._distinct = len(joined), np.unique(joined, axis=0, return_index=True)[1]
                self.samples += len(self._distinct)
                latest, step = latest if self.is_filler else batch, step + 1
                yield latest

    def _own_batches(self) -> Iterator[Any]:
        if (whole := internals.unsharded(self._loader)) is not None:
            yield from dealt(*whole, metrics_with_paths(self._holder), self._transport)
            return
        # A loader without a sampler is this rank's own stream: Accelerate or the user has given it some of the files.
        has_sampler = loader_fault(self._loader) is None or not getattr(plain_loader(self._loader), "in_order", True)
        yield from track(self._loader, self._holder, trim=has_sampler, presharded=not has_sampler)

    def _keys(self) -> np.ndarray:
        """A row for each sample of the batch. Keys sort as one process would see the samples; replicas' are equal."""
        cursor = exact_metrics(self._holder)[0]._cursor
        assert cursor is not None
        placement = cursor.placement()
        if not cursor.plan.source.presharded:
            return np.column_stack([placement.positions, placement.ids])
        return np.column_stack([np.full(len(placement.ids), self._transport.rank), placement.positions])

    def gather(self, value: Any) -> Any:
        """Collective. The rows of every rank's batch in each tensor of `value`, with each sample once."""
        own = value if self.rows else map_leaves(lambda leaf: leaf if leaf is None else _no_rows(leaf), value)
        return map_leaves(self._without_replicas, all_gather(own))

    def _without_replicas(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or len(leaf) != self._job_rows:
            return leaf
        in_order = np.array_equal(self._distinct, np.arange(self._job_rows))
        return leaf if in_order else leaf[torch.from_numpy(self._distinct).to(leaf.device)]


def _no_rows(leaf: Any) -> Any:
    return torch.atleast_1d(leaf)[:0] if isinstance(leaf, Tensor) else leaf
