"""Random data, split in random ways, gives every metric the bits of one process.

EXACTMETRICS_EXAMPLES sets the number of examples for the whole table, and EXACTMETRICS_SEED draws others.
"""

import os
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from tests.catalogue.table import TABLE
from tests.helpers import alone, bits, take

EXAMPLES = int(os.environ.get("EXACTMETRICS_EXAMPLES", 4 * len(TABLE)))
SEED = int(os.environ.get("EXACTMETRICS_SEED", 0))


def sampler(shards, n, ranks, rank, rng):
    """This rank's rows. Every rank's `rng` starts alike."""
    if shards in ("padded", "shuffled"):
        return DistributedSampler(range(n), ranks, rank, shards == "shuffled", seed=int(rng.integers(1000)))
    if shards == "replicated":  # pairs of ranks hold one shard
        return DistributedSampler(range(n), (ranks + 1) // 2, rank // 2)
    rows = np.split(rng.permutation(n), np.sort(rng.integers(0, n + 1, ranks - 1)))[rank]
    if shards == "overlapping":
        rows = np.append(rows, rng.integers(0, n, (ranks, 3))[rank])
    return rows.tolist()


def outcome(compute):
    """Some data has no value, such as queries without positives; every split must then refuse it too."""
    try:
        return bits(compute())
    except em.InputError:
        return em.InputError


@st.composite
def splits(draw):
    way = draw(st.sampled_from(["tracked", "indexed", "named"]))
    shards = ["shuffled", "padded", "uneven", "replicated" if way == "tracked" else "overlapping"]
    batch_sizes = draw(st.lists(st.integers(1, 24), min_size=1, max_size=6))  # one for each rank
    return way, draw(st.sampled_from(shards)), batch_sizes, draw(st.integers(1, 40))


@pytest.mark.parametrize("number", range(len(TABLE)), ids=map(str, TABLE))
def test_any_split_gives_the_bits_of_one_process(number):
    row = TABLE[number]

    @seed(SEED * 100_000 + number)
    @settings(
        max_examples=1 - (-EXAMPLES // len(TABLE)),  # one more, since the first is always the simplest
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(splits(), st.integers(0, 2**32))
    def check(split, data_seed):
        way, shards, batch_sizes, n = split
        inputs, ranks = row.inputs(n, data_seed), len(batch_sizes)

        def evaluate(rank):
            metric = row.make(**{"duplicates": "first"} if shards == "overlapping" else {})
            own = sampler(shards, n, ranks, rank, np.random.default_rng(data_seed))
            loader = DataLoader(range(n), batch_sizes[rank], sampler=own)
            for rows in em.track(loader, metric) if way == "tracked" else loader:
                ids = {"tracked": None, "indexed": rows * 2**55 - 7, "named": [f"{i:03}" for i in rows.tolist()]}
                metric.update(**{"index": ids[way], **take(inputs, rows)})
            return outcome(metric.compute)

        with warnings.catch_warnings(record=True) as of_one_process:
            warnings.simplefilter("always")
            expected = outcome(lambda: alone(row.make(), inputs))
        with warnings.catch_warnings(record=True) as of_the_split:
            warnings.simplefilter("always")
            assert em.testing.simulate(ranks, evaluate) == [expected] * ranks
        assert inexact(of_the_split) == inexact(of_one_process)

    check()


def inexact(caught):
    return {str(warning.message) for warning in caught if warning.category is em.InexactWarning}
