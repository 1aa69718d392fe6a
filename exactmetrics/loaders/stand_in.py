"""Proxies for a user's sampler and for its iterator, through which we see the indices that it gives."""

from collections.abc import Iterator
from typing import Any


def is_stateful(value: Any) -> bool:
    """Whether torchdata's `StatefulDataLoader` would save and load the state of this sampler or iterator."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class StandIn:
    """Has the class, length and attributes of a sampler, and is copied and pickled as that sampler.

    A subclass defines `__iter__`, and names its own attributes in `__slots__`.
    """

    __slots__ = ("original",)
    original: Any

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.original, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.original.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)


class StatefulIterator:
    """Gives the `items`, and has `keeper` save and load the state."""

    def __init__(self, items: Iterator[Any], keeper: Any) -> None:
        self._items, self._keeper = items, keeper

    def __iter__(self) -> "StatefulIterator":
        return self

    def __next__(self) -> Any:
        return next(self._items)

    def state_dict(self) -> Any:
        return self._keeper.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._keeper.load_state_dict(state)
