"""Exposes a wrapped metric's attributes, states, methods and state dict keys through its wrapper."""

import functools
import inspect
from collections.abc import Container
from typing import Any

from torchmetrics import Metric

from ...core import ExactMetric
from ...errors import InputError, warn
from . import stock_states


class Forwarding(ExactMetric):
    """An attribute that the wrapper lacks is read from, and written to, the metric that it holds as `metric`.

    That metric is only a template, and is never updated. So its states, and the methods of its own that may read them,
    are taken from a copy that has been filled with this rank's rows.
    """

    def _filled(self) -> Any:
        """A copy of the template that has seen this rank's rows. Not collective."""
        raise NotImplementedError

    def _replays_earlier_rows(self) -> bool:
        raise NotImplementedError

    def _set_by_update(self) -> Container[str]:
        """The attributes besides the states that an update is known to have changed."""
        raise NotImplementedError

    @property
    def _template(self) -> Any:
        return self._modules["metric"]

    def __getattr__(self, name: str) -> Any:
        template = vars(self).get("_modules", {}).get("metric")
        if name == "metric" and isinstance(template, Metric) and self.update_called:
            return _View(self)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not isinstance(template, Metric) or not hasattr(template, name):
                raise
        return self._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        template = vars(self).get("_modules", {}).get("metric")
        is_shared = name == "ignore_index"
        is_own = name.startswith("_") or name in vars(self) or name in self._modules or hasattr(type(self), name)
        if (is_shared or not is_own) and isinstance(template, Metric) and hasattr(template, name):
            self._write(name, value)
            if not is_shared:
                return
        super().__setattr__(name, value)

    def _read(self, name: str) -> Any:
        template = self._template
        item = getattr(template, name)
        if name == "metric_state" or self._accumulates(name) or name in self._set_by_update():
            return getattr(self._filled(), name)
        if inspect.ismethod(item) and item.__self__ is template and not hasattr(Metric, name):
            return functools.wraps(item)(functools.partial(self._call, name))
        return item

    def _write(self, name: str, value: Any) -> None:
        if name in self._template.metric_state:
            raise InputError(
                f"`{name}` is a state of {type(self._template).__name__}, and an exact metric's state cannot be set. "
                "Pass it to the constructor if that takes it. To bring back earlier rows, use snapshot() and restore()."
            )
        if self._replays_earlier_rows() and not stock_states.are_equal(getattr(self._template, name), value):
            warn(
                f"{self._known_as()} replays its inputs in compute(), so the new `{name}` also holds for the batches "
                "that have come already. Set it before the first update, or after reset()."
            )
        setattr(self._template, name, value)
        self._set(_handle_name=None, _last_derived=None)

    def _accumulates(self, name: str) -> bool:
        return any(slot.key == name and slot.kind != "constant" for slot in stock_states.slots(self._template))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method on a filled copy, and keeps what it does to the attributes."""
        worker = self._filled()
        attributes, states = stock_states.attributes(worker), stock_states.copied_states(worker)
        result = getattr(worker, name)(*args, **kwargs)
        if not stock_states.are_equal(states, stock_states.copied_states(worker)):
            raise InputError(
                f"{type(worker).__name__}.{name} changes the metric's states, which an exact metric keeps in its own "
                "way, so the change is lost. Pass all data through update()."
            )
        for key in stock_states.changed_attributes(worker, attributes).keys() & vars(worker).keys():
            self._write(key, getattr(worker, key))
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The stock metric saves its networks under its own prefix, and we hold them one level further down."""
        weights = (self._template.named_parameters, self._template.named_buffers)
        for name in (name for named in weights for name, _ in named(remove_duplicate=False)):
            if prefix + name in state_dict and f"{prefix}metric.{name}" not in state_dict:
                state_dict[f"{prefix}metric.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _View:
    """`wrapper.metric` once rows have come: the template, but with the states of those rows."""

    def __init__(self, wrapper: Forwarding) -> None:
        vars(self)["_wrapper"] = wrapper

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapper._template)

    def __getattr__(self, name: str) -> Any:
        return self._wrapper._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._wrapper._write(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper._template(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._wrapper._template)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._wrapper._template.__reduce_ex__(protocol)
