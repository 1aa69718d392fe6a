"""Error rates and operating points on ties, degenerate and bad input, and with weights, slices and clusters."""

import itertools
import math

import numpy as np
import pytest
import torch
import torchmetrics.classification as stock
from scipy.stats import binomtest
from sklearn import metrics as sk

import exactmetrics as em
from exactmetrics.analysis import draws, labels
from tests.helpers import alone, assert_close, bits

pytestmark = pytest.mark.usefixtures("quietly")


def equal_error_rate(scores, target, weights):
    fpr, tpr, _ = sk.roc_curve(target, scores, sample_weight=weights, drop_intermediate=False)
    closest = np.argmin(abs(np.float32(fpr) - (1 - np.float32(tpr))))
    return (fpr[closest] + 1 - tpr[closest]) / 2


def specificity_at_sensitivity(scores, target, weights):
    fpr, tpr, thresholds = sk.roc_curve(target, scores, sample_weight=weights, drop_intermediate=False)
    return max(zip(1 - fpr[tpr >= 0.75], thresholds[tpr >= 0.75], strict=True))


def precision_at_recall(scores, target, weights):
    points = zip(*sk.precision_recall_curve(target, scores, sample_weight=weights), strict=False)
    return max(point for point in points if point[1] >= 0.75)[::2]


def negative_predictive_value(scores, target, weights):
    return sk.precision_score(target, scores > 0.5, pos_label=0, sample_weight=weights)


METRICS = {
    "BinaryEER": ({}, equal_error_rate),
    "BinarySpecificityAtSensitivity": ({"min_sensitivity": 0.75}, specificity_at_sensitivity),
    "BinaryPrecisionAtFixedRecall": ({"min_recall": 0.75}, precision_at_recall),
    "BinaryNegativePredictiveValue": ({}, negative_predictive_value),
}
every_metric = pytest.mark.parametrize("name", METRICS)


def make(name, package=em, **more):
    return getattr(package, name)(**METRICS[name][0], **more)


def scans(rows, levels=20, seed=0):
    """Scores with this many distinct values, targets, and real weights."""
    rng = np.random.default_rng(seed)
    target = (rng.random(rows) < 0.3).astype(int)
    scores = np.round((0.7 * rng.random(rows) + 0.3 * target) * levels) / levels
    return scores, target, rng.lognormal(size=rows)


@every_metric
def test_every_small_dataset_has_the_value_of_torchmetrics(name):
    """Among them are those of one sample, of one class, of one score, and perfect and inverted models."""
    samples = list(itertools.product([0.0, 0.5, 1.0], [0, 1]))
    ours, theirs = make(name), make(name, stock)
    for rows in itertools.chain(*(itertools.combinations_with_replacement(samples, size) for size in (1, 2, 3, 4))):
        preds, target = map(torch.tensor, zip(*rows, strict=True))
        assert_close(ours(preds, target), theirs(preds, target), 1e-6)


@every_metric
@pytest.mark.parametrize(("rows", "levels"), [(60, 4), (60, 10**9), (5000, 300), (5000, 10**9)])
def test_ties_and_real_weights_give_the_value_of_scikit_learn(name, rows, levels):
    for seed in range(3):
        scores, target, weights = scans(rows, levels, seed)
        for each in None, weights:
            assert_close(make(name)(scores, target, sample_weight=each), METRICS[name][1](scores, target, each))


@pytest.mark.parametrize("shift", [-2, -0.6, 0, 0.6, 2])
@pytest.mark.parametrize("thresholds", [None, 1000])
def test_the_rates_may_meet_anywhere_along_the_curve(shift, thresholds):
    scores, target, _ = scans(400, 10**9)
    preds, target = torch.from_numpy(scores + shift * target).sigmoid().float(), torch.from_numpy(target)
    assert_close(*(package.BinaryEER(thresholds)(preds, target) for package in (em, stock)), 1e-6)


