"""Adapts our immutable state to the `torchmetrics.Metric` interface.

It relies on private parts of TorchMetrics and of `torch.nn.Module`; tests/core/test_adapter.py checks how they behave.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ..._pickles import by_public_name
from ...distributed.groups import pickled_group, unpickled_group
from ...distributed.meshes import as_group
from ...errors import InputError
from ...kernels.dispatch import has_values, is_host
from ..evaluation import Derived
from ..identity.hashing import fingerprint
from ..state import storage
from ..state.state import State
from ..subclasses.stock_parts import check_assignment, refuse_uncalled_methods, why_missing
from .compute_groups import ComputeGroup
from .relatives import related_as_in_stock
from .stock_checkpoints import StockStates, left_out
from .stock_wrappers import guard_against_wrappers

STATE_KEY = "exact_state"
_EMPTY = State()
_MODES = [None, "anonymous", "indexed", "tracked"]
_TRANSIENT = (
    "_cursor",
    "_captured",
    "_forward_gradient",
    "_twin_declares",
    "_handle_name",
    "_exact_lock",
    "_waiting_rows",
    "_unclaimed",
    "_compute_group",
    "_last_derived",
    "_analyses",
    "_tracked_path",
    "_own_calls",
    "_inner_calls",
    "_input_device",
)


class _Unscripted:
    """Names all properties and attributes of a metric, so that TorchScript passes over it within a model."""

    def __get__(self, metric: Any, cls: type) -> list[str]:
        properties = [name for base in cls.__mro__ for name, item in vars(base).items() if isinstance(item, property)]
        return properties if metric is None else [*properties, *vars(metric)]


class TorchMetricsAdapter(Metric):
    """The base of `ExactMetric` that TorchMetrics and `torch.nn.Module` work with.

    `MetricCollection` shares state by copying the attributes named in `_defaults` from the first metric of a
    group to the rest, and groups metrics whose attributes have equal names and close values. So one attribute
    is registered: a small tensor that carries the real state along, under a name that holds a fingerprint of
    what the metric accumulates.
    """

    __jit_ignored_attributes__ = __jit_unused_properties__ = _Unscripted()
    full_state_update = False
    _state: State = _EMPTY
    _cursor: Any = None
    _captured: Any = None
    _forward_gradient: Any = None  # during a `forward` that carries one
    _stock_left_out = ""  # what a stock metric had accumulated in the checkpoint that was loaded, until the next reset
    _exact_lock: threading.RLock  # held while the state changes
    _waiting_rows: Any  # see `rows.managed`
    _unclaimed: set[str]  # likewise
    _compute_group: ComputeGroup
    _last_derived: Derived | None = None
    _analyses: tuple[State, dict[str, Any]] | None = None  # the results for one state that `Statistic`s share
    _handle_name: str | None = None
    _input_device: torch.device | None = None  # the first accelerator that a batch came on
    _computed_at = -1  # the update count at the last compute, while no other change has come since
    # For `subclasses/watching.py`.
    _exact_watch: Any = None  # of the class
    _own_changes: Mapping[str, int] = {}
    _own_calls: tuple[str, ...] = ()  # the watched methods that are running
    _own_checked = False  # whether the running `compute` has compared the ranks' attributes
    _inner_calls: Any = ()  # of the metrics within, during a `forward`

    __subclasshook__: Any = classmethod(related_as_in_stock)

    def __init__(self, **kwargs: Any) -> None:
        refuse_uncalled_methods(type(self))
        guard_against_wrappers(TorchMetricsAdapter)
        super().__init__(**{**kwargs, "process_group": as_group(kwargs.get("process_group"))})
        self._take_over_calls()

    # What subclasses supply.

    def _shared_as(self) -> str:
        raise NotImplementedError

    def _dump(self, state: State) -> Tensor:
        raise NotImplementedError

    def _load(self, stored: Any) -> State:
        raise NotImplementedError

    def _warn(self, messages: Iterable[str]) -> None:
        raise NotImplementedError

    # Calls.

    def _set(self, **attributes: Any) -> None:
        """Sets plain attributes without the cost of `Module.__setattr__`."""
        self.__dict__.update(attributes)

    def _take_over_calls(self) -> None:
        """Removes the stock wrappers of `update` and `compute`: their cache, their sync and their reference cycle."""
        del self.__dict__["update"], self.__dict__["compute"]
        self._set(_exact_lock=threading.RLock(), _waiting_rows=None, _unclaimed=set())
        ComputeGroup().add(self)

    def _remember_step(self, value: Any) -> None:
        self._set(_forward_cache=value)  # Lightning logs this on a step

    def _forget(self) -> None:
        with self._exact_lock:
            self._set(_state=_EMPTY, _last_derived=None, _update_count=0, _computed_at=-1, _forward_cache=None)
            self._set(_analyses=None, _stock_left_out="", _own_changes={})

    def _share_state_of(self, other: "TorchMetricsAdapter", state: State) -> None:
        if self._state is not state:
            self._set(_state=state, _last_derived=None, _input_device=other._input_device)
        if self._compute_group is not other._compute_group:
            other._compute_group.add(self)

    def _replace_state(self, state: State) -> None:
        if not is_host(self._working_device()) and not self.compute_on_cpu:
            state = state.to(self._working_device())
        count = max(self._update_count, int(state.mode is not None))
        self._set(_state=state, _last_derived=None, _update_count=count, _computed_at=-1)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: `compute` syncs by itself."""

    def unsync(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: `compute` leaves the local state alone."""

    def add_state(self, name: str, *args: Any, **kwargs: Any) -> None:
        raise InputError(
            f"add_state({name!r}) would hold a state that is not kept exact. Return a Sum or a Count from "
            "contribute(), or subclass em.Metric, which takes add_state as TorchMetrics does."
        )

    # The registered state.

    def _registered(self) -> str:
        if self._handle_name is None:
            self._set(_handle_name=f"{STATE_KEY}_{fingerprint(self._shared_as())}")
        return str(self._handle_name)

    @property
    def _defaults(self) -> dict[str, Any]:
        return {self._registered(): []}

    @_defaults.setter
    def _defaults(self, ignored: Any) -> None:
        pass

    @property
    def _persistent(self) -> dict[str, bool]:
        flags = self.__dict__.setdefault("_persistence", {})  # ClasswiseWrapper writes to this very dict
        flags.setdefault(self._registered(), any(flags.values()))
        return flags

    @_persistent.setter
    def _persistent(self, ignored: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(STATE_KEY):
            try:
                return super().__getattr__(name)
            except AttributeError:
                if (message := why_missing(type(self), name)) is None:
                    raise
                raise AttributeError(message) from None
        state = self._state
        rows = sum(stream.rows for stream in state.streams)
        handle = torch.from_numpy(np.array([_MODES.index(state.mode), *divmod(rows, 1000)]))
        vars(handle)[STATE_KEY] = _Carried(state, self)
        return handle

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith(STATE_KEY):
            if name not in self.__dict__:
                check_assignment(self, name, value)
            if not name.startswith("_"):
                self._set(_handle_name=None, _last_derived=None)
            super().__setattr__(name, value)
        elif isinstance(carried := getattr(value, STATE_KEY, None), _Carried):
            if name != self._registered():
                raise InputError(
                    f"{type(self).__name__} is in a compute group with a metric that keeps other statistics. Use the "
                    "MetricCollection of exactmetrics with compute_groups=True, which finds the right groups, also "
                    "after a setting has changed; or pass compute_groups=False."
                )
            self._share_state_of(carried.metric, carried.state)

    def __hash__(self) -> int:
        return id(self)

    # Devices and dtypes.

    def _working_device(self) -> torch.device:
        """Where stored rows are put and collectives are staged. A metric that was never moved follows its inputs."""
        return self._input_device if self._input_device is not None and is_host(self._device) else self._device

    def _note_input_device(self, first_input: Tensor, had_rows: bool) -> None:
        """After the first update from an accelerator. Earlier rows, such as restored ones, join the new ones there."""
        if has_values(first_input):
            self._set(_input_device=first_input.device)
            if had_rows and is_host(self._device) and not self.compute_on_cpu:
                self._set(_state=self._state.to(first_input.device))

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Module:
        """Moves the state on `.to(device)`, but ignores dtype casts such as `.half()`."""
        sources = self._device, self._working_device()
        device, working = (fn(torch.zeros(1, dtype=torch.uint8, device=source)).device for source in sources)
        for child in self.children():
            child.to(device)
        if (device, working) != sources:
            state = self._state if self.compute_on_cpu else self._state.to(device)
            self._set(_device=device, _input_device=None, _state=state)
        return self

    # Copies and stored forms.

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        destination = Module.state_dict(self, destination=destination, prefix=prefix, keep_vars=keep_vars)
        if any(self._persistent.values()):
            destination[prefix + STATE_KEY] = self._dump(self._state)
            self._warn_of_left_out()
        return destination

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + STATE_KEY in state_dict:
            self._replace_state(self._load(state_dict.pop(prefix + STATE_KEY)))
            self._set(_stock_left_out="")
        elif (stock := StockStates(self, state_dict, prefix)).found:
            stock.excuse_copies(prefix, unexpected_keys=args[3])
            self._forget()
            self._set(_stock_left_out=stock.accumulated)
            if stock.outlast_reset:
                self._warn_of_left_out()
        Module._load_from_state_dict(self, state_dict, prefix, *args)

    def _warn_of_left_out(self) -> None:
        if self._stock_left_out:
            self._warn([left_out(self._stock_left_out)])

    # No __deepcopy__: ClasswiseWrapper would pass it off as its own, and be copied without its wrapping.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return by_public_name(self, super().__reduce_ex__(protocol))

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in super().__getstate__().items() if name not in _TRANSIENT}
        attributes.update(_state=_Carried(self._state, self), process_group=pickled_group(self.process_group))
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._take_over_calls()
        stored = attributes["_state"]
        state = stored.state if isinstance(stored, _Carried) else storage.load(stored)
        self._set(_state=state, process_group=unpickled_group(self.process_group))


class _Carried:
    """Holds a state while a metric is copied, pickled or grouped. A copy shares it; a pickle has its stored form."""

    def __init__(self, state: State, metric: TorchMetricsAdapter) -> None:
        self.state, self.metric = state, metric

    def dump(self) -> Tensor:
        return self.metric._dump(self.state)

    def __reduce__(self) -> Any:
        # Not a tensor: multiprocessing would share that by a file descriptor, which closes when the tensor dies.
        return bytearray, (self.dump().numpy().tobytes(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Carried":
        return self


def stored_in(metric_state: Any) -> Tensor | bytearray | None:
    """The stored form of the state behind an exact metric's `metric_state`."""
    for handle in metric_state.values() if isinstance(metric_state, dict) else ():
        if (carried := getattr(handle, STATE_KEY, None)) is not None:
            return carried.dump() if isinstance(carried, _Carried) else carried
    return None
