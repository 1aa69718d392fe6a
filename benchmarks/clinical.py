"""Error rates and operating points, beside TorchMetrics."""

from functools import partial

import torch
import torchmetrics.classification

import exactmetrics as em
from benchmarks import data
from benchmarks.measure import Case


def loop(make, batch_size, preds, target):
    """Of an operating point, the rate. Nearly equal rates can lie at distant thresholds in float32."""
    metric = make()
    for batch in data.batches(batch_size, preds, target):
        metric.update(*batch)
    value = metric.compute()
    return torch.atleast_1d(value[0] if isinstance(value, tuple) else value).tolist()


def versus(key, title, name, rows, batch_size, **options):
    """Two cases: with the default checks of the inputs on both sides, and without them."""

    def case(validate_args):
        ours, theirs = (
            partial(getattr(package.classification, name), **options, validate_args=validate_args)
            for package in (em, torchmetrics)
        )
        return Case(
            f"{title}, {rows:,} scores in batches of {batch_size:,}" + ", unchecked" * (not validate_args),
            lambda scale: data.binary_scores(int(rows * scale)),
            partial(loop, ours, batch_size),
            {"TorchMetrics": partial(loop, theirs, batch_size)},
            3,
        )

    return {key: case(True), f"{key}_unchecked": case(False)}


CASES = {
    **versus("eer", "equal error rate", "BinaryEER", 5_000_000, 65_536),
    **versus(
        "specificity",
        "specificity at 95% sensitivity",
        "BinarySpecificityAtSensitivity",
        5_000_000,
        65_536,
        min_sensitivity=0.95,
    ),
    # TorchMetrics loops over the thresholds in Python, so this one is smaller.
    **versus("precision", "precision at 90% recall", "BinaryPrecisionAtFixedRecall", 200_000, 4096, min_recall=0.9),
    **versus("npv", "negative predictive value", "BinaryNegativePredictiveValue", 20_000_000, 65_536),
    **versus("npv_small", "negative predictive value", "BinaryNegativePredictiveValue", 500_000, 256),
}
