"""Under every kind of sampler, the rows that count are those that one process would see."""

import itertools
import math

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from ignite.distributed.auto import DistributedProxySampler
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler, UnrepeatedDistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import exactmetrics as em
from tests.loaders.support import Buckets, Seen, evaluate, feed, generator, numbers, seen

N = 23
ALL = list(range(N))

SAMPLERS = {
    "sequential": lambda: SequentialSampler(ALL),
    "random": lambda: RandomSampler(ALL, generator=generator()),
    "with replacement": lambda: RandomSampler(ALL, True, 41, generator()),
    "several permutations": lambda: RandomSampler(ALL, False, 53, generator()),
    "weighted": lambda: WeightedRandomSampler([5.0] + [1.0] * (N - 1), 31, generator=generator()),
    "subset": lambda: SubsetRandomSampler([3, 5, 8, 13, 21, 1, 2], generator()),
    "list with repeats": lambda: [7, 7, 2, 19, 2, 0, 7],
    "range": lambda: range(22, 0, -2),
    "array": lambda: np.array([4, 9, 1, 4, 20], np.int32),
    "tensor": lambda: torch.tensor([4, 9, 1, 4, 20]),
}


def sharded(rank, ranks, size=N, **options):
    return DistributedSampler(range(size), ranks, rank, **options)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", SAMPLERS)
def test_an_unsharded_loader_counts_once_with_its_deliberate_repeats(name, ranks):
    expected = sorted(map(int, SAMPLERS[name]()))
    rows, coverage = evaluate(ranks, lambda rank: numbers(N, sampler=SAMPLERS[name]()))
    assert rows == expected
    assert coverage == (len(expected), len(expected) * (ranks - 1), len(expected), 0)


@pytest.mark.parametrize("wrapper", [DistributedSamplerWrapper, UnrepeatedDistributedSamplerWrapper])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_lightnings_wrappers_shard_the_positions_of_any_sampler(name, shuffle, wrapper):
    def loader(rank):
        return numbers(N, sampler=wrapper(SAMPLERS[name](), num_replicas=4, rank=rank, shuffle=shuffle))

    assert evaluate(4, loader)[0] == sorted(map(int, SAMPLERS[name]()))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(23, 1), (23, 2), (23, 5), (24, 4), (2, 7), (1, 3)])
@pytest.mark.parametrize("batch_size", [1, 4, 100, None])
def test_distributed_sampler_loses_exactly_its_padding(size, ranks, shuffle, batch_size):
    def loader(rank):
        return numbers(size, batch_size, sampler=sharded(rank, ranks, size, shuffle=shuffle))

    assert evaluate(ranks, loader) == (list(range(size)), (size, -size % ranks, size, 0))


def test_set_epoch_is_followed_even_when_called_within_the_loop():
    def run(rank):
        loader, results = numbers(N, sampler=sharded(rank, 3)), []
        tracked = em.track(loader, metric := Seen())
        for epoch in range(3):
            metric.reset()
            for rows in tracked:
                tracked.sampler.set_epoch(epoch + 1)
                metric.update(rows, rows)
            results.append(seen(metric))
        return results

    assert em.testing.simulate(3, run) == [[ALL] * 3] * 3


class Renamed(DistributedSampler):
    pass


class SortedShard(DistributedSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__()))


class OwnOrder(DistributedSampler):
    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(len(self.dataset))
        return iter(np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist())


class Contiguous(DistributedSampler):
    def __iter__(self):
        return iter(np.array_split(np.arange(len(self.dataset)), self.num_replicas)[self.rank].tolist())


class WithoutInit(DistributedSampler):
    def __init__(self, dataset, ranks, rank):
        self.rows = range(rank, len(dataset), ranks)

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize(
    "kind", [Renamed, SortedShard, OwnOrder, Contiguous, WithoutInit, UnrepeatedDistributedSampler]
)
def test_subclasses_of_distributed_sampler(kind, ranks):
    assert evaluate(ranks, lambda rank: numbers(N, sampler=kind(ALL, ranks, rank)))[0] == ALL


def test_ignites_proxy_shards_another_sampler():
    def loader(rank):
        return numbers(N, sampler=DistributedProxySampler(SubsetRandomSampler(ALL[3:]), 3, rank))

    assert evaluate(3, loader) == (ALL[3:], (20, 1, 20, 0))


