"""Lists the indices of a sampler whose rule we do not know, without iterating over it a second time."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import RandomSampler

from ..core.inputs import has_rows
from .datasets import length
from .layout import untrackable
from .stand_in import StandIn, StatefulIterator, is_stateful

MOST_ROWS = 10**8
_MOST_UNSTATED = 2**24  # rows beyond the length that a sampler states, if any


def check_listable(sampler: Any, rows: int) -> None:
    if rows > MOST_ROWS:
        raise untrackable(
            f"its {type(sampler).__name__} has no rule that we know, so its {rows:,} indices would have to be listed, "
            f"and the limit is {MOST_ROWS:,}"
        )


class Listener(StandIn):
    """Stands in for a sampler, and keeps a `Listing` of its latest pass."""

    __slots__ = ("_dataset_size", "listing")

    def __init__(self, sampler: Any, dataset_size: int) -> None:
        self.original, self._dataset_size = sampler, dataset_size
        self.listing: Listing | None = None

    def __iter__(self) -> Iterator[Any]:
        self.listing = listing = Listing(self.original, self._dataset_size)
        return StatefulIterator(listing.give(), listing) if is_stateful(listing.iterator) else listing.give()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.original, name)
        return self.listing.sampler_state if name == "state_dict" and self.listing is not None else found


class Listing:
    """One pass of a sampler. It draws just when the loader asks, until `read` draws all the rest at once.

    A checkpoint still gets the state that the sampler would have had, if it had not been read ahead.

    Attributes:
        too_long: whether the pass has gone past the limit. Nothing more is kept then.
    """

    def __init__(self, sampler: Any, dataset_size: int) -> None:
        self.sampler, self.iterator = sampler, iter(sampler)
        self.stateful = is_stateful(sampler) or is_stateful(self.iterator)
        self.too_long = False
        self._stated_rows = 0  # what the sampler's length suggests, if its batches are all like the first
        self._most_rows = _MOST_UNSTATED if dataset_size < 0 else min(2**20 + 16 * dataset_size, _MOST_UNSTATED)
        self._items: list[Any] = []
        self._rows = 0
        self._ahead: list[Any] | None = None  # what `read` drew
        self._states: deque[tuple[Any, Any]] = deque()  # now, after each item of `_ahead`, and after the end
        self._ended = False

    def give(self) -> Iterator[Any]:
        """The items, for the loader."""
        for item in self.iterator:
            if not self._rows:
                self._stated_rows = max(length(self.sampler), 0) * _rows_in(item)
                self._most_rows = min(self._stated_rows + self._most_rows, MOST_ROWS)
            self._rows += 1 if type(item) is int else _rows_in(item)
            if self._rows > self._most_rows or self._stated_rows > MOST_ROWS:
                self.too_long, self._items = True, []
            else:
                self._items.append(_copy(item))
            yield _copy(item)
            if self._ahead is not None:
                break
        else:
            self._ended = True
        ahead = self._ahead or []
        if self._states:
            for item in ahead:
                self._states.popleft()
                yield _copy(item)
            self._states.clear()
        else:
            yield from map(_copy, ahead) if ahead and has_rows(ahead[0]) else ahead
        if not self._ended:
            for item in self.iterator:
                yield _copy(item)

    def read(self) -> list[Any]:
        """All the items of the pass. Call it once, after the loader has asked for the first."""
        check_listable(self.sampler, self._stated_rows)
        most_rows = self._most_rows
        if not self._ended and not self.too_long:
            self._ahead = []
            self._read_ahead(self._ahead, most_rows)
        if self.too_long or self._rows > most_rows:
            raise untrackable(f"its {type(self.sampler).__name__} gives over {most_rows} rows and may never end")
        return self._items + (self._ahead or [])

    def _read_ahead(self, ahead: list[Any], most_rows: int) -> None:
        # Asked beyond its last index, a RandomSampler would use its generator once more.
        most = len(self.sampler) if type(self.sampler) is RandomSampler else most_rows + 1
        rest = itertools.islice(self.iterator, most - len(self._items))
        if self.stateful or (self._items and has_rows(self._items[0])):
            self._note_state()
            for item in rest:
                ahead.append(_copy(item))
                self._note_state()
                self._rows += _rows_in(item)
                if self._rows > most_rows:
                    return
        else:
            ahead.extend(rest)
            self._rows += len(ahead)
        self._ended = len(self._items) + len(ahead) < most

    def _note_state(self) -> None:
        if self.stateful:
            sampler, iterator = (e.state_dict() if is_stateful(e) else None for e in (self.sampler, self.iterator))
            self._states.append((sampler, iterator))

    def sampler_state(self) -> Any:
        return self._states[0][0] if self._states else self.sampler.state_dict()

    def state_dict(self) -> Any:
        return self._states[0][1] if self._states else self.iterator.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.iterator.load_state_dict(state)


def _rows_in(item: Any) -> int:
    return max(len(item), 1) if has_rows(item) else 1


def _copy(item: Any) -> Any:
    """A sampler may refill the list that it gave, and Accelerate extends the one that it gets."""
    return item.copy() if type(item) is list else item
