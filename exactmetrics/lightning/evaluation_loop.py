"""One run of a validation, test or predict loop: a cursor for each of its loaders, in turn."""

import functools
import math
from collections.abc import Container
from contextlib import ExitStack, closing
from typing import Any, NoReturn

from ..core.identity.cursor import Cursor
from ..errors import InputError
from ..loaders.datasets import length
from ..loaders.tracking import Tracked
from ..loaders.watch import Watch
from . import internals

_NOT_STEPWISE = (
    "The rows of this loader cannot be tracked: Lightning combines it with others, or hands the step its iterator. "
    "Pass index= to update, with ids from the batch itself; em.Indexed(dataset) adds them."
)
_SHARDED_TWICE = (
    "presharded=True says that each rank's loader holds its own samples, but Lightning has added a distributed "
    "sampler, which gives the rank only a part of them. Pass use_distributed_sampler=False to the Trainer, and shard "
    "the training loader yourself. If every rank has the whole dataset, leave out presharded=True instead."
)


class EvaluationLoop:
    """Make it before the loaders' iterators are made; `close` leaves the loaders as they were.

    Args:
        trainer: runs the loop.
        loaders: as Lightning has prepared them.
        sharded: the numbers of those to which Lightning has added a distributed sampler.
        call: an object that identifies this call of `fit`, `validate`, `test` or `predict`.
    """

    def __init__(
        self, trainer: Any, loaders: list[Any], sharded: Container[int], call: object, *, trim: bool, presharded: bool
    ) -> None:
        if any(isinstance(loader, Tracked) for loader in loaders):
            raise InputError("ExactEvaluation tracks the loaders itself: give Lightning the DataLoader, not track().")
        self._trainer, self.loaders, self._call = trainer, loaders, call
        self.stepwise = internals.is_stepwise(trainer)
        self.cursors: list[Cursor] = []  # of the loaders that have been reached
        self._first: Cursor | None = None
        self._sharded_twice = sharded if presharded else ()
        stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        self._stage = stage
        self._limits = getattr(trainer, f"num_{'sanity_val' if trainer.sanity_checking else stage}_batches")
        with ExitStack() as stack:
            watches = (Watch(loader, trim=trim and self.stepwise, presharded=presharded) for loader in loaders)
            self._watches = [stack.enter_context(closing(watch)) for watch in watches]
            self._open = stack.pop_all()

    def opened(self) -> None:
        """Takes the first cursor now if workers have begun the pass, since a hook may iterate over the loader too."""
        if getattr(self.loaders[0], "num_workers", 0):
            self._first = self._cursor(0)

    def next_cursor(self) -> Cursor:
        self.cursors.append(self._first or self._cursor(len(self.cursors)))
        self._first = None
        return self.cursors[-1]

    def _cursor(self, number: int) -> Cursor:
        loader, cursor = self.loaders[number], self._watches[number].cursor()
        whole = length(loader) if length(loader) >= 0 else math.inf
        cursor.origin.is_whole = self._limits[number] >= whole
        cursor.origin.partial = self._trainer.sanity_checking or not cursor.origin.is_whole
        cursor.origin.stage = self._stage, self._call
        cursor.origin.is_sanity_check = self._trainer.sanity_checking
        if self._trainer.state.fn == "fit":  # which may rebuild its loaders for each epoch
            cursor.origin.loader = self._call, number, length(getattr(loader, "dataset", None))
        if not self.stepwise or number in self._sharded_twice:
            cursor.draw = functools.partial(_refuse, _SHARDED_TWICE if self.stepwise else _NOT_STEPWISE)
        return cursor

    def advance(self, batch: Any) -> None:
        cursor, limit = self.cursors[-1], self._limits[len(self.cursors) - 1]
        cursor.advance(batch, last=cursor.step + 2 == limit or internals.is_last_batch(self._trainer))

    def close(self) -> None:
        for cursor in self.cursors:
            cursor.close(finished=False)
        self._open.close()


def _refuse(message: str) -> NoReturn:
    raise InputError(message)
