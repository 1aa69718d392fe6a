"""The Lightning callback. It serves both `lightning.pytorch` and `pytorch_lightning`."""

import functools
import importlib
import importlib.util
import weakref
from typing import TYPE_CHECKING, Any

from .core import ExactMetric
from .core.cursor import Cursor, Pass, Plan
from .errors import InputError
from .loaders import internals
from .loaders.probe import untouched_random_state
from .loaders.samplers import unplaceable
from .loaders.tracking import exact_metrics
from .loaders.watch import Watch, check_collate, check_loader

__all__ = ["ExactEvaluation"]


def _callback_classes() -> list[type]:
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    found = [importlib.import_module(name).Callback for top, name in packages.items() if importlib.util.find_spec(top)]
    if not found:
        raise ImportError(
            "exactmetrics.lightning needs `lightning` or `pytorch_lightning`: install the `lightning` extra."
        )
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:

    class _Callback(*_callback_classes()):
        """A callback of whichever packages are installed: each Trainer checks for its own class."""


class ExactEvaluation(_Callback):
    """Tracks the loaders of validate, test and predict for every exact metric in the module.

    Sanity checks and `limit_*_batches` get no coverage check. In training every row counts, without a
    warning. Updates that bring `index=` are left alone, and a loader whose rows cannot be placed is an error
    only when an update relies on it.
    """

    def __init__(self) -> None:
        self._run: _Run | None = None
        self._probed: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def _open(self, trainer: Any, pl_module: Any) -> None:
        self._close()
        self._run = _Run(trainer, pl_module, self._probed)

    def _close(self, *_: Any, **__: Any) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None

    def _start_batch(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        assert self._run is not None
        self._run.start_batch(pl_module, dataloader_idx)

    def _end_batch(self, *_: Any, **__: Any) -> None:
        assert self._run is not None
        self._run.end_batch()

    def _start_training_batch(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run is None:  # also after a validation in the middle of the epoch
            self._run = _Run(None, pl_module, self._probed)

    on_validation_start = on_test_start = on_predict_start = _open
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _close
    on_train_batch_start = _start_training_batch
    on_train_end = on_exception = teardown = _close


class _Run:
    """One run of an evaluation loop over its loaders or, without a trainer, a stretch of training."""

    def __init__(self, trainer: Any, pl_module: Any, probed: weakref.WeakSet[Any]) -> None:
        self.probed = probed
        self.metrics: list[ExactMetric] = []
        self.watches: dict[int, Watch] = {}
        self.cursors: list[Cursor] = []
        self.lengths: list[float] = []
        self.current = -1
        if trainer is None:
            self._point(pl_module, Cursor(Pass()))
            return
        stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        limits = getattr(trainer, "num_sanity_val_batches" if trainer.sanity_checking else f"num_{stage}_batches")
        self.loaders, self.stepwise = internals.lightning_loaders(trainer)
        for number, (loader, limit) in enumerate(zip(self.loaders, limits, strict=True)):
            length = _length(loader)
            # A limit may cut one rank's shard short and not another's; the ranks pool this at compute.
            origin = Pass((stage, number), partial=trainer.sanity_checking or limit < length)
            self.cursors.append(Cursor(origin, functools.partial(self._plan, number)))
            self.lengths.append(length)
        self.refusals: dict[int, InputError] = {}
        if exact_metrics(pl_module):
            self._watch(trainer)

    def _watch(self, trainer: Any) -> None:
        for number, loader in enumerate(self.loaders):
            try:
                if not self.stepwise:
                    raise unplaceable("Lightning combines it with others, or hands the step its iterator")
                check_loader(loader)
            except InputError as refusal:
                self.refusals[number] = refusal
                continue
            self.watches[number] = Watch(loader)
        # Lightning has opened the first loader already. Only if its sampler had to be replaced does that matter.
        if 0 in self.watches and self.watches[0].recorder is not None:
            with untouched_random_state():
                internals.lightning_restart(trainer)

    def _plan(self, number: int) -> Plan:
        if number not in self.watches:
            raise self.refusals.get(number) or unplaceable("the module had no exact metric when the loop began")
        if (loader := self.loaders[number]) not in self.probed:
            check_collate(loader)
            self.probed.add(loader)
        return self.watches[number].plan()

    def start_batch(self, pl_module: Any, number: int) -> None:
        number = number if self.stepwise else 0
        if number != self.current:
            self.current = number
            self._point(pl_module, self.cursors[number])
        self.cursors[number].step += 1

    def end_batch(self) -> None:
        cursor = self.cursors[self.current]
        cursor.origin.finished = cursor.step + 1 >= self.lengths[self.current]

    def _point(self, pl_module: Any, cursor: Cursor) -> None:
        self.metrics = exact_metrics(pl_module)
        for metric in self.metrics:
            metric._follow(cursor)

    def close(self) -> None:
        for metric in self.metrics:
            metric._follow(None)
        for watch in self.watches.values():
            watch.close()


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return float("inf")
