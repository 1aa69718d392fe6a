"""The usual loop over batches, and a case that runs it with our class and with TorchMetrics'."""

from functools import cache, partial

import torch
import torchmetrics

import exactmetrics as em
from benchmarks import data
from benchmarks.measure import Case

_ids = cache(torch.arange)  # making them is no part of the work


def loop(make, batch_size, *columns, indexed=False):
    metric = make()
    if indexed:
        for *batch, index in data.batches(batch_size, *columns, _ids(len(columns[0]))):
            metric.update(*batch, index=index)
    else:
        for batch in data.batches(batch_size, *columns):
            metric.update(*batch)
    return float(metric.compute())


def scikit_learn(name, preds, target, **options):
    from sklearn import metrics

    return getattr(metrics, name)(target.numpy(), preds.numpy(), **options)


def versus(title, make_data, name, kwargs, batch_size, target, indexed=False, **more_peers):
    """A class that TorchMetrics has too."""
    ours, theirs = (partial(getattr(package, name), **kwargs) for package in (em, torchmetrics))
    peers = {"TorchMetrics": partial(loop, theirs, batch_size), **more_peers}
    return Case(title, make_data, partial(loop, ours, batch_size, indexed=indexed), peers, target)
