"""Makes `isinstance` hold between our classes wherever it holds between TorchMetrics' classes of the same names."""

from typing import Any

from .twins import built_in_class, stock_class


def related_as_in_stock(cls: type, other: type) -> Any:
    """A `__subclasshook__`. `cls` is a native class, or one of our bases that derives from the stock base."""
    if cls is not built_in_class(cls) or not _is_exact(other):
        return NotImplemented
    is_native = _is_exact(cls)
    # A virtual subclass is one of all the bases too, and `Exact` must not pass for a native class, nor the reverse.
    if is_native and (hasattr(cls, "_stock_class") or hasattr(other, "_stock_class")):
        return NotImplemented
    stock, others = stock_class(cls) if is_native else cls.__bases__[0], stock_class(other)
    return True if others is not None and stock in others.__mro__ else NotImplemented


def _is_exact(cls: type) -> bool:
    """Without `issubclass`, which would ask the hook again."""
    return hasattr(cls, "_stock_twin")
