"""Finds out which hooks of `ExactMetric` a user's subclass overrides."""

import functools
import inspect
import itertools
from typing import Any


@functools.lru_cache(maxsize=1024)
def is_derive_hook(cls: Any) -> bool:
    """False for a subclass that has a helper of its own by this name, as one written for 0.1.0 may.

    The hook is recognised by a `job` parameter, or else by making `Units` or calling the `derive` of its base.
    """
    found = inspect.getattr_static(cls, "derive")
    if not inspect.isfunction(found):
        return False
    found = inspect.unwrap(found)
    takes_job = any(
        name == "job" or "Job" in str(each.annotation) for name, each in inspect.signature(found).parameters.items()
    )
    return takes_job or not {"Units", "derive"}.isdisjoint(found.__code__.co_names)


def overrides_unknown_to(cls: type, key: str, methods: tuple[str, ...]) -> bool:
    """Whether a user's subclass overrides one of the `methods`, but inherits the `key` that describes them."""
    below = itertools.takewhile(lambda base: key not in vars(base), cls.__mro__)
    foreign = (base for base in below if base.__module__.partition(".")[0] != "exactmetrics")
    return any(name in vars(base) for base in foreign for name in methods)
