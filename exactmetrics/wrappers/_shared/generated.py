"""The exact class for a TorchMetrics class that has no native one: the stock metric under `Exact`."""

import functools
import inspect
import math
import warnings
from collections.abc import Iterator, KeysView, ValuesView
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import Self

from ..._nested import map_leaves
from ...core import ExactMetric, RowKeywords
from ...core.compat.gradients import requiring_grad
from ...core.identity.marks import Mark
from ...core.metric import STOCK_OPTIONS
from ...core.state import config
from ...errors import InputError
from ..exact import INHERITED, Exact
from . import stock_classes, stock_states
from .arguments import Arguments, nested
from .isolation import in_eval_mode, light_copy, takes_half_precision

_OUR_KEYWORDS = (*config.own_parameters(ExactMetric), *STOCK_OPTIONS, "chunk_size")
_MOST_TRAINING_ELEMENTS = 2**24
_LAZY_LISTS = (Iterator, KeysView, ValuesView)
_generated: dict[type, type] = {}


class StockMetric(Exact):
    """The base of the generated classes. Each is reduced if `stock_classes.py` allows that, and otherwise replayed."""

    _stock_class: ClassVar[type[Metric]]
    _other_arguments: dict[str, str]
    _replayed_elements = 2**21  # the stock code may need a hundred times its input
    _droppable_row_elements = 0  # of the last batch, if it is replayed although the stock metric keeps none of it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours = {name: kwargs.pop(name) for name in _OUR_KEYWORDS if name in kwargs}
        metric = self._stock_class(*args, **kwargs)
        super().__init__(metric, reduce=stock_classes.is_reducible(metric), **ours)
        self._set(_other_arguments=_arguments_without_attribute(metric, args, kwargs))

    def _described_arguments(self) -> dict[str, str]:
        """For `config`. They are read from the template, since an update may change the attributes of a copy."""
        return {**config.arguments(self._template, vars(self).keys()), **self._other_arguments}

    def _read_call(self, named: dict[Any, Any], rows: RowKeywords) -> Arguments:
        """Tries the batch on a copy of the stock metric, so that its errors come in `update` and not in `compute`."""
        named = {name: list(each) if isinstance(each, _LAZY_LISTS) else each for name, each in named.items()}
        try:
            call = Arguments.of(stock_classes.with_a_row_per_sample(self._template, named))
        except InputError:
            self._tried(named)
            raise
        if call.size and not self.reduce:
            widen = not takes_half_precision(self._template)
            worker = self._tried(nested(self._with_weight(call, rows).rows(slice(None), self.device, widen)))
            keeps_some = any(slot.kind == "list" and slot.get() for slot in stock_states.slots(worker))
            elements = sum(each[0].numel() for each in call.columns.values() if isinstance(each, Tensor))
            self._set(_droppable_row_elements=0 if keeps_some else elements)
        return call

    def _tried(self, named: dict[Any, Any]) -> Metric:
        worker = light_copy(self._template)
        with in_eval_mode(self._template):
            worker.update(**named)
        return worker

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As for any metric. But a replayed one that serves as a loss does not keep the training set."""
        value = super().forward(*args, **kwargs)
        drop_training_inputs(self, value, self._droppable_row_elements)
        return value

    def undefined_value(self) -> Any:
        """With the stock metric's keys and shapes, if it has a value without samples."""
        try:
            with warnings.catch_warnings(), in_eval_mode(self._template):
                warnings.simplefilter("ignore")
                value = light_copy(self._template).compute()
            return map_leaves(lambda each: each * math.nan if each.is_floating_point() else each, value)
        except Exception:
            return math.nan

    def _stock_twin(self) -> Any:
        return light_copy(self._template)

    def set_dtype(self, dst_type: Any) -> Self:
        """Casts the stock metric, with any network in it. Results are float64 in any case."""
        self._template.set_dtype(dst_type)
        return self


def drop_training_inputs(metric: ExactMetric, value: Any, row_elements: int) -> None:
    """Drops the inputs that the metric keeps, if they are many and `value`, from its `forward`, has a gradient."""
    with metric._exact_lock:
        state = metric._state
        elements = row_elements * sum(stream.rows for stream in state.streams)
        if elements > _MOST_TRAINING_ELEMENTS and requiring_grad(value) and not state.has_no_value():
            live = {key: stream.holding([]) for key, stream in state.live.items()}
            metric._set(_state=state._replace(live=live).marked(Mark.DROPPED))


def _arguments_without_attribute(metric: Metric, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """Constructor arguments that the metric keeps in no attribute. Ranks and stored states must agree in them too."""
    given = inspect.signature(type(metric).__init__).bind(metric, *args, **kwargs)
    given.apply_defaults()
    named = dict(list(given.arguments.items())[1:])
    named.update(named.pop("kwargs", {}))
    named.pop("feature_extractor_weights_path", None)  # may differ between machines
    return {name: config.describe(value) for name, value in named.items() if not hasattr(metric, name)}


def exact_class(stock: type[Metric]) -> type:
    """The same class on every call. A base class, or one whose `update` takes no samples, stays as it is."""
    if inspect.isabstract(stock) or stock.__name__ == "PerceptualPathLength":
        return stock
    return _generated.get(stock) or _generated.setdefault(stock, _generate(stock))


def _generate(stock: type[Metric]) -> type:
    @functools.wraps(stock.__init__, assigned=("__name__", "__qualname__"), updated=())  # for its signature
    def construct(self: StockMetric, *args: Any, **kwargs: Any) -> None:
        StockMetric.__init__(self, *args, **kwargs)

    constants = {name: getattr(stock, name) for name in INHERITED if not isinstance(getattr(stock, name), property)}
    parent: Any = stock.__base__
    has_parent = parent.__module__.startswith("torchmetrics.") and not inspect.isabstract(parent)
    namespace = {
        **constants,
        "_stock_class": stock,
        "__init__": construct,
        "__module__": stock.__module__.replace("torchmetrics", "exactmetrics", 1),
        "__doc__": f"`{stock.__module__}.{stock.__name__}` with the same bits for any split. See `Exact`.",
    }
    return type(stock.__name__, (exact_class(parent) if has_parent else StockMetric,), namespace)
