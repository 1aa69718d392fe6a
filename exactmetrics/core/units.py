"""What `ExactMetric.derive` takes and returns: the rows of the whole job, and the units that it makes of them."""

import copy
import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributed import Peers
from ..kernels.arrays import host
from .identity.reconcile import Ledger
from .repetition import check_repeatable, repeats
from .state import columns
from .state.columns import ID, KEYS, POSITION, STREAM, SUBROW, WEIGHT, Chunk, Column
from .state.streams import StreamState
from .totals import Totals, total_weight

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Units(NamedTuple):
    """What a metric's value is computed from: samples, queries, patients. It must be the same on every rank.

    Attributes:
        terms: by name, a row for each unit. `finish` reads the total of a `Sum` or `Count` as `data[name]`, and
            any other tensor, array or list through `data.ordered`.
        ids: the id of each unit, if units have ids.
        facts: whatever holds for the whole dataset, such as whether the scores are logits. They join `data.facts`.
        skipped: how many units were left out, for `Coverage.skipped`.
        members: which rows make up which unit, as two arrays of one length: positions among the rows of `job.ordered`,
            and positions among the units. A unit takes its weight, slices and cluster from its rows.
    """

    terms: Mapping[str, Any] = _NOTHING
    ids: Column | None = None
    facts: Mapping[str, Any] = _NOTHING
    skipped: int = 0
    members: tuple[Any, Any] | None = None


class Job(Totals):
    """The reconciled evaluation, as `ExactMetric.derive` gets it. Each row belongs to exactly one rank.

    It has the totals of the whole job, read as from `Data`. `ordered`, `gather` and `sum` are collective: every
    rank must make the same calls in the same order.

    A row with a weight comes as often as that says, and real weights are refused. To read them, see `with_weights`.

    Attributes:
        samples: how many rows counted, or the sum of their weights; above 0.
        facts: those that were given to `accumulate`.
        metrics: the metrics that will finish from the units that this call returns; see `ExactMetric.derive_key`.
        partial: whether the loop was cut short on purpose, as in Lightning's sanity check.
        is_batch: whether these are only the rows of one `forward`.
        weighted: whether any row came with `sample_weight=`.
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
        self.weighted = self._repeats_rows = WEIGHT in ledger.totals
        weight, whole = total_weight(ledger.totals[WEIGHT], ledger.rows) if self.weighted else (ledger.rows, True)
        super().__init__(ledger.specs, ledger.totals, whole)
        self._ledger, self.peers, self._weight = ledger, peers, weight
        self.samples: Any = weight
        self.facts, self.metrics = ledger.facts, list(metrics)
        self.partial, self.is_batch = partial, is_batch
        self.has_ids, self.arbitrary_order = ledger.has_ids, arbitrary_order

    def with_weights(self) -> "Job":
        """The same job with each row once, even one of weight 0, and its weight in the column `"#weight"`.

        `samples` is then the number of rows. The totals are still weighted.
        """
        if not self._repeats_rows:
            return self
        job = copy.copy(self)
        job._repeats_rows, job.samples = False, self._ledger.rows
        vars(job).pop("_streams", None)
        return job

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order: numbers, strings, tensors or arrays, in lists, tuples or dicts."""
        return self.peers.gather(value)

    def sum(self, counts: np.ndarray) -> np.ndarray:
        """The sum over the ranks of an array of integers."""
        return self.peers.reduce(counts)

    def ordered(self, *names: str) -> Chunk:
        """The named columns, or else all, of every rank's rows: in id order, on the CPU, as a copy on every rank."""
        return self._in_id_order(self.local(*(names or self._kept_names())), names)

    def _in_id_order(self, own: Chunk, names: Sequence[str] = ()) -> Chunk:
        """Collective. Gathers columns that have an entry for each row of `chunks`."""
        own = {**own, **self.local(*self.keys)}
        pieces = [piece for piece in self.gather(columns.moved(own, "cpu")) if piece]
        whole = columns.join_all(pieces)
        names = names or tuple(name for name in whole if name not in KEYS)
        if not self.keys and sum(columns.length(chunk) > 0 for chunk in self.chunks()) > 1:
            return whole  # already in order, and joining has made it a copy
        order = columns.id_order(whole) if self.keys else np.arange(self.samples)
        return {name: columns.take(whole[name], order) for name in names}

    def _whereabouts(self, own: Chunk | None = None) -> dict[str, np.ndarray]:
        """Collective. For each row in id order, its "rank", its "row" there, and its entry in each column of `own`."""
        rows = torch.arange(sum(map(columns.length, self.chunks())), device="cpu")
        own = {**(own or {}), "rank": torch.full_like(rows, self.peers.rank), "row": rows}
        return {name: host(column) for name, column in self._in_id_order(own if len(rows) else {}, list(own)).items()}

    @functools.cached_property
    def _streams(self) -> list[StreamState]:
        """The owned streams, with their rows repeated by weight."""
        if not self._repeats_rows:
            return self._ledger.owned
        stored = [chunk for stream in self._ledger.owned for chunk in stream.chunks]
        check_repeatable(self.metrics[0], self._whole_weights, self._weight - self._ledger.rows, stored)
        repeated = []
        for stream in self._ledger.owned:
            chunks = [
                columns.without_weights(columns.take_all(each, repeats(columns.weights(each))))
                for each in stream.chunks
            ]
            chunks = [chunk for chunk in chunks if columns.length(chunk)]
            repeated.append(stream.holding(chunks)._replace(rows=sum(map(columns.length, chunks))))
        return repeated

    def chunks(self) -> list[Chunk]:
        """The rows that this rank owns, on their device, in no order to rely on. Do not write to them."""
        return [chunk for stream in self._streams for chunk in stream.chunks]

    def local(self, *names: str) -> Chunk:
        """Those of the named columns that exist, joined over `chunks`. Empty if this rank owns no row."""
        chunks = self.chunks()
        if not chunks:
            return {}
        present = [name for name in names if all(name in chunk for chunk in chunks)]
        joined = {name: columns.join([chunk[name] for chunk in chunks]) for name in present}
        streams = self._streams

        def of_streams(values: list[int], dtype: type) -> Tensor:
            return torch.from_numpy(np.repeat(np.array(values, dtype), [stream.rows for stream in streams]))

        if STREAM in names:
            joined[STREAM] = of_streams([self._ledger.streams[stream.key] for stream in streams], np.int32)
        if ID in names and self.keys and not self.has_ids:  # by pass and batch, which is how one process got them
            positions: Any = columns.join([columns.moved(chunk[POSITION], "cpu") for chunk in chunks])
            joined[ID] = positions + (of_streams([stream.key[0] for stream in streams], np.int64) << 44)
        if WEIGHT in names and WEIGHT not in joined:
            joined[WEIGHT] = torch.from_numpy(np.concatenate([columns.weights(chunk) for chunk in chunks]))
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
        """The metric's own columns. Kept samples also store their terms, as `name.values` and the like."""
        names = next(iter(self.chunks()), {})
        return [name for name in names if not columns.is_bookkeeping(name, self._specs)]


def kept_rows(job: Job) -> Units:
    """Collective. The default units: the samples, with whatever columns the metric kept."""
    return Units(job.ordered() if job.keeps_rows else {})
