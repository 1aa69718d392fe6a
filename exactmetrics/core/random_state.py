"""Saves and restores random generators around user code, so that running it does not change later random numbers."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ..kernels.dispatch import generator_module


@contextmanager
def restored_random_state(objects: Iterable[Any] = ()) -> Iterator[None]:
    """On leaving, restores the global generators of Python, NumPy and torch's CPU, and any generator in `objects`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for each in objects:
            kind = type(each)  # isinstance would make a lazy proxy load the object behind it
            if issubclass(kind, torch.Generator):
                stack.callback(each.set_state, each.get_state())
            elif kind is random.Random:
                stack.callback(each.setstate, each.getstate())
            elif kind is np.random.RandomState:
                stack.callback(each.set_state, each.get_state(legacy=False))
            elif kind is np.random.Generator:
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        yield


@contextmanager
def seeded_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators and that of `device`, and restores them on leaving."""
    with restored_random_state(), ExitStack() as stack:
        if (module := generator_module(device)) is not None:
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
