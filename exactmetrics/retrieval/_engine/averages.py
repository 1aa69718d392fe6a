"""Means and medians of the queries' values, with or without weights. None depends on the order of the queries."""

import math

import numpy as np
import torch

from ...kernels import floats


def mean(values: np.ndarray, weights: np.ndarray | None) -> float:
    """The exact mean, rounded once."""
    total, weight = (floats.total(values), len(values)) if weights is None else _weighted_sums(values, weights)
    return floats.rounded(total / weight)


def quick_mean(values: np.ndarray, weights: np.ndarray | None) -> float:
    """The exact sum, rounded and then divided. For a few values without weights, it is ten times as fast as `mean`."""
    total, weight = (math.fsum(values.tolist()), len(values)) if weights is None else _weighted_sums(values, weights)
    return float(total) / float(weight)


def _weighted_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    pairs = (floats.X, floats.Y), (floats.ONE, floats.Y)
    return floats.exact(floats.products(torch.from_numpy(values), torch.from_numpy(weights), pairs).numpy())


def middle(values: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
    """The lower and the upper median, which differ if half of the weight lies on each side."""
    weights = np.ones(len(values)) if weights is None else weights
    order = np.lexsort((weights, values))
    reached = weights[order].cumsum()
    half, slack = reached[-1] / 2, reached[-1] * 1e-13  # or rescaling the weights could break an exact tie
    lower, upper = values[order[reached.searchsorted([half - slack, half + slack])]].tolist()
    return lower, upper


def median(values: np.ndarray, weights: np.ndarray | None) -> float:
    return sum(middle(values, weights)) / 2
