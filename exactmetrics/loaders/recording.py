"""Listens in on a sampler, so that a random or stateful one need not be drawn a second time."""

import copy
import itertools
from collections.abc import Iterator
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
        return Recording(self.recorded, self)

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
    """One pass of a sampler. It draws just when the sampler would, until `items` asks for the rest.

    Attributes:
        inner: once this pass has begun, that of the sampler within, if this one only cuts it up or deals it out.
    """

    def __init__(self, sampler: Any, recorder: Recorder | None = None) -> None:
        self.sampler, self._recorder = sampler, recorder
        self.inner: Recording | None = None
        self._drawn: list[Any] = []
        self._given = 0
        if getattr(type(sampler), "__iter__", None) is BatchSampler.__iter__:
            self._iterator = self._cut_up()
        else:
            self._iterator = self._deal_out() if is_a(sampler, "BatchSamplerShard") else iter(sampler)

    def __iter__(self) -> "Recording":
        return self

    def __next__(self) -> Any:
        if self._recorder is not None:
            self._recorder.latest = self
        if self._given == len(self._drawn):
            self._drawn.append(_own(next(self._iterator)))
        self._given += 1
        return _own(self._drawn[self._given - 1])

    def items(self, most_rows: int) -> list[Any] | None:
        """All that this pass gives, or None if that is more than `most_rows`."""
        if not self._drawn or not is_batch(self._drawn[0]):
            # Asked beyond its last index, a RandomSampler draws once more for nothing.
            self._draw_to(len(self.sampler) if type(self.sampler) is RandomSampler else most_rows + 1)
            return self._drawn if len(self._drawn) <= most_rows else None
        for batch in self._iterator:
            self._drawn.append(_own(batch))
            if (most_rows := most_rows - max(len(batch), 1)) < 0:
                return None
        return self._drawn

    def _draw_to(self, count: int) -> None:
        self._drawn.extend(itertools.islice(self._iterator, max(count - len(self._drawn), 0)))

    def _cut_up(self) -> Iterator[list[Any]]:
        """The batches of torch's BatchSampler, by slices: a call for each index would slow small updates down."""
        self.inner, size = Recording(self.sampler.sampler), self.sampler.batch_size
        for start in itertools.count(0, size):
            self.inner._draw_to(start + size)
            batch = self.inner._drawn[start : start + size]
            if not batch or (self.sampler.drop_last and len(batch) < size):
                return
            yield batch

    def _deal_out(self) -> Iterator[Any]:
        dealer = copy.copy(self.sampler)
        dealer.batch_sampler = recorder = Recorder(dealer.batch_sampler)
        for batch in dealer:
            self.inner = recorder.latest
            yield batch


def is_batch(item: Any) -> bool:
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def _own(item: Any) -> Any:
    """A sampler may refill the list that it gave, and Accelerate extends the one that it gets."""
    return item.copy() if isinstance(item, list) else item
