"""Follows one Trainer through `fit`, `validate`, `test` or `predict`, and tells its metrics which batch is in hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from ..core import ExactMetric
from ..core.identity.cursor import Cursor
from . import internals
from .agreement import Agreement
from .evaluation_loop import EvaluationLoop
from .followers import Followers
from .internals import Entry
from .mistakes import AveragedValues, SharedMetrics
from .own_loops import OwnLoops


class Tracking:
    """The `internals.Listener` of one call of the Trainer."""

    def __init__(self, trainer: Any, trim: bool, presharded: bool) -> None:
        self._trainer, self._options = trainer, {"trim": trim, "presharded": presharded}
        self._call = object()  # tells its passes from those of another call
        self._followers = Followers(trainer)
        self._agreement = Agreement(trainer, self._followers.find, self._followers.adopt)
        self._in_training_epoch = False
        self._in_epoch_hooks = False

        # Of the running evaluation loop.
        self._evaluation: EvaluationLoop | None = None
        self._in_batch = self._left_early = False
        self._updated: set[ExactMetric] = set()  # by the current loader
        self._averaged, self._shared = AveragedValues(), SharedMetrics()

    def close(self) -> None:
        """Stops tracking the metrics, and restores the loaders."""
        self._followers.follow(None)
        if self._evaluation is not None:
            self._evaluation.close()
        self._evaluation = None

    # Validation, test and predict.

    @contextmanager
    def open_loaders(self, loaders: list[Any], sharded: set[int]) -> Iterator[None]:
        self.close()
        self._evaluation = EvaluationLoop(self._trainer, loaders, sharded, self._call, **self._options)
        self._followers.passes, self._left_early = [], False
        self._averaged, self._shared = AveragedValues(), SharedMetrics()
        yield
        self._evaluation.opened()

    @contextmanager
    def evaluation_batch(self, batch: Any, number: int) -> Iterator[None]:
        if self._evaluation is None:
            yield
            return
        self._reach(self._evaluation, number)
        self._evaluation.advance(batch)
        own_loops = OwnLoops(self._trainer, batch)
        self._in_batch = self._left_early = True
        try:
            with self._followers.listening(self._before_update, own_loops.before_update), self._averaged.batch():
                yield
            self._left_early = False  # Lightning takes a StopIteration from the step for the end of the loop
        finally:
            self._in_batch = False
        own_loops.warn()

    def _before_update(self, metric: ExactMetric, *_: Any) -> None:
        self._updated.add(metric)
        self._averaged.before_update(metric)

    def _reach(self, evaluation: EvaluationLoop, number: int) -> None:
        """Moves on to loader `number`. Skipped loaders get a pass too, so that all ranks number their passes alike."""
        while len(evaluation.cursors) <= min(number, len(evaluation.loaders) - 1):
            self._close_cursor(evaluation)
            self._followers.search()
            cursor = evaluation.next_cursor()
            self._followers.follow(cursor)
            self._followers.passes.append(cursor.origin)
            self._updated = set()

    def _close_cursor(self, evaluation: EvaluationLoop) -> None:
        if evaluation.cursors and evaluation.cursors[-1].running:
            evaluation.cursors[-1].close(finished=not self._left_early)
            self._followers.end_pass()

    def end_loader(self, number: int) -> bool:
        if (evaluation := self._evaluation) is None:
            return False
        self._reach(evaluation, number)
        if evaluation.stepwise:
            self._close_cursor(evaluation)
        entries, sanity_checking = internals.uncomputed(self._trainer), self._trainer.sanity_checking
        # In a sanity check Lightning resets what was logged for several loaders without computing it. For a single
        # loader it computes only after the hooks, which may have reset the metric, so do it now, as in a real epoch.
        early = sanity_checking and len(evaluation.loaders) == 1
        logged = self._agreement.settle(compute=early or not sanity_checking)
        if early:
            self._agreement.compute_remaining()
        updated = {member for metric in self._updated for member in metric._compute_group.members()}
        self._shared.end_loader(number, evaluation.cursors[-1].origin, entries, updated)
        return logged

    def logged(self, entry: Entry, value: Tensor | Metric) -> None:
        if self._in_batch and entry.is_averaged and isinstance(value, Tensor):
            self._averaged.logged(entry, value)

    @contextmanager
    def end_evaluation(self) -> Iterator[None]:
        if (evaluation := self._evaluation) is not None:
            self._reach(evaluation, len(evaluation.loaders) - 1)
            self._close_cursor(evaluation)
        self.close()
        averaged = self._averaged
        with self._epoch_hooks():
            yield
        self._followers.passes = []
        averaged.warn()

    # Training.

    @contextmanager
    def training_batch(self) -> Iterator[None]:
        if not self._in_training_epoch:
            self._in_training_epoch = True
            self._followers.search()
        own_loops = OwnLoops(self._trainer)
        self._followers.follow(cursor := Cursor())
        try:
            with self._followers.listening(own_loops.before_update):
                yield
        finally:
            cursor.close(finished=True)
            self.close()  # on resuming, Lightning opens the validation loaders here without running them
        own_loops.warn()

    @contextmanager
    def end_training_epoch(self) -> Iterator[None]:
        self._in_training_epoch = False
        # A progress bar reads the values on rank 0 before the module's hook, which may compute others on all ranks.
        if any(self._agreement.gather(self._trainer.progress_bar_callback is not None)):
            self._agreement.settle()
        with self._epoch_hooks():
            yield

    # The hooks at the end of either kind of epoch.

    @contextmanager
    def _epoch_hooks(self) -> Iterator[None]:
        self._followers.search()  # a hook may compute metrics that no batch has fed
        self._in_epoch_hooks = True
        try:
            yield
        finally:
            self._in_epoch_hooks = False

    def after_epoch_hooks(self) -> None:
        self._in_epoch_hooks = False
        self._agreement.settle(after_hooks=True)

    @contextmanager
    def reading_epoch_values(self) -> Iterator[None]:
        with internals.hidden(self._agreement.before_early_read() if self._in_epoch_hooks else ()):
            yield
