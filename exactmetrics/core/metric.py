"""The base of every exact metric."""

import inspect
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import Unpack

from .._uncompiled import uncompiled
from ..distributed import ALONE, Peers
from ..errors import ExactMetricsError, InputError, warn
from ..kernels.dispatch import can_read
from .checks import masked_where_invalid, postponed, refuse_invalid
from .compat import twins
from .compat.delivery import delivered
from .compat.eager import without_compile_or_autocast
from .compat.gradients import IsDifferentiable, detached, gradient_of_forward
from .compat.plotting import plot_values
from .data import Data, DeviceData
from .evaluation import Derived, Evaluation, derived_units, evaluate
from .hints import AnalysisHints
from .identity.cursor import Cursor
from .identity.reconcile import Coverage, as_given
from .inputs import as_pair
from .merged_rows import Computing, forget_merged_rows, note_merged, own_compute
from .options import no_argument, one_of, positive_number, whole_number
from .overrides import is_derive_hook, overrides_unknown_to
from .reference import outlasts_reset
from .rows import RowKeywords, given_row_keywords, managed, with_row_keywords
from .snapshots import Snapshots
from .state import config
from .state.annotations import ANNOTATIONS, as_weights, blanked
from .state.append import appended, appended_in_forward
from .state.batch import Batch, Given
from .state.columns import Column
from .state.fast_append import continued, continued_with_ids
from .state.state import State
from .subclasses.name_clashes import keep_options
from .terms import Term
from .units import Job, Units, kept_rows

STOCK_OPTIONS = (
    "compute_on_cpu",
    "compute_with_cache",
    "dist_sync_fn",
    "dist_sync_on_step",
    "distributed_available_fn",
    "process_group",
    "sync_on_compute",
)
_NEAR_MISSES = {"sample_weights": "sample_weight", "slice": "slices", "clusters": "cluster"}
_LARGE_BATCH = 2**16  # elements
_ACCUMULATING = ("update", "contribute", "accumulate")


