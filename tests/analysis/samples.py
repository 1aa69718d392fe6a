"""Data, and metrics that have been fed it."""

import numpy as np
import torch


def scored(n=400, seed=0, lead=1.0, decimals=9):
    """Binary scores and targets. The targets do not depend on the seed."""
    target = np.random.default_rng(99).integers(2, size=n)
    scores = 1 / (1 + np.exp(lead / 2 - lead * target - np.random.default_rng(seed).normal(size=n)))
    return torch.from_numpy(scores.round(decimals)), torch.from_numpy(target)


def classified(n=400, classes=5, seed=0):
    """Class probabilities and targets."""
    target = torch.from_numpy(np.random.default_rng(99).integers(classes, size=n))
    logits = torch.from_numpy(np.random.default_rng(seed).normal(size=(n, classes)))
    return (logits + 1.5 * torch.nn.functional.one_hot(target, classes)).softmax(1), target


def fed(metric, *args, **keywords):
    metric.update(*args, **keywords)
    return metric
