"""A metric's value for each class, as a dict."""

from torchmetrics import wrappers

from .._mirror import mirror
from ..core.containers import Wrapper


class ClasswiseWrapper(Wrapper, wrappers.ClasswiseWrapper):
    """TorchMetrics' wrapper that names each class's value. `persistent` also reaches into a wrapper within it."""


mirror(globals())
