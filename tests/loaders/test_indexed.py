import pickle

import pytest
import torch
from torch.utils.data import BatchSampler, ChainDataset, DataLoader, DistributedSampler, Subset, default_collate

import exactmetrics as em
from tests.loaders.support import Seen, seen


def test_items_come_with_their_index():
    dataset = pickle.loads(pickle.dumps(em.Indexed("abc")))
    assert (len(dataset), dataset[1], dataset[-1]) == (3, (1, "b"), (2, "c"))
    assert list(dataset) == [(0, "a"), (1, "b"), (2, "c")]


def test_the_id_is_that_of_the_dataset_that_was_wrapped():
    inside, outside = Subset(em.Indexed("abc"), [2, 0]), em.Indexed(Subset("abc", [2, 0]))
    assert next(iter(DataLoader(inside, 2, collate_fn=list))) == [(2, "c"), (0, "a")]
    assert next(iter(DataLoader(outside, 2, collate_fn=list))) == [(0, "c"), (1, "a")]


class ReadsBatches(list):
    def __getitems__(self, indices):
        return [f"{self[index]} of {len(indices)}" for index in indices]


class CollatesBatches(list):
    def __getitems__(self, indices):
        return {"first": indices, "second": indices}


@pytest.mark.parametrize(("kind", "items"), [(ReadsBatches, ["a of 2", "b of 2"]), (CollatesBatches, ["a", "b"])])
def test_datasets_that_read_whole_batches(kind, items):
    assert next(iter(DataLoader(em.Indexed(kind("ab")), 2, collate_fn=list))) == list(enumerate(items))


def test_keys_may_be_strings_or_whole_batches():
    metric = Seen()
    for index, value in DataLoader(em.Indexed({"b": 2, "a": 1}), 2, sampler=["b", "a"]):
        metric.update(value, value, index=index)
    assert seen(metric) == [1, 2]
    metric.reset()
    for index, value in DataLoader(em.Indexed(torch.arange(3)), None, sampler=BatchSampler([2, 0, 1], 2, False)):
        metric.update(value, value, index=index)
    assert seen(metric) == [0, 1, 2]


def test_it_serves_a_collate_that_sorts_and_drops():
    def collate(samples):
        return default_collate(sorted((sample for sample in samples if sample[1] != 4), reverse=True))

    def run(rank):
        metric, dataset = Seen(), em.Indexed(range(11))
        for index, value in DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 3, rank), collate_fn=collate):
            metric.update(value, value, index=index)
        return seen(metric)

    assert em.testing.simulate(3, run) == [[0, 1, 2, 3, 5, 6, 7, 8, 9, 10]] * 3


@pytest.mark.parametrize("dataset", [ChainDataset([]), iter([1])])
def test_iterables_are_refused(dataset):
    with pytest.raises(em.InputError, match=r"map-style.*index="):
        em.Indexed(dataset)
