"""TorchMetrics' containers around exact metrics: looks into those that work, and refuses those that would not."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module, ModuleList
from torchmetrics import Metric, MetricCollection, wrappers
from torchmetrics.utilities.prints import rank_zero_only

from ...errors import InputError, warn

# Why each cannot hold an exact metric, and what to use instead.
_UNSERVED = {
    wrappers.BootStrapper: ("it resamples rows and their ids", "em.interval(metric), with keep_samples=True,"),
    wrappers.MultioutputWrapper: (
        "it slices and filters every argument, ids too",
        "em.Exact(MultioutputWrapper(stock_metric))",
    ),
    wrappers.Running: (
        "it rewrites the states of the metric that it holds",
        "a stock metric within it (the last few batches depend on the split in any case)",
    ),
    wrappers.MinMaxMetric: ("its forward resets the metric that it holds", "MetricTracker"),
}


def warn_if_follows_batches(metrics: Iterable[Metric]) -> None:
    """For `Exact`, which cannot reproduce a value that depends on the calls of `update` and `compute` themselves."""
    for metric in metrics:
        if isinstance(metric, (wrappers.Running, wrappers.MinMaxMetric)):
            fix = "it without Exact" if isinstance(metric, wrappers.Running) else "MetricTracker around Exact(metric)"
            warn(
                f"Exact replays all samples into a fresh metric at each compute(), so this {type(metric).__name__} "
                f"will not see the earlier batches and results that its value depends on. Use {fix}."
            )


@functools.cache
def guard_against_wrappers(exact: type) -> None:
    """These wrappers never ask the metric that they wrap, so torch's registration hook has to."""
    unserved = tuple(_UNSERVED)

    def check(parent: Module, name: str, child: Module | None) -> None:
        if not isinstance(parent, unserved) or not isinstance(child, (Metric, ModuleList)):
            return
        if any(isinstance(module, exact) for module in child.modules()):
            kind = next(kind for kind in unserved if isinstance(parent, kind))
            reason, fix = _UNSERVED[kind]
            raise InputError(f"{kind.__name__} cannot hold an exact metric: {reason}. Use {fix} instead.")

    torch.nn.modules.module.register_module_module_registration_hook(check)


def collection_members(collection: MetricCollection) -> dict[str, tuple[Metric, Callable[[str], str]]]:
    """By its own key, each member with its group's state, and the function that gives a key its prefix and postfix."""
    members = collection.items(keep_base=True, copy_state=False)
    return {str(key): (member, collection._set_name) for key, member in members}


def unwrapped(holder: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The metric within a `ClasswiseWrapper`, or else `holder` itself, and what becomes of its value."""
    if isinstance(holder, wrappers.ClasswiseWrapper):
        return holder.metric, holder._convert_output
    return holder, lambda value: value


@contextmanager
def stock_warnings_on_every_rank() -> Iterator[None]:
    """Stock metrics warn only where `LOCAL_RANK` is 0."""
    switch: Any = rank_zero_only
    rank, switch.rank = switch.rank, 0
    try:
        yield
    finally:
        switch.rank = rank
