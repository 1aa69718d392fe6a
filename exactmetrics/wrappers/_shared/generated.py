"""The exact class for a TorchMetrics class that has no native one: the stock metric under `Exact`."""

import functools
import inspect
from typing import Any, ClassVar

from torchmetrics import Metric
from typing_extensions import Self

from ...core import ExactMetric
from ...core.metric import STOCK_OPTIONS
from ...core.state.config import own_parameters
from ...errors import InputError
from ..exact import INHERITED, Exact
from . import table
from .arguments import Arguments, nested
from .isolation import in_eval_mode, light_copy

_OUR_KEYWORDS = (*own_parameters(ExactMetric), *STOCK_OPTIONS, "chunk_size")
_generated: dict[type, type] = {}


class StockMetric(Exact):
    """The base of the generated classes. Each is reduced if `table.py` allows that, and otherwise replayed."""

    _stock_class: ClassVar[type[Metric]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours = {name: kwargs.pop(name) for name in _OUR_KEYWORDS if name in kwargs}
        metric = self._stock_class(*args, **kwargs)
        super().__init__(metric, reduce=table.is_reducible(metric), **ours)

    def _read_call(self, named: dict[Any, Any]) -> Arguments:
        """The stock metric gets to refuse the batch now, and in its own words, where a replay would do so later."""
        try:
            call = Arguments.of(table.with_a_row_per_sample(self._template, named))
        except InputError:
            self._try_update(named)
            raise
        if call.size and not self.reduce:
            self._try_update(nested(call.rows(slice(None), self.device)))
        return call

    def _try_update(self, named: dict[Any, Any]) -> None:
        with in_eval_mode(self._template):
            light_copy(self._template).update(**named)

    def _stock_twin(self) -> Any:
        return light_copy(self._template)

    def set_dtype(self, dst_type: Any) -> Self:
        """Casts the stock metric, with any network in it. Results are float64 in any case."""
        self._template.set_dtype(dst_type)
        return self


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
    namespace = {
        **constants,
        "_stock_class": stock,
        "__init__": construct,
        "__module__": stock.__module__.replace("torchmetrics", "exactmetrics", 1),
        "__doc__": f"`{stock.__module__}.{stock.__name__}` with the same bits for any split. See `Exact`.",
    }
    return type(stock.__name__, (StockMetric,), namespace)
