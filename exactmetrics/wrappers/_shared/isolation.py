"""Runs a wrapped metric or function so that its result depends only on its input, and global settings stay put."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from ...core.compat.compute_groups import without_compute_groups
from ...core.custom.states import drop_recorder
from ...core.random_state import seeded_random_state


@contextmanager
def repeatable(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Runs code with seeded random generators, float32 as the default dtype and no gradients, then restores all."""
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with seeded_random_state(seed, device), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(default_dtype)


@contextmanager
def in_eval_mode(holder: Module) -> Iterator[None]:
    """Turns off dropout and batch statistics in any network within, and then back on."""
    training = [module for module in holder.modules() if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


def fresh_copy(template: Module) -> Any:
    """An empty metric like `template` that never syncs. It shares the weights of any network within."""
    shared = [*template.parameters(), *(metric.process_group for metric in metrics_in(template))]
    metric_copy: Any = _detached(copy.deepcopy(template, {id(item): item for item in shared}).eval())
    metric_copy.reset()
    return metric_copy


def light_copy(template: Module) -> Any:
    """A `fresh_copy` that is quick to make, since it shares whole networks, tokenisers and other such objects."""

    def copied(module: Any) -> Any:
        if module is None or not (isinstance(module, Metric) or metrics_in(module)):
            return module
        twin = copy.copy(module)
        own = vars(twin)
        own.update({name: item.clone() for name, item in own.items() if type(item) is torch.Tensor})
        own.update({name: copy.copy(item) for name, item in own.items() if isinstance(item, (list, dict, set))})
        own["_modules"].update({name: copied(child) for name, child in own["_modules"].items()})
        own["training"] = False
        return twin

    metric_copy = _detached(copied(template))
    for metric in metrics_in(metric_copy):
        own = vars(metric)  # the stock `reset` fails on a state that has become a Python number
        own.update({name: each for name, each in metric._defaults.items() if isinstance(own.get(name), (int, float))})
        Metric.reset(metric)  # a class's own `reset` may keep a state, as FID's does
    return metric_copy


def _detached(holder: Module) -> Module:
    """Keeps each metric within from syncing, and from sharing its states with one whose first batch looks alike."""
    for module in holder.modules():
        if isinstance(module, Metric):
            module.distributed_available_fn = _never
            drop_recorder(module)
        elif isinstance(module, MetricCollection):
            without_compute_groups(module)
    return holder


def takes_half_precision(holder: Module) -> bool:
    """Whether it has a network in half precision. Any other metric gets such inputs in float32."""
    return any(weights.is_floating_point() and weights.itemsize < 4 for weights in holder.parameters())


def metrics_in(holder: Module) -> list[Metric]:
    return [module for module in holder.modules() if isinstance(module, Metric)]


def _never() -> bool:
    return False
