"""The base of every exact metric."""

import itertools
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor

from ..distributed import ALONE, Peers, Transport, connect
from ..errors import ExactMetricsError, InputError, warn
from .compat.adapter import TorchMetricsAdapter, stored_in, without_compile_or_autocast
from .compat.plotting import plot_values
from .compat.results import delivered
from .data import Data
from .identity.cursor import Cursor
from .identity.reconcile import Coverage, Ledger, as_given, counted_against, reconcile
from .inputs import as_pair, no_argument, one_of, positive_number, whole_number
from .state import config, storage
from .state.append import Batch
from .state.columns import Column
from .state.fast_append import continued
from .state.state import State
from .terms import Term

_STOCK_OPTIONS = (
    "compute_on_cpu",
    "compute_with_cache",
    "dist_sync_fn",
    "dist_sync_on_step",
    "distributed_available_fn",
    "process_group",
    "sync_on_compute",
)
_ACCUMULATING = ("update", "contribute", "accumulate")


class ExactMetric(TorchMetricsAdapter):
    """A `torchmetrics.Metric` whose result has the same bits however the evaluation was distributed.

    A subclass says what each sample contributes, in `contribute`, and turns the whole job's contributions
    into a value, in `finish`. It never sees a rank. Keep each constructor argument in an attribute of the
    same name: that is how ranks, and snapshots, are checked to be of one configuration.

    Every metric takes the following keywords.

    Args:
        num_samples: make `compute` raise `CoverageError` unless exactly this many distinct samples arrived,
            in all or in each part.
        duplicates: `"first"` keeps the first copy of an id without asking whether the copies agree or are many.
        timeout: seconds to wait for the other ranks before a `SyncError`; by default the process group's own.
        **kwargs: TorchMetrics' `process_group`, `sync_on_compute`, `compute_on_cpu` and
            `distributed_available_fn`. `compute_with_cache` is accepted and has no effect.

    Examples:
        >>> import exactmetrics as em
        >>> class MeanError(em.ExactMetric):
        ...     def contribute(self, preds, target):
        ...         return {"error": em.Sum(preds.double() - target.double())}
        ...
        ...     def finish(self, data):
        ...         return data.mean("error")
        >>> MeanError()([1e20, 3.0, -1e20], [0.0, 0.0, 0.0])
        tensor(1., dtype=torch.float64)
    """

    ignore_index: int | None = None  # targets of this value play no part when copies are compared
    _cursor: Cursor | None
    _last: tuple[Any, tuple[Any, ...]] | None = None  # the result and coverage of the last compute

    def __init__(
        self,
        *,
        num_samples: int | None = None,
        duplicates: Literal["check", "first"] = "check",
        timeout: float | timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        for name in kwargs:
            if name not in _STOCK_OPTIONS:
                raise no_argument(type(self).__name__, name, [*config.parameters(type(self)), *_STOCK_OPTIONS])
        for name in ("dist_sync_on_step", "dist_sync_fn"):
            if kwargs.get(name):
                raise InputError(f"Leave out `{name}`: exact metrics sync only in compute(), and in their own way.")
        try:
            super().__init__(**kwargs)
        except ValueError as error:
            raise InputError(str(error)) from None
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self.timeout = None if timeout is None else positive_number(timeout, "timeout")
        self.num_samples = None if num_samples is None else whole_number(num_samples, "num_samples", 0)
        self.duplicates = one_of(duplicates, ("check", "first"), "duplicates")
        self._lineage = os.urandom(8).hex()  # kept by clones

    # What a metric supplies.

    def contribute(self, preds: Any, target: Any) -> Mapping[str, Term | Column]:
        """What each sample of a batch adds, by name: a `Sum` or `Count` to total, or a tensor or list to keep.

        `preds` and `target` come as tensors (or lists of strings) with equal numbers of rows. Row i of every
        contribution must depend on row i of the inputs alone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define contribute(preds, target).")

    def finish(self, data: Data) -> Any:
        """The value, as a pure function of `data`: numbers, arrays or tensors, or tuples and dicts of them."""
        raise NotImplementedError(f"{type(self).__name__} must define finish(data).")

    def _undefined(self) -> Any:
        """The value without any sample."""
        return float("nan")

    def _depends_on_order(self) -> bool:
        return False

    def _statistics(self) -> tuple[Any, ...] | None:
        """All that decides what `update` accumulates. In a collection, metrics that agree in it update once."""
        return None

    # Accumulating.

    def update(self, preds: Any, target: Any, *, index: Any = None, part: Any = None) -> None:
        """Adds a batch. It is never collective, and a refused batch leaves the state as it was.

        Args:
            preds: the predictions, one row per sample.
            target: the ground truth, one row per sample.
            index: each row's id, integers or strings; an id counts once. Not needed under `track`.
            part: an integer or string that tells apart several updates with the same ids.
        """
        preds, target = as_pair(preds, target)
        self.accumulate(self.contribute(preds, target), target=target, index=index, part=part)

    def accumulate(
        self,
        contributions: Mapping[str, Term | Column],
        *,
        target: Column | None = None,
        index: Any = None,
        part: Any = None,
        facts: dict[str, Any] | None = None,
    ) -> None:
        """The one call that an `update` with other inputs than `(preds, target)` has to make.

        Args:
            contributions: as `contribute` returns them.
            target: what two copies of a sample must agree in.
            index: as given to `update`.
            part: as given to `update`.
            facts: numbers or strings, by name, that must be the same in every update on every rank.
        """
        if index is None and part is None and self._captured is None:
            state = continued(self._state, contributions, target, facts, self._cursor)
            if state is not None:
                self.__dict__["_state"] = state
                return
        batch = Batch(contributions, target, self.ignore_index, index, part, facts or {})
        self.__dict__["_state"] = batch.added_to(self._state, self._cursor, self.compute_on_cpu)
        if self._captured is not None:
            self._captured.append(batch)

    @torch.jit.unused
    @without_compile_or_autocast
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the value of this batch as given, padding included."""
        before = {"_state": self._state, "_update_count": self.update_count}
        self._set(_captured=[])
        try:
            self.update(*args, **kwargs)
            value = type(self).compute(self)  # a subclass may have its own, around ours
        except BaseException:
            self._set(**before)
            raise
        finally:
            self._set(_captured=None)
        self._remember_step(value)
        return value

    def _batch_value(self, batches: list[Batch]) -> Any:
        if not batches:
            return self._deliver(self._undefined())
        ledger = as_given([batch.as_given() for batch in batches], batches[0].specs, batches[0].facts)
        return self._deliver(self.finish(Data(ledger, Peers(ALONE), is_batch=True)))

    def reset(self) -> None:
        """Forgets all rows. `coverage` and `plot` still tell of the last `compute`."""
        self._forget()

    def merge_state(self, incoming_state: Any) -> None:
        """Takes in the rows of another metric of this configuration (or its `metric_state`), as of another rank."""
        if isinstance(incoming_state, ExactMetric) and incoming_state._owner() == self._owner():
            state = incoming_state._state
        elif (stored := stored_in(incoming_state)) is not None:
            state = storage.load(stored, self._owner())
        else:
            exact = isinstance(incoming_state, ExactMetric)
            found = config.call(*incoming_state._owner()) if exact else f"a {type(incoming_state).__name__}"
            raise InputError(
                f"{config.call(*self._owner())} can merge only a metric of the same class and arguments, or its "
                f"metric_state, got {found}."
            )
        self._replace_state(self._state.merge(state))

    # Computing.

    def compute(self) -> Any:
        """The value of the whole job's distinct samples. Collective: every rank calls it, every time."""
        if self._captured is not None:  # within `forward`
            return self._batch_value([batch for batch in self._captured if batch.size])
        with self._peers("compute") as peers:
            value, coverage, warnings = self._evaluate(peers)
            value = self._deliver(value)
        self._set(_last=(value, tuple(coverage)), _computed_at=self.update_count)
        if self._state.current is not None:
            self._state.current.computed = True
        self._warn(warnings)
        return value

    def _warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            warn(f"{self._known_as()}: {message}")

    def _known_as(self) -> str:
        return type(self).__name__

    def _evaluate(self, peers: Peers) -> tuple[Any, Coverage, list[str]]:
        ledger = self._reconcile(peers)
        coverage, warnings = ledger.coverage, list(ledger.warnings)
        if self.num_samples is not None and not ledger.partial:
            coverage = counted_against(ledger, self.num_samples)
        if ledger.unguarded and (coverage.expected is None or self._depends_on_order()):
            warnings.append(
                "rows came on several ranks with nothing to say who they are, so a sampler's padding counts "
                "and their order depends on the ranks. Loop over em.track(loader, metric), add the "
                "ExactEvaluation() callback in Lightning, or pass index= to update. (The callback finds metrics in "
                "a ModuleList or ModuleDict, not in a plain list or dict.) Update with each rank's own rows, "
                "without gathering them."
            )
        if not coverage.samples:
            warnings.append("no sample has arrived on any rank since the last reset(), so the result is NaN.")
            return self._undefined(), coverage, warnings
        data = Data(ledger, peers)
        return self.finish(data), coverage._replace(skipped=data.skipped), warnings

    def _reconcile(self, peers: Peers) -> Ledger:
        whole_job = self.sync_on_compute or peers.size > 1
        return reconcile(self._state, peers, whole_job, keep_first=self.duplicates == "first")

    def _transport(self) -> Transport:
        wanted = self.distributed_available_fn
        if getattr(wanted, "__module__", "") != "torchmetrics.metric" and not wanted():
            return ALONE
        return connect(self.process_group, self.timeout, self.device)

    def _peers(self, call: str) -> Peers:
        transport = self._transport() if self.sync_on_compute or call == "snapshot" else ALONE
        if transport.size == 1:
            return Peers(transport)
        topic = config.call(type(self).__name__, config.arguments(self, {"timeout"}))
        transport.roll_call()
        return Peers(transport, f"{topic}.{call}()")

    def _deliver(self, value: Any) -> Any:
        return delivered(value, self.device)

    def coverage(self) -> Coverage:
        """Which rows went into the last `compute`. Not collective."""
        if self._last is None:
            raise ExactMetricsError("coverage() tells of the last compute(), and there has been none: call it first.")
        return Coverage(*self._last[1])

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draws a value or a list of values, by default the last result. Returns the figure and the axes."""
        return plot_values(self, self._to_plot() if val is None else val, ax)

    def _to_plot(self) -> Any:
        """The last result. Plotting is never collective, so only a lone process brings it up to date."""
        stale = self._last is None or (self.update_called and self._computed_at != self.update_count)
        if stale and not (self.sync_on_compute and self._transport().size > 1):
            return self.compute()
        if self._last is None:
            raise ExactMetricsError("plot() draws the last result: call compute() on every rank first.")
        return self._last[0]

    # Storing.

    def snapshot(self) -> dict[str, Any]:
        """The whole job's state, without copies, for `torch.save`. Collective, and the same on every rank."""
        with self._peers("snapshot") as peers:
            ledger = self._reconcile(peers)
            stored = storage.dump(storage.whole_job(ledger, peers), *self._owner())
        if ledger.mode == "indexed":  # the copies are gone from the snapshot, so no later compute can tell
            self._warn(ledger.warnings)
        return storage.wrap(stored)

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Replaces the state with a snapshot, taken at any world size. Every rank restores the same one."""
        self._replace_state(self._load(storage.unwrap(snapshot)))

    def _dump(self, state: State) -> Tensor:
        return storage.dump(state, *self._owner(), holder=connect().rank)

    def _load(self, stored: Any) -> State:
        return storage.load(stored, self._owner(), shared=True)

    def _owner(self) -> tuple[str, dict[str, str]]:
        """The class and configuration that a state belongs to."""
        return type(self).__name__, config.arguments(self, {"num_samples", "duplicates", "timeout"})

    def _shared_as(self) -> str:
        statistics = self._statistics()
        if statistics is None or _outgrows_statistics(type(self)):
            return f"{self._lineage} {config.call(*self._owner())}"
        methods = [getattr(type(self), name) for name in _ACCUMULATING]
        owners = [f"{method.__module__}.{method.__qualname__}" for method in methods]
        return config.describe([statistics, owners, self.compute_on_cpu])

    # Tracking.

    def _follow(self, cursor: Cursor | None) -> None:
        """From now on, updates without `index=` belong to the batch that `cursor` points at."""
        state = self._state
        if cursor is not None and cursor.draw is not None and cursor.step < 0 and state.current is not cursor.origin:
            state = state.begin(cursor.origin)
        self._set(_cursor=cursor, _state=state)

    def _tracked_rows(self) -> int | None:
        """How many rows an update without `index=` must have, if the loop is tracked."""
        return None if self._cursor is None or self._cursor.draw is None else self._cursor.placement().size


def _outgrows_statistics(cls: type) -> bool:
    """Whether a user's subclass accumulates in its own way, of which the inherited `_statistics` knows nothing."""
    below = itertools.takewhile(lambda base: "_statistics" not in vars(base), cls.__mro__)
    foreign = (base for base in below if base.__module__.partition(".")[0] != "exactmetrics")
    return any(name in vars(base) for base in foreign for name in _ACCUMULATING)
