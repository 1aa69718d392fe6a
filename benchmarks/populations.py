"""Made-up populations whose true metric value is known without exactmetrics, for the coverage studies.

Each has `metric()`, the `truth`, and `updates(draw)`: for each of two equally good models, the keywords of one `update`
on the same fresh samples. A sample has the same distribution with and without clusters, so the truth is the same too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import integrate, special, stats

import exactmetrics as em

CLUSTER_SHARE = 0.3  # of the variance of every random term
MODELS = "a", "b"


class Draw:
    """The random terms of one trial. Without `clusters`, every sample is a cluster of its own."""

    def __init__(self, rng, samples, clusters=None):
        self.rng, self.samples, self.clusters = rng, samples, clusters or samples
        self.cluster = np.arange(samples)
        if clusters:  # one sample each, and the rest in log-normal proportions
            shares = rng.lognormal(0, 0.75, clusters)
            self.cluster[clusters:] = rng.choice(clusters, samples - clusters, p=shares / shares.sum())

    def normal(self, *shape):
        """A standard normal term for each sample, of which a part is its cluster's."""
        shared, own = (self.rng.standard_normal((rows, *shape)) for rows in (self.clusters, self.samples))
        return CLUSTER_SHARE**0.5 * shared[self.cluster] + (1 - CLUSTER_SHARE) ** 0.5 * own

    def errors(self, *shape):
        """A standard normal term for each model. Half of its variance is common to both: some samples are hard."""
        common = self.normal(*shape)
        return [(common + self.normal(*shape)) / 2**0.5 for _ in MODELS]


@dataclass
class Accuracy:
    """Class c has a share proportional to 1 / c. A model is right with probability `right`, or else picks any other."""

    classes: int = 10
    right: float = 0.8

    def metric(self):
        return em.MulticlassAccuracy(self.classes, average="micro", keep_samples=True)

    @property
    def truth(self):
        return self.right

    @property
    def shares(self):
        shares = 1 / np.arange(1, self.classes + 1)
        return shares / shares.sum()

    def updates(self, draw):
        target = np.searchsorted(self.shares.cumsum()[:-1], special.ndtr(draw.normal()))
        for error in draw.errors():
            other = (target + draw.rng.integers(1, self.classes, draw.samples)) % self.classes
            yield {"preds": np.where(special.ndtr(error) < self.right, target, other), "target": target}


class MacroF1(Accuracy):
    def metric(self):
        return em.MulticlassF1Score(self.classes, average="macro", keep_samples=True)

    @property
    def truth(self):
        hits = self.shares * self.right
        predicted = hits + (1 - self.shares) * (1 - self.right) / (self.classes - 1)
        return np.mean(2 * hits / (self.shares + predicted))


@dataclass
class AUROC:
    """Standard normal logits, `gap` higher for the positives. `fixed` gives each trial the same number of those."""

    prevalence: float = 0.2
    gap: float = 1.5
    fixed: bool = False

    def metric(self):
        return em.BinaryAUROC(keep_samples=True)

    @property
    def truth(self):
        return special.ndtr(self.gap / 2**0.5)

    def updates(self, draw):
        quantile = special.ndtr(draw.normal())
        if self.fixed:
            quantile = (stats.rankdata(quantile) - 0.5) / draw.samples
        target = (quantile < self.prevalence).astype(int)
        for error in draw.errors():
            yield {"preds": special.expit(error + self.gap * target), "target": target}


class AveragePrecision(AUROC):
    def metric(self):
        return em.BinaryAveragePrecision(keep_samples=True)

    @cached_property
    def truth(self):
        def precision(recall):
            false_alarms = (1 - self.prevalence) * special.ndtr(special.ndtri(recall) - self.gap)
            return self.prevalence * recall / (self.prevalence * recall + false_alarms)

        return integrate.quad(precision, 0, 1, limit=200)[0]


@dataclass
class MSE:
    """Errors are standard normal, or follow Student's t with `degrees` of freedom."""

    degrees: float | None = None

    def metric(self):
        return em.MeanSquaredError(keep_samples=True)

    @property
    def truth(self):
        return 1.0 if self.degrees is None else self.degrees / (self.degrees - 2)

    def updates(self, draw):
        target = draw.normal()
        for error in draw.errors():
            error = error if self.degrees is None else special.stdtrit(self.degrees, special.ndtr(error))
            yield {"preds": target + error, "target": target}


class Recall:
    """A query is a noisy copy of one row of a fixed gallery. The queries of a cluster are copies of the same row."""

    k, noise = 5, 0.8
    gallery = np.random.default_rng(0).standard_normal((100, 8))

    def metric(self):
        metric = em.RecallAtK(self.k, distance="l2", keep_samples=True, progress=False)
        metric.update(self.gallery, np.arange(len(self.gallery)), is_gallery=True)
        return metric

    @cached_property
    def truth(self):
        """From 4 million queries, so its standard error is about 0.0002."""
        rng, rows, recalls = np.random.default_rng(1), np.arange(10_000), []
        labels = rows % len(self.gallery)
        for _ in range(400):
            queries = self.gallery[labels] + self.noise * rng.standard_normal((len(rows), self.gallery.shape[1]))
            nearness = queries @ self.gallery.T - (self.gallery**2).sum(1) / 2
            recalls.append(np.mean((nearness > nearness[rows, labels, None]).sum(1) < self.k))
        return np.mean(recalls)

    def updates(self, draw):
        labels = draw.rng.integers(len(self.gallery), size=draw.clusters)[draw.cluster]
        for error in draw.errors(self.gallery.shape[1]):
            yield {"embeddings": self.gallery[labels] + self.noise * error, "labels": labels, "is_query": True}
