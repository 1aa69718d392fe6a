"""Embeddings on which fast searches go wrong."""

import numpy as np
import torch


def _spiked(rng, n, d):
    x = rng.normal(size=(n, d))
    x[rng.integers(n, size=2)] *= 1e12
    return x


KINDS = {
    "ordinary": lambda rng, n, d: rng.normal(size=(n, d)),
    "offset": lambda rng, n, d: 4e4 + rng.normal(size=(n, d)),
    "clumped": lambda rng, n, d: 1e4 * rng.normal(size=(5, d))[rng.integers(5, size=n)] + rng.normal(size=(n, d)),
    "duplicated": lambda rng, n, d: rng.normal(size=(n // 20 + 1, d))[rng.integers(n // 20 + 1, size=n)],
    "twice": lambda rng, n, d: rng.normal(size=(n, d))[rng.integers(n // 2 + 1, size=n)],
    "binary": lambda rng, n, d: rng.integers(2, size=(n, d)),
    "signs": lambda rng, n, d: rng.choice([-1, 1], size=(n, d)),
    "collapsed": lambda rng, n, d: np.tile(rng.normal(size=d), (n, 1)),
    "nearly collapsed": lambda rng, n, d: rng.normal(size=d) + 1e-5 * rng.normal(size=(n, d)),
    "some zero": lambda rng, n, d: rng.normal(size=(n, d)) * (rng.random((n, 1)) < 0.7),
    "all zero": lambda rng, n, d: np.zeros((n, d)),
    "tiny": lambda rng, n, d: 1e-30 * rng.normal(size=(n, d)),
    "huge": lambda rng, n, d: 1e30 * rng.normal(size=(n, d)),
    "spiked": _spiked,
}


def make(kind, n, d, seed=0):
    return torch.from_numpy(KINDS[kind](np.random.default_rng(seed), n, d).astype(np.float32))
