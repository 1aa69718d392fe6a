"""Checks that a metric, yours or ours, has the same bits on any split. It needs no launcher and no second process."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import Metric

from ._nested import map_leaves
from .core.containers import followers_within
from .core.custom.recorder import Recorder
from .core.custom.states import exact_part
from .core.inputs import same_rows
from .core.state import columns
from .distributed import Peers, codec, connect
from .distributed.simulation import simulate
from .errors import InputError
from .loaders.paths import exact_metrics
from .loaders.tracking import track

__all__ = ["assert_rank_invariant", "simulate"]

_SHARED = (int, float, str, type(None))


class _Split(NamedTuple):
    """One way to distribute an evaluation."""

    ranks: int
    batch_size: int
    shards: Literal["padded", "shuffled and padded", "uneven"]
    way: Literal["tracked", "indexed", "anonymous"]

    def __str__(self) -> str:
        return f"{self.ranks} ranks, {self.shards} shards, batches of {self.batch_size}, {self.way} rows"

    def loader(self, samples: int, rank: int) -> DataLoader[Any]:
        rows: Any = range(samples)
        if self.shards == "uneven":  # rank 0 gets nothing
            cuts = np.linspace(0, 1, self.ranks) ** 2 * samples
            sampler: Any = np.split(np.arange(samples), cuts[:-1].astype(int))[rank].tolist()
        else:
            sampler = DistributedSampler(rows, self.ranks, rank, shuffle=self.shards != "padded")
        return DataLoader(rows, self.batch_size, sampler=sampler, generator=torch.Generator())


def assert_rank_invariant(make_metric: Callable[[], Any], *data: Any, **named_data: Any) -> None:
    """Raises `AssertionError`, naming the first split that gives other bits than one process does.

    The splits have from 1 to about 7 simulated ranks, padded, shuffled, uneven and empty shards, and several batch
    sizes. An exact metric is fed both under `track` and with `index=`, and a subclass of `Metric` under `track`. A
    stock TorchMetrics metric is fed as it would be in a plain loop, padding and all.

    Args:
        make_metric: builds a fresh metric or collection.
        *data: the arguments of `update` for the whole dataset: tensors, arrays or lists, a row per sample.
        **named_data: its keyword arguments, likewise; a single number, string or None goes to every update
            as it is. If `index` is among them, those ids are used.

    Examples:
        >>> import torch, torchmetrics, exactmetrics as em
        >>> scores, labels = torch.tensor([0.9, 0.8, 0.3, 0.7, 0.2]), torch.tensor([0, 1, 0, 1, 0])
        >>> assert_rank_invariant(lambda: em.Accuracy(task="binary"), scores, labels)
        >>> assert_rank_invariant(lambda: torchmetrics.Accuracy(task="binary"), scores, labels)
        Traceback (most recent call last):
        AssertionError: With 2 ranks, padded shards, batches of 1, anonymous rows, rank 0 got tensor(0.6667), but one process gets tensor(0.8000).
    """  # noqa: E501
    inputs = {f"data[{place}]": value for place, value in enumerate(data)} | named_data
    samples = same_rows(**{name: value for name, value in inputs.items() if not isinstance(value, _SHARED)})
    if samples < 1:
        raise InputError("assert_rank_invariant(make_metric, *data) needs the arguments of update, with some rows.")
    ways: Any = ["indexed"] if "index" in named_data else ["tracked", "indexed"]
    if not exact_metrics(example := make_metric()):
        ways = ["anonymous"]
    elif any(isinstance(each, Recorder) for each in followers_within(example)):  # a `Metric` takes no index=
        ways = ["tracked"]

    def evaluate(split: _Split, rank: int) -> Any:
        metric, loader = _joined_to_simulation(make_metric()), split.loader(samples, rank)
        for rows in track(loader, metric) if split.way == "tracked" else loader:
            named = {name: _take(value, rows) for name, value in named_data.items()}
            if split.way == "indexed":
                named.setdefault("index", rows)
            metric.update(*(_take(value, rows) for value in data), **named)
        return metric.compute()

    expected = simulate(1, lambda rank: evaluate(_Split(1, samples, "padded", ways[-1]), rank))[0]
    for split in _splits(samples, ways):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # stock metrics, on an empty rank
            try:
                results = simulate(split.ranks, lambda rank: evaluate(split, rank))  # noqa: B023
            except Exception as error:
                raise AssertionError(f"With {split}, the metric raised {error!r}.") from error
        for rank, result in enumerate(results):
            if _bits(result) != _bits(expected):
                digits = " They differ in their last bits or their dtype." * (repr(result) == repr(expected))
                raise AssertionError(
                    f"With {split}, rank {rank} got {result!r}, but one process gets {expected!r}.{digits}"
                )


def _splits(samples: int, ways: list[Any]) -> Iterator[_Split]:
    small = max(1, samples // 24)
    uneven = next(ranks for ranks in itertools.count(7) if samples % ranks)  # so that one split surely pads
    shapes: list[Any] = [
        (2, small, "padded"),
        (3, small + 2, "shuffled and padded"),
        (5, samples, "shuffled and padded"),
        (uneven, small + 1, "padded"),
        (4, 3 * small, "uneven"),
        (1, small, "shuffled and padded"),
    ]
    return (_Split(*shape, way) for shape in shapes for way in ways)  # type: ignore[call-arg]


def _take(value: Any, rows: Tensor) -> Any:
    if isinstance(value, _SHARED):
        return value
    return value[rows.numpy()] if isinstance(value, np.ndarray) else columns.take(value, rows.numpy())


def _joined_to_simulation(holder: Any) -> Any:
    """Has stock metrics sync with the simulated ranks, in their own way."""

    def gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
        return Peers(connect()).gather(tensor)

    within_exact = {id(inner) for each in holder.modules() if exact_part(each) is not None for inner in each.modules()}
    for module in holder.modules():
        if isinstance(module, Metric) and id(module) not in within_exact:
            module.dist_sync_fn, module.distributed_available_fn = gather, lambda: True
    return holder


def _bits(value: Any) -> Any:
    """A form that compares equal only for results of the same structure, dtypes and bits. All NaNs count as equal."""
    return map_leaves(_leaf_bits, value)


def _leaf_bits(value: Any) -> Any:
    if isinstance(value, (float, np.ndarray, np.number)):
        value = torch.from_numpy(np.array(value))
    if not isinstance(value, Tensor):
        return value
    value = value.masked_fill(value.isnan(), torch.nan) if value.is_floating_point() else value
    return value.dtype, value.shape, codec.as_bytes(value.cpu()).numpy().tobytes()
