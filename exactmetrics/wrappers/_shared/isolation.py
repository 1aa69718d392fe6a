"""Running other people's code so that its result depends on its input alone, and leaves no trace."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torchmetrics import Metric


@contextmanager
def repeatable(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seeds the global random generators, and puts them back afterwards; likewise the default dtype."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(torch.float32)
        with torch.no_grad():
            yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Long float sums and matrix products are split by thread, and their last bits vary with the split."""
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
    twin: Any = copy.deepcopy(template, {id(item): item for item in shared}).eval()
    for metric in metrics_in(twin):
        metric.distributed_available_fn = _never
    twin.reset()
    return twin


def metrics_in(holder: Module) -> list[Metric]:
    return [module for module in holder.modules() if isinstance(module, Metric)]


def _never() -> bool:
    return False