@every_metric
def test_a_slice_and_a_replicate_of_patients_give_the_value_of_scikit_learn(name):
    (scores, target, weights), patients = scans(300), np.arange(300) // 3
    metric, reference = make(name), METRICS[name][1]
    metric.update(scores, target, sample_weight=weights, cluster=patients, slices={"site": patients % 2})
    for site, value in em.by_slice(metric).items():
        assert_close(value, reference(*(each[patients % 2 == site] for each in (scores, target, weights))))
    drawn = draws.counts(labels.hashed(torch.from_numpy(patients)), 5, range(1))[:, 0]
    estimate = em.interval(metric, replicates=1, seed=5)  # both bounds are that replicate
    found = [each.low for each in estimate] if type(estimate) is tuple else estimate.low
    assert_close(found, reference(*(each[drawn > 0] for each in (scores, target, weights * drawn))))


@pytest.mark.parametrize("name", list(METRICS)[:3])
def test_a_replicate_without_positives_is_undefined_and_one_score_has_no_value(name):
    metric = make(name)
    metric.update(np.linspace(0, 1, 30), [0] * 29 + [1])
    with pytest.warns(UserWarning, match="undefined in"):
        estimate = em.interval(metric, replicates=50)
    rate = estimate[0] if type(estimate) is tuple else estimate
    assert rate.low == rate.high == (name != "BinaryEER")
    with pytest.raises(em.InputError, match="ranks samples against each other"):
        em.per_sample(metric)


def test_the_predictive_value_is_a_proportion_of_the_negative_predictions():
    metric = em.BinaryNegativePredictiveValue(keep_samples=True)
    metric.update([0.1, 0.2, 0.3, 0.5, 0.9], [0, 0, 1, 0, 1])
    assert_close(torch.as_tensor(em.per_sample(metric)["value"]), [1, 1, 0, 1, math.nan])
    estimate, expected = em.interval(metric), binomtest(3, 4).proportion_ci(method="wilson")
    assert_close([estimate.low, estimate.high], expected)


@every_metric
@pytest.mark.parametrize(
    "spoilt",
    [{"preds": [0.2, math.nan]}, {"target": [0, 2]}, {"target": [-1, 1]}, {"target": [1]}, {"sample_weight": [1, -1]}],
    ids=str,
)
def test_a_bad_batch_is_refused_and_changes_nothing(name, spoilt):
    metric, good = make(name), {"preds": [0.2, 0.7], "target": [0, 1]}
    before = bits(alone(metric, good))
    with pytest.raises(em.InputError, match=next(iter(spoilt))):
        metric.update(**{**good, **spoilt})
    assert bits(metric.compute()) == before


@pytest.mark.parametrize("cls", [em.BinarySpecificityAtSensitivity, em.BinaryPrecisionAtFixedRecall])
@pytest.mark.parametrize("bound", [95, 95.0, -0.1, math.nan, "0.9"])
def test_a_bound_outside_0_to_1_is_refused(cls, bound):
    with pytest.raises(em.InputError, match="min_"):
        cls(bound)


@pytest.mark.parametrize("name", list(METRICS)[:3])
def test_a_dataset_without_positives_gets_a_warning(name):
    with pytest.warns(UserWarning, match="the targets hold no positives"):
        alone(make(name), {"preds": [0.2, 0.7], "target": [0, 0]})


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5, 0.7310585786300049, 1.0])
def test_small_binary_batches_are_counted_like_large_ones(threshold):
    edges = torch.tensor([-0.01, 1.01, 0.0, 1.0, threshold, -torch.inf, torch.inf])
    edges = torch.cat([edges, torch.tensor([threshold], dtype=torch.float64).logit().float()])
    preds = torch.cat([edges, *(edges.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf))]).repeat(2)
    target = torch.arange(2).repeat_interleave(len(preds) // 2)
    metric = em.BinaryNegativePredictiveValue(threshold)
    small, large = (metric.contribute(preds.repeat(n), target.repeat(n))["cells"].bins for n in (1, 100))
    assert torch.equal(small, large[: len(small)])


@pytest.mark.parametrize(
    "name",
    ["SpecificityAtSensitivity", "SensitivityAtSpecificity", "PrecisionAtFixedRecall", "RecallAtFixedPrecision"],
)
def test_every_operating_point_warns_without_positives(name):
    metric = getattr(em, f"Binary{name}")(0.5)
    metric.update(torch.tensor([0.2, 0.7]), torch.tensor([0, 0]))
    with pytest.warns(UserWarning, match="the targets hold no positives"):
        assert metric.compute()[0] == 0
