"""With `trim=True` a batch is all real or all padding, so a loop may do what it likes with the rows."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler

import exactmetrics as em
from exactmetrics.loaders.watch import Watch
from tests.loaders.support import Buckets, Seen, generator, seen

N = 23
VALUES = torch.randn(N, 3, generator=generator(), dtype=torch.float64) * 10.0 ** torch.arange(N)[:, None]


class SortedShard(DistributedSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__()))


class Unpadded(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


class Arrays(Buckets):
    def __iter__(self):
        return map(np.array, super().__iter__())


def shard(size, ranks, rank, kind=DistributedSampler):
    return kind(range(size), ranks, rank)


def wrapped(inner, ranks, rank):
    return {"batch_size": 4, "sampler": DistributedSamplerWrapper(inner, num_replicas=ranks, rank=rank)}


def dealt(size, ranks, rank, split=False, even=True):
    batches = BatchSampler(RandomSampler(range(size), generator=generator()), 2 * ranks if split else 4, False)
    return {"batch_sampler": BatchSamplerShard(batches, ranks, rank, split, even)}


LOADERS = {
    "distributed": lambda *job: {"batch_size": 4, "sampler": shard(*job)},
    "subclass": lambda *job: {"batch_size": 4, "sampler": shard(*job, SortedShard)},
    "subclass without padding": lambda *job: {"batch_size": 4, "sampler": shard(*job, Unpadded)},
    "unrepeated": lambda *job: {"batch_size": 4, "sampler": shard(*job, UnrepeatedDistributedSampler)},
    "wrapper": lambda size, *job: wrapped(RandomSampler(range(size), generator=generator()), *job),
    "wrapper of a listed sampler": lambda size, *job: wrapped(SubsetRandomSampler(range(size), generator()), *job),
    "accelerate": dealt,
    "accelerate, split": lambda *job: dealt(*job, split=True),
    "accelerate, uneven": lambda *job: dealt(*job, even=False),
    "accelerate, split and uneven": lambda *job: dealt(*job, split=True, even=False),
    "accelerate over buckets": lambda size, ranks, rank: {
        "batch_sampler": BatchSamplerShard(list(Buckets(range(size), 4)), ranks, rank)
    },
    "buckets": lambda *job: {"batch_sampler": Buckets(shard(*job), 4)},
    "arrays": lambda *job: {"batch_sampler": Arrays(shard(*job), 4)},
    "read by the dataset": lambda *job: {"batch_size": None, "sampler": BatchSampler(shard(*job), 4, False)},
    "unbatched": lambda *job: {"batch_size": None, "sampler": shard(*job)},
}

# What a loop passes to its updates, given a batch's values.
LOOPS = {
    "filter": lambda values: [values[values[:, 0] > 0]],
    "flatten": lambda values: [values.flatten()],
    "sort": lambda values: [values[values[:, 0].argsort()]],
    "split": lambda values: values.split(2),
    "row by row": lambda values: list(values),
}


class Total(em.ExactMetric):
    def contribute(self, preds, target):
        return {"total": em.Sum(preds.sum(1) if preds.ndim > 1 else preds)}

    def finish(self, data):
        return data["total"]


def totals(loader, forward=lambda: None):
    """The total under each loop, and those of the rows routed by their sign."""
    metrics = torch.nn.ModuleDict({name: Total() for name in [*LOOPS, "positive", "negative"]})
    for rows in em.track(loader, metrics, trim=True):
        forward()
        values = VALUES[torch.as_tensor(rows).reshape(-1)]
        for name, loop in LOOPS.items():
            for part in loop(values):
                metrics[name].update(part, part)
        for value in values[:, 0]:
            metrics["positive" if value > 0 else "negative"].update(value[None], value[None])
    return {name: metric.compute().item() for name, metric in metrics.items()}


def expected_totals():
    column = VALUES[:, 0]
    parts = {name: [p.sum(1) if p.ndim > 1 else p for p in loop(VALUES)] for name, loop in LOOPS.items()}
    parts |= {"positive": [column[column > 0]], "negative": [column[column <= 0]]}
    return {name: math.fsum(torch.cat(each).tolist()) for name, each in parts.items()}


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("name", LOADERS)
def test_any_use_of_the_rows_gives_the_bits_of_one_process(name, ranks):
    def run(rank):
        return totals(DataLoader(torch.arange(N), **LOADERS[name](N, ranks, rank)))

    assert em.testing.simulate(ranks, run) == [expected_totals()] * ranks


@pytest.mark.parametrize("name", LOADERS)
def test_only_padding_is_taken_out_and_no_step(name):
    for size, ranks in [(3, 3), (5, 2), (9, 2), (16, 2), (17, 4), (23, 3), (24, 3)]:
        counted, given, padded = [], 0, set()
        for rank in range(ranks):
            plain, loader = (DataLoader(torch.arange(size), **LOADERS[name](size, ranks, rank)) for _ in range(2))
            watch = Watch(loader, trim=True)
            batches = [batch.reshape(-1).tolist() for batch in loader]
            cursor = watch.cursor()
            watch.close()
            for whole, batch in zip(plain, batches, strict=True):
                cursor.advance(batch)
                placement, whole = cursor.placement(), whole.reshape(-1).tolist()
                assert placement.indices.tolist() == batch
                assert placement.real is None or (len(placement.real) == 0 and batch == whole)
                counted += placement.ids.tolist()
                given += len(whole)
                padded.add(cursor.plan.padded)
        assert sorted(counted) == list(range(size))
        assert padded == {given > size}


def test_rows_keep_their_ids():
    def run(rank):
        metric = Seen()
        for rows in em.track(DataLoader(range(N), 4, sampler=shard(N, 3, rank)), metric, trim=True):
            metric.update(rows, rows)
        return seen(metric)

    assert em.testing.simulate(3, run) == [list(range(N))] * 3


def test_without_it_the_first_update_that_does_not_line_up_names_it():
    metric = Total()
    with pytest.raises(em.InputError, match="trim=True"):
        for rows in em.track(DataLoader(range(N), 4, sampler=shard(N, 2, 0)), metric):
            metric.update(rows[:3], rows[:3])


def test_ready_made_batches_need_no_trimming():
    def run(rank):
        metric, batches = Total(), list(torch.arange(10.0).split(2))
        for rows in em.track(DataLoader(batches, batch_size=None, sampler=shard(5, 2, rank)), metric):
            metric.update(rows, rows)
        return metric.compute().item()

    assert em.testing.simulate(2, run) == [45, 45]


@pytest.mark.parametrize("persistent", [False, True])
def test_on_real_processes_with_workers_and_a_collective_in_the_forward_pass(pool, persistent):
    def run(rank):
        results = []
        for name in ("distributed", "accelerate"):
            loader = DataLoader(range(N), num_workers=1, persistent_workers=persistent, **LOADERS[name](N, 2, rank))
            for _ in range(2):
                results.append(totals(loader, lambda: dist.all_reduce(torch.ones(1))))
            assert sum(map(len, loader)) == 12  # the loader pads again
        return results

    assert pool.run(2, run) == [[expected_totals()] * 4] * 2


def test_a_loop_within_another_watch_of_the_same_loader_has_its_own_options():
    loader = DataLoader(range(N), 4, sampler=shard(N, 2, 1))
    original, outer = loader.batch_sampler, Watch(loader)
    assert sum(map(len, em.track(loader, Total(), trim=True))) == 11
    assert sum(map(len, loader)) == 12
    outer.close()
    assert loader.batch_sampler is original


def test_a_loop_that_was_left_open_does_not_trim_the_next():
    loader = DataLoader(range(N), 4, sampler=shard(N, 2, 1), num_workers=1, persistent_workers=True)
    left_open = iter(em.track(loader, Total(), trim=True))
    next(left_open)
    assert sum(map(len, loader)) == 12
