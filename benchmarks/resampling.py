"""What a bootstrap interval costs: beside the peers, at ten times the size, and in traffic between ranks."""

from functools import partial

import numpy as np
import scipy.stats
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from benchmarks import data
from benchmarks.measure import Case, compare, sent_sizes

SAMPLES, CLASSES, REPLICATES = 50_000, 100, 1000


def auroc(package, **options):
    return package.AUROC(task="binary", **options)


def macro_f1(package, **options):
    return package.F1Score(task="multiclass", num_classes=CLASSES, average="macro", **options)


def scores(scale):
    return data.binary_scores(int(SAMPLES * scale))


def labels(scale):
    return data.class_labels(int(SAMPLES * scale), CLASSES)


def fed(make, preds, target):
    metric = make(em, keep_samples=True)
    metric.update(preds, target)
    return metric


def bounds(metric, **options):
    estimate = em.interval(metric, method="bootstrap", replicates=REPLICATES, progress=False, **options)
    return [float(estimate.low), float(estimate.high)]


def ours(make, preds, target):
    return bounds(fed(make, preds, target))


def bootstrapper(make, strategy, preds, target):
    torch.manual_seed(0)
    metric, quantile = make(torchmetrics, validate_args=False), torch.tensor([0.025, 0.975])
    wrapper = torchmetrics.BootStrapper(metric, REPLICATES, quantile=quantile, sampling_strategy=strategy)
    wrapper.update(preds, target)
    return wrapper.compute()["quantile"].tolist()


def scipy_bounds(statistic, *columns):
    """Small batches of resamples stay in the cache, which is faster than SciPy's default of all at once."""
    options = {"method": "percentile", "paired": len(columns) > 1, "vectorized": False, "batch": 16, "rng": 0}
    return list(scipy.stats.bootstrap(columns, statistic, n_resamples=REPLICATES, **options).confidence_interval)


def scikit_learn(name, preds, target, **options):
    from sklearn import metrics

    return scipy_bounds(partial(getattr(metrics, name), **options), target.numpy(), preds.numpy())


def numpy_auroc(preds, target):
    """Sorts once. A replicate only counts its samples at each positive's score and in the gaps between those."""
    preds, target = preds.numpy(), target.numpy()
    levels = np.unique(preds[target == 1])
    places = 2 * len(levels) + 1

    def statistic(cells):
        negatives, positives = np.bincount(cells, minlength=2 * places).reshape(2, places)
        up_to = negatives.cumsum()
        return positives @ (2 * up_to - negatives) / (2 * up_to[-1] * positives.sum())

    place = levels.searchsorted(preds, "left") + levels.searchsorted(preds, "right")
    return scipy_bounds(statistic, place + places * target)


def numpy_macro_f1(preds, target):
    """A replicate only counts its samples in each cell of the confusion matrix."""

    def statistic(cells):
        matrix = np.bincount(cells, minlength=CLASSES**2).reshape(CLASSES, CLASSES)
        return np.mean(2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1)))

    return scipy_bounds(statistic, target.numpy() * CLASSES + preds.numpy())


def beside_each_peer(key, title, make, make_data, with_scikit_learn, with_numpy, stderr):
    """Two bootstraps' bounds differ with a standard deviation of 0.12 `stderr`. Four times that is allowed."""
    strategies = {f"BootStrapper, {name}": partial(bootstrapper, make, name) for name in ("poisson", "multinomial")}
    case = partial(Case, f"1,000 replicates of {title}", make_data, partial(ours, make), tolerance=0.48 * stderr)
    return {
        f"{key}_bootstrapper": case(strategies, 20),
        f"{key}_scipy": case({"SciPy with scikit-learn": with_scikit_learn}, 20),
        f"{key}_numpy": case({"SciPy with NumPy": with_numpy}),
    }


CASES = {
    **beside_each_peer(
        "auroc", "AUROC, 50,000 samples", auroc, scores, partial(scikit_learn, "roc_auc_score"), numpy_auroc, 0.0029
    ),
    **beside_each_peer(
        "f1",
        "macro F1, 50,000 samples in 100 classes",
        macro_f1,
        labels,
        partial(scikit_learn, "f1_score", average="macro"),
        numpy_macro_f1,
        0.0017,
    ),
}
METRICS = {"AUROC": (auroc, scores), "macro F1": (macro_f1, labels)}


def interval_case(key):
    name, memory = key
    make, make_data = METRICS[name]
    return Case(name, lambda scale: (fed(make, *make_data(scale)),), partial(bounds, max_memory=memory), {})


def interval_growth(repeats):
    """`em.interval` alone, with 1,000 replicates. The default `max_memory` is 268 MB."""
    yield "Metric", "max_memory", "50,000 samples", "500,000 samples", "Growth in time"
    for name in METRICS:
        for memory in (None, "64MB"):
            small, large = (compare(interval_case, (name, memory), repeats, scale)["ours"] for scale in (1, 10))
            shown = (f"{t.seconds:.2f} s, {t.megabytes:.0f} MB" for t in (small, large))
            yield name, memory or "default", *shown, f"{large.seconds / small.seconds:.1f}x"


def traffic(way, ranks, preds, target, rank):
    """A simulated rank's bounds, and the bytes that it puts into one `em.interval`."""
    metric = macro_f1(em, keep_samples=True)
    loader = DataLoader(range(len(target)), 1024, sampler=DistributedSampler(target, ranks, rank, shuffle=False))
    for rows in em.track(loader, metric) if way == "track" else loader:
        metric.update(preds[rows], target[rows], index=rows if way == "index=" else None)
    sent = sent_sizes()
    return bounds(metric), sum(sent)


def interval_traffic(repeats):
    """Bytes that the busiest of 4 simulated ranks sends for 1,000 replicates of macro F1 in 100 classes."""
    yield "Samples", "With `track`", "With `index=`"
    for scale in (1, 10):
        inputs, row = labels(scale), []
        expected = ours(macro_f1, *inputs)
        for way in ("track", "index="):
            results = em.testing.simulate(4, partial(traffic, way, 4, *inputs))
            assert all(found == expected for found, _ in results)
            row.append(f"{max(size for _, size in results):,}")
        yield f"{len(inputs[1]):,}", *row


STUDIES = {study.__name__: study for study in (interval_growth, interval_traffic)}
