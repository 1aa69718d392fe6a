"""A metric's value on its last few updates."""

from collections.abc import Callable
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric, wrappers
from torchmetrics.wrappers.abstract import WrapperMetric

from .._mirror import mirror
from ..core import ExactMetric
from ..core.containers import FOR_STOCK, Wrapper, exact_within, followers_within, innermost_metrics, is_tracked
from ..core.custom.computing import states_as_they_are
from ..core.state import storage
from ..core.state.state import State
from ..core.state.window import joined
from ..distributed import connect
from ..errors import InputError, warn

_MOST_RANKS = 2**24


class Running(Wrapper, wrappers.Running):
    """A metric's value on its last `window` updates; on several ranks, on the last `window` of every rank.

    Padding is left out under tracking. Rows without tracking or ids count as they came, and get no warning, as suits a
    training loss. Which samples are in a window depends on the batches, so a tracked or indexed evaluation on several
    ranks gets an `InexactWarning` once an update has left the window. `forward` returns the batch's own value.

    Args:
        base_metric: the metric. The wrapper takes over its state.
        window: how many updates count.

    Examples:
        >>> import exactmetrics as em
        >>> total = Running(em.SumMetric(), window=2)
        >>> for value in (1, 10, 100):
        ...     total.update(value)
        >>> total.compute()
        tensor(110., dtype=torch.float64)
    """

    _window: tuple[tuple[State, ...], ...] = ()  # for each update, oldest first, what it gave each exact metric
    _was_tracked = False  # around an `exactmetrics.Metric`, whether any update since `reset` was

    def __init__(self, base_metric: Metric, window: int = 5) -> None:
        if not (isinstance(base_metric, Metric) and exact_within(base_metric)):
            super().__init__(base_metric, window)
            return
        WrapperMetric.__init__(self)  # the stock constructor would copy the metric's registered states
        if not isinstance(window, int) or window < 1:
            raise InputError(f"Expected argument `window` to be a positive integer but got {window!r}.")
        _check_windowed(base_metric)
        self.base_metric, self.window, self._num_vals_seen = base_metric, window, 0

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch, and forgets the oldest if the window is full."""
        if not exact_within(self):
            self._note_tracking()
            return super().update(*args, **kwargs)
        return self._add(self.base_metric.update, args, kwargs)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the value of this batch."""
        if not exact_within(self):
            self._note_tracking()
            return self._step_value(super().forward(*args, **kwargs))
        return self._step_value(self._add(self.base_metric, args, kwargs))

    def _note_tracking(self) -> None:
        # Lightning's callback follows a training epoch too, but places none of its batches.
        self._was_tracked = self._was_tracked or any(map(is_tracked, followers_within(self)))

    def _add(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._one_batch():
            metrics, staying = exact_within(self), self._window[max(0, len(self._window) + 1 - self.window) :]
            for metric in metrics:
                metric._set(_state=State())
            value = call(*args, **kwargs)
            states = tuple(metric._state for metric in metrics)
            for place, state in enumerate(states):  # rows that cannot join the others are refused now, not in compute
                others = (update[place] for update in reversed(staying) if update[place].mode is not None)
                if state.mode is not None:
                    next(others, state).admit(state.mode, state.specs, state.facts)
            vars(self).update(_window=(*staying, states), _num_vals_seen=self._num_vals_seen + 1)
            return value

    def compute(self) -> Any:
        """The metric's value on the window. Collective."""
        if exact_within(self):
            return self._analysed().compute()
        with states_as_they_are(self.base_metric):
            value = super().compute()
        self._warn_if_split(followers_within(self) if self._was_tracked else [])
        return value

    def _analysed(self) -> Metric:
        """The metric, holding the rows of the whole window."""
        with self._lock():
            metrics = exact_within(self)
            for place, metric in enumerate(metrics):
                metric._set(_state=joined(update[place] for update in self._window), _last_derived=None)
        if self._num_vals_seen > self.window:
            self._warn_if_split([each for each in metrics if each._state.mode in ("tracked", "indexed")])
        return self.base_metric

    def _warn_if_split(self, evaluated: list[ExactMetric]) -> None:
        if any(each.sync_on_compute and each._transport().size > 1 for each in evaluated):
            warn(
                f"{type(self).__name__} holds the last {self.window} updates of each rank, so which samples count "
                "depends on the number of ranks and on the batch size. To evaluate a dataset, use the metric without a "
                "window. For a running value in training, do not track the loop, and leave out index=."
            )

    def reset(self) -> None:
        """Empties the window."""
        super().reset()
        self.base_metric.reset()
        self._window, self._was_tracked = (), False

    def persistent(self, mode: bool = False) -> None:
        """Whether `state_dict` holds the window."""
        super().persistent(mode)
        self.base_metric.persistent(False)  # its state is a copy of some of the window

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        devices = ["cpu" if metric.compute_on_cpu else metric.device for metric in exact_within(self)]
        self._window = tuple(tuple(map(State.to, update, devices)) for update in self._window)
        return self

    # Stored forms.

    def _stored(self) -> dict[str, Tensor]:
        if not (metrics := exact_within(self)):
            return {}
        # Equal stored states count once when they are loaded, so each names its update and its rank.
        numbered, rank = enumerate(self._window, self._num_vals_seen - len(self._window)), connect().rank
        parts = [
            storage.dump(state, *metric._owner(), holder=number * _MOST_RANKS + rank)
            for number, update in numbered
            for metric, state in zip(metrics, update, strict=True)
        ]
        return {
            "window_states": torch.cat([torch.zeros(0, dtype=torch.uint8, device="cpu"), *parts]),
            "window_sizes": torch.tensor([len(part) for part in parts], dtype=torch.int64, device="cpu"),
            "updates": torch.tensor(self._num_vals_seen, device="cpu"),
        }

    def _restore(self, stored: dict[str, Tensor], shared: bool = True) -> None:
        metrics, sizes = exact_within(self), stored["window_sizes"].tolist()
        parts = iter(stored["window_states"].split(sizes) if sizes else ())
        updates = [
            tuple(storage.load(next(parts), metric._check_owner, shared) for metric in metrics)
            for _ in range(len(sizes) // len(metrics))
        ]
        self._window, self._num_vals_seen = tuple(updates[-self.window :]), int(stored["updates"])
        self.to(metrics[0].device)

    def __getstate__(self) -> dict[str, Any]:
        # Not tensors: see `_Carried` in core/compat/adapter.py.
        return {**super().__getstate__(), "_window": {name: each.numpy() for name, each in self._stored().items()}}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__({**attributes, "_window": ()})
        if stored := attributes["_window"]:
            self._restore({name: torch.tensor(each, device="cpu") for name, each in stored.items()}, shared=False)


def _check_windowed(metric: Metric) -> None:
    """Refuses what TorchMetrics' `Running` refuses around its own classes, and what no window of exact states holds."""
    if len(exact_within(metric)) < len(innermost_metrics(metric)):
        raise InputError(
            f"Running holds exact metrics or TorchMetrics' own, not both, but it got a mixture. {FOR_STOCK}"
        )
    for each in metric.modules():
        twin = getattr(torchmetrics, type(each).__name__, None)
        if isinstance(each, wrappers.Running) or getattr(twin, "full_state_update", None):
            raise InputError(
                f"Expected attribute `full_state_update` set to `False` but got True: as in TorchMetrics, Running "
                f"cannot hold a {type(each).__name__}. Use that metric without a window, and reset() it every few "
                "batches."
            )


mirror(globals())
