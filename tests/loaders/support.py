"""A metric that shows which rows counted, and loops that feed it."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

import exactmetrics as em


class Seen(em.ExactMetric):
    """The values that counted, in id order. Where a sample's value is its index, a misplaced row shows."""

    def contribute(self, preds, target):
        return {"values": preds, "total": em.Sum(preds)}

    def finish(self, data):
        values = data.ordered("values")["values"]
        assert values.sum() == data["total"]
        return values


def seen(metric):
    return metric.compute().reshape(-1).tolist()


def feed(loader, metric=None):
    """One tracked pass over a loader of numbers."""
    metric = Seen() if metric is None else metric
    for batch in em.track(loader, metric):
        rows = torch.as_tensor(batch).reshape(-1)
        metric.update(rows, rows)
    return metric


def evaluate(ranks, make_loader, **options):
    """The rows that counted and the coverage, which all simulated ranks must agree on."""

    def run(rank):
        metric = feed(make_loader(rank), Seen(**options))
        return seen(metric), metric.coverage()

    results = em.testing.simulate(ranks, run)
    assert results == results[:1] * ranks
    return results[0]


def numbers(size, batch_size=4, **options):
    return DataLoader(range(size), batch_size, **options)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_numbers():
    return random.random(), np.random.rand(), torch.rand(()).item()


class Buckets(Sampler):
    """A batch sampler that groups another sampler's indices, as one that sorts by length does."""

    def __init__(self, source, batch_size):
        self.source, self.batch_size = source, batch_size

    def __len__(self):
        return -(-len(self.source) // self.batch_size)

    def __iter__(self):
        order = sorted(self.source, key=lambda index: (index % 3, -index))
        return iter([order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)])
