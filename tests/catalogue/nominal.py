import numpy as np
import torch
from scipy.stats import chi2_contingency, contingency, entropy
from sklearn.metrics import mutual_info_score

import exactmetrics as em
from tests.catalogue.row import Row


def labels(rng, n):
    target = rng.integers(3, size=n)
    return {"preds": torch.from_numpy(target + rng.integers(2, size=n)), "target": torch.from_numpy(target)}


def with_gaps(rng, n):
    preds, target = labels(rng, n).values()
    preds = preds.float()
    preds[3::7] = torch.nan
    return {"preds": preds, "target": target}


def scores(rng, n):
    preds, target = labels(rng, n).values()
    return {"preds": torch.eye(4)[preds] + torch.from_numpy(rng.random((n, 4))).float() / 2, "target": target}


def association(method):
    def reference(preds, target):
        known = ~np.isnan(preds)
        return contingency.association(contingency.crosstab(preds[known], target[known]).count, method)

    return reference


def corrected_v(preds, target):
    table, n = contingency.crosstab(preds, target).count, len(preds)
    r, k = table.shape
    phi = max(0, chi2_contingency(table).statistic / n - (r - 1) * (k - 1) / (n - 1))
    return np.sqrt(phi / (min(r - (r - 1) ** 2 / (n - 1), k - (k - 1) ** 2 / (n - 1)) - 1))


def uncertainty(preds, target):
    return mutual_info_score(preds.argmax(1), target) / entropy(np.bincount(preds.argmax(1)))


def row(cls, data, reference, **kwargs):
    return Row(cls, {"num_classes": 4, **kwargs}, data, reference, spoil=lambda x: {**x, "target": x["target"] + 4})


ROWS = [
    row(em.CramersV, labels, corrected_v),
    row(em.TschuprowsT, with_gaps, association("tschuprow"), bias_correction=False, nan_strategy="drop"),
    row(em.PearsonsContingencyCoefficient, labels, association("pearson")),
    row(em.TheilsU, scores, uncertainty),
]
