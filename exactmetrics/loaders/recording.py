"""Listens in on a sampler, so that a random or stateful one need not be drawn a second time."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler

from .internals import is_a


class Recorder:
    """Stands in for a sampler or batch sampler, and passes for it in all but keeping a record.

    Attributes:
        latest: the pass that was last asked for an item. When a batch has just come, that is its pass.
    """

    __slots__ = ("latest", "recorded")
    latest: "Recording | None"
    recorded: Any

    def __init__(self, sampler: Any) -> None:
        self.recorded, self.latest = sampler, None

    def __iter__(self) -> "Recording":
        return Recording(self)

    def __len__(self) -> int:
        return len(self.recorded)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.recorded, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Recorder.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.recorded, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recorded.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.recorded)


class Recording:
    """One pass of a sampler. It draws just when the sampler would, until `items` asks for the rest."""

    def __init__(self, recorder: Recorder) -> None:
        self.sampler = running = recorder.recorded
        self._inner: Recorder | None = None
        if (name := _inner_name(running)) is not None:
            running, self._inner = copy.copy(running), Recorder(getattr(running, name))
            setattr(running, name, self._inner)
        self._recorder, self._iterator = recorder, iter(running)
        self._drawn: list[Any] = []
        self._given = 0

    def __iter__(self) -> "Recording":
        return self

    def __next__(self) -> Any:
        self._recorder.latest = self
        if self._given == len(self._drawn):
            self._drawn.append(_own(next(self._iterator)))
        self._given += 1
        return _own(self._drawn[self._given - 1])

    @property
    def inner(self) -> "Recording | None":
        """The pass of the sampler within, if this one only cuts up or deals out what that gives."""
        return None if self._inner is None else self._inner.latest

    def items(self, most_rows: int) -> list[Any] | None:
        """All that this pass gives, or None if that is more than `most_rows`."""
        rest: Iterable[Any] = self._iterator
        if type(self.sampler) is RandomSampler:  # asked beyond its last index, it draws once more for nothing
            rest = itertools.islice(rest, len(self.sampler) - len(self._drawn))
        for item in rest:
            self._drawn.append(item if type(item) is int else _own(item))
            most_rows -= 1 if type(item) is int or not is_batch(item) else max(len(item), 1)
            if most_rows < 0:
                return None
        return self._drawn


def is_batch(item: Any) -> bool:
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def _inner_name(sampler: Any) -> str | None:
    if is_a(sampler, "BatchSamplerShard"):
        return "batch_sampler"
    return "sampler" if getattr(type(sampler), "__iter__", None) is BatchSampler.__iter__ else None


def _own(item: Any) -> Any:
    """A sampler may refill the list that it gave, and Accelerate extends the one that it gets."""
    return copy.copy(item) if isinstance(item, list) else item
