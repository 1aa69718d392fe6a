"""The Lightning callback. It serves both `lightning.pytorch` and `pytorch_lightning`."""

import importlib
import importlib.util
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ..core.options import flag
from ..errors import InputError
from . import internals
from .tracking import Tracking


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
        """Inherits the `Callback` of each installed package, since each Trainer checks for its own class."""


class ExactEvaluation(_Callback):
    """Tracks the loaders of validate, test and predict for every exact metric that the module or a callback holds.

    Sanity checks and `limit_*_batches` get no coverage check. Within a training batch every row counts, without a
    warning. Updates that bring `index=` are left alone, and a loader whose rows cannot be placed is an error
    only when an update relies on it. Ranks may log their metrics in any order, and need not log the same ones.

    Args:
        trim: take the padding out of each evaluation batch before it is loaded, so that a step may filter, flatten,
            sort or split its rows. The last batches then differ in size between ranks.
        presharded: each rank's evaluation loaders hold other samples and no padding, so every row counts. Iterable
            datasets need this. For map-style ones, also pass `use_distributed_sampler=False` to the Trainer.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[ExactEvaluation()], logger=False)
    """

    def __init__(self, *, trim: bool = False, presharded: bool = False) -> None:
        self.trim, self.presharded = flag(trim, "trim"), flag(presharded, "presharded")
        self._attached: dict[int, ExitStack] = {}  # by the id of a running Trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"trim": self.trim, "presharded": self.presharded}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.teardown(trainer)
        twins = [callback for callback in trainer.callbacks if isinstance(callback, ExactEvaluation)]
        if any((twin.trim, twin.presharded) != (self.trim, self.presharded) for twin in twins):
            raise InputError("The Trainer has two ExactEvaluation callbacks with different options. Keep one.")
        if self is twins[-1]:
            tracking = Tracking(trainer, self.trim, self.presharded)
            self._attached[id(trainer)] = attached = internals.attach(trainer, tracking)
            attached.callback(tracking.close)

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        if (attached := self._attached.pop(id(trainer), None)) is not None:
            attached.close()

    on_exception = teardown
