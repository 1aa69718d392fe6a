"""Refuses the TorchMetrics wrappers that would give a wrong number around an exact metric."""

import functools
from collections.abc import Iterable

import torch
from torch.nn import Module, ModuleList
from torchmetrics import Metric, wrappers

from ...errors import InputError, warn

# Why each cannot hold an exact metric, and what to use instead.
_UNSERVED = {
    wrappers.BootStrapper: ("it resamples rows and their ids", "em.Exact(BootStrapper(stock_metric))"),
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
