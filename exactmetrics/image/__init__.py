"""Image quality. The classes without a file here are generated around TorchMetrics' own."""

from .._mirror import mirror
from .psnr import PeakSignalNoiseRatio
from .ssim import MultiScaleStructuralSimilarityIndexMeasure, StructuralSimilarityIndexMeasure

__all__ = ["MultiScaleStructuralSimilarityIndexMeasure", "PeakSignalNoiseRatio", "StructuralSimilarityIndexMeasure"]

mirror(globals())
