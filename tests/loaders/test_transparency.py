"""Tracking changes neither the batches, nor the random numbers that follow, nor the loader."""

import copy
import os
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

import exactmetrics as em
from exactmetrics.loaders.watch import Watch
from tests.loaders.support import Buckets, Seen, feed, generator, numbers, random_numbers, seed_all, seen

N = 12


class Augmented:
    def __init__(self):
        self.transforms = [{"own": np.random.default_rng(0)}, random.Random(0), np.random.RandomState(0)]

    def __len__(self):
        return N

    def __getitem__(self, index):
        own = self.transforms[0]["own"].random() + self.transforms[1].random() + self.transforms[2].rand()
        return index, own + sum(random_numbers())


class Masking:
    """Makes its generator on first use."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or generator()
        index, value = default_collate(samples)
        return index, value * torch.rand(len(value), generator=self.generator) + random.random()


class Eager:
    """Draws when its iterator is made, and differently each time."""

    calls = 0

    def __len__(self):
        return N

    def __iter__(self):
        self.calls += 1
        return iter(torch.randperm(N).roll(self.calls).tolist())


class Lazy:
    """A batch sampler that draws between batches."""

    def __len__(self):
        return 4

    def __iter__(self):
        for start in range(0, N, 3):
            yield (torch.randperm(3) + start).tolist()


class OwnShuffle(DistributedSampler):
    def __init__(self):
        super().__init__(range(N), 1, 0)
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.integers(N, size=N).tolist())


OPTIONS = {
    "plain": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "own generator": lambda: {"batch_size": 5, "shuffle": True, "generator": generator()},
    "weighted": lambda: {"batch_size": 4, "sampler": WeightedRandomSampler([1.0] * N, 20)},
    "subset": lambda: {"batch_size": 2, "sampler": SubsetRandomSampler(range(1, 9))},
    "stateful": lambda: {"batch_size": 4, "sampler": Eager()},
    "unbatched": lambda: {"batch_size": None, "sampler": Eager()},
    "reordering": lambda: {"batch_sampler": Buckets(WeightedRandomSampler([1.0] * N, 20), 4)},
    "subclass": lambda: {"batch_size": 4, "sampler": OwnShuffle()},
    "collate": lambda: {"batch_size": 4, "shuffle": True, "collate_fn": Masking()},
}


def three_epochs(options, tracked):
    """All that a loop sees. The second epoch ends early."""
    seed_all(0)
    loader, history = DataLoader(Augmented(), **options), []
    attributes = dict(vars(loader))
    for epoch in range(3):
        metric, ids = Seen(), []
        for index, value in em.track(loader, metric) if tracked else loader:
            assert all(vars(loader)[name] is attributes[name] for name in ("sampler", "batch_sampler", "collate_fn"))
            index = torch.as_tensor(index).reshape(-1)
            metric.update(index, index)
            ids += index.tolist()
            history.append((index.tolist(), torch.as_tensor(value).tolist(), random_numbers()))
            if epoch == 1:
                break
        assert seen(metric) == (sorted(ids) if tracked else ids)
    assert vars(loader).keys() == attributes.keys()
    return history, random_numbers()


@pytest.mark.parametrize("name", OPTIONS)
def test_batches_and_random_numbers_are_those_of_an_untracked_loop(name):
    assert three_epochs(OPTIONS[name](), True) == three_epochs(OPTIONS[name](), False)


@pytest.mark.parametrize(
    ("name", "persistent"), [("own generator", False), ("reordering", False), ("stateful", True), ("shuffled", True)]
)
def test_so_they_are_with_workers(name, persistent):
    workers = {"num_workers": 1, "persistent_workers": persistent}
    assert three_epochs(OPTIONS[name]() | workers, True) == three_epochs(OPTIONS[name]() | workers, False)


def test_a_sampler_that_draws_between_batches_is_read_ahead_only_for_an_update_that_relies_on_it():
    def history(tracked, indexed, between):
        seed_all(0)
        loader, metric, batches = DataLoader(range(N), batch_sampler=Lazy()), Seen(), []
        for rows in em.track(loader, metric) if tracked else loader:
            metric.update(rows, rows, index=rows if indexed or not tracked else None)
            batches.append((rows.tolist(), between()))
        assert seen(metric) == list(range(N))
        return batches, random_numbers()

    assert history(True, True, random_numbers) == history(False, True, random_numbers)
    assert history(True, False, random.random) == history(False, False, random.random)


def test_persistent_workers_that_were_started_untracked():
    loader = numbers(N, shuffle=True, num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 3
    assert seen(feed(loader)) == list(range(N))
    assert type(loader._iterator._index_sampler) is BatchSampler


class OpensLazily:
    """Like a dataset over HDF5 or LMDB, whose handle must not be shared by processes."""

    opened_by = None

    def __len__(self):
        return N

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return index


def test_a_dataset_that_is_read_in_workers_is_not_read_here():
    dataset = OpensLazily()
    assert seen(feed(DataLoader(dataset, 4, num_workers=1, collate_fn=torch.tensor))) == list(range(N))
    assert dataset.opened_by is None


def test_a_watched_loader_can_still_be_inspected_changed_and_copied():
    loader = numbers(N)
    original, watch = loader.batch_sampler, Watch(loader)
    loader.batch_sampler.batch_size = 6
    assert isinstance(loader.batch_sampler, BatchSampler)
    assert len(loader) == 2
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert type(twin.batch_sampler) is BatchSampler
    watch.close()
    assert loader.batch_sampler is original
    assert original.batch_size == 6
