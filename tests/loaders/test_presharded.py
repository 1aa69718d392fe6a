"""With `presharded=True` every row counts, whatever yields the batches."""

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

import exactmetrics as em
from exactmetrics.loaders.presharded import samples_in
from tests.loaders.support import Buckets

SAMPLES = [float(n) for n in range(23)]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Unsized:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


LOADERS = {
    "map-style": lambda own: DataLoader(own, 4),
    "shuffled": lambda own: DataLoader(own, 4, shuffle=True),
    "shard by hand": lambda own: DataLoader(SAMPLES, 4, sampler=Unsized([int(n) for n in own])),
    "keys": lambda own: DataLoader({str(n): n for n in own}, 4, sampler=[str(n) for n in own]),
    "iterable": lambda own: DataLoader(Stream(own), 4),
    "ready-made batches": lambda own: DataLoader(Stream(torch.tensor(own).split(4)), None),
    "list": lambda own: list(torch.tensor(own).split(4)),
    "generator": lambda own: iter(torch.tensor(own).split(4)),
}


def mean(loader, update=lambda metric, values: metric.update(values), presharded=True):
    metric = em.MeanMetric()
    for values in em.track(loader, metric, presharded=presharded):
        update(metric, values)
    return metric.compute().item()


def one_by_one(metric, values):
    for value in values.tolist():
        metric.update(value)


@pytest.mark.parametrize("name", LOADERS)
def test_every_row_counts(name):
    def run(rank):
        return [mean(LOADERS[name](SAMPLES[rank::3]), *update) for update in ([], [one_by_one])]

    assert em.testing.simulate(3, run) == [[11, 11]] * 3


@pytest.mark.parametrize("name", LOADERS)
def test_one_number_for_a_whole_batch_is_noticed(name):
    with pytest.warns(em.InexactWarning, match="per.sample"):
        mean(LOADERS[name](SAMPLES), lambda metric, values: metric.update(values.mean().item()))


def test_batches_in_any_order():
    assert mean(DataLoader(SAMPLES, 4, num_workers=2, in_order=False), one_by_one) == 11


def test_equal_targets_do_not_pass_for_replicas():
    def run(rank):
        samples = [(float(n // 12 == n % 2), n // 12) for n in range(24)][rank::2]
        metric = em.BinaryAccuracy()
        for preds, target in em.track(DataLoader(samples, 4), metric, presharded=True):
            metric.update((preds == 1) == (target == 1), target)
        return metric.compute().item()

    assert em.testing.simulate(2, run) == [0.5, 0.5]


def test_the_refusal_of_an_iterable_dataset_names_it():
    with pytest.raises(em.InputError, match=r"iterable.*presharded=True"):
        mean(LOADERS["iterable"](SAMPLES), presharded=False)


PADDING = {
    "distributed": lambda rank: DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, 2, rank)),
    "buckets": lambda rank: DataLoader(SAMPLES, batch_sampler=Buckets(DistributedSampler(SAMPLES, 2, rank), 4)),
    "accelerate": lambda rank: DataLoader(
        SAMPLES, batch_sampler=BatchSamplerShard(BatchSampler(range(23), 4, False), 2, rank)
    ),
}


@pytest.mark.parametrize("name", PADDING)
def test_a_sampler_that_pads_is_refused_on_every_rank(name):
    for rank in range(2):
        with pytest.raises(em.InputError, match="leave out presharded=True"):
            mean(PADDING[name](rank))
    assert em.testing.simulate(2, lambda rank: mean(PADDING[name](rank), presharded=False)) == [11, 11]


def test_so_it_is_inside_a_progress_bar():
    with pytest.raises(em.InputError, match="leave out presharded=True"):
        mean(tqdm(PADDING["distributed"](0), disable=True))
    assert mean(tqdm(LOADERS["map-style"](SAMPLES), disable=True)) == 11


def test_a_stream_that_accelerate_pads_is_refused():
    with pytest.raises(em.InputError, match="prepare"):
        mean(DataLoader(IterableDatasetShard(Stream(SAMPLES), 4, False, 2, 0), 4))


def test_a_sampler_that_shards_without_padding_is_welcome():
    def run(rank):
        return mean(DataLoader(SAMPLES[:22], 4, sampler=DistributedSampler(range(22), 2, rank)))

    assert em.testing.simulate(2, run) == [10.5, 10.5]


@pytest.mark.parametrize("batch_size", [None, 5, 8])
@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(5, 3),
        [torch.zeros(5, 9), torch.zeros(5)],
        {"inputs": {"ids": np.zeros((5, 9))}, "names": list("abcde"), "epoch": 2},
        ([torch.zeros(3, n) for n in range(5)], [{"boxes": torch.zeros(n, 4)} for n in range(5)]),
        [{"image": torch.zeros(3, 2)}] * 5,
        list("abcde"),
        (torch.zeros(31, 2), torch.zeros(5), torch.zeros(5)),
    ],
)
def test_the_size_of_a_batch_is_read_from_its_fields(batch, batch_size):
    assert samples_in(batch, batch_size) == 5
