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

# Why each cannot hold an exact metric. Our wrapper of the same name can.
_UNSERVED = {
    wrappers.BootStrapper: "it resamples rows and their ids",
    wrappers.MultioutputWrapper: "it slices and filters every argument, ids too",
    wrappers.Running: "it rewrites the states of the metric that it holds",
    wrappers.MinMaxMetric: "its forward resets the metric that it holds",
}


class HoldsExactMetrics:
    """Marks our own subclasses of those wrappers, which are not refused."""

    def _analysed(self) -> Metric | None:
        """The metric that `analysis` should work on in place of this container, if only the container knows it."""
        return None


def warn_if_follows_batches(metrics: Iterable[Metric]) -> None:
    """For `Exact`, which cannot reproduce a value that depends on the calls of `update` and `compute` themselves."""
    for metric in metrics:
        if isinstance(metric, (wrappers.Running, wrappers.MinMaxMetric)):
            kind = "Running" if isinstance(metric, wrappers.Running) else "MinMaxMetric"
            warn(
                f"Exact replays all samples into a fresh metric at each compute(), so this {type(metric).__name__} "
                f"will not see the earlier batches and results that its value depends on. Turn the two inside out: "
                f"em.{kind}(em.Exact(metric)), or em.{kind} around the class from exactmetrics."
            )


@functools.cache
def guard_against_wrappers(exact: type) -> None:
    """Refuses an exact metric in the `_UNSERVED` wrappers. They never call it when built, so a hook in torch checks."""
    unserved = tuple(_UNSERVED)

    def check(parent: Module, name: str, child: Module | None) -> None:
        if not isinstance(parent, unserved) or not isinstance(child, (Metric, ModuleList)):
            return
        if not isinstance(parent, HoldsExactMetrics) and any(isinstance(module, exact) for module in child.modules()):
            kind = next(kind for kind in unserved if isinstance(parent, kind))
            raise InputError(
                f"TorchMetrics' {kind.__name__} cannot hold an exact metric: {_UNSERVED[kind]}. Use "
                f"exactmetrics.wrappers.{kind.__name__} instead, which takes the same arguments."
            )

    torch.nn.modules.module.register_module_module_registration_hook(check)


def collection_members(collection: MetricCollection) -> dict[str, tuple[Any, Callable[[str], str]]]:
    """By its own key, each member with its group's state, and the function that gives a key its prefix and postfix."""
    members = collection.items(keep_base=True, copy_state=False)
    return {str(key): (member, collection._set_name) for key, member in members}


def named_parts(holder: Any) -> dict[str, tuple[Any, Callable[[str], str]]] | None:
    """As `collection_members`, for any container of several metrics; None for anything else."""
    if isinstance(holder, MetricCollection):
        return collection_members(holder)
    if isinstance(holder, wrappers.MultioutputWrapper):
        return {str(output): (metric, str) for output, metric in enumerate(holder.metrics)}
    if isinstance(holder, wrappers.MultitaskWrapper):
        return {
            task: (metric, lambda key: f"{holder._prefix}{key}{holder._postfix}")
            for task, metric in holder.task_metrics.items()
        }
    return None


def unwrapped(holder: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The metric inside any wrappers of one metric, and the function that turns its value into that of `holder`."""
    if isinstance(holder, wrappers.ClasswiseWrapper):
        metric, present = unwrapped(holder.metric)
        return (holder, present) if named_parts(metric) else (metric, lambda x: holder._convert_output(present(x)))
    inner: Any = None
    if isinstance(holder, wrappers.MinMaxMetric):
        inner = holder._base_metric
    elif isinstance(holder, wrappers.MetricInputTransformer):
        inner = holder.wrapped_metric
    elif isinstance(holder, wrappers.MetricTracker) and holder.n_steps:
        inner = holder[-1]
    elif isinstance(holder, HoldsExactMetrics):
        inner = holder._analysed()
    return (holder, lambda value: value) if inner is None else unwrapped(inner)


@contextmanager
def stock_warnings_on_every_rank() -> Iterator[None]:
    """Lets stock metrics warn on this rank. By default they warn only where `LOCAL_RANK` is 0."""
    switch: Any = rank_zero_only
    rank, switch.rank = switch.rank, 0
    try:
        yield
    finally:
        switch.rank = rank
