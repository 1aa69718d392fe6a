"""Keeps the keywords of every metric apart from a subclass's own attributes of the same names."""

import functools
from typing import Any

from .code import UPDATING, users_methods

_OPTIONS = ("num_samples", "duplicates", "timeout")


@functools.lru_cache(maxsize=1024)
def names_taken_by(cls: type) -> frozenset[str]:
    """The options whose attribute a subclass has a use of its own for, such as a counter `self.num_samples`.

    A subclass that only assigns to one, outside its `update`, sets the option.
    """
    own = users_methods(cls)
    uses, updated = own.uses(own.names()), own.uses_from(UPDATING).written
    return frozenset(
        name
        for name in _OPTIONS
        if name in updated or own.defined.get(name) is not None or name in uses.read & {*uses.written, *own.defined}
    )


def keep_options(metric: Any, **options: Any) -> None:
    """Stores each option under its own name, or under a private one if the subclass has taken that name."""
    taken = names_taken_by(metric.__class__)
    metric._set(**{f"_{name}_option" if name in taken else name: value for name, value in options.items()})


def option(metric: Any, name: str) -> Any:
    if name not in names_taken_by(metric.__class__):
        return getattr(metric, name)
    return vars(metric).get(f"_{name}_option")  # absent in a pickle of 0.1.0


def hint_on_num_samples(cls: type) -> str:
    """For the error about a wrong number of samples."""
    own = users_methods(cls)
    if "num_samples" not in own.uses(own.names()).written - names_taken_by(cls):
        return ""
    return (
        f" {cls.__name__} assigns to `self.num_samples`, which every exact metric takes for the size of the dataset. "
        "If it means something else there, rename it."
    )
