"""Tracking takes no memory in proportion to a sampler whose rule is known, and refuses at once what it cannot list."""

import itertools
import tracemalloc

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler, Subset

import exactmetrics as em
from tests.loaders.support import Buckets, Seen, evaluate, generator, numbers

MEGABYTE = 2**20
HUGE, LARGE = range(10**9), range(300_001)


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


LOADERS = {
    "sequential": lambda: DataLoader(HUGE, 32),
    "unbatched": lambda: DataLoader(HUGE, None),
    "range": lambda: DataLoader(HUGE, 32, sampler=HUGE),
    "subset": lambda: DataLoader(Subset(HUGE, HUGE[5:]), 32),
    "accelerate": lambda: DataLoader(
        HUGE, batch_sampler=BatchSamplerShard(BatchSampler(SequentialSampler(HUGE), 32, False), 3, 1)
    ),
    # These list the dataset themselves.
    "shuffled": lambda: DataLoader(LARGE, 32, shuffle=True),
    "distributed": lambda: DataLoader(LARGE, 32, sampler=DistributedSampler(LARGE, 2, 1)),
    "wrapper": lambda: DataLoader(
        LARGE, 32, sampler=DistributedSamplerWrapper(SequentialSampler(LARGE), num_replicas=2, rank=1)
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_first_batch_costs_what_it_does_untracked(name):
    def first_batch(tracked):
        metric = em.SumMetric()
        for rows in em.track(LOADERS[name](), metric, trim=True) if tracked else LOADERS[name]():
            metric.update(torch.as_tensor(rows).reshape(-1))
            break
        metric.compute()

    assert peak_bytes(lambda: first_batch(True)) < peak_bytes(lambda: first_batch(False)) + 2 * MEGABYTE


@pytest.mark.parametrize("options", [{}, {"trim": True}, {"presharded": True}])
@pytest.mark.parametrize("updates", [True, False])
def test_past_batches_are_not_kept(updates, options):
    def loop():
        metric = em.SumMetric()
        for rows in itertools.islice(em.track(DataLoader(HUGE, 1000), metric, **options), 200):
            if updates:
                metric.update(rows)

    assert peak_bytes(loop) < 2 * MEGABYTE  # the indices of 200 batches take 8 MB as lists


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("batches", [lambda shard: BatchSampler(shard, 700, False), lambda shard: Buckets(shard, 700)])
def test_a_long_pass_is_complete_even_if_most_batches_get_no_update(batches, trim):
    size = 50_002

    def run(rank):
        metric, given = em.SumMetric(), 0
        loader = DataLoader(range(size), batch_sampler=batches(DistributedSampler(range(size), 3, rank)))
        for step, rows in enumerate(em.track(loader, metric, trim=trim)):
            if step == 20:
                metric.update(rows)
                given += rows.sum().item()
        return metric.compute().item(), given, metric.coverage().expected

    totals, given, expected = zip(*em.testing.simulate(3, run), strict=True)
    assert (totals, expected) == ((sum(given),) * 3, (size,) * 3)


def test_a_pass_of_many_blocks_places_every_row():
    size = 30_001

    def loader(rank):
        batches = BatchSampler(RandomSampler(range(size), generator=generator()), 333, False)
        return DataLoader(range(size), batch_sampler=BatchSamplerShard(batches, 2, rank))

    assert evaluate(2, loader)[0] == list(range(size))


def test_a_sampler_that_is_too_long_to_list_is_refused_before_it_is_read():
    class Backwards:
        drawn = 0

        def __len__(self):
            return len(HUGE)

        def __iter__(self):
            for self.drawn in itertools.count(1):
                yield HUGE[-self.drawn]

    sampler, metric = Backwards(), Seen()
    for rows in em.track(numbers(len(HUGE), sampler=sampler), metric):
        with pytest.raises(em.InputError, match=r"1,000,000,000 indices.*limit is 100,000,000.*index="):
            metric.update(rows, rows)
        metric.update(rows, rows, index=rows)
        break
    assert sampler.drawn == 4
