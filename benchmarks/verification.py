"""Verification over all pairs, beside scripts that work in float32. The floor is the product of all rows with all."""

from functools import partial

import numpy as np
import torch

import exactmetrics as em
from benchmarks import data
from benchmarks.measure import Case

RATES = [1e-3, 1e-4]
TARS = [f"tar@{rate}" for rate in RATES]


def faces(rows, scale, classes=None):
    rows = max(int(rows * scale), 50)
    return data.embeddings(rows, 512, 5 if classes is None else rows // classes, noise=1.25)


def ours(names, x, labels):
    metrics = em.VerificationMetrics(names, distance="cosine", progress=False)
    for batch in data.batches(256, x, labels):
        metrics.update(*batch)
    values = metrics.compute()
    return [float(values[name]) for name in names]


def scored_pairs(x, labels):
    """Blocks of the cosines of impostor pairs and of genuine pairs. Each pair is multiplied once."""
    x = torch.nn.functional.normalize(x)
    for start in range(0, len(x), 512):
        cosines = x[start : start + 512] @ x[start:].T
        later = torch.ones_like(cosines, dtype=torch.bool).triu_(1)
        same = labels[start : start + 512, None] == labels[start:]
        yield cosines.numpy()[(later & ~same).numpy()], cosines.numpy()[(later & same).numpy()]


def with_torch(x, labels):
    """Holds every genuine pair, and the nearest impostors so far."""
    counts = labels.bincount()
    impostors = int(len(x) ** 2 - counts.square().sum()) // 2
    depth, nearest, genuine = int(max(RATES) * impostors) + 1, np.empty(0, np.float32), []
    for false, true in scored_pairs(x, labels):
        false = false[false > nearest[0]] if len(nearest) == depth else false
        nearest = np.sort(np.concatenate([nearest, false]))[-depth:]
        genuine.append(true)
    genuine = np.concatenate(genuine)
    return [(genuine > nearest[-1 - int(rate * impostors)]).mean() for rate in RATES]


def with_scikit_learn(x, labels):
    from sklearn.metrics import auc, roc_curve

    false, true = map(np.concatenate, zip(*scored_pairs(x, labels), strict=True))
    scores = np.concatenate([false, true])
    fpr, tpr, _ = roc_curve(np.arange(len(scores)) >= len(false), scores, drop_intermediate=False)
    closest = abs(fpr + tpr - 1).argmin()
    return [(fpr[closest] + 1 - tpr[closest]) / 2, auc(fpr, tpr)]


def product(x, _):
    out = torch.empty(1536 * 1536)
    for left in x.split(1536):
        for right in x.split(1536):
            torch.mm(left, right.T, out=out[: len(left) * len(right)].view(len(left), -1))


def rates(title, **options):
    title, make = f"TAR at two rates, 30,000 x 512, {title}", partial(faces, 30_000, **options)
    return Case(title, make, partial(ours, TARS), {"torch script": with_torch}, tolerance=1e-4, floor=product)


def whole_curve(title, **options):
    title, make = f"EER and AUC, 6,000 x 512, {title}", partial(faces, 6000, **options)
    peers = {"scikit-learn": with_scikit_learn}
    return Case(title, make, partial(ours, ["eer", "auc"]), peers, tolerance=1e-4, floor=product)


CASES = {
    "tar": rates("5 of each identity"),
    "tar_classes": rates("10 classes", classes=10),
    "eer_auc": whole_curve("5 of each identity"),
    "eer_auc_classes": whole_curve("10 classes", classes=10),
}
