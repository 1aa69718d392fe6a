"""Jobs made of some of another job's rows: a slice, a replicate, a single sample."""

from typing import Any

import numpy as np
import torch

from ..distributed import Peers
from ..kernels.arrays import host
from .identity.reconcile import Ledger
from .state import columns
from .state.columns import Chunk
from .state.reduction import reduced
from .state.streams import StreamState
from .units import Job


def selected(streams: list[StreamState], rows: np.ndarray) -> list[StreamState]:
    """The streams with only the rows of these ascending numbers, which may repeat."""
    result, start = [], 0
    for stream in streams:
        chunks: list[Chunk] = []
        for chunk in stream.chunks:
            first, last = rows.searchsorted([start, end := start + columns.length(chunk)])
            if first < last:
                chunks.append(columns.take_all(chunk, rows[first:last] - start))
            start = end
        result.append(stream.holding(chunks))
    return result


def job_of(model: Job, streams: list[StreamState], peers: Peers, weighted: bool = True) -> Job:
    """Collective. A job like `model`, of the rows in these streams."""
    streams = [each._replace(totals={}, rows=sum(map(columns.length, each.chunks))) for each in streams]
    count = sum(stream.rows for stream in streams)
    totals, (rows,) = reduced(streams, model._specs, weighted and model.weighted, [count], peers)
    return with_ledger(model, model._ledger._replace(owned=streams, totals=totals, rows=rows), peers, model.metrics[0])


def with_ledger(model: Job, ledger: Ledger, peers: Peers, metric: Any) -> Job:
    return Job(ledger, peers, [metric], partial=model.partial, arbitrary_order=model.arbitrary_order)


def in_id_order(job: Job, values: np.ndarray) -> np.ndarray:
    """Collective. From a value for each row that this rank owns, one for each row of `job.ordered`."""
    own: Chunk = {"values": torch.from_numpy(values)} if len(values) else {}
    return host(job._in_id_order(own, ["values"])["values"])
