"""The exact class for a TorchMetrics class that has no native one: the stock metric under `Exact`."""

import inspect
from typing import Any, ClassVar

from torchmetrics import Metric

from ...core import ExactMetric
from ...core.metric import STOCK_OPTIONS
from ...core.state.config import own_parameters
from ..exact import Exact

_OUR_KEYWORDS = (*own_parameters(ExactMetric), *STOCK_OPTIONS, "chunk_size")
_CLASS_ATTRIBUTES = ("higher_is_better", "plot_lower_bound", "plot_upper_bound", "plot_legend_name")
_generated: dict[type, type] = {}


class StockMetric(Exact):
    """The base of the generated classes. They take the stock class's arguments, and the keywords of `Exact`."""

    _stock_class: ClassVar[type[Metric]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours = {name: kwargs.pop(name) for name in _OUR_KEYWORDS if name in kwargs}
        super().__init__(self._stock_class(*args, **kwargs), **ours)


def exact_class(stock: type[Metric]) -> type:
    """The same class on every call. A base class, or one whose `update` takes no samples, stays as it is."""
    if inspect.isabstract(stock) or stock.__name__ == "PerceptualPathLength":
        return stock
    return _generated.get(stock) or _generated.setdefault(stock, _generate(stock))


def _generate(stock: type[Metric]) -> type:
    attributes = {name: getattr(stock, name) for name in _CLASS_ATTRIBUTES}
    attributes.update(__module__=stock.__module__.replace("torchmetrics", "exactmetrics", 1), _stock_class=stock)
    return type(stock.__name__, (StockMetric,), attributes)
