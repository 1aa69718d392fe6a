import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from ..core import ExactMetric
from ..core.cursor import Cursor, Pass
from ..errors import InputError
from .watch import Watch, check_collate, check_loader


def track(loader: Any, *metrics: Module) -> "Tracked":
    """Wraps a loader so that, while you loop over it, `metrics` know each row's index and drop the padding.

    Args:
        loader: a map-style `DataLoader`, plain or prepared by Lightning Fabric or Accelerate. Anything that
            reads ahead must go inside the DataLoader, not around `track`; a progress bar may go around it.
        *metrics: exact metrics, or collections and modules that hold them.

    Raises:
        InputError: if the rows cannot be placed: an iterable dataset, `in_order=False`, or a collate function
            that reorders or drops rows. Pass `index=` to `update` instead.

    Example:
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
    check_loader(loader)
    for holder in metrics or [None]:
        if not isinstance(holder, Module) or not exact_metrics(holder):
            found = "none" if holder is None else f"a {type(holder).__name__}"
            raise InputError(
                f"track(loader, *metrics) takes exact metrics, or modules that hold some, got {found}. "
                "Wrap a stock TorchMetrics metric in em.Exact, and unpack a list with *."
            )
    check_collate(loader)
    return Tracked(loader, metrics)


def exact_metrics(*holders: Module) -> list[ExactMetric]:
    found = {id(m): m for holder in holders for m in holder.modules() if isinstance(m, ExactMetric)}
    return list(found.values())


class Tracked:
    """The loader's batches, unchanged. Each loop over it is one pass."""

    def __init__(self, loader: Any, holders: tuple[Module, ...]) -> None:
        self._loader, self._holders = loader, holders

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        metrics, watch = exact_metrics(*self._holders), Watch(self._loader)
        cursor = Cursor(Pass(weakref.ref(self._loader)), watch.plan)
        # A loop may run within Lightning's training, where every row counts; that goes on afterwards.
        outer = [m._cursor if m._cursor is not None and m._cursor.draw is None else None for m in metrics]
        for metric in metrics:
            metric._follow(cursor)
        try:
            for batch in self._loader:
                cursor.step += 1
                yield batch
                if any(metric._cursor is not cursor for metric in metrics):
                    raise InputError(
                        "Two tracked loops fed one metric at the same time, so its rows cannot be placed. Run "
                        "them one after the other, or pass index= and part= to update."
                    )
            cursor.origin.finished = True
        finally:
            watch.close()
            for metric, before in zip(metrics, outer, strict=True):
                if metric._cursor is cursor:
                    metric._follow(before)
