"""Running a user's sampler, dataset or collate function without a trace in the random numbers that follow."""

import gc
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

_DEPTH = 7  # enough for a generator in a transform in a list in a dataset in a Subset
_OBJECTS = 5000


@contextmanager
def untouched_random_state(*owners: Any) -> Iterator[None]:
    """Winds back, on leaving, the global generators and those that `owners` hold."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for found in _held_by((torch.default_generator, *owners)):
            kind = type(found)  # not isinstance, which would wake up lazy proxies
            if issubclass(kind, torch.Generator):
                stack.callback(found.set_state, found.get_state())
            elif kind is random.Random:
                stack.callback(found.setstate, found.getstate())
            elif kind is np.random.RandomState:
                stack.callback(found.set_state, found.get_state(legacy=False))
            elif kind is np.random.Generator:
                stack.callback(setattr, found.bit_generator, "state", found.bit_generator.state)
        yield


def _held_by(owners: tuple[Any, ...]) -> list[Any]:
    """The objects nearest to `owners`, through attributes, closures and globals."""
    found, level = {id(owner): owner for owner in owners}, list(owners)
    for _ in range(_DEPTH):
        held = gc.get_referents(*filter(_is_worth_opening, level))
        level = list({id(each): each for each in held if id(each) not in found}.values())
        found.update((id(each), each) for each in level)
        if len(found) > _OBJECTS:
            break
    return list(found.values())


def _is_worth_opening(value: Any) -> bool:
    if issubclass(type(value), (type, ModuleType)):
        return False
    return type(value) not in (list, tuple, dict, set) or len(value) < 200  # longer ones hold the data
