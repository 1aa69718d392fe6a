"""Follows one loader, for `track` and for the Lightning callback."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..core.identity.cursor import Cursor, Pass, Plan
from . import internals
from .collating import collate_fault
from .datasets import length
from .layout import untrackable
from .plan import SamplerPlan
from .presharded import PreshardedPlan
from .recording import Recorder, Recording


def loader_fault(loader: Any) -> str | None:
    """Why the loader's batches do not follow its sampler, if they do not."""
    fault = _no_sampler(loader)
    if fault is None and not getattr(internals.plain_loader(loader), "in_order", True):
        return "with in_order=False its batches come in no known order"
    return fault


def _no_sampler(loader: Any) -> str | None:
    plain = internals.plain_loader(loader)
    if internals.is_a(loader, "DataLoaderDispatcher"):
        return "Accelerate dispatches its batches from one process"
    if not isinstance(plain, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(plain.dataset, IterableDataset):
        return "its dataset is iterable, so its rows have no indices"
    return None


class Watch:
    """Open it before the loader's iterator is made, take a `cursor` when the first batch has come, and `close` it.

    Any iterable can be watched. One whose rows cannot be placed is refused only when an update relies on the cursor.

    Args:
        trim: take the padding out of each batch that also has real rows, before it is loaded.
        presharded: the user's promise that no other rank has this loader's samples, and that it has no padding.
    """

    def __init__(self, loader: Any, *, trim: bool = False, presharded: bool = False) -> None:
        self._loader, self._trim, self._presharded = loader, trim, presharded
        self._plain = plain = internals.plain_loader(loader)
        self._start = internals.resume_point(loader)[1]
        self._recorder: Recorder | None = None
        self._replaced: Any = None
        if _no_sampler(loader) is not None:
            return
        source = sampler = internals.index_source(plain)
        options = trim and loader_fault(loader) is None, presharded
        if type(source) is Recorder:  # another watch is open on this loader
            if source.latest is None and source.options == options:  # as when Lightning is given one loader twice
                self._recorder = source
                return
            sampler = source.original
        self._recorder, self._replaced = Recorder(sampler, loader, *options), source
        internals.set_index_source(plain, self._recorder)
        try:
            internals.remake_waiting_iterator(loader)
        except BaseException:
            self.close()
            raise

    def cursor(self) -> Cursor:
        """The cursor of the pass whose first batch has just come. Call its `advance` with each batch."""
        recording = None if self._recorder is None else self._recorder.latest
        origin = Pass(_weak(self._loader) or object())
        origin.dataset = _weak(getattr(self._plain, "dataset", None))
        origin.start = self._start if recording is None else recording.start
        cursor = Cursor(origin, None, functools.partial(collate_fault, self._plain))
        cursor.draw = functools.partial(self._plan, recording, weakref.ref(cursor))
        if recording is not None:
            recording.cursor = weakref.ref(cursor)
        return cursor

    def steps(self) -> int:
        """How many batches the pass that has just begun will yield; -1 if that is not known.

        The length of an iterable dataset is only an estimate, and asking for it changes the loader's state.
        """
        if isinstance(getattr(self._plain, "dataset", None), IterableDataset) or (steps := length(self._loader)) < 0:
            return -1
        recording = None if self._recorder is None else self._recorder.latest
        return steps if recording is None else steps - recording.first_yielded

    def _plan(self, recording: Recording | None, cursor: Callable[[], Cursor | None]) -> Plan:
        if self._presharded:
            return PreshardedPlan(self._loader, recording, cursor)
        if (fault := loader_fault(self._loader)) is not None:
            raise untrackable(fault)
        if recording is None:
            raise untrackable(f"this {type(self._plain).__name__} does not take its batches from its sampler")
        return SamplerPlan(recording, self._plain.dataset, self._trim)

    def close(self) -> None:
        """Puts the loader back as it was. A pass that has begun goes on being followed by its cursor."""
        if self._replaced is not None and self._recorder is not None:
            if internals.index_source(self._plain) is self._recorder:
                internals.set_index_source(self._plain, self._replaced)
            self._recorder.stop()
        self._recorder = None


def _weak(value: Any) -> Any:
    try:
        return weakref.ref(value)
    except TypeError:  # a list, say
        return None
