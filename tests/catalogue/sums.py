import itertools
import math

import numpy as np
import scipy.special
import scipy.stats
import torch
from sklearn import metrics

import exactmetrics as em
from tests.catalogue.row import Row


def values(*shape):
    return lambda rng, n: {"value": torch.from_numpy(rng.normal(1, 2, (n, *shape))).float()}


def weighted_values(rng, n):
    return {"value": torch.from_numpy(rng.normal(1, 2, n)), "weight": torch.from_numpy(rng.integers(1, 9, n))}


def with_gaps(rng, n):
    value = values(2)(rng, n)["value"]
    value[::3, 1] = math.nan
    return {"value": value}


def pairs(*shape, dtype=torch.float32, decimals=9):
    def data(rng, n):
        target = rng.normal(3, 2, (n, *shape))
        preds = target + rng.normal(0.3, 1, target.shape)
        return {
            name: torch.from_numpy(x.round(decimals)).to(dtype) for name, x in [("preds", preds), ("target", target)]
        }

    return data


def tokens(rng, n):
    target = torch.from_numpy(rng.integers(0, 11, (n, 6)))
    target[::2, 4:] = -100
    return {"preds": torch.from_numpy(rng.normal(0, 2, (n, 6, 11))).float(), "target": target}


def perplexity(preds, target):
    logs = scipy.special.log_softmax(preds.astype(float), -1)[target != -100]
    return np.exp(-logs[np.arange(len(logs)), target[target != -100]].mean())


def generations(rng, n):
    return {"passed": torch.from_numpy(rng.random((n, 6)) < rng.random((n, 1)))}


def pass_at_3(passed):
    return np.mean([any(chosen) for row in passed for chosen in itertools.combinations(row, 3)])


def by(function, **options):
    return lambda preds, target: function(target.astype(float), preds.astype(float), **options)


def adjusted_r2(preds, target):
    return 1 - (1 - by(metrics.r2_score)(preds, target)) * (len(preds) - 1) / (len(preds) - 4)


def per_column(correlate):
    def reference(preds, target):
        columns = zip(*(x.astype(float).reshape(len(x), -1).T for x in (preds, target)), strict=True)
        return np.squeeze([correlate(*column).statistic for column in columns])

    return reference


def words(inputs):
    return {"value": ["one"] * len(inputs["value"])}


RAW, WEIGHTED = {"multioutput": "raw_values"}, {"multioutput": "variance_weighted"}

ROWS = [
    Row(em.SumMetric, {}, values(), lambda value: math.fsum(value), spoil=words),
    Row(em.MeanMetric, {}, values(3), lambda value: value.astype(float).mean(), spoil=words),
    Row(em.MeanMetric, {"nan_strategy": "error"}, weighted_values, lambda value, weight: np.average(value, 0, weight)),
    Row(
        em.MeanMetric, {"nan_strategy": "ignore"}, with_gaps, lambda value: np.nanmean(value, dtype=float), spoil=words
    ),
    Row(em.MaxMetric, {}, values(2), lambda value: value.max(), spoil=words),
    Row(em.MinMetric, {"nan_strategy": "ignore"}, with_gaps, lambda value: np.nanmin(value), spoil=words),
    Row(em.CatMetric, {"nan_strategy": "ignore"}, with_gaps, lambda value: value[~np.isnan(value)], spoil=words),
    Row(em.MeanSquaredError, {}, pairs(2), by(metrics.mean_squared_error)),
    Row(
        em.MeanSquaredError, {"squared": False, "num_outputs": 3}, pairs(3), by(metrics.root_mean_squared_error, **RAW)
    ),
    Row(em.MeanAbsoluteError, {}, pairs(), by(metrics.mean_absolute_error)),
    Row(em.MeanAbsolutePercentageError, {}, pairs(), by(metrics.mean_absolute_percentage_error)),
    Row(em.R2Score, {"adjusted": 3}, pairs(dtype=torch.float64), adjusted_r2),
    Row(em.R2Score, WEIGHTED, pairs(3), by(metrics.r2_score, **WEIGHTED)),
    Row(em.ExplainedVariance, RAW, pairs(3), by(metrics.explained_variance_score, **RAW)),
    Row(em.PearsonCorrCoef, {"num_outputs": 2}, pairs(2), per_column(scipy.stats.pearsonr)),
    Row(em.SpearmanCorrCoef, {}, pairs(decimals=0), per_column(scipy.stats.spearmanr)),
    Row(em.Perplexity, {"ignore_index": -100}, tokens, perplexity),
    Row(em.PassAtK, {"k": 3}, generations, pass_at_3, False, lambda inputs: {"passed": inputs["passed"] + 2}),
]
