"""Runs a wrapped metric or function so that its result depends only on its input, and global settings stay put."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torchmetrics import Metric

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
def one_thread() -> Iterator[None]:
    """Runs code on one thread, since the last bits of float sums and matrix products vary with the thread count."""
    from threadpoolctl import threadpool_limits

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)


def fresh_copy(template: Module) -> Any:
    """An empty metric like `template` that never syncs. It shares the weights of any network within."""
    shared = [*template.parameters(), *(metric.process_group for metric in metrics_in(template))]
    metric_copy: Any = copy.deepcopy(template, {id(item): item for item in shared}).eval()
    for metric in metrics_in(metric_copy):
        metric.distributed_available_fn = _never
    metric_copy.reset()
    return metric_copy


def metrics_in(holder: Module) -> list[Metric]:
    return [module for module in holder.modules() if isinstance(module, Metric)]


def _never() -> bool:
    return False
