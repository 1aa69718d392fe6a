"""Sits between a loader and its sampler: notes each batch of indices, and takes the padding out if asked to."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.identity.cursor import Cursor
from ..core.inputs import has_rows
from ..errors import InputError
from . import internals
from .blocks import Block
from .datasets import length
from .layout import Layout, packed, unpacked
from .stack import SamplerStack
from .stand_in import StandIn, StatefulIterator, is_stateful

_BLOCK_BYTES = 2**16  # of packed indices
_BYTES_PER_BATCH = 64  # so that a block of small batches is not too long


class Recorder(StandIn):
    """Stands in for a loader's sampler or batch sampler, and makes a `Recording` of each pass until `stop`.

    Attributes:
        latest: the pass that last began to give items. When a first batch has just come, that is its pass.
    """

    __slots__ = ("_loader", "_top", "latest", "options")

    def __init__(self, sampler: Any, loader: Any, trim: bool, presharded: bool) -> None:
        self.original = self._top = sampler
        self._loader, self.options = loader, (trim, presharded)
        self.latest: Recording | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._loader is None:
            self._top = self.original
            return iter(self.original)
        recording = Recording(self, self._loader, *self.options)
        self._top = recording.stack.top
        return StatefulIterator(recording, recording.iterator) if is_stateful(recording.iterator) else recording

    def __getattr__(self, name: str) -> Any:
        return getattr(self._top if name == "state_dict" else self.original, name)

    def note_first_item(self, recording: "Recording") -> None:
        if self._loader is not None:
            self.latest = recording

    def stop(self) -> None:
        """Passes that have begun go on. Later ones are left alone."""
        self._loader = self.latest = None


class Recording:
    """One pass of a loader's sampler. It holds only the batches between the loop's step and the loader's.

    Attributes:
        start: how many batches of the whole pass came before the loop's first, if it resumes.
        first_yielded: the number of the loop's first batch among the sampler's items.
        cursor: a weak reference to the loop's cursor. It gives None until there is one.
    """

    def __init__(self, recorder: Recorder, loader: Any, trim: bool, presharded: bool) -> None:
        self.stack = SamplerStack(recorder.original, length(loader.dataset), listen=not presharded)
        self.iterator = iter(self.stack.top)
        self.cursor: Callable[[], Cursor | None] = lambda: None
        self._recorder: Recorder | None = recorder
        self._trims = trim and self.stack.may_pad and not presharded
        self._presharded = presharded
        self._lock = threading.RLock()  # the loop may update in one thread and load in another

        # Items are numbered from the start of the whole pass. A sampler with a state starts at the checkpoint's.
        in_sampler, self.first_yielded = internals.resume_point(loader)
        restores_itself = is_stateful(recorder.original) or is_stateful(self.iterator)
        self._unseen = self._drawn = self._given = in_sampler if restores_itself else 0
        self._may_draw_ahead = not (restores_itself or self.stack.stateful)
        self.start = self.first_yielded + self.stack.skipped

        self._ahead: deque[Any] = deque()  # drawn, and not yet given to the loader
        self._noted: deque[bytes] = deque()  # the packed indices of items that are drawn, and not yet in a block
        self._noted_bytes = 0
        self._placed = 0  # the step of the first noted item
        self._blocks: deque[Block] = deque()
        self._layout: Layout | None = None
        self._refusal: str | None = None

    def __iter__(self) -> "Recording":
        return self

    def __next__(self) -> Any:
        if self._ahead and not self._trims:  # only the loader takes from there, so this needs no lock
            self._given += 1
            return self._ahead.popleft()
        with self._lock:
            if self._recorder is not None:
                self._recorder.note_first_item(self)
                self._recorder = None
            item = self._ahead.popleft() if self._ahead else self._draw()
            self._given += 1
            if self._noted_bytes > 2 * _BLOCK_BYTES:  # no update has asked for these batches
                self._let_go()
            return self._trimmed(item) if self._trims else item

    def _draw(self) -> Any:
        item = next(self.iterator)
        if self._drawn >= self.first_yielded and self._refusal is None:
            try:
                indices = packed(item if type(item) is list or has_rows(item) else [item])
                self._noted.append(indices)
                self._noted_bytes += len(indices) + _BYTES_PER_BATCH
            except InputError as error:
                self._refuse(error)
        self._drawn += 1
        return item

    def _trimmed(self, item: Any) -> Any:
        step = self._given - 1 - self.first_yielded
        try:
            block = self.block(step) if step >= 0 else None
        except InputError:  # raised again if an update relies on tracking
            return item
        rows = None if block is None else block.rows_to_keep(step)
        if rows is None:
            return item
        return item[rows] if hasattr(item, "ndim") else [item[row] for row in rows]

    def _let_go(self) -> None:
        """Frees the indices of batches that the loop has passed. A sampler is not listed just for this."""
        listener = self.stack.listener
        if self._presharded:
            self._forget_items_before(self._step())
        elif self._layout is not None or listener is None or (listener.listing and listener.listing.too_long):
            with suppress(InputError):
                self.block(self._placed)

    def _step(self) -> int:
        cursor = self.cursor()
        return 0 if cursor is None else cursor.step

    def _forget_items_before(self, step: int) -> None:
        while self._noted and self._placed < step:
            self._noted_bytes -= len(self._noted.popleft()) + _BYTES_PER_BATCH
            self._placed += 1

    def indices(self, step: int) -> np.ndarray | None:
        """What the sampler gave for a step, or None if that is not known. Only for presharded passes."""
        with self._lock:
            self._forget_items_before(step)
            return unpacked(self._noted[0]) if self._noted and self._placed == step else None

    def layout(self) -> Layout:
        """Lists the sampler, if it has no known rule. Raises `InputError` if its rows cannot be placed."""
        with self._lock:
            if self._layout is None and self._refusal is None:
                try:
                    self._layout = self.stack.layout(self._unseen)
                except InputError as error:
                    self._refuse(error)
            if self._refusal is not None or self._layout is None:
                raise InputError(self._refusal)
            return self._layout

    def _refuse(self, error: InputError) -> None:
        self._refusal, self._noted_bytes = str(error), 0
        self._noted.clear()

    def block(self, step: int) -> Block | None:
        """The block that holds a step, or else the latest before it; None if there is neither."""
        with self._lock:
            layout = self.layout()
            if step >= self._placed and self._noted:
                self._add_block(layout)
            return next((block for block in reversed(self._blocks) if block.start <= step), None)

    def _add_block(self, layout: Layout) -> None:
        # The last two batches are left to the loader, since a sampler may act on reaching its end.
        with suppress(StopIteration):
            while self._may_draw_ahead and self._noted_bytes < _BLOCK_BYTES and self._drawn < layout.items - 2:
                self._ahead.append(self._draw())
        self.layout()  # raises if what was just drawn has been refused
        before = self._blocks[-1].handed(self._placed) if self._blocks else (0, 0)
        try:
            number = self.first_yielded + self._placed
            block = Block(layout, self.stack.dataset_size, list(self._noted), number, self._placed, before)
        except InputError as error:
            self._refuse(error)
            raise
        self._noted.clear()
        self._noted_bytes, self._placed = 0, block.stop
        while self._blocks and self._blocks[0].stop < self._step():
            self._blocks.popleft()
        self._blocks.append(block)
