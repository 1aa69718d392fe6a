import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats
import torch

import exactmetrics as em
from tests.catalogue.row import Row


def logits(rng, n):
    return {"imgs": torch.from_numpy(rng.normal(1, 2, (n, 3))).float()}


def two_sets(rng, n):
    return {**logits(rng, n), "real": torch.arange(n) % 4 < 2}


def fid(real, fake):
    real, fake = (np.asarray(each, float) for each in (real, fake))
    first, second = (np.atleast_2d(np.cov(each, rowvar=False)) for each in (real, fake))
    root = scipy.linalg.sqrtm(first @ second).real
    return ((real.mean(0) - fake.mean(0)) ** 2).sum() + np.trace(first + second - 2 * root)


def kid(real, fake, subsets, subset_size, degree=3, gamma=None, coef=1.0):
    def kernel(x, y):
        return (x @ y.T * (gamma or 1 / x.shape[1]) + coef) ** degree

    generator, others, estimates = torch.Generator().manual_seed(0), ~np.eye(subset_size, dtype=bool), []
    for _ in range(subsets):
        x, y = (shuffled(each, generator)[:subset_size] for each in (real, fake))
        estimates.append(kernel(x, x)[others].mean() + kernel(y, y)[others].mean() - 2 * kernel(x, y).mean())
    return np.mean(estimates), np.std(estimates)


def inception_score(imgs, splits):
    probabilities = scipy.special.softmax(shuffled(imgs, torch.Generator().manual_seed(0)), 1)
    parts = (part.numpy() for part in torch.from_numpy(probabilities).chunk(splits))
    scores = [np.exp(scipy.stats.entropy(part, part.mean(0), axis=1).mean()) for part in parts]
    return np.mean(scores), np.std(scores, ddof=1)


def shuffled(rows, generator):
    return np.asarray(rows, float)[torch.randperm(len(rows), generator=generator).numpy()]


SUBSETS = {"subsets": 2, "subset_size": 3}
ROWS = [  # TorchMetrics' classes take no features; tests/image compares with them
    Row(
        em.FrechetInceptionDistance, {"feature": None}, two_sets, lambda imgs, real: fid(imgs[real], imgs[~real]), False
    ),
    Row(
        em.KernelInceptionDistance,
        {"feature": None, **SUBSETS},
        two_sets,
        lambda imgs, real: kid(imgs[real], imgs[~real], **SUBSETS),
        False,
    ),
    Row(em.InceptionScore, {"feature": None, "splits": 2}, logits, lambda imgs: inception_score(imgs, 2), False),
]
