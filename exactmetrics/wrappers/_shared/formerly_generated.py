"""The base of a native class that has replaced a generated class of the same name, and keeps its interface."""

import inspect
from typing import Any

from ...core import ExactMetric, Job
from ...core.compat.twins import built_in_class, stock_class
from ...core.evaluation import own_job
from ...core.options import whole_number
from ...core.state import config
from ...core.state.state import State
from ...core.subclasses.stock_parts import state_cannot_be_set
from ..exact import Exact
from . import stock_states
from .generated_states import Upgraded, upgraded

_WRAPPER_ARGUMENTS = ("metric", "replay", "reduce", "chunk_size")


class FormerlyGenerated(ExactMetric):
    """A base for a native class that was released as a generated one. A subclass supplies `_from_generated`.

    Attributes:
        reduce: whether `update` drops the inputs.
        replay: True, as for every generated class: the rows count in id order.
        chunk_size: as it was given. It has no effect.
        metric: stands for the TorchMetrics metric that the generated class held. Its attributes are this metric's.
    """

    reduce: Any = True
    replay = True
    chunk_size: int | None = None
    _stock_states: tuple[str, ...] = ()  # those of TorchMetrics' class that can be read, through `_stock_state`

    def __init__(self, **kwargs: Any) -> None:
        chunk_size = kwargs.pop("chunk_size", None)
        super().__init__(**kwargs)
        if chunk_size is not None:
            self.chunk_size = whole_number(chunk_size, "chunk_size")

    def __getattr__(self, name: str) -> Any:
        """`metric` is no property, so that a subclass may hold a metric of its own under that name."""
        if name == "metric" and name not in vars(self).get("_modules", ()):
            return _AsStock(self)
        if name not in self._stock_states:
            return super().__getattr__(name)
        stock_states.check_readable(self)
        return self._stock_state(name, own_job(self, self._state))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._stock_states:
            raise state_cannot_be_set(type(self), name)
        super().__setattr__(name, value)

    def _stock_state(self, name: str, job: Job | None) -> Any:
        """One of `_stock_states`. `job` has this rank's distinct rows, and is None if there are none."""
        raise NotImplementedError

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        """The contributions and facts of some rows, from what the generated class kept of them.

        If that class was replayed, `kept` has the arguments of `update`, by name. If it was reduced, `kept` has the
        stock states: a sum as a float64 tensor of shape (rows, elements), and a list state as one list for each row.
        It also has the attributes that the stock `update` had set.

        Where only the total of the sums was kept, that total comes as if it were one row. So if the stock class has
        sums, every term must be linear in them, and `finish` must not count the term's elements.
        """
        raise NotImplementedError

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        if "replay" in arguments:  # the arguments that the native class has added were at their defaults, in effect
            own = {key: each for key, each in arguments.items() if key not in _WRAPPER_ARGUMENTS}
            arguments = {**{key: each for key, each in _defaults(type(self)).items() if key in self._owner()[1]}, **own}
        super()._check_owner(name, arguments)

    def _load(self, stored: Any, shared: bool = True) -> State:
        return upgraded(super()._load(stored, shared), self._from_generated)

    def merge_state(self, incoming_state: Any) -> None:
        """As for any metric. A pickle of the generated class opens as that class, and can be merged too."""
        super().merge_state(incoming_state.metric_state if isinstance(incoming_state, Exact) else incoming_state)


class _AsStock:
    """Reads and sets the attributes of a metric. It has no `metric` itself, so code that unwraps metrics ends here."""

    def __init__(self, metric: FormerlyGenerated) -> None:
        vars(self)["_native"] = metric

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        native: type = type(self._native)
        return stock_class(native) or _AsStock

    def __getattr__(self, name: str) -> Any:
        if name in ("metric", "_native"):
            raise AttributeError(name)
        return getattr(self._native, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._native, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _AsStock, (self._native,)


def _defaults(cls: type) -> dict[str, str]:
    """The default arguments of the built-in class."""
    parameters = inspect.signature(built_in_class(cls)).parameters.values()
    return {each.name: config.describe(each.default) for each in parameters if each.default is not each.empty}
