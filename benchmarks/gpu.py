"""`python -m benchmarks.gpu [name ...]` times us on one GPU, beside TorchMetrics and a blocked `topk` search."""

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
import torchmetrics

import exactmetrics as em
from benchmarks import data
from benchmarks.measure import print_table

_DISTINCT_BATCHES = 20


class Loop(NamedTuple):
    """`calls` updates, or forwards, with batches of `rows` rows from `data(rows)`, and then `compute`."""

    title: str
    cls: str  # its path in both packages
    options: dict
    data: Callable
    rows: int
    calls: int = 200
    method: str = "update"


def estimates(rows):
    target = torch.randn(rows, generator=data.generator()) + 1
    return target + torch.randn(rows, generator=data.generator(1)) / 2, target


def probabilities(rows, classes):
    logits, target = data.class_logits(rows, classes)
    return logits.softmax(1), target


def images(rows):
    target, noise = torch.rand(2, rows, 3, 256, 256, generator=data.generator())
    return 0.8 * target + 0.2 * noise, target


def masks(rows):
    return [labels.view(rows, 256, 256) for labels in data.class_labels(rows * 256**2, 150)]


def multiclass(title, cls, classes, make=data.class_logits, method="update", **options):
    options = {"task": "multiclass", "num_classes": classes, **options}
    return Loop(f"{title}, 256 x {classes:,}", cls, options, partial(make, classes=classes), 256, method=method)


def binary(title, cls, rows, **options):
    return Loop(f"{title}, {rows:,}", cls, {"task": "binary", **options}, data.binary_scores, rows)


LOOPS = {
    "accuracy": multiclass("accuracy", "Accuracy", 1000),
    "deferred": multiclass("accuracy, deferred checks", "Accuracy", 1000, validate_args="deferred"),
    "unchecked": multiclass("accuracy, neither checking", "Accuracy", 1000, validate_args=False),
    "forward": multiclass("`forward` of accuracy", "Accuracy", 1000, method="forward"),
    "f1": multiclass("macro F1", "F1Score", 1000, average="macro"),
    "confusion": multiclass("confusion matrix", "ConfusionMatrix", 100),
    "ap": multiclass("average precision", "AveragePrecision", 200, probabilities),
    "calibration": multiclass("calibration error", "CalibrationError", 10, probabilities),
    "binary": binary("binary accuracy", "Accuracy", 4096),
    "auroc": binary("binary AUROC", "AUROC", 65_536),
    "binned": binary("binary AUROC at 200 thresholds", "AUROC", 4096, thresholds=200),
    "mean": Loop("mean, 256", "MeanMetric", {}, lambda rows: estimates(rows)[:1], 256),
    "mse_small": Loop("MSE, 256", "MeanSquaredError", {}, estimates, 256),
    "mse": Loop("MSE, 197,000", "MeanSquaredError", {}, estimates, 197_000),
    "r2": Loop("R2, 100,000", "R2Score", {}, estimates, 100_000),
    "pearson": Loop("Pearson, 4,096", "PearsonCorrCoef", {}, estimates, 4096),
    "psnr": Loop("PSNR, 8 x 3 x 256²", "image.PeakSignalNoiseRatio", {"data_range": 1.0}, images, 8, 40),
    "ssim": Loop("SSIM, 8 x 3 x 256²", "image.StructuralSimilarityIndexMeasure", {"data_range": 1.0}, images, 8, 40),
    "iou": Loop(
        "mean IoU, 150 classes, 8 x 256²",
        "segmentation.MeanIoU",
        {"num_classes": 150, "input_format": "index"},
        masks,
        8,
        40,
    ),
}
SEARCHES = {"search": (100_000, 512), "search_small": (30_000, 128)}


def timed(job):
    torch.cuda.synchronize()
    start = time.perf_counter()
    value = job()
    torch.cuda.synchronize()
    return time.perf_counter() - start, value


