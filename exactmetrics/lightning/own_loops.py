"""Notices an evaluation loop of the user's own within a training batch, whose rows would pass for training rows.

No one sign proves such a loop, since ordinary training metrics show each of them. It takes two of these three, and
rows that cannot be those of the training batch:

- the metric is updated several times;
- the model has been switched to eval mode for the update;
- the metric starts empty, is fed without gradients or from a hook, and is computed before the batch ends.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core import ExactMetric
from ..errors import warn
from . import internals


@dataclass
class _Updates:
    """One metric's updates in one training batch."""

    last_result: Any  # before them
    from_empty: bool
    rows: list[int] = field(default_factory=list)
    switched: set[torch.nn.Module] = field(default_factory=set)  # the modules that had been put in eval mode
    outside_step: bool = True  # whether none came from `training_step` with gradients enabled


class OwnLoops:
    """Watches the updates of one training batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._model = trainer, trainer.lightning_module
        self._training = [module for module in (self._model, *self._model.children()) if module.training]
        self._updates: dict[ExactMetric, _Updates] = {}
        self._batch: Any = None

    def before_update(self, metric: ExactMetric, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if keywords.get("index") is not None or metric.num_samples is not None or not metric.sync_on_compute:
            return
        if (updates := self._updates.get(metric)) is None:
            updates = self._updates[metric] = _Updates(metric._last, metric._state.mode is None)
        updates.rows.append(_length(next(iter((*args, *keywords.values())), None)) or 1)
        updates.switched.update(module for module in self._training if not module.training)
        updates.outside_step &= not (torch.is_grad_enabled() and internals.is_in_training_step(self._trainer))
        self._batch = internals.training_batch(self._trainer)

    def warn(self) -> None:
        """Call it when the batch's hooks are through."""
        for metric, updates in self._updates.items():
            # A submodule that stays in eval mode has been frozen.
            switched = any(module.training or module is self._model for module in updates.switched)
            computed = updates.from_empty and updates.outside_step and metric._last is not updates.last_result
            if (len(updates.rows) > 1) + switched + computed < 2:
                continue
            if not any(_are_one_batch(updates.rows, size, switched) for size in _sizes(self._batch)):
                warn(
                    f"{metric._known_as()}: within one training batch it got {sum(updates.rows)} rows that seem to "
                    "come from an evaluation loop of your own. Every row counts there, so a sampler's padding does, "
                    "and so do samples that several ranks evaluate. Loop over em.track(loader, metric), or pass "
                    "index= to update."
                )


def _are_one_batch(rows: list[int], size: int, switched: bool) -> bool:
    """Whether updates of these lengths may be a batch of `size`: in pieces, filtered, in two views, or by sample."""
    filtered = len(rows) == 1 and rows[0] < size
    return sum(rows) == size or filtered or rows == [size, size] or (len(rows) == size and not switched)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0 else 0


def _sizes(batch: Any) -> set[int]:
    """The lengths of a batch's fields, one of which is its size."""
    if not isinstance(batch, (Mapping, list, tuple)):
        return {_length(batch)}
    fields = list(batch.values() if isinstance(batch, Mapping) else batch)
    return set(map(_length, fields)).union(*map(_sizes, fields))
