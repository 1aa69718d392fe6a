"""Refuses the TorchMetrics wrappers that would give a wrong number around an exact metric."""

import functools

import torch
from torch.nn import Module, ModuleList
from torchmetrics import Metric, wrappers

from ...errors import InputError

_UNSERVED = {
    wrappers.BootStrapper: "it resamples rows and their ids",
    wrappers.MultioutputWrapper: "it slices and filters every argument, ids too",
    wrappers.Running: "it rewrites the states of the metric that it holds",
    wrappers.MinMaxMetric: "its forward resets the metric that it holds",
}


@functools.cache
def guard_against_wrappers(exact: type) -> None:
    """These wrappers never ask the metric that they wrap, so torch's registration hook has to."""
    unserved = tuple(_UNSERVED)

    def check(parent: Module, name: str, child: Module | None) -> None:
        if not isinstance(parent, unserved) or not isinstance(child, (Metric, ModuleList)):
            return
        if any(isinstance(module, exact) for module in child.modules()):
            kind = next(kind for kind in unserved if isinstance(parent, kind))
            fix = f"em.Exact({kind.__name__}(stock_metric))"
            raise InputError(
                f"{kind.__name__} cannot hold an exact metric: {_UNSERVED[kind]}. Use "
                f"{'MetricTracker' if kind is wrappers.MinMaxMetric else fix} instead."
            )

    torch.nn.modules.module.register_module_module_registration_hook(check)
