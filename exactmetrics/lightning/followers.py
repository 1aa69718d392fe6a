"""Points the exact metrics of a Trainer's module and callbacks at the cursor of the running loop."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchmetrics import Metric

from ..core import ExactMetric
from ..core.custom.states import exact_part, exact_parts
from ..core.identity.cursor import Cursor, Pass
from ..core.rows import update_listener
from . import internals
from .holders import find_metrics


class Followers:
    """The exact metrics of a Trainer's module and callbacks, including those that are made in the middle of a batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._paths: dict[ExactMetric, str] = {}
        # Updated, but not found in any attribute. By id, since `==` on metrics builds a new metric.
        self._unheld: weakref.WeakValueDictionary[int, ExactMetric] = weakref.WeakValueDictionary()
        self._cursor: Cursor | None = None
        self.passes: list[Pass] = []  # those of the running evaluation loop so far

    def find(self) -> dict[str, Metric]:
        return find_metrics(self._trainer.lightning_module, self._trainer.callbacks)

    def search(self) -> None:
        known = self._paths
        self._paths = {part: path for path, metric in self.find().items() if (part := exact_part(metric)) is not None}
        for metric in known.keys() - self._paths.keys():
            if metric._cursor is self._cursor:
                metric._follow(None)
        for metric in self._paths.keys() - known.keys():
            internals.forget_metric_attributes(self._trainer)
            self.adopt(metric)
            self._point(metric, None, self._cursor)

    def adopt(self, holder: Metric) -> None:
        """Tells a new metric of the passes that it has missed, so that all ranks report the same ones."""
        for origin in self.passes:
            for metric in exact_parts(holder):
                _begin_if_empty(metric, origin)

    def end_pass(self) -> None:
        """Records the last pass in metrics that a reset left empty here, so all ranks report the same passes."""
        for metric in self._paths:
            _begin_if_empty(metric, self.passes[-1])

    def follow(self, cursor: Cursor | None) -> None:
        before, self._cursor = self._cursor, cursor
        for metric in self._paths:
            self._point(metric, before, cursor)

    def _point(self, metric: ExactMetric, before: Cursor | None, cursor: Cursor | None) -> None:
        """Leaves a metric to a loop of `track` that is still running, unless an evaluation loader claims it."""
        own = metric._cursor
        if own is None or own is before or not own.running or (cursor is not None and cursor.draw is not None):
            metric._follow(cursor, self._paths[metric])

    @contextmanager
    def listening(self, *listeners: Callable[..., None]) -> Iterator[None]:
        """Calls the `listeners` before each update of a tracked metric. An unknown metric starts a new `search`."""

        def before_update(metric: ExactMetric, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if metric not in self._paths and id(metric) not in self._unheld:
                self.search()
                if metric not in self._paths:
                    self._unheld[id(metric)] = metric
            for listener in listeners if metric._cursor is self._cursor else ():
                listener(metric, args, keywords)

        token = update_listener.set(before_update)
        try:
            yield
        finally:
            update_listener.reset(token)


def _begin_if_empty(metric: ExactMetric, origin: Pass) -> None:
    if metric._state.mode is None and metric._state.number_of(origin) is None:
        metric._set(_state=metric._state.begin(origin))
