"""SSIM and its multi-scale form, beside TorchMetrics in float32 and scikit-image."""

from functools import partial

import numpy as np
import torch
import torchmetrics

import exactmetrics as em
from benchmarks.measure import Case

SSIM, MULTISCALE = "StructuralSimilarityIndexMeasure", "MultiScaleStructuralSimilarityIndexMeasure"


def batches(count, shape, scale):
    """One batch, as often as asked, so that the peak memory is the metric's own."""
    target, noise = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    return ([(torch.lerp(target, noise, 0.2), target)] * max(1, round(count * scale)),)


def evaluate(package, name, pairs, **options):
    metric = getattr(package.image, name)(data_range=1.0, **options)
    for preds, target in pairs:
        metric.update(preds, target)
    return float(metric.compute())


def scikit_image(pairs):
    from skimage.metrics import structural_similarity

    options = {"data_range": 1.0, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    images = (pair for preds, target in pairs for pair in zip(preds.numpy(), target.numpy(), strict=True))
    return np.mean([structural_similarity(*pair, **options) for pair in images])


def beside_torchmetrics(title, name, count, shape, target=None):
    title = f"{title}, {count * shape[0]:,} of {' x '.join(map(str, shape[1:]))}"
    peers = {"TorchMetrics": partial(evaluate, torchmetrics, name)}
    return Case(title, partial(batches, count, shape), partial(evaluate, em, name), peers, target)


CASES = {
    "ssim": beside_torchmetrics("SSIM", SSIM, 8, (16, 3, 256, 256), 1),
    "ssim_small": beside_torchmetrics("SSIM", SSIM, 20, (256, 3, 32, 32), 1),
    "ssim_large": beside_torchmetrics("SSIM", SSIM, 3, (1, 3, 1080, 1920), 1),
    "ssim_volumes": beside_torchmetrics("SSIM", SSIM, 4, (2, 1, 64, 64, 64), 1),
    "ms_ssim": beside_torchmetrics("MS-SSIM", MULTISCALE, 6, (16, 3, 256, 256)),
    "ssim_valid": Case(
        "SSIM with a valid border, 128 of 3 x 256 x 256",
        partial(batches, 8, (16, 3, 256, 256)),
        partial(evaluate, em, SSIM, border="valid"),
        {"scikit-image": scikit_image},
    ),
}
