"""Finds the random generators of a user's sampler, dataset or collate function, so that they can be restored."""

import gc
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from ..core.random_state import restored_random_state

_DEPTH = 7  # enough for a generator in a transform in a list in a dataset in a Subset
_OBJECTS = 5000  # the search goes no deeper once it has seen this many


def untouched_random_state(*owners: Any) -> AbstractContextManager[None]:
    """On leaving, restores the global random generators and those that `owners` refer to."""
    return restored_random_state(_reachable_from(owners))


def _reachable_from(owners: tuple[Any, ...]) -> list[Any]:
    """The objects that `owners` lead to through attributes, closures and globals, breadth first."""
    found, level = {id(owner): owner for owner in owners}, list(owners)
    for _ in range(_DEPTH):
        referents = gc.get_referents(*filter(_is_worth_opening, level))
        level = list({id(each): each for each in referents if id(each) not in found}.values())
        found.update((id(each), each) for each in level)
        if len(found) > _OBJECTS:
            break
    return list(found.values())


def _is_worth_opening(value: Any) -> bool:
    if issubclass(type(value), (type, ModuleType)):
        return False
    return type(value) not in (list, tuple, dict, set) or len(value) < 200  # a longer one is the data itself
