"""The Lightning callback. It serves both `lightning.pytorch` and `pytorch_lightning`."""

import functools
import importlib
import importlib.util
from typing import TYPE_CHECKING, Any, NoReturn

from ..core import ExactMetric
from ..core.identity.cursor import Cursor, Pass
from ..errors import InputError
from ..loaders.indexed import length
from ..loaders.layout import untrackable
from ..loaders.paths import exact_metrics
from ..loaders.tracking import Tracked
from ..loaders.watch import Watch
from . import internals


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

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[ExactEvaluation()], logger=False)
    """

    def __init__(self) -> None:
        self._loaders: list[Any] = []  # of the running loop
        self._watches: dict[int, Watch] = {}  # of those that can be tracked
        self._number = -1  # of the loader in hand
        self._cursor: Cursor | None = None
        self._metrics: list[ExactMetric] = []  # those that follow the cursor

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        internals.before_loaders_open(trainer, self._watch)

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        internals.before_loaders_open(trainer, None)
        self._release()

    def _watch(self, loaders: list[Any]) -> None:
        self._release()
        if any(isinstance(loader, Tracked) for loader in loaders):
            raise InputError("ExactEvaluation tracks the loaders itself: give Lightning the DataLoader, not track().")
        self._loaders = loaders
        self._watches = {number: Watch(loader) for number, loader in enumerate(loaders)}

    def _release(self, *_: Any, **__: Any) -> None:
        for metric in self._metrics:
            metric._follow(None)
        for watch in self._watches.values():
            watch.close()
        self._loaders, self._watches, self._number, self._cursor, self._metrics = [], {}, -1, None, []

    def _point(self, pl_module: Any, cursor: Cursor) -> None:
        self._cursor, self._metrics = cursor, exact_metrics(pl_module)
        for metric in self._metrics:
            metric._follow(cursor)

    def _start_training_batch(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._cursor is None:  # also after a validation in the middle of the epoch
            self._point(pl_module, Cursor())

    def _start_batch(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not self._loaders:  # of two of these callbacks, only the last is told of them
            return
        while self._number < dataloader_idx:  # ranks number their passes alike, even if one has no batch of a loader
            self._number += 1
            self._point(pl_module, self._new_cursor(trainer))
        assert self._cursor is not None
        self._cursor.advance(batch)

    def _end_batch(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not self._loaders or self._cursor is None:
            return
        ran_out = self._cursor.step + 1 == length(self._loaders[self._number])
        if ran_out or internals.is_last_batch(trainer):
            self._cursor.origin.status = "finished"

    def _pass(self, trainer: Any) -> Pass:
        stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        loader, limit = self._loaders[self._number], getattr(trainer, f"num_{stage}_batches")[self._number]
        # Lightning rebuilds loaders, so one is known by its place and its dataset's length.
        name = stage, self._number, length(getattr(loader, "dataset", None))
        whole = length(loader) if length(loader) >= 0 else float("inf")
        return Pass(name, partial=trainer.sanity_checking or limit < whole)

    def _new_cursor(self, trainer: Any) -> Cursor:
        if not internals.is_stepwise(trainer):
            fault = "Lightning combines it with others, or hands the step its iterator"
            return Cursor(self._pass(trainer), functools.partial(_refuse, fault))
        return self._watches[self._number].cursor(self._pass(trainer))

    on_train_batch_start = _start_training_batch
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_train_end = _release
    on_exception = teardown


def _refuse(fault: str | None) -> NoReturn:
    raise untrackable(str(fault))
