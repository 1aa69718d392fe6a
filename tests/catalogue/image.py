import numpy as np
import torch

import exactmetrics as em
from tests.catalogue.row import Row


def images(rng, n):
    return {name: torch.from_numpy(rng.random((n, 2, 3, 5))).float() for name in ("preds", "target")}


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
]
