"""Small metrics and data for tests of the core."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import exactmetrics as em

# Accuracy 0.8, average precision 7/12.
SCORES, LABELS = torch.tensor([0.9, 0.8, 0.3, 0.7, 0.2]), torch.tensor([0, 1, 0, 1, 0])


class Total(em.ExactMetric):
    """The sum of `scale * preds`."""

    def __init__(self, scale=1, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def contribute(self, preds, target):
        return {"total": em.Sum(preds.double() * self.scale)}

    def finish(self, data):
        return data["total"]


class Listing(em.ExactMetric):
    """The predictions that counted, in id order."""

    def contribute(self, preds, target):
        return {"preds": preds}

    def finish(self, data):
        return data.ordered("preds")["preds"]

    def depends_on_order(self):
        return True


def numbers(n):
    """Sample i has the prediction and the target i."""
    return TensorDataset(torch.arange(n), torch.arange(n))


def sharded(dataset, rank, ranks, batch_size=3, shuffle=False, **options):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, ranks, rank, shuffle), **options)


def tracked(metric, loader):
    for batch in em.track(loader, metric):
        metric.update(*batch)
    return metric


def given(metric, values, **keywords):
    """Updates with `values` as both predictions and targets. Returns the metric."""
    metric.update(values, values, **keywords)
    return metric


def outcome(call):
    """What `call` returns, or the class and text of what it raises."""
    try:
        return call()
    except Exception as error:
        return type(error), str(error)
