"""Metrics as people write them for TorchMetrics. `on(base, body)` gives one either base."""

import warnings

import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.utilities import dim_zero_cat

import exactmetrics as em

_GENERATOR = torch.Generator().manual_seed(0)
SIZE = 23
PREDS, TARGET = torch.rand(SIZE, generator=_GENERATOR), torch.randint(2, (SIZE,), generator=_GENERATOR)


def on(base, body):
    return type(body.__name__, (body, base), {})


def ours(body, **options):
    return on(em.Metric, body)(**options)


def stock(body, **options):
    return on(torchmetrics.Metric, body)(**options)


def pair(rows):
    return PREDS[rows], TARGET[rows]


def loader(rank=0, ranks=1, size=SIZE, batch_size=5, shuffle=False):
    return DataLoader(range(size), batch_size, sampler=DistributedSampler(range(size), ranks, rank, shuffle=shuffle))


def fed(metric, batches, arguments=pair, call="update", **tracking):
    for rows in em.track(batches, metric, **tracking):
        getattr(metric, call)(*arguments(rows))
    return metric


def one_process(body, size=SIZE, arguments=pair):
    """The stock value, for batches of 5."""
    metric = stock(body, sync_on_compute=False)
    for rows in torch.arange(size).split(5):
        metric.update(*arguments(rows))
    return metric.compute()


def with_warnings(metric):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return metric.compute(), [str(each.message) for each in caught]


class Counts:
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("top", torch.tensor(-torch.inf), dist_reduce_fx="max")
        self.add_state("smoothed", torch.ones(2, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, preds, target):
        self.correct += ((preds > 0.5) == target).sum()
        self.total += len(target)
        self.top = torch.maximum(self.top, preds.max())
        self.smoothed += torch.bincount(target, minlength=2)

    def compute(self):
        return {"accuracy": self.correct / self.total, "top": self.top, "classes": self.smoothed}


class Accuracy:
    full_state_update = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds, target):
        self.correct += ((preds > 0.5) == target).sum()
        self.total += len(target)

    def compute(self):
        return self.correct / self.total


class SquaredError:
    full_state_update = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("error", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds, target):
        self.error = self.error + (preds - target).square().sum()
        self.total += len(target)

    def compute(self):
        return self.error / self.total


class PythonNumbers:
    """Its states become Python numbers, and it has a `reset` and a `forward` that do not call its base's."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")
        self.reset()

    def reset(self):
        self.correct = self.total = 0

    def update(self, preds, target):
        self.correct += ((preds > 0.5) == target).sum().item()
        self.total += len(target)

    def forward(self, preds, target):
        self.update(preds, target)

    def compute(self):
        return float(self.correct) / float(self.total)


class Lists:
    """Its value shows the order of every list."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("preds", [], dist_reduce_fx="cat")
        self.add_state("batches", [], dist_reduce_fx=None)
        self.add_state("words", [], dist_reduce_fx=None)
        self.add_state("records", [], dist_reduce_fx=None)
        self.add_state("grown", torch.empty(0), dist_reduce_fx="cat")

    def update(self, preds, target):
        self.preds.append(preds)
        self.batches.append(target)
        self.words.extend(f"{value:.3f}" for value in preds.tolist())
        self.records.extend({"boxes": torch.ones(int(9 * value), 4), "tags": {int(9 * value)}} for value in preds)
        self.grown = torch.cat([self.grown, preds])

    def compute(self):
        records = [(len(record["boxes"]), record["tags"]) for record in self.records]
        return dim_zero_cat(self.preds), torch.cat(self.batches), list(self.words), records, self.grown


class Holder:
    """It holds a stock metric, an exact one and a `Metric`, and has a `reset` that does not call its base's."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stock = torchmetrics.classification.BinaryCalibrationError()
        self.exact = em.BinaryAccuracy()
        self.own = ours(Counts) if hasattr(self, "_exact_part") else stock(Counts)

    def update(self, preds, target):
        for metric in self.children():
            metric.update(preds, target)

    def compute(self):
        return [metric.compute() for metric in self.children()]

    def reset(self):
        for metric in self.children():
            metric.reset()
