"""The base of a metric that keeps its own states with `add_state`, as in TorchMetrics."""

import functools
from collections.abc import Callable, KeysView
from typing import TYPE_CHECKING, Any

import torch
import torchmetrics
from torch import Tensor

from ._mirror import mirror
from .core.custom import computing, updating
from .core.custom.recorder import Recorder
from .core.custom.states import stock_parts, syncs_by_itself
from .core.merged_rows import Computing
from .core.options import one_of, positive_number
from .core.rows import update_listener
from .core.syncing import is_sync_switched_off
from .distributed.transport import is_alone, world_size

__all__ = ["Metric"]


class Metric(torchmetrics.Metric):
    """`torchmetrics.Metric` for a subclass of your own, whose result is that of one process or comes with a warning.

    In one process, without tracking, it is the stock class. Under `track` or the Lightning callback, `update` gets its
    arguments without the padding, and replicas count once. On several ranks `compute` is collective, and merges the
    states by their `dist_reduce_fx`. Counts, maxima, minima and lists with an entry for each sample do not depend on
    the split. For any other state there is an `InexactWarning`, which names a form of `Exact` that mends it.

    `isinstance(x, Metric)` holds for every metric, ours and TorchMetrics'.

    Args:
        **kwargs: those of `torchmetrics.Metric`, and `duplicates` and `timeout` as for an `ExactMetric`.

    Examples:
        >>> import exactmetrics as em
        >>> class Hits(em.Metric):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.add_state("hits", torch.tensor(0), dist_reduce_fx="sum")
        ...
        ...     def update(self, preds, target):
        ...         self.hits += (preds == target).sum()
        ...
        ...     def compute(self):
        ...         return self.hits
        >>> Hits()(torch.tensor([1, 2]), torch.tensor([1, 3]))
        tensor(1)
    """

    def __init__(self, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in ("duplicates", "timeout") if name in kwargs}
        one_of(options.get("duplicates", "check"), ("check", "first"), "duplicates")
        if isinstance(options.get("timeout"), (int, float)):
            positive_number(options["timeout"], "timeout")
        super().__init__(**kwargs)
        vars(self).update(_exact_options=options, _defaults=_Ungrouped())

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        holder = next(base for base in cls.__mro__ if "reset" in vars(base))
        if holder is cls or not hasattr(holder, "_exact_part"):  # a subclass's own `reset` need not call ours
            cls.reset = _forgetting_rows(cls.reset)  # type: ignore[method-assign]

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return True if cls is Metric and torchmetrics.Metric in other.__mro__ else NotImplemented

    # The recorder.

    def _exact_part(self) -> Recorder:
        """The recorder, which is made when it is first needed."""
        attributes = vars(self)
        if "_exact_recorder" not in attributes:
            attributes["_exact_recorder"] = Recorder(type(self).__name__, **attributes.get("_exact_options", {}))
        recorder: Recorder = attributes["_exact_recorder"]
        shared = ("sync_on_compute", "process_group", "distributed_available_fn", "_device")
        vars(recorder).update({name: attributes[name] for name in shared})
        return recorder

    def _needed_recorder(self) -> Recorder | None:
        """None where the stock behaviour is right as it is: in one process, for rows that are not tracked."""
        recorder = vars(self).get("_exact_recorder")
        if recorder is None or (recorder._cursor is None and recorder._state.mode is None):
            if world_size() == 1 and update_listener.get() is None:
                return None
            if is_sync_switched_off(self):
                return None
        return self._exact_part()

    # Accumulating.

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        stock = super()._wrap_update(update)

        @functools.wraps(update)
        def call(*args: Any, **kwargs: Any) -> None:
            rows = updating.pop_honoured_keywords(self, kwargs) if kwargs else {}
            if (recorder := self._needed_recorder()) is None:
                stock(*args, **kwargs)
            else:
                updating.update(self, recorder, stock, args, kwargs, rows)

        return call

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the value of this batch's real rows, or else of its padding."""
        rows = updating.pop_honoured_keywords(self, kwargs) if kwargs else {}
        if (recorder := self._needed_recorder()) is None:
            return super().forward(*args, **kwargs)
        return updating.forward(self, recorder, super().forward, args, kwargs, rows)

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """The keywords that a collection passes on: also those that say which samples the rows are."""
        rows = {name: kwargs[name] for name in updating.HONOURED if name in kwargs}
        return {**super()._filter_kwargs(**kwargs), **rows}

    def reset(self) -> None:
        """Puts the states back to their defaults, and forgets which rows came."""
        _forget_rows(self)
        super().reset()

    # Computing.

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def on_merged_states(*args: Any, **kwargs: Any) -> Any:
            if world_size() == 1 and "_exact_recorder" not in vars(self):
                return compute(*args, **kwargs)
            with Computing(self, has_merged=any(part._defaults for part in stock_parts(self).values())):
                return compute(*args, **kwargs)

        stock = super()._wrap_compute(on_merged_states)

        @functools.wraps(compute)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (recorder := self._needed_recorder()) is None:
                return stock(*args, **kwargs)
            with recorder._exact_lock:
                return computing.value_of(self, recorder, functools.partial(stock, *args, **kwargs))

        return call

    def sync(
        self,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        """Gives the metric the whole job's states until `unsync`. Collective."""
        if is_alone() and ((held := self._needed_recorder()) is None or held._transport().size == 1):
            should_sync = False  # this process was given every rank's rows
        own_way = dist_sync_fn or process_group or distributed_available or syncs_by_itself(self)
        recorder = None if own_way or not should_sync or self._is_synced else self._needed_recorder()
        if recorder is None or recorder._transport().size == 1:
            super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
        else:
            computing.sync(self, recorder)

    def unsync(self, should_unsync: bool = True) -> None:
        """Gives the metric this rank's own states again."""
        if should_unsync and self._is_synced and "_exact_recorder" in vars(self):
            self._exact_part().swap.undo()
        super().unsync(should_unsync)

    # What the stock class cannot do with a list of strings or dicts.

    def __hash__(self) -> int:
        return id(self)

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(fn)  # the stock class tells a cast from a move by the function's name
        def to_tensors(value: Any) -> Any:
            return fn(value) if isinstance(value, Tensor) else value

        recorder = vars(self).get("_exact_recorder")
        if recorder is None or not recorder.history.changes.updates:
            return super()._apply(to_tensors, *args, **kwargs)
        recorder.history.changes.check(stock_parts(self))
        super()._apply(to_tensors, *args, **kwargs)
        recorder.history.changes.accept(stock_parts(self))
        return self


def _forget_rows(metric: Any) -> None:
    """The stock `forward` resets a metric too, and then puts its states back."""
    if (recorder := vars(metric).get("_exact_recorder")) is not None and recorder.within != "update":
        if vars(metric).get("_is_synced") or recorder.within == "compute":
            recorder.swap.undo()
        recorder.reset()


def _forgetting_rows(reset: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reset)
    def call(metric: Any, *args: Any, **kwargs: Any) -> Any:
        _forget_rows(metric)
        return reset(metric, *args, **kwargs)

    return call


class _Ungrouped(dict[str, Any]):
    """The defaults of the states, with keys that equal no other metric's.

    A `MetricCollection` updates only one of the metrics whose states have equal names and are close after their first
    batch. That batch differs between ranks, and the others' recorders would see no rows.
    """

    def keys(self) -> Any:
        return _Unequal(self)


class _Unequal(KeysView[str]):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unequal) and other._mapping is self._mapping  # type: ignore[attr-defined]


if TYPE_CHECKING:  # so that an annotation takes any metric, as `isinstance` does
    from torchmetrics.metric import CompositionalMetric as CompositionalMetric
    from torchmetrics.metric import jit_distributed_available as jit_distributed_available

    Metric = torchmetrics.Metric  # type: ignore[assignment, misc]
else:
    mirror(globals())
