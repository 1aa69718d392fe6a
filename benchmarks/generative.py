"""FID, KID and the Inception score from features and from a small network, and FID's memory on several ranks."""

import resource
import time
from functools import partial

import numpy as np
import scipy.linalg
import torch
import torchmetrics.image.fid
import torchmetrics.image.inception
import torchmetrics.image.kid
from torch import nn

import exactmetrics as em
from benchmarks.measure import Case
from exactmetrics.distributed.launch import launch

IMAGES, FEATURES, BATCH = 50_000, 2048, 500
MODULES = {"FrechetInceptionDistance": "fid", "KernelInceptionDistance": "kid", "InceptionScore": "inception"}


def batch(number, real, width=FEATURES):
    """Features whose variances fall off over four orders of magnitude."""
    noise = torch.randn(BATCH, width, generator=torch.Generator().manual_seed(2 * number + real))
    return noise.add_(0 if real else 0.1).relu_().mul_(torch.logspace(0, -2, width))


def features(width, scale):
    count = max(2, round(IMAGES * scale / BATCH))
    return [[batch(number, real, width) for number in range(count)] for real in (True, False)]


def images(scale):
    pixels = torch.rand(2, max(1, round(20 * scale)), 50, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return list(pixels[0]), list(pixels[1].square())


def given_features():
    """What TorchMetrics needs to take features."""
    network = nn.Identity()
    network.num_features = FEATURES
    return network


def small_network():
    torch.manual_seed(0)
    layers = [each for size in (3, 32, 64) for each in (nn.Conv2d(size, max(32, 2 * size), 3, 2), nn.ReLU())]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).requires_grad_(False)
    network.num_features = 128
    return network


def evaluate(package, name, network, real, generated):
    metric = getattr(getattr(package.image, MODULES[name]), name)(network())
    for pair in zip(real, generated, strict=True):
        if name == "InceptionScore":
            metric.update(pair[1])
        else:
            metric.update(pair[0], real=True)
            metric.update(pair[1], real=False)
    torch.manual_seed(0)  # TorchMetrics then draws the same subsets
    return np.array(metric.compute())


def numpy_and_scipy(real, generated):
    """The usual script, with eigenvalues in place of its slower matrix square root."""
    sets = [torch.cat(each).numpy() for each in (real, generated)]
    offset = sets[0].mean(0, np.float64) - sets[1].mean(0, np.float64)
    first, second = (np.cov(each, rowvar=False) for each in sets)
    root = np.sqrt(scipy.linalg.eigvals(first @ second)).real.sum()
    return offset @ offset + first.trace() + second.trace() - 2 * root


def case(title, name, data, network=given_features, **peers):
    stock = partial(evaluate, torchmetrics, name, network)
    return Case(title, data, partial(evaluate, em, name, network), {"TorchMetrics": stock, **peers})


CASES = {
    "fid": case(
        "FID, 50,000 + 50,000 x 2,048", "FrechetInceptionDistance", partial(features, FEATURES), SciPy=numpy_and_scipy
    ),
    "fid_network": case(
        "FID, 2,000 images of 64 x 64, small network", "FrechetInceptionDistance", images, small_network
    ),
    "kid": case("KID, 50,000 + 50,000 x 2,048", "KernelInceptionDistance", partial(features, FEATURES)),
    "inception_score": case("Inception score, 50,000 x 1,008", "InceptionScore", partial(features, 1008)),
}


def sharded_fid(rank, ranks):
    metric = em.FrechetInceptionDistance(feature=None)
    for number in range(rank, IMAGES // BATCH, ranks):
        for real in True, False:
            metric.update(batch(number, real), real=real, index=torch.arange(BATCH) + number * BATCH)
    start, value = time.perf_counter(), metric.compute().item()
    return value, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def fid_ranks(repeats):
    """FID of 50,000 + 50,000 x 2,048 features, on one thread for each rank. The memory is that of a whole process."""
    yield "Ranks", "`compute`", "Largest peak memory", "Value"
    for ranks in 1, 2:
        values, seconds, peaks = zip(*launch(ranks, sharded_fid, ranks), strict=True)
        yield ranks, f"{max(seconds):.1f} s", f"{max(peaks) / 1e6:,.0f} MB", repr(values[0])


STUDIES = {fid_ranks.__name__: fid_ranks}
