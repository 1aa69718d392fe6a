"""Means and regression metrics, whose totals are exact sums of floats or of their products."""

from functools import partial

import torch

import exactmetrics as em
from benchmarks import data
from benchmarks.loops import loop, scikit_learn, versus
from benchmarks.measure import Case


def floats(scale):
    return (torch.randn(int(4_000_000 * scale), generator=data.generator()) + 1,)


def estimates(scale, fraction=1.0):
    (target,) = floats(scale * fraction)
    return target + torch.randn(len(target), generator=data.generator(1)) / 2, target


def in_float64(scale):
    return [column.double() / 3 for column in estimates(scale)]


def eight_outputs(scale):
    return [column.view(-1, 8) for column in estimates(scale)]


def beside_indexed(key, title, make_data, name, batch_size, target):
    """Two cases: beside TorchMetrics, and with `index=` beside ourselves without."""
    case = versus(title, make_data, name, {}, batch_size, target)
    indexed = partial(loop, getattr(em, name), batch_size, indexed=True)
    return {key: case, f"{key}_indexed": Case(f"{title}, with index=", make_data, indexed, {"without": case.ours}, 0.5)}


def weighted(title, make_data, make, peer, **options):
    """A million rows with float64 weights. We take them in batches, and scikit-learn at once."""

    def with_weights(scale):
        preds, target = make_data(int(1_000_000 * scale))
        return preds, target, 2 * torch.rand(len(target), generator=data.generator(2), dtype=torch.float64)

    def ours(*columns):
        metric = make()
        for preds, target, weights in data.batches(65_536, *columns):
            metric.update(preds, target, sample_weight=weights)
        return float(metric.compute())

    def theirs(preds, target, weights):
        return scikit_learn(peer, preds, target, sample_weight=weights.numpy(), **options)

    return Case(title, with_weights, ours, {"scikit-learn": theirs})


LARGE, FEWER = 65_536, partial(estimates, fraction=0.25)

CASES = {
    "mean": versus("exact mean of 4 million floats, at once", floats, "MeanMetric", {}, 4_000_000, 0.7),
    "mean_batched": versus("exact mean, in batches of 4,096", floats, "MeanMetric", {}, 4096, 0.7),
    **beside_indexed("mse", "MSE of 4 million floats, batches of 65,536", estimates, "MeanSquaredError", LARGE, 0.8),
    **beside_indexed("mse_small", "MSE of 1 million floats, batches of 256", FEWER, "MeanSquaredError", 256, 1),
    **beside_indexed("r2", "R2 of 4 million floats, batches of 65,536", estimates, "R2Score", LARGE, 0.5),
    **beside_indexed("r2_small", "R2 of 1 million floats, batches of 256", FEWER, "R2Score", 256, None),
    "r2_float64": versus("R2 in float64, batches of 65,536", in_float64, "R2Score", {}, LARGE, None),
    "r2_outputs": versus("R2 of 8 outputs, batches of 8,192", eight_outputs, "R2Score", {}, 8192, None),
    "mae": versus("MAE, batches of 65,536", estimates, "MeanAbsoluteError", {}, LARGE, None),
    "pearson": versus("Pearson's r, batches of 65,536", estimates, "PearsonCorrCoef", {}, LARGE, None),
    "weighted_mse": weighted(
        "weighted MSE, 1 million rows", lambda rows: estimates(rows / 4e6), em.MeanSquaredError, "mean_squared_error"
    ),
    "weighted_r2": weighted("weighted R2, 1 million rows", lambda rows: estimates(rows / 4e6), em.R2Score, "r2_score"),
    "weighted_f1": weighted(
        "weighted macro F1, 1 million rows in 100 classes",
        partial(data.class_labels, classes=100),
        partial(em.MulticlassF1Score, 100, average="macro"),
        "f1_score",
        average="macro",
    ),
}
