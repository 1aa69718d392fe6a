"""Image quality. The classes without a file here are generated around TorchMetrics' own."""

from .._mirror import mirror
from .fid import FrechetInceptionDistance
from .inception import InceptionScore
from .kid import KernelInceptionDistance
from .psnr import PeakSignalNoiseRatio
from .ssim import MultiScaleStructuralSimilarityIndexMeasure, StructuralSimilarityIndexMeasure

__all__ = [
    "FrechetInceptionDistance",
    "InceptionScore",
    "KernelInceptionDistance",
    "MultiScaleStructuralSimilarityIndexMeasure",
    "PeakSignalNoiseRatio",
    "StructuralSimilarityIndexMeasure",
]

mirror(globals())
