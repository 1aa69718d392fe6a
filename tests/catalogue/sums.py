import itertools
import math

import numpy as np
import scipy.spatial.distance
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


def positive(*shape, names=("preds", "target")):
    return lambda rng, n: {name: torch.from_numpy(rng.lognormal(0, 1, (n, *shape))).float() for name in names}


def in_float64(formula):
    return lambda **inputs: formula(*(x.astype(float) for x in inputs.values()))


def concordance(preds, target):
    (preds_variance, covariance), (_, target_variance) = np.cov(preds, target)
    return 2 * covariance / (preds_variance + target_variance + (preds.mean() - target.mean()) ** 2)


def cosines(preds, target):
    return np.diag(metrics.pairwise.cosine_similarity(preds, target))


def words(inputs):
    return {"value": ["one"] * len(inputs["value"])}


RAW, WEIGHTED = {"multioutput": "raw_values"}, {"multioutput": "variance_weighted"}
TARGETS, DISTRIBUTIONS = {"names": ("preds", "targets")}, {"names": ("p", "q")}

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
    Row(em.MeanSquaredLogError, {}, positive(2), by(metrics.mean_squared_log_error)),
    Row(em.LogCoshError, {"num_outputs": 2}, pairs(2), in_float64(lambda p, t: np.log(np.cosh(p - t)).mean(0))),
    Row(
        em.SymmetricMeanAbsolutePercentageError,
        {},
        pairs(),
        in_float64(lambda p, t: 2 * scipy.spatial.distance.canberra(p, t) / len(p)),
    ),
    Row(em.WeightedMeanAbsolutePercentageError, {}, pairs(2), in_float64(lambda p, t: abs(p - t).sum() / abs(t).sum())),
    Row(
        em.MinkowskiDistance,
        {"p": 2.5},
        positive(**TARGETS),
        in_float64(lambda p, t: scipy.spatial.distance.minkowski(p, t, 2.5)),
    ),
    Row(
        em.TweedieDevianceScore,
        {"power": 1.5},
        positive(**TARGETS),
        in_float64(lambda p, t: metrics.mean_tweedie_deviance(t, p, power=1.5)),
    ),
    Row(
        em.RelativeSquaredError,
        {"num_outputs": 2, "squared": False},
        pairs(2),
        in_float64(lambda p, t: np.sqrt(1 - metrics.r2_score(t, p, **RAW)).mean()),
    ),
    Row(
        em.NormalizedRootMeanSquaredError,
        {"num_outputs": 2},
        pairs(2),
        in_float64(lambda p, t: metrics.root_mean_squared_error(t, p, **RAW) / t.mean(0)),
    ),
    Row(em.ConcordanceCorrCoef, {}, pairs(), in_float64(concordance)),
    Row(
        em.CriticalSuccessIndex,
        {"threshold": 3.0, "keep_sequence_dim": 2},
        pairs(2, 3),
        lambda preds, target: metrics.jaccard_score(*(x.reshape(-1, 3) >= 3 for x in (target, preds)), average=None),
    ),
    Row(em.CosineSimilarity, {"reduction": "none"}, pairs(5), in_float64(cosines)),
    Row(
        em.KLDivergence,
        {},
        positive(5, **DISTRIBUTIONS),
        in_float64(lambda p, q: scipy.stats.entropy(p, q, axis=1).mean()),
    ),
    Row(
        em.JensenShannonDivergence,
        {},
        positive(5, **DISTRIBUTIONS),
        in_float64(lambda p, q: (scipy.spatial.distance.jensenshannon(p, q, axis=1) ** 2).mean()),
    ),
]
