import numpy as np
import torch
from sklearn import metrics
from torchmetrics import MeanSquaredError
from torchmetrics.text import EditDistance

import exactmetrics as em
from tests.catalogue.row import Row


def pairs(rng, n):
    return {name: torch.from_numpy(rng.normal(size=n)) for name in ("preds", "target")}


def prefixes(rng, n):
    """Each prediction is the start of its target, so their edit distance is the length of the rest."""
    target = ["".join(rng.choice(list("abc"), 6)) for _ in range(n)]
    return {"preds": [word[: rng.integers(7)] for word in target], "target": target}


def missing_letters(preds, target):
    return sum(len(word) - len(start) for start, word in zip(preds, target, strict=True))


def outputs(rng, n):
    return {
        "file": [f"{number}.png" for number in rng.integers(1000, size=n)],
        "boxes": [torch.from_numpy(rng.random((boxes, 4))) for boxes in rng.integers(3, size=n)],
        "scores": torch.from_numpy(rng.random((n, 3))).float(),
    }


def mean_square(preds, target):
    return np.mean((preds - target) ** 2)


def pinball(preds, target):
    return np.mean(np.maximum(0.9 * (target - preds), 0.1 * (preds - target)))


def upper_quantile_loss(y_true, y_pred):
    return metrics.mean_pinball_loss(y_true, y_pred, alpha=0.9)


ROWS = [
    Row(em.Exact, {"metric": MeanSquaredError().set_dtype(torch.float64), "chunk_size": 8}, pairs, mean_square, False),
    Row(em.Exact, {"metric": EditDistance(reduction="sum")}, prefixes, missing_letters, stock=False),
    Row(em.EpochMetric, {"fn": upper_quantile_loss}, pairs, pinball, stock=False),
    Row(em.Collect, {}, outputs, lambda **columns: columns, stock=False),
]
