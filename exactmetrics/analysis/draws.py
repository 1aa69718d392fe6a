"""How often the bootstrap draws each unit: a Poisson count of mean 1, from a hash of the seed, unit and replicate.

No generator is shared, so every rank draws for its own units, and two models with the same units get the same draws.
All arithmetic is in integers. A published interval depends on these counts, so they must never change.

A fixed table holds 2**16 counts, shuffled, in the Poisson distribution's proportions. For each block of 64 replicates,
a unit's hash picks a place in it, and the 64 counts from there on are the unit's. Within a replicate, the units' counts
are therefore independent, and a draw costs a fraction of a hash.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..core.identity.hashing import mix

BLOCK = 64
_FREQUENCIES = (24109, 24110, 12055, 4018, 1004, 201, 33, 5, 1)  # of the counts 0 to 8: 2**16 / (e k!), with mean 1
LARGEST_COUNT = len(_FREQUENCIES) - 1


def counts(keys: np.ndarray, seed: int, replicates: range) -> np.ndarray:
    """The counts of the units with these int64 keys, of shape (units, replicates). The replicates lie in one block."""
    block, first = divmod(replicates.start, BLOCK)
    salt = mix(mix(np.array([seed], np.uint64)) ^ np.uint64(block))
    places = (mix(keys.view(np.uint64) ^ salt) >> np.uint64(48)).view(np.int64)
    windows = sliding_window_view(_table()[first:], len(replicates)).view(f"V{len(replicates)}")  # one copy for each
    return windows[:, 0][places].view(np.uint8).reshape(len(keys), len(replicates))


@functools.cache
def _table() -> np.ndarray:
    ascending = np.repeat(np.arange(len(_FREQUENCIES)), _FREQUENCIES)
    shuffled = ascending[np.argsort(mix(np.arange(len(ascending))))]
    return np.concatenate([shuffled, shuffled[:BLOCK]]).astype(np.uint8)
