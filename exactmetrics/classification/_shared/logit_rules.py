"""Comparing scores with thresholds, whether the scores are probabilities or logits.

Which they are is known only after the whole dataset has been seen, so states of constant size count both ways.
Thresholds are converted to logits, rather than scores to probabilities: a sigmoid saturates, and torch's sigmoid
gives one value different bits at different positions in a tensor.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ...kernels.arrays import HALVES, Array
from ...kernels.dispatch import send, where_float64_works

Thresholds = int | tuple[float, ...]

# If any score that counts lies outside these bounds, all scores are taken for logits.
LOWEST, HIGHEST = -0.01, 1.01
# Logits are clamped to this, so that differences of infinite ones are defined.
HUGE = 1e300
_BELOW_ONE = 1 - 2**-53
_ADDENDS = 2**11 - 1  # the sum of this many integers up to 2**52 fits an int64


def outside(scores: Array) -> Array:
    """A mask of the scores that cannot be probabilities."""
    dtype = scores.dtype if isinstance(scores, Tensor) else torch.float32 if scores.itemsize == 4 else torch.float64
    return (scores < _at_least(LOWEST, dtype)) | (scores > _at_most(HIGHEST, dtype))


@functools.lru_cache(256)
def decision_cuts(threshold: float, dtype: torch.dtype) -> tuple[float, float]:
    """What a score of this dtype must exceed to be a positive: as a probability, and as a logit."""
    rounded = torch.tensor(threshold, dtype=dtype, device="cpu").item()
    return rounded, _at_most(_logit(threshold), dtype)


def last_before_changes(threshold: float) -> np.ndarray:
    """In ascending order, the float32 scores after which `outside` or a decision changes, and then infinity."""
    last_below = np.nextafter(np.float32(_at_least(LOWEST, torch.float32)), np.float32(-np.inf))
    edges = [last_below, _at_most(HIGHEST, torch.float32), *decision_cuts(threshold, torch.float32), np.inf]
    return np.unique(np.array(edges, np.float32))


def grid(thresholds: Thresholds) -> np.ndarray:
    """The thresholds, in the order given. An integer n stands for n evenly spaced ones from 0 to 1."""
    return np.arange(thresholds) / (thresholds - 1) if isinstance(thresholds, int) else np.array(thresholds)


def levels(scores: Tensor, thresholds: Thresholds, logits: bool) -> Tensor:
    """How many of the thresholds each score reaches."""
    scores = scores.float() if scores.dtype in HALVES else scores
    cuts = grid_cuts(thresholds, logits, scores.dtype, scores.device)
    return torch.searchsorted(cuts, scores.contiguous(), right=True, out_int32=True)


@functools.lru_cache(64)
def grid_cuts(thresholds: Thresholds, logits: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The ascending values that a score of this dtype must reach, one for each threshold."""
    probabilities = np.sort(grid(thresholds))
    if logits:
        exact = torch.from_numpy(np.fromiter(map(_logit, probabilities.tolist()), np.float64))
        cuts = exact.to(dtype)
        cuts = torch.where(cuts.double() >= exact, cuts, cuts.nextafter(cuts.new_tensor(math.inf)))
    else:
        given = torch.from_numpy(probabilities)
        if isinstance(thresholds, int) and dtype == torch.float32:  # TorchMetrics' grid, to the last bit
            given = torch.linspace(0, 1, thresholds, dtype=dtype, device="cpu")
        cuts = given.to(dtype).masked_fill(given == 0, _at_least(LOWEST, dtype))  # every probability reaches 0
        cuts = torch.from_numpy(np.sort(cuts.numpy()))
    return send(cuts, device)


def _logit(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return math.inf if probability > 0 else -math.inf


@functools.lru_cache(256)
def _at_most(value: float, dtype: torch.dtype) -> float:
    """The largest number of a dtype that does not exceed `value`: `x > value` exactly when x exceeds that."""
    nearest = torch.tensor(value, dtype=dtype, device="cpu")
    return (nearest if nearest.item() <= value else nearest.nextafter(nearest.new_tensor(-math.inf))).item()


def _at_least(value: float, dtype: torch.dtype) -> float:
    return -_at_most(-value, dtype)


def widened(values: Tensor) -> Tensor:
    """A float64 copy; on the host if the device lacks float64."""
    return where_float64_works(values).to(torch.float64, copy=True, memory_format=torch.contiguous_format)


def sigmoid(logits: Tensor) -> Tensor:
    """The sigmoid in float64. A value's bits do not depend on its position in the tensor."""
    return widened(logits).neg_().exp_().add_(1).reciprocal_()


def softmax(logits: Tensor) -> Tensor:
    """The softmax along the second axis, in float64 and always below 1. Other samples do not affect its bits."""
    powers = _powers(logits)
    return powers.div_(class_sums(powers.clone())).clamp_(max=_BELOW_ONE)


def top_probability(logits: Tensor) -> Tensor:
    """The largest entry of `softmax`."""
    return class_sums(_powers(logits)).squeeze(1).reciprocal_().clamp_(max=_BELOW_ONE)


def _powers(logits: Tensor) -> Tensor:
    wide = widened(logits).clamp_(-HUGE, HUGE)
    return wide.sub_(wide.amax(1, keepdim=True)).exp_()


def class_sums(powers: Tensor) -> Tensor:
    """Sums float64 numbers from 0 to 1 along the second axis, with the same bits in any order. Overwrites them.

    Adding 1 rounds each to a multiple of 2**-52, which its low bits then hold as an integer.
    """
    fixed = powers.add_(1).view(torch.int64).sub_(1023 << 52)
    if fixed.shape[1] <= _ADDENDS:
        return fixed.sum(1, keepdim=True).double().mul_(2**-52)
    parts = torch.stack([part.sum(1, keepdim=True) for part in fixed.split(_ADDENDS, 1)])
    return (parts >> 26).sum(0).double() * 2**-26 + (parts & 2**26 - 1).sum(0).double() * 2**-52
