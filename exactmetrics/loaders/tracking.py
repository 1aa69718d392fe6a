"""`track`, which ties a loop over a loader to the metrics that the loop updates."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from ..core.containers import FOR_STOCK, warn_of_untracked_member
from ..core.options import flag
from ..distributed.transport import world_size
from ..errors import InputError
from .layout import untrackable
from .overlap import settle_overlap
from .paths import exact_metrics, metrics_with_paths
from .watch import Watch, loader_fault


def track(loader: Any, *metrics: Module, trim: bool = False, presharded: bool = False) -> "Tracked":
    """Wraps a loader so that, while you loop over it, `metrics` know each row's index and drop the padding.

    Args:
        loader: a map-style `DataLoader`, plain or prepared by Lightning Fabric or Accelerate. Do not put a prefetcher
            around `track`: the metrics must see each batch before the next is asked for. A progress bar is fine.
        *metrics: exact metrics, or collections and modules that hold them.
        trim: take the padding out of each batch before it is loaded, so that the loop may filter, flatten, sort or
            split the rows. A batch that is all padding still comes, and its updates are ignored.
        presharded: each rank's loader holds other samples, and no padding. Every row counts, and `loader` may be any
            iterable of batches.

    Raises:
        InputError: without `presharded=True`, if the batches do not follow a sampler: for an iterable dataset, or
            with `in_order=False`.

    Examples:
        >>> import torch, exactmetrics as em
        >>> from torch.utils.data import DataLoader, DistributedSampler
        >>> def evaluate(rank):
        ...     data = [(0.9, 1), (0.2, 1), (0.1, 1)]
        ...     loader = DataLoader(data, sampler=DistributedSampler(data, 2, rank, shuffle=False))
        ...     accuracy = em.Accuracy(task="binary")
        ...     for scores, labels in em.track(loader, accuracy):
        ...         accuracy.update(scores, labels)
        ...     return accuracy.compute().item(), accuracy.coverage()
        >>> em.testing.simulate(2, evaluate)[0]
        (0.3333333333333333, Coverage(samples=3, duplicates=1, expected=3, skipped=0))
    """
    if isinstance(loader, Tracked):
        raise InputError("This loader is already tracked. Pass all metrics to one call: track(loader, a, b).")
    trim, presharded = flag(trim, "trim"), flag(presharded, "presharded")
    if isinstance(loader, Module) or not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise InputError(f"track(loader, *metrics) takes the loader first, got a {type(loader).__name__}.")
    if not presharded and (fault := loader_fault(loader)) is not None:
        raise untrackable(fault)
    for holder in metrics or [None]:
        if not isinstance(holder, Module) or not exact_metrics(holder):
            raise InputError(f"track(loader, *metrics) takes exact metrics, or modules that hold some, {_got(holder)}")
        if isinstance(holder, MetricCollection) and world_size() > 1:
            for name, member in holder.items(keep_base=True, copy_state=False):
                if not exact_metrics(member):
                    warn_of_untracked_member(holder, name, member)
    return Tracked(loader, metrics, trim, presharded)


def _got(holder: Any) -> str:
    if holder is None:
        return "got none. Name those that the loop updates."
    found = f"a {type(holder).__name__}"
    if isinstance(holder, (Metric, MetricCollection)):
        return f"got {found} that is not exact. {FOR_STOCK}"
    if isinstance(holder, Module):
        return (
            f"got {found} without any. Hold them in a ModuleList or ModuleDict, not a plain list or dict. {FOR_STOCK}"
        )
    return f"got {found}. Unpack a list with *metrics, and a dict with *metrics.values()."


class Tracked:
    """Has the loader's batches, length and attributes; only `trim=True` changes a batch. Each loop is one pass."""

    def __init__(self, loader: Any, holders: tuple[Module, ...], trim: bool, presharded: bool) -> None:
        self._loader, self._holders, self._trim, self._presharded = loader, holders, trim, presharded

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        found = metrics_with_paths(*self._holders)
        metrics = [metric for metric, _ in found]
        with closing(Watch(self._loader, trim=self._trim, presharded=self._presharded)) as watch:
            batches = iter(self._loader)
            first = list(itertools.islice(batches, 1))
            cursor, steps = watch.cursor(), watch.steps()
        outer = [metric._cursor for metric in metrics]  # an evaluation may run within a training loop
        for metric, path in found:
            metric._follow(cursor, path)
        try:
            for batch in itertools.chain(_handed_over(first), batches):
                cursor.advance(batch, last=cursor.step + 2 == steps)
                yield batch
                for metric in metrics:
                    if metric._cursor is not cursor:
                        settle_overlap(metric, cursor)
            cursor.close(finished=True)
        finally:
            cursor.close(finished=False)
            for metric, before in zip(metrics, outer, strict=True):
                if metric._cursor is cursor:
                    metric._follow(None if before is not None and not before.running else before)


def _handed_over(batches: list[Any]) -> Iterator[Any]:
    """Empties the list as it yields, so that the first batch is not kept in memory for the whole loop."""
    while batches:
        yield batches.pop()
