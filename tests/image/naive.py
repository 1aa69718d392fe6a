"""SSIM and its multi-scale form as the papers define them, window by window, for one image (C, ...) in NumPy."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def gaussian(sigma=1.5, size=11):
    return np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)


def factors(x, y, taps, data_range):
    """The luminance and the contrast-structure of every window that fits."""
    window = functools.reduce(np.multiply.outer, [taps / taps.sum()] * (x.ndim - 1))
    x, y = (sliding_window_view(each.astype(float), window.shape, tuple(range(1, x.ndim))) for each in (x, y))

    def mean(values):
        return (values * window).sum(tuple(range(-window.ndim, 0)), keepdims=True)

    mean_x, mean_y, c1, c2 = mean(x), mean(y), (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    x, y = x - mean_x, y - mean_y
    luminance = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    return luminance, (2 * mean(x * y) + c2) / (mean(x * x) + mean(y * y) + c2)


def ssim(x, y, taps, data_range, border="valid"):
    if border == "reflect":
        x, y = (np.pad(each, [(0, 0)] + [(len(taps) // 2,) * 2] * (each.ndim - 1), "reflect") for each in (x, y))
    return np.multiply(*factors(x, y, taps, data_range)).mean()


def halved(x):
    """As the authors' script: a 2 x 2 mean with a mirrored edge, at every other pixel."""
    x = np.pad(x.astype(float), [(0, 0), (0, 1), (0, 1)], "symmetric")
    return sliding_window_view(x, (2, 2), (1, 2)).mean((3, 4))[:, ::2, ::2]


def multiscale(x, y, taps, data_range, betas, border="valid"):
    score = 1.0
    for beta in betas[:-1]:
        score *= factors(x, y, taps, data_range)[1].mean() ** beta
        x, y = halved(x), halved(y)
    return score * ssim(x, y, taps, data_range, border) ** betas[-1]
