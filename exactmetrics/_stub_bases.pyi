"""The bases that the stubs give to a generated class, on either side of the stock class."""

from typing import Any

from .wrappers.exact import Exact

class ExactCalls:
    """The methods that take more than those of the stock class."""

    def update(self, *args: Any, **kwargs: Any) -> None: ...
    def merge_state(self, incoming_state: Any) -> None: ...

class StockMetric(Exact): ...
