"""Chooses a cheaper estimate than the full matrix product, where one pays. This affects only the time.

A *sketch* is a cheap and loose lower bound on every key: from a few principal axes, or from a product in bfloat16. If a
query's positives are near, or if the embeddings use few of their dimensions, that bound alone rules out almost the
whole gallery. A trial on a sample shows for which queries that is so, and which sketch is fastest.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..kernels.dispatch import is_host
from .estimates import SKEW, Estimator
from .sweep import tile_side
from .tiles import Tile
from .vectors import spans

_TRIAL_ROWS, _TRIAL_QUERIES = 1024, 512
_WORTH_A_TRIAL = 4e8  # nanoseconds of products
_SWEEP = 0.3  # nanoseconds per pair that any sweep takes, however few queries it has


def plan_sketch(
    full: Estimator, queries: np.ndarray, bounds: np.ndarray, enough: np.ndarray
) -> tuple[Estimator, np.ndarray]:
    """A sketch, and which queries to search with it. Each looks for up to `enough` rows within its bound."""
    space, none = full.space, np.zeros(len(queries), bool)
    dim, rows = space.dim, len(space.gallery)
    # Costs are nanoseconds per pair on a CPU. On a GPU, products are so cheap that a sketch never pays.
    halved = 0.5 if space.queries is space.gallery else 1.0
    product, rescoring = dim / 60, 1.2 * dim + 300
    work = len(queries) * rows * product * halved / space.part[1]
    if not is_host(space.device) or dim < 32 or work < _WORTH_A_TRIAL + 5 * dim**3 or space.memory < 2**17 * dim:
        return full, none
    trial = np.linspace(0, len(queries) - 1, min(len(queries), _TRIAL_QUERIES)).astype(np.int64)
    ahead = _passing(full, queries[trial], bounds[trial]) * rows
    unsettled = np.minimum(1, enough[trial] / np.maximum(ahead, 1) + tile_side(space) / rows)  # until it drops out
    unaided = product * min(unsettled.mean(), halved)
    if len(queries) * rows * unaided < _WORTH_A_TRIAL:
        return full, none
    best = 0.8 * unaided, full, 0.0, 0.0
    for sketch, cheaper in _sketches(full):
        passing, limit = _passing(sketch, queries[trial], bounds[trial]), (product - cheaper) / rescoring
        easy = passing < limit
        cost = cheaper * min(easy.mean(), halved) + rescoring * (passing * easy).mean()
        hard = rescoring * (passing * ~easy).mean()  # what the other queries would cost with this sketch
        cost += product * min((unsettled * ~easy).mean(), halved) + min(_SWEEP, hard)
        best = min(best, (cost, sketch, limit, hard), key=lambda option: option[0])
    _, sketch, limit, hard = best
    if sketch is full:
        return full, none
    if hard < _SWEEP:  # a few hard queries are not worth a sweep of their own
        return sketch, ~none
    passing = _passing(sketch, queries, bounds)
    return sketch, (passing < limit) | (rescoring * (passing * (passing >= limit)).mean() < _SWEEP)


def _sketches(full: Estimator) -> Iterator[tuple[Estimator, float]]:
    """The sketches to try, each with its cost in nanoseconds per pair."""
    dim, axes = full.space.dim, principal_axes(full)
    for count in (dim // 16, dim // 8, dim // 4, 3 * dim // 8, dim // 2):
        if 8 <= count <= axes.shape[1]:
            yield full.sketched(axes[:, :count].contiguous()), (count + 8) / 60
    if multiplies_bfloat16():
        yield full.coarse(), (dim + 20) / 170


def multiplies_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. False in an older torch, which cannot tell."""
    has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(has.get("avx512_bf16") and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def principal_axes(estimator: Estimator) -> Tensor:
    """Orthonormal columns along which a sample of the gallery varies, most first; none if they are inaccurate."""
    points = estimator.centred("gallery", estimator.space.gallery.sample(2048))[0]
    axes = torch.linalg.eigh(points.T @ points).eigenvectors.flip(1)
    identity = torch.eye(len(axes), dtype=axes.dtype, device=axes.device)
    return axes if torch.linalg.matrix_norm(axes.T @ axes - identity) < SKEW / 64 else axes[:, :0]


def _passing(estimator: Estimator, queries: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each query, the fraction of a sample of the gallery that the estimator cannot rule out."""
    right = estimator.operand("gallery", estimator.space.gallery.sample(_TRIAL_ROWS), estimator.dtype)
    fractions = np.empty(len(queries))
    for span in spans(len(queries), 1024):
        tile = Tile.of(estimator.operand("queries", queries[span], estimator.dtype), right)
        fractions[span] = torch.le(tile.values, tile.column(bounds[span]), out=tile.values).float().mean(1).numpy()
    return fractions
