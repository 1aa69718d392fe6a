"""What one rank has seen of the tracked updates of a user's `Metric` since its last `reset`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from ..._nested import Path
from ...distributed.transport import world_size
from ..identity.cursor import Cursor, Placement
from . import ordering
from .changes import Changes
from .cutting import Call
from .settings import Settings
from .states import states_of, stock_parts


class History:
    """The facts from which `compute` orders the list states, and decides whether to warn.

    Attributes:
        updates: a record of each update, if the metric has list states.
        lists: for each list or tuple argument, whether it has had an item for each sample.
        beside_padding: the arguments that held a number for a whole batch that was partly padding.
        repeats: whether any batch got more than one update.
        merges_batches: whether the stock `forward` has added a fresh metric's states for each batch.
    """

    def __init__(self) -> None:
        self.changes, self.settings = Changes(), Settings()
        self.updates: list[ordering.Update] = []
        self.lists: dict[Path, bool] = {}
        self.beside_padding: set[Path] = set()
        self.repeats = self.merges_batches = False
        self._last_batch: tuple[int, int] | None = None
        self._not_by_row: set[Path] = set()
        self._numbers: dict[Path, tuple[Any, bool, bool]] = {}  # the last value, if it varies, if it is a size

    def note_arguments(self, call: Call, size: int, is_scalar: bool, has_padding: bool) -> None:
        """Notes the arguments that lack a row for each sample. `is_scalar` says that the update has only numbers."""
        sizes = {size, *(math.prod(column.shape) for column in call.columns.values() if hasattr(column, "shape"))}
        for path, value in call.numbers.items():
            last, varies, is_size = self._numbers.get(path, (None, False, True))
            if isinstance(value, Tensor):  # to read it would wait for its device
                self._numbers[path] = value.detach() if value.grad_fn else value, value is not last, False
            else:
                varies = varies or (last is not None and bool(value != last))
                self._numbers[path] = value, varies, is_size and any(value == each for each in sizes)
        self._not_by_row.update(call.numbers if is_scalar else call.not_by_row())
        if has_padding and is_scalar:
            self.beside_padding.update([(name,) for name in call.arguments][:1])
        elif has_padding:
            self.beside_padding.update(self._numbers_of_batches() & call.numbers.keys())

    def not_by_row(self) -> set[Path]:
        """The arguments that `Exact` could not split into samples."""
        return self._not_by_row | self._numbers_of_batches()

    def _numbers_of_batches(self) -> set[Path]:
        """The numbers that describe a batch, such as its loss or its size, unlike settings, which stay the same."""
        return {path for path, (_, varies, is_size) in self._numbers.items() if varies or is_size}

    @contextmanager
    def watching(self, metric: Any, cursor: Cursor, pass_number: int, places: np.ndarray | None) -> Iterator[None]:
        """Encloses the metric's own update. `places` has each row's place in the loader's batch, if that is known."""
        batch, several, parts = (pass_number, cursor.step), world_size() > 1, stock_parts(metric)
        self.repeats, self._last_batch = self.repeats or batch == self._last_batch, batch
        attributes = self.changes.before_update(parts) if several else {}
        before = ordering.lengths(states_of(parts))
        yield
        if several:
            self.changes.after_update(parts, attributes)
        plan = cursor.plan
        if (several or plan.shuffled) and (after := ordering.lengths(states_of(parts))):
            is_known = places is not None and not plan.source.presharded and cursor.collate_fault() is None
            samples = _samples(cursor.placement())[places] if is_known else None
            growth = {path: (before.get(path, 0), length) for path, length in after.items()}
            self.updates.append(ordering.Update(batch, samples, plan.shuffled, bool(plan.source.shard), growth))


def _samples(placement: Placement) -> np.ndarray:
    """For each row of a batch, its index and its position. Those of padding mean nothing."""
    samples = np.stack([placement.indices] * 2, 1).astype(np.int64)
    samples[slice(None) if placement.real is None else placement.real, 1] = placement.positions
    return samples
