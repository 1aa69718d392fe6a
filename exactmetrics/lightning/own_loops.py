"""Detects a user's own evaluation loop within one of Lightning's batches. Its rows would be mistaken for that batch's.

Ordinary metrics show each sign of such a loop too. So the warning needs rows that cannot be those of the batch, and
two of these three signs:

- the metric is updated several times;
- the model has been switched to eval mode for the update;
- the metric starts empty, is not fed by a `training_step` with gradients, and is computed before the batch ends.

In a hook of a training batch, it is enough that the updates look like a loader's batches: all of one length, but
for a shorter last one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core import ExactMetric
from ..core.subclasses.name_clashes import option
from ..errors import warn
from . import internals


@dataclass
class _Updates:
    """One metric's updates in one batch."""

    last_result: Any  # before them
    from_empty: bool
    rows: list[int] = field(default_factory=list)
    switched: set[torch.nn.Module] = field(default_factory=set)  # the modules that had been put in eval mode
    in_step: bool = False  # whether any came from `training_step`
    with_gradients: bool = False


class OwnLoops:
    """Watches the updates of one batch, on several ranks. In one process such a loop gives the right value."""

    def __init__(self, trainer: Any, batch: Any = None) -> None:
        self._trainer, self._model, self._batch = trainer, trainer.lightning_module, batch
        self._training = [module for module in (self._model, *self._model.children()) if module.training]
        self._updates: dict[ExactMetric, _Updates] = {}

    def before_update(self, metric: ExactMetric, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if keywords.get("index") is not None or keywords.get("owner") is not None:
            return
        if self._trainer.world_size == 1 or option(metric, "num_samples") is not None or not metric.sync_on_compute:
            return
        if (updates := self._updates.get(metric)) is None:
            updates = self._updates[metric] = _Updates(metric._last, metric._state.mode is None)
        updates.rows.append(_length(next(iter((*args, *keywords.values())), None)) or 1)
        updates.switched.update(module for module in self._training if not module.training)
        updates.in_step |= internals.is_in_training_step(self._trainer)
        updates.with_gradients |= torch.is_grad_enabled()
        if self._trainer.training:
            self._batch = internals.training_batch(self._trainer)

    def warn(self) -> None:
        """Call it after the batch's last hook."""
        for metric, updates in self._updates.items():
            if self._is_own_loop(metric, updates):
                warn(
                    f"{metric._known_as()}: within one of Lightning's batches it got {sum(updates.rows)} rows that "
                    "seem to come from an evaluation loop of your own. That loop's padding counts, and so does each "
                    "rank's copy of a sample. Loop over em.track(loader, metric), or pass index= to update."
                )

    def _is_own_loop(self, metric: ExactMetric, updates: _Updates) -> bool:
        rows = updates.rows
        # A submodule that stays in eval mode has been frozen.
        switched = any(module.training or module is self._model for module in updates.switched)
        trained_on = updates.in_step and updates.with_gradients
        computed = updates.from_empty and not trained_on and metric._last is not updates.last_result
        in_hook = self._trainer.training and not updates.in_step
        like_a_loader = len(rows) > 2 and len(set(rows[:-1])) == 1 and rows[-1] < rows[0]
        suspect = (len(rows) > 1) + switched + computed >= 2 or (in_hook and like_a_loader)
        return suspect and not any(_are_one_batch(rows, size, switched) for size in _sizes(self._batch))


def _are_one_batch(rows: list[int], size: int, switched: bool) -> bool:
    """Whether updates of these lengths may be a batch of `size`: in pieces, in two views, filtered, or by sample."""
    if sum(rows) == size or rows == [size, size]:
        return True
    return (len(rows) == 1 and rows[0] < size) if switched else (sum(rows) < size or len(rows) == size)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0 else 0


def _sizes(batch: Any) -> set[int]:
    """The lengths of a batch's fields, one of which is its size."""
    if not isinstance(batch, (Mapping, list, tuple)):
        return {_length(batch)}
    fields = list(batch.values() if isinstance(batch, Mapping) else batch)
    return set(map(_length, fields)).union(*map(_sizes, fields))