class ExactMetric(Snapshots, AnalysisHints):
    """A `torchmetrics.Metric` whose result has the same bits however the evaluation was distributed.

    A subclass says what each sample contributes, in `contribute`, and turns the whole job's contributions into a value,
    in `finish`. Work on the whole dataset, such as a sort, goes between the two, in `derive`. Keep each constructor
    argument in an attribute of the same name: that is how ranks and snapshots are checked to have one configuration.

    Every metric takes the following keywords.

    Args:
        name: tells this metric from others that are built alike. Ranks merge only states of the same name.
        keep_samples: keep what each sample adds to the totals, for `interval`, `compare` and `per_sample`. Updates with
            `index=`, `slices=` or `cluster=` do so in any case.
        num_samples: make `compute` raise `CoverageError` unless exactly this many distinct samples arrived,
            in all or in each part.
        duplicates: `"first"` keeps the first copy of an id without asking whether the copies agree or are many.
        timeout: seconds to wait for the other ranks before a `SyncError`; by default the process group's own.
        differentiable: whether the value that `forward` returns has a gradient, so that it can serve as a loss. By
            default it has one if TorchMetrics' class of the same name does. These have one only with `True`, and by
            default warn once if an input requires grad: `MeanSquaredError`, `MeanAbsoluteError`,
            `MeanAbsolutePercentageError`, `R2Score`, `ExplainedVariance`, `PearsonCorrCoef`, `Perplexity` and `Exact`.
        **kwargs: TorchMetrics' `process_group`, `sync_on_compute`, `compute_on_cpu` and
            `distributed_available_fn`. With `compute_with_cache=False`, every `compute` calls `derive` again.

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
    name: str | None = None
    num_samples: int | None
    duplicates: str
    timeout: float | None
    is_differentiable: Any = IsDifferentiable()
    _differentiable: bool | None = None  # as the constructor got it; private for the same reason as the next
    _keep_samples = False  # private, since it is no part of the configuration that states are compared by
    _warned_of_gradient = False
    _empty_result = "NaN"  # `undefined_value`, as warnings name it
    _holds_rows = True  # False if its chunks are not a row for each row that came
    _survives_bad_values = True  # False with a user's `update` or `contribute`, which may index by a checked label
    _without_copies: Any = None  # replaces `duplicates.without_copies`, for rows that their id alone does not identify
    _cursor: Cursor | None
    _given_data: tuple[Data | None] | None = None
    _tracked_path: str | None = None  # in the module or collection that was tracked
    _last: tuple[Any, tuple[Any, ...]] | None = None  # the result and coverage of the last compute

    def __init__(
        self,
        *,
        name: str | None = None,
        keep_samples: bool = False,
        num_samples: int | None = None,
        duplicates: Literal["check", "first"] = "check",
        timeout: float | timedelta | None = None,
        differentiable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        for keyword in kwargs:
            if keyword not in STOCK_OPTIONS:
                raise no_argument(type(self).__name__, keyword, [*config.parameters(type(self)), *STOCK_OPTIONS])
        for keyword in ("dist_sync_on_step", "dist_sync_fn"):
            if kwargs.get(keyword):
                raise InputError(f"Leave out `{keyword}`: exact metrics sync only in compute(), and in their own way.")
        try:
            super().__init__(**kwargs)
        except ValueError as error:
            raise InputError(str(error)) from None
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        keep_options(
            self,
            timeout=None if timeout is None else positive_number(timeout, "timeout"),
            num_samples=None if num_samples is None else whole_number(num_samples, "num_samples", 0),
            duplicates=one_of(duplicates, ("check", "first"), "duplicates"),
        )
        self._keep_samples = one_of(keep_samples, (False, True), "keep_samples")
        self._differentiable = one_of(differentiable, (None, False, True), "differentiable")
        self._lineage = os.urandom(8).hex()  # kept by clones
        if name is not None:
            if not isinstance(name, str):
                raise InputError(f"`name` must be a string, got {name!r}.")
            self.name, self._was_named = name, True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for method, wrap in (("update", managed), ("compute", own_compute)):
            holder = next(base for base in cls.__mro__ if method in vars(base))
            if holder is cls or not issubclass(holder, ExactMetric):  # else it has been wrapped
                setattr(cls, method, wrap(getattr(cls, method)))
        modules = (str(getattr(method, "__module__", "")) for method in (cls.update, cls.contribute))
        cls._survives_bad_values = all(module.startswith("exactmetrics.") for module in modules)
        if twins.built_in_class(cls) is not cls:
            from .subclasses.watching import watch_if_needed  # it builds on this module

            watch_if_needed(cls)

    # What a metric supplies.

    def contribute(self, preds: Any, target: Any) -> Mapping[str, Term | Column]:
        """What each sample of a batch adds, by name: a `Sum` or `Count` to total, or a tensor or list to keep.

        `preds` and `target` come as tensors (or lists of strings) with equal numbers of rows. Row i of every
        contribution must depend on row i of the inputs alone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define contribute(preds, target).")

    def derive(self, job: Job) -> Units:
        """Turns the rows that this rank owns into the units that `finish` reads. Optional.

        This is the place for work on the whole dataset, such as a sort, a search or grouping rows by patient, and the
        only hook that may talk to other ranks. It runs once for a state, however often `compute` is called. By default
        a unit is a sample, and the rows that were kept are brought to every rank.
        """
        return kept_rows(job)

    def derive_per_unit(self, job: Job) -> Units | None:
        """Units that can be weighted, sliced and resampled without deriving again. Optional.

        They are the rows of `job.ordered`, or else say in `Units.members` which rows they are made of. Their facts must
        hold for any selection of them. This hook ignores the weights, which are applied to what it returns. With the
        default, None, `derive` is called for each slice and each replicate, on physically repeated rows.
        """
        return None

    def finish(self, data: Data) -> Any:
        """The value, as a pure function of `data`: numbers, arrays or tensors, or tuples and dicts of them.

        It may be called many times, so it must not write to the metric. Give warnings through `data.warn`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define finish(data).")

    def undefined_value(self) -> Any:
        """The value when no sample has arrived; by default NaN."""
        return float("nan")

    def lists_samples(self) -> bool:
        """Whether the value has an entry for each sample. Each tracked row then needs its sample's id."""
        return False

    def depends_on_order(self) -> bool | None:
        """Whether the value can change with the order of the rows. Rows without ids on several ranks then warn.

        With the default, None, a metric that keeps rows and has no `derive` is warned about tracked rows without ids.
        """
        return self.lists_samples() or None

    def update_key(self) -> tuple[Any, ...] | None:
        """All that decides what `update` accumulates. In a collection, metrics with equal keys share one state."""
        return None

    def derive_key(self) -> tuple[Any, ...] | None:
        """Metrics that share a state and have equal keys share one call of `derive`, which serves all `job.metrics`."""
        return None

    def _derive_weighted(self, job: Job) -> Units | None:
        """Collective. Units with the weights already applied, where that is cheaper than `derive_per_unit`."""
        return None

    def _finishes_on_device(self) -> bool:
        """Whether `forward` may skip `derive`, and give `finish` a `DeviceData`."""
        return False

    def _stock_twin(self) -> Module | None:
        """A new TorchMetrics metric with this one's arguments that never syncs, or None if there is no such class."""
        return twins.with_same_arguments(self)

    def _stock_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of an update, by name, in a form that gives the stock twin the same value."""
        return inputs

    # Accumulating.

    @managed
    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch. It is never collective, it is safe from threads, and a refused batch changes nothing.

        Args:
            preds: the predictions, one row per sample.
            target: the ground truth, one row per sample.
        """
        try:
            preds, target = as_pair(preds, target)
        except InputError:
            if (batch := self._batch_of_one(preds, target)) is None:
                raise
            preds, target = batch
        if rows or self._waiting_rows:
            preds, target = self._blanked(rows, preds, target)
        self.accumulate(self.contribute(preds, target), preds=preds, target=target, **rows)

    def _blanked(self, rows: RowKeywords, *inputs: Any) -> tuple[Any, ...]:
        """The inputs with zeros in the rows of weight 0, which may hold anything and must pass every check.

        It leaves the weights in `rows` as it has read them, so that they come from a device only once.
        """
        if rows.get("sample_weight") is None and (self._waiting_rows or {}).get("sample_weight") is None:
            return inputs
        given = given_row_keywords(self._waiting_rows, rows)
        rows["sample_weight"] = given["sample_weight"] = as_weights(given["sample_weight"])
        return blanked(inputs, given, self._tracked_samples)

    def _keeps_samples(self, rows: Mapping[str, Any]) -> bool:
        """Whether an update with these row keywords, none of which is None, keeps what each sample adds."""
        return self._keep_samples or "index" in rows or "slices" in rows or "cluster" in rows

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """A `MetricCollection` passes on only the keywords that `update` names, and says nothing of the others."""
        taken = super()._filter_kwargs(**kwargs)
        for wrong, right in _NEAR_MISSES.items() if len(taken) < len(kwargs) else ():
            if wrong in kwargs and wrong not in taken and right not in kwargs:
                warn(
                    f"{type(self).__name__}.update has no argument `{wrong}`, so it is dropped. "
                    f"Did you mean `{right}`?",
                    UserWarning,
                )
        return taken

    def _batch_of_one(self, preds: Any, target: Any) -> tuple[Tensor, Tensor] | None:
        """Inputs that are not a batch, with a first axis added if the metric can read them as a single sample."""
        return None

    def accumulate(
        self,
        contributions: Mapping[str, Term | Column],
        *,
        preds: Column | None = None,
        target: Column | None = None,
        facts: dict[str, Any] | None = None,
        **rows: Unpack[RowKeywords],
    ) -> None:
        """The one call that an `update` with other inputs than `(preds, target)` has to make.

        Args:
            contributions: as `contribute` returns them.
            preds: the inputs by which ranks that are replicas are recognised; by default, the contributions.
            target: what two copies of a sample must agree in.
            facts: numbers or strings, by name, that must be the same in every update on every rank.
            **rows: the row keywords that `update` names. Those that it does not name arrive by themselves.
        """
        self._append_batch(contributions, preds, target, facts, rows, None)

    accumulate.__signature__ = with_row_keywords(inspect.signature(accumulate))  # type: ignore[attr-defined]

    def _append_batch(
        self,
        contributions: Mapping[str, Term | Column],
        preds: Any,
        target: Any,
        facts: Any,
        rows: RowKeywords,
        given: Given,
    ) -> None:
        invalid = None if (checks := postponed.get()) is None else checks.run()
        said = given_row_keywords(self._waiting_rows, rows) if rows or self._waiting_rows else rows
        state = None
        if self._captured is None:
            if not said and not self._keep_samples:
                state = continued(self._state, contributions, target, facts, self._cursor)
            elif len(said) == 1 and "index" in said and self._cursor is None and not self.compute_on_cpu:
                state = continued_with_ids(self._state, contributions, target, facts, said["index"], self.ignore_index)
        if state is None:
            keeps = self._keeps_samples(said)
            batch = Batch(contributions, preds, target, self.ignore_index, said, facts or {}, given, keeps)
            if said and not said.keys().isdisjoint(ANNOTATIONS):
                self._unclaimed.difference_update(said)
                batch.annotate(said, self._tracked_samples() if "owner" in said and "index" not in said else None)
            append = appended if self._captured is None else appended_in_forward
            state = append(self._state, batch, self._cursor, self.compute_on_cpu, self.lists_samples(), id(self))
            if self._captured is not None:
                batch.invalid = invalid
                self._captured.append(batch)
        if invalid:
            state = state.with_invalid(invalid)
        if type(preds) is Tensor and preds.numel() > _LARGE_BATCH and can_read(preds):
            state = state.after_large_batch(preds.numel())
        self.__dict__["_state"] = state

    @torch.jit.unused
    @uncompiled  # `update` and `compute` switch autocast off; the stock twin runs under it, as TorchMetrics would
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the value of this batch as given, padding included."""
        with self._exact_lock:
            before = {"_state": self._state, "_update_count": self.update_count}
            gradient = gradient_of_forward(self, args, kwargs)
            batches: list[Batch] = []
            self._set(_captured=batches, _forward_gradient=gradient)
            try:
                self.update(*args, **kwargs)
                if gradient is not None:
                    gradient.run_twin()
                value = type(self).compute(self)  # a subclass may have its own, around ours
                value = masked_where_invalid(value, [batch.invalid for batch in batches])
            except BaseException:
                self._set(**before)
                raise
            finally:
                self._set(_captured=None, _forward_gradient=None)
            self._remember_step(value if gradient is None else detached(value))
            return value

    def _batch_value(self, batches: list[Batch]) -> Any:
        on_device = self._finishes_on_device() and DeviceData.serves(batches)
        return self._final_value(DeviceData(batches[0]) if on_device else self._data_of(batches, is_batch=True))

    def _data_of(self, batches: list[Batch], is_batch: bool) -> Data | None:
        if not batches:
            return None
        ledger = as_given([batch.as_given() for batch in batches], batches[0].specs, batches[0].facts)
        job = Job(ledger, Peers(ALONE), [self], is_batch=is_batch)
        return Data(job, derived_units(self, job)) if job.samples else None

    @without_compile_or_autocast
    def _value_alone(self, *inputs: Any) -> tuple[Any, dict[str, type[Warning]]]:
        """For `functional`: what `finish` makes of these inputs (None without rows), and the warnings that go with it.

        It is never collective, and leaves the metric empty.
        """
        captured: list[Batch] = []
        with self._exact_lock:
            self._set(_captured=captured)
            try:
                self.update(*inputs)
                refuse_invalid(self._state.invalid)
            finally:
                self._set(_captured=None)
                self._forget()
                forget_merged_rows(self)
        data = self._data_of([batch for batch in captured if batch.size], is_batch=False)
        return (None, {}) if data is None else (self._value_of(data, as_tensors=False), data._warnings)

    def _final_value(self, data: Data | None) -> Any:
        return self._deliver(type(self).undefined_value(self) if data is None else _finished(self, data))

    def _value_of(self, data: Data | None, as_tensors: bool = True) -> Any:
        """What `compute` would return for this data. A subclass may have its own `compute` around ours."""
        if type(self).compute is ExactMetric.compute:
            return self._final_value(data) if as_tensors or data is None else _finished(self, data)
        with self._exact_lock:
            self._set(_given_data=(data,))
            try:
                return type(self).compute(self)
            finally:
                self._set(_given_data=None)

    def reset(self) -> None:
        """Forgets all rows. `coverage` and `plot` still tell of the last `compute`.

        Only the real images of a metric with `reset_real_features=False` stay.
        """
        with self._exact_lock:
            reference = self._state.reference
            self._forget()
            if reference is not None and self._keeps_reference() and outlasts_reset(reference):
                self._set(_state=State(reference=reference))
        forget_merged_rows(self)

    def _keeps_reference(self) -> bool:
        """Whether `State.reference` outlasts `reset`."""
        return False

    # Computing.

    @without_compile_or_autocast
    def compute(self) -> Any:
        """The value of the whole job's distinct samples. Collective: every rank calls it, every time."""
        note_merged(self)
        with self._exact_lock:
            if self._given_data is not None:  # within `_value_of`
                return self._final_value(*self._given_data)
            if self._captured is not None:  # within `forward`
                value = self._batch_value([batch for batch in self._captured if batch.size])
                return value if self._forward_gradient is None else self._forward_gradient.attach(value)
            state, updates = self._state, self.update_count
        with self._peers("compute") as peers:
            evaluation = evaluate(self, state, peers)
            value = self._final_value(evaluation.data)
        self._set(_last=(value, tuple(evaluation.coverage)), _computed_at=updates)
        self._conclude(state, evaluation)
        return value

    def _conclude(self, state: State, evaluation: Evaluation) -> None:
        """Notes that a result was taken, and gives the warnings that go with it."""
        for _, origin in state.passes:
            origin.note_result(id(self))
        self._warn_of_left_out()
        self._warn(evaluation.doubts)
        for message, category in {} if evaluation.data is None else evaluation.data._warnings.items():
            warn(message, category)

    def _warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            warn(f"{self._known_as()}: {message}")

    def _known_as(self) -> str:
        return type(self).__name__ + ("" if self.name is None else f" {self.name!r}")

    @property
    def _derives(self) -> bool:
        return type(self).derive is not ExactMetric.derive and is_derive_hook(type(self))

    def _note_derived(self, derived: Derived) -> None:
        """Takes note of a `derive` that served this metric. The default one only copies rows, and is not kept."""
        if self.compute_with_cache and self._derives:
            self._set(_last_derived=derived)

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

    # Sharing a state in a collection.

    def _shared_as(self) -> str:
        key = self.update_key()
        if key is None or overrides_unknown_to(type(self), "update_key", _ACCUMULATING):
            return f"{self._lineage} {config.call(*self._owner())}"
        methods = [getattr(type(self), name) for name in _ACCUMULATING]
        owners = [f"{method.__module__}.{method.__qualname__}" for method in methods]
        return config.describe([key, owners, self.compute_on_cpu, *["keep_samples"] * self._keep_samples])

    # Tracking.

    def _follow(self, cursor: Cursor | None, path: str | None = None) -> None:
        """From now on, updates without `index=` belong to the batch that `cursor` points at.

        `path` is the metric's place in its module or collection, which ranks compare before they merge states.
        """
        with self._exact_lock:
            state = self._state
            begins = cursor is not None and cursor.draw is not None and cursor.step < 0
            is_judged = state.mode in (None, "tracked") or self._without_copies is not None
            if begins and is_judged and state.number_of(cursor.origin) is None:  # type: ignore[union-attr]
                state = state.begin(cursor.origin)  # type: ignore[union-attr]
            self._set(_cursor=cursor, _state=state, _tracked_path=path or self._tracked_path)

    def _tracked_samples(self) -> int | None:
        """How many samples the batch in hand has, if the loop is tracked."""
        return None if self._cursor is None or self._cursor.draw is None else len(self._cursor.placement().indices)


def _finished(metric: ExactMetric, data: Data) -> Any:
    with Computing(metric, has_merged=True):
        return metric.finish(data)
