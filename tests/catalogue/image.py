import numpy as np
import torch

import exactmetrics as em
from tests.catalogue.row import Row
from tests.image import naive

SSIM, MULTISCALE = em.StructuralSimilarityIndexMeasure, em.MultiScaleStructuralSimilarityIndexMeasure
SMALL_WINDOW, TAPS = {"sigma": 0.4, "kernel_size": 3}, naive.gaussian(0.4, 3)


def images(rng, n):
    return {name: torch.from_numpy(rng.random((n, 2, 3, 5))).float() for name in ("preds", "target")}


def similar_images(rng, n):
    target = rng.random((n, 1, 6, 4)) * rng.uniform(0.5, 1, (n, 1, 1, 1))
    preds = 0.7 * target + 0.2 * rng.random(target.shape)
    return {"preds": torch.from_numpy(preds).float(), "target": torch.from_numpy(target).float()}


def by_image(score, data_range, *arguments, reduce=np.mean):
    def reference(preds, target):
        width = data_range or max(np.ptp(each.astype(float)) for each in (preds, target))
        return reduce([score(x, y, TAPS, width, *arguments) for x, y in zip(preds, target, strict=True)])

    return reference


def psnr(axis=None, low=0.0, high=1.0, reduce=np.mean):
    def reference(preds, target):
        errors = (preds.astype(float).clip(low, high) - target.astype(float).clip(low, high)) ** 2
        return reduce(10 * np.log10((high - low) ** 2 / errors.mean(axis)))

    return reference


ROWS = [
    Row(em.PeakSignalNoiseRatio, {"data_range": 1.0}, images, psnr()),
    Row(em.PeakSignalNoiseRatio, {"data_range": (0.25, 0.75), "dim": (1, 2, 3)}, images, psnr((1, 2, 3), 0.25, 0.75)),
    Row(
        em.PeakSignalNoiseRatio,
        {"data_range": 1.0, "dim": (-2, -1), "reduction": "none"},
        images,
        psnr((2, 3), reduce=np.ravel),
    ),
    Row(SSIM, {**SMALL_WINDOW, "data_range": 1.0}, similar_images, by_image(naive.ssim, 1.0, "reflect")),
    Row(SSIM, SMALL_WINDOW, similar_images, by_image(naive.ssim, None, "reflect")),
    Row(
        SSIM,
        {**SMALL_WINDOW, "data_range": 1.0, "border": "valid", "reduction": "none"},
        similar_images,
        by_image(naive.ssim, 1.0, reduce=np.array),
        stock=False,
    ),
    Row(
        MULTISCALE,
        {**SMALL_WINDOW, "data_range": 1.0, "betas": (0.3, 0.7)},
        similar_images,
        by_image(naive.multiscale, 1.0, (0.3, 0.7), "reflect"),
    ),
]