def test_a_subclass_that_pads_in_an_unknown_way_is_an_error():
    class PaddedBlocks(DistributedSampler):
        def __iter__(self):
            start = self.rank * self.num_samples
            return iter(min(index, N - 1) for index in range(start, start + self.num_samples))

    with pytest.raises(em.CoverageError, match=r"overlap.*index="):
        evaluate(3, lambda rank: numbers(N, sampler=PaddedBlocks(ALL, 3, rank)))


class Refilling:
    """Has no length, and yields one list over and over."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        batch, indices = [], iter(self.sampler)
        while chunk := list(itertools.islice(indices, 3)):
            batch[:] = chunk
            yield batch


BATCHINGS = {
    "standard": lambda sampler: {"batch_sampler": BatchSampler(sampler, 3, False)},
    "reordering": lambda sampler: {"batch_sampler": Buckets(sampler, 3)},
    "refilling": lambda sampler: {"batch_sampler": Refilling(sampler)},
    "read by the dataset": lambda sampler: {"sampler": BatchSampler(sampler, 3, False), "batch_size": None},
}


@pytest.mark.parametrize(("size", "ranks"), [(23, 1), (23, 4), (2, 5)])
@pytest.mark.parametrize("name", BATCHINGS)
def test_batch_samplers_over_a_shard(name, size, ranks):
    def loader(rank):
        return DataLoader(torch.arange(size), **BATCHINGS[name](sharded(rank, ranks, size)))

    assert evaluate(ranks, loader) == (list(range(size)), (size, -size % ranks, size, 0))


def test_lists_of_batches_of_any_sizes():
    batches = [[[5], np.array([0, 3, 1]), range(6, 8)], [(4, 2)], []]
    assert evaluate(3, lambda rank: DataLoader(range(8), batch_sampler=batches[rank]))[0] == list(range(8))


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("split", [True, False])
def test_accelerates_dealing_for_every_small_size(even, split):
    for size, ranks in itertools.product(range(1, 20), (2, 3)):

        def loader(rank, size=size, ranks=ranks):
            batches = BatchSampler(RandomSampler(range(size), generator=generator()), 6 if split else 2, False)
            return DataLoader(range(size), batch_sampler=BatchSamplerShard(batches, ranks, rank, split, even))

        assert evaluate(ranks, loader)[0] == list(range(size))


def test_accelerates_dealing_of_batches_of_any_sizes():
    batches = [[0, 1, 2], [3], [4, 5], [6], [7, 8, 9, 10]]

    def loader(rank):
        return DataLoader(range(11), batch_sampler=BatchSamplerShard(batches, 3, rank))

    assert evaluate(3, loader) == (list(range(11)), (11, 3, 11, 0))


def test_replicas_of_each_shard_count_once():
    rows, coverage = evaluate(6, lambda rank: numbers(N, sampler=sharded(rank // 2, 3)))
    assert (rows, coverage) == (ALL, (N, 48 - N, N, 0))


def test_unsharded_ranks_may_shuffle_differently():
    assert evaluate(3, lambda rank: numbers(N, shuffle=True, generator=generator(rank)))[0] == ALL


@pytest.mark.parametrize("shards", [[ALL[:4], [], ALL[4:]], [ALL[0::3], ALL[1::3], ALL[2::3]]])
def test_shards_made_by_hand(shards):
    assert evaluate(3, lambda rank: numbers(N, sampler=shards[rank])) == (ALL, (N, 0, N, 0))


def test_shards_made_by_hand_that_leave_rows_out_cannot_be_checked():
    with pytest.warns(em.InexactWarning, match="cannot tell whether their shards overlap"):
        evaluate(2, lambda rank: numbers(N, sampler=[[0, 1, 2], [2, 3]][rank]))


OVERLAPPING = {
    "by hand": lambda rank: ALL[:13] if rank else ALL[12:],
    "by hand, with the right count": lambda rank: ALL[:12] if rank else ALL[11:-1],
    "seeded per rank": lambda rank: sharded(rank, 2, seed=rank),
    "drawn per rank": lambda rank: RandomSampler(ALL, num_samples=10, generator=generator(rank)),
    "weighted per rank": lambda rank: WeightedRandomSampler([1.0] * N, 10, generator=generator(rank)),
    "seeded per rank under Lightning's wrapper": lambda rank: DistributedSamplerWrapper(
        SubsetRandomSampler(ALL, generator(rank)), num_replicas=2, rank=rank
    ),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_overlapping_shards_are_an_error(name):
    with pytest.raises(em.CoverageError, match=r"overlap.*index="):
        evaluate(2, lambda rank: numbers(N, sampler=OVERLAPPING[name](rank)))


PER_RANK = {
    "of other lengths": lambda rank: range(5 + rank),
    "of one length": lambda rank: range(5 * rank, 5 * rank + 5),
    "subsets": lambda rank: Subset(ALL, range(rank, 10, 2)),
    "subsets of subsets": lambda rank: Subset(Subset(ALL, range(rank, 20, 2)), range(5)),
}


@pytest.mark.parametrize("name", PER_RANK)
def test_a_dataset_per_rank_is_an_error(name):
    with pytest.raises(em.CoverageError, match="index="):
        evaluate(2, lambda rank: DataLoader(PER_RANK[name](rank), 2))


def test_a_split_seeded_per_rank_is_an_error_even_when_sharded():
    def loader(rank):
        part, _ = torch.utils.data.random_split(ALL, [10, 13], generator(rank))
        return DataLoader(part, 3, sampler=DistributedSampler(part, 2, rank))

    with pytest.raises(em.CoverageError, match="random_split"):
        evaluate(2, loader)


def twice(rank):
    batches = BatchSampler(sharded(rank, 2, 24), 2, False)
    return DataLoader(range(24), batch_sampler=BatchSamplerShard(batches, 2, rank))


@pytest.mark.parametrize(
    ("ranks", "loader", "kept", "expected"),
    [
        (1, lambda rank: numbers(N, drop_last=True), 20, N),
        (2, lambda rank: numbers(N, 5, sampler=sharded(rank, 2), drop_last=True), 20, N),
        (3, lambda rank: numbers(N, sampler=sharded(rank, 3, drop_last=True)), 21, N),
        (2, lambda rank: numbers(N, sampler=sharded(rank, 4)), 12, N),
        (2, twice, 12, 24),
    ],
)
def test_a_finished_loop_that_lost_rows_warns(ranks, loader, kept, expected):
    with pytest.warns(em.InexactWarning, match=f"{kept} of the sampler's {expected} samples.*drop_last.*twice"):
        rows, coverage = evaluate(ranks, loader)
    assert len(set(rows)) == coverage.samples == kept


def test_drop_last_that_drops_only_padding_does_not_warn():
    assert evaluate(2, lambda rank: numbers(7, 2, sampler=sharded(rank, 2, 7), drop_last=True))[0] == list(range(7))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_on_real_processes(pool, persistent):
    def run(rank):
        results = []
        for sampler in (sharded(rank, 2), DistributedSamplerWrapper(SAMPLERS["weighted"](), num_replicas=2, rank=rank)):
            loader = numbers(N, 2, sampler=sampler, num_workers=2, persistent_workers=persistent)
            for epoch in range(2):
                sampler.set_epoch(epoch)
                results.append(seen(feed(loader)))
        return results

    weighted = SAMPLERS["weighted"]()
    assert pool.run(2, run) == [[ALL, ALL, sorted(weighted), sorted(weighted)]] * 2


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader({"a": 1, "b": 2}, 2, sampler=["a", "b"]), "keys such as 'a'"),
        (DataLoader(np.eye(2), 2, sampler=[(0, 1), (1, 1)]), r"keys such as \(0, 1\)"),
        (DataLoader(range(2), 2, sampler=itertools.cycle([0, 1])), "may never end"),
    ],
)
def test_samplers_that_name_no_rows_are_refused_only_when_an_update_relies_on_them(loader, cause):
    metric = Seen()
    for batch in em.track(loader, metric):
        with pytest.raises(em.InputError, match=f"{cause}.*index="):
            metric.update(batch, batch)
        metric.update(batch, batch, index=[1, 0])
        break
    assert seen(metric) == batch.flip(0).tolist()


def test_both_ways_give_the_same_bits():
    values = torch.randn(N, generator=generator(), dtype=torch.float64) * 10.0 ** torch.arange(N)
    dataset = TensorDataset(values)

    class Total(em.ExactMetric):
        def contribute(self, preds, target):
            return {"total": em.Sum(preds), "values": preds}

        def finish(self, data):
            return data["total"], data.ordered("values")["values"]

    def run(rank):
        tracked, indexed = Total(), Total()
        for index, (x,) in em.track(DataLoader(em.Indexed(dataset), 4, sampler=sharded(rank, 3)), tracked):
            tracked.update(x, x)
            indexed.update(x, x, index=index)
        return [[part.tolist() for part in metric.compute()] for metric in (tracked, indexed)]

    assert em.testing.simulate(3, run) == [[[math.fsum(values.tolist()), values.tolist()]] * 2] * 3
