"""Object detection. The classes without a file here are generated around TorchMetrics' own."""

from .._mirror import mirror
from .mean_ap import MeanAveragePrecision

__all__ = ["MeanAveragePrecision"]

mirror(globals())
