"""Image quality. The classes without a file here are generated around TorchMetrics' own."""

from .._mirror import mirror
from .psnr import PeakSignalNoiseRatio

__all__ = ["PeakSignalNoiseRatio"]

mirror(globals())
