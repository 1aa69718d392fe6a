"""What `ExactMetric.derive` takes and returns: the rows of the whole job, and the units that it makes of them."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributed import Peers
from .identity.reconcile import Ledger
from .state import columns
from .state.columns import ID, KEYS, POSITION, STREAM, SUBROW, Chunk, Column
from .totals import Totals

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Units(NamedTuple):
    """What a metric's value is computed from: samples, queries, patients. It must be the same on every rank.

    Attributes:
        terms: by name, a row for each unit. `finish` reads the total of a `Sum` or `Count` as `data[name]`, and
            any other tensor, array or list through `data.ordered`.
        ids: the id of each unit, if units have ids.
        facts: whatever holds for the whole dataset, such as whether the scores are logits. They join `data.facts`.
        skipped: how many units were left out, for `Coverage.skipped`.
    """

    terms: Mapping[str, Any] = _NOTHING
    ids: Column | None = None
    facts: Mapping[str, Any] = _NOTHING
    skipped: int = 0


class Job(Totals):
    """The reconciled evaluation, as `ExactMetric.derive` gets it. Each row belongs to exactly one rank.

    It has the totals of the whole job, read as from `Data`. `ordered`, `gather` and `sum` are collective: every
    rank must make the same calls in the same order.

    Attributes:
        samples: how many rows counted; at least one.
        facts: those that were given to `accumulate`.
        metrics: the metrics that will finish from the units that this call returns; see `ExactMetric.derive_key`.
        partial: whether the loop was cut short on purpose, as in Lightning's sanity check.
        is_batch: whether these are only the rows of one `forward`.
        has_ids: whether every row has a sample id.
        arbitrary_order: whether the order of the rows depends on how they were split among the ranks.
    """

    def __init__(
        self,
        ledger: Ledger,
        peers: Peers,
        metrics: Sequence[Any],
        *,
        partial: bool = False,
        arbitrary_order: bool = False,
        is_batch: bool = False,
    ) -> None:
        super().__init__(ledger.specs, ledger.totals)
        self._ledger, self.peers = ledger, peers
        self.samples, self.facts, self.metrics = ledger.rows, ledger.facts, list(metrics)
        self.partial, self.is_batch = partial, is_batch
        self.has_ids, self.arbitrary_order = ledger.has_ids, arbitrary_order

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order: numbers, strings, tensors or arrays, in lists, tuples or dicts."""
        return self.peers.gather(value)

    def sum(self, counts: np.ndarray) -> np.ndarray:
        """The sum over the ranks of an array of integers."""
        return self.peers.reduce(counts)

    def ordered(self, *names: str) -> Chunk:
        """The named columns, or else all, of every rank's rows: in id order, on the CPU, as a copy on every rank."""
        own = self.local(*(names or self._kept_names()), *self.keys)
        pieces = [piece for piece in self.gather(columns.moved(own, "cpu")) if piece]
        whole = columns.join_all(pieces)
        names = names or tuple(name for name in whole if name not in KEYS)
        if not self.keys and sum(columns.length(chunk) > 0 for chunk in self.chunks()) > 1:
            return whole  # already in order, and joining has made it a copy
        order = columns.id_order(whole) if self.keys else np.arange(self.samples)
        return {name: columns.take(whole[name], order) for name in names}

    def chunks(self) -> list[Chunk]:
        """The rows that this rank owns, on their device, in no order to rely on. Do not write to them."""
        return [chunk for stream in self._ledger.owned for chunk in stream.chunks]

    def local(self, *names: str) -> Chunk:
        """Those of the named columns that exist, joined over `chunks`. Empty if this rank owns no row."""
        chunks = self.chunks()
        if not chunks:
            return {}
        present = [name for name in names if all(name in chunk for chunk in chunks)]
        joined = {name: columns.join([chunk[name] for chunk in chunks]) for name in present}
        streams = self._ledger.owned

        def of_streams(values: list[int], dtype: type) -> Tensor:
            return torch.from_numpy(np.repeat(np.array(values, dtype), [stream.rows for stream in streams]))

        if STREAM in names:
            joined[STREAM] = of_streams([self._ledger.streams[stream.key] for stream in streams], np.int32)
        if ID in names and self.keys and not self.has_ids:  # by pass and batch, which is how one process got them
            positions: Any = columns.join([columns.moved(chunk[POSITION], "cpu") for chunk in chunks])
            joined[ID] = positions + (of_streams([stream.key[0] for stream in streams], np.int64) << 44)
        if SUBROW in names:
            zeros = (torch.zeros(columns.length(chunk), dtype=torch.int64, device="cpu") for chunk in chunks)
            joined[SUBROW] = columns.join([chunk.get(SUBROW, none) for chunk, none in zip(chunks, zeros, strict=True)])
        return joined

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of the columns that `columns.id_order` sorts by; none if rows are in arrival order."""
        return () if self._ledger.mode == "anonymous" else KEYS

    @property
    def keeps_rows(self) -> bool:
        """Whether `contribute` returned any tensor or list to keep."""
        return self._ledger.keeps_rows

    def _kept_names(self) -> list[str]:
        """The metric's own columns. Indexed rows also store their terms, as `name.values` and the like."""
        names = next(iter(self.chunks()), {})
        return [name for name in names if not columns.is_bookkeeping(name, self._specs)]


def kept_rows(job: Job) -> Units:
    """Collective. The default units: the samples, with whatever columns the metric kept."""
    return Units(job.ordered() if job.keeps_rows else {})