def in_turns(sides, repeats, tolerance):
    """The median of each time that each side returns before its value. The first turn only warms up."""
    turns = [[side() for side in sides] for _ in range(repeats + 1)][1:]
    np.testing.assert_allclose(*(run[-1] for run in turns[0]), rtol=tolerance)
    return [
        [*map(statistics.median, zip(*(run[:-1] for run in runs), strict=True))] for runs in zip(*turns, strict=True)
    ]


def evaluate(package, loop, batches):
    """The seconds of all calls, those of `compute`, and the value."""
    module, _, name = loop.cls.rpartition(".")
    metric = getattr(getattr(package, module) if module else package, name)(**loop.options).cuda()
    call = metric if loop.method == "forward" else metric.update
    feeding, _ = timed(lambda: [call(*batch) for batch in itertools.islice(itertools.cycle(batches), loop.calls)])
    computing, value = timed(metric.compute)
    return feeding, computing, value.cpu()


def beside_torchmetrics(names, repeats):
    yield "Batches", "Our call", "Theirs", "Ratio", "Our `compute`", "Theirs", "Ratio of the whole loop"
    for loop in map(LOOPS.get, names):
        batches = list(data.batches(loop.rows, *(each.cuda() for each in loop.data(_DISTINCT_BATCHES * loop.rows))))
        ours, theirs = in_turns([partial(evaluate, each, loop, batches) for each in (em, torchmetrics)], repeats, 1e-3)
        calls = [f"{side[0] / loop.calls * 1e6:,.0f} µs" for side in (ours, theirs)]
        computes = [f"{side[1] * 1e3:,.1f} ms" for side in (ours, theirs)]
        yield loop.title, *calls, f"{theirs[0] / ours[0]:.2f}x", *computes, f"{sum(theirs) / sum(ours):.2f}x"


def our_recalls(ks, x, labels, **options):
    metrics = em.RetrievalMetrics([f"recall@{k}" for k in ks], progress=False, **options).cuda()
    metrics.update(x, labels)
    return [float(value) for value in metrics.compute().values()]


def blocked_topk(ks, x, labels, block=8192):
    """What people write by hand: float32 products of a block of queries with all rows, and `topk`."""
    half_norms, first_hits = x.square().sum(1) / 2, []
    for start in range(0, len(x), block):
        scores = torch.addmm(half_norms, x[start : start + block], x.T, beta=-1)
        scores.diagonal(start).fill_(-torch.inf)
        hits = labels[scores.topk(max(ks)).indices] == labels[start : start + block, None]
        first_hits.append(torch.where(hits.any(1), hits.byte().argmax(1), max(ks)))
    return [float((torch.cat(first_hits) < k).double().mean()) for k in ks]


def beside_topk(names, repeats):
    yield "Search", "Ours", "Blocked `topk`", "Ratio"
    for rows, dim in map(SEARCHES.get, names):
        inputs = [1, 10], *(each.cuda() for each in data.embeddings(rows, dim))
        sides = [partial(timed, partial(side, *inputs)) for side in (our_recalls, blocked_topk)]
        (ours,), (theirs,) = in_turns(sides, repeats, 1e-4)
        times = [f"{seconds * 1e3:,.0f} ms" for seconds in (ours, theirs)]
        yield f"recall@1 and @10, {rows:,} x {dim}", *times, f"{theirs / ours:.2f}x"


def main():
    known = [*LOOPS, *SEARCHES]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__, epilog=" ".join(known))
    parser.add_argument("names", nargs="*", default=known)
    parser.add_argument("--repeats", type=int, default=3, help="turns of each side, of which the median counts")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {sorted(unknown)}; the names are {' '.join(known)}")
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, TorchMetrics {version('torchmetrics')}\n")
    for table, cases in (beside_torchmetrics, LOOPS), (beside_topk, SEARCHES):
        if names := [name for name in arguments.names if name in cases]:
            print_table(table(names, arguments.repeats))


if __name__ == "__main__":
    main()
