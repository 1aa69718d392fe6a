"""Scores that are not what they are taken for get a warning whose advice works. Real logits get none."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score, roc_curve

import exactmetrics as em
from tests.classification import reference
from tests.classification.samples import draw
from tests.helpers import alone, assert_close, bits, feed

pytestmark = pytest.mark.filterwarnings("error")

READERS = [
    ("BinaryAccuracy", {}),
    ("BinaryF1Score", {"multidim_average": "samplewise"}),
    ("BinaryConfusionMatrix", {"ignore_index": -1}),
    ("BinaryCalibrationError", {}),
    ("BinaryAUROC", {"thresholds": 50}),
    ("BinaryROC", {"ignore_index": -1}),
    ("BinaryRecallAtFixedPrecision", {"min_precision": 0.7}),
    ("MultilabelExactMatch", {"num_labels": 3}),
    ("MultilabelPrecision", {"num_labels": 3}),
    ("MulticlassAUROC", {"num_classes": 3, "ignore_index": -1}),
    ("MulticlassAveragePrecision", {"num_classes": 3, "thresholds": 50}),
    ("MulticlassCalibrationError", {"num_classes": 3}),
]
every_reader = pytest.mark.parametrize(("name", "options"), READERS, ids=[name for name, _ in READERS])


def drawn(name, options, scores):
    trailing = (4,) if "multidim_average" in options else ()
    return draw(np.random.default_rng(0), 120, reference.split_name(name)[0], options, scores, trailing)


@every_reader
@pytest.mark.parametrize("stray", [1.02, -0.05])
def test_a_stray_score_among_probabilities(name, options, stray):
    inputs, make = drawn(name, options, "probabilities"), partial(getattr(em, name), **options)
    inputs["preds"].view(-1)[0] = stray
    with pytest.warns(UserWarning, match="only 1 of .*from_logits=False") as lone:
        as_logits = alone(make(), inputs)
    with pytest.warns(UserWarning, match="from_logits") as split:
        results = em.testing.simulate(7, lambda rank: bits(feed(make(), inputs, rank, 7).compute()))
    assert {str(each.message) for each in split} == {str(lone[0].message)}
    assert results == [bits(as_logits)] * 7 == [bits(alone(make(from_logits=True), inputs))] * 7
    inputs["preds"].clamp_(0, 1)
    assert_close(alone(make(from_logits=False), inputs), reference.value(name, options, **inputs))


@every_reader
@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0), (0.3, 0.5), (1, 0), (3, 0), (1, -3)])
def test_real_logits_get_no_warning(name, options, scale, shift):
    inputs = drawn(name, options, "logits")
    alone(getattr(em, name)(**options), {**inputs, "preds": inputs["preds"] * scale + shift})


def test_an_area_that_no_sigmoid_could_change_gets_no_warning():
    inputs = drawn("BinaryAUROC", {}, "probabilities")
    inputs["preds"][0] = 1.02
    assert_close(alone(em.BinaryAUROC(), inputs), roc_auc_score(inputs["target"], inputs["preds"]))


def anomalies(centre, scale, share=0.3, n=1000):
    rng = np.random.default_rng(0)
    target = (rng.random(n) < share).astype(int)
    return {"preds": centre + scale * (rng.normal(size=n) + 2 * target - 1), "target": target}


@pytest.mark.parametrize(
    ("centre", "scale", "thresholds"),
    [
        *itertools.product([45, -45], [2], [3, 5, 200, 10_000, [0.5], np.linspace(0, 1, 50).tolist()]),
        (7, 2, 200),
        (0, 50, 200),
        (3000, 1000, 200),
    ],
)
@pytest.mark.parametrize("from_logits", [None, True])
def test_raw_scores_that_a_grid_cannot_tell_apart(centre, scale, thresholds, from_logits):
    inputs = anomalies(centre, scale, share=0.5)
    with pytest.warns(UserWarning, match="sigmoid.*thresholds=None and from_logits=False"):
        alone(em.BinaryAUROC(thresholds=thresholds, from_logits=from_logits), inputs)
    right = roc_auc_score(inputs["target"], inputs["preds"])
    assert_close(alone(em.BinaryAUROC(thresholds=None, from_logits=False), inputs), right)
    own_scale = np.linspace(centre - 6 * scale, centre + 6 * scale, 200)
    assert_close(alone(em.BinaryAUROC(thresholds=own_scale, from_logits=False), inputs), right, 1e-3)


def test_raw_scores_beyond_a_grid_of_probabilities():
    with pytest.warns(UserWarning, match="beyond the ends of the thresholds"):
        alone(em.BinaryAUROC(thresholds=200, from_logits=False), anomalies(45, 2))
    hard = {"preds": [0.0, 1.0, 1.0, 1.0] * 10, "target": [0, 1, 1, 0] * 10}
    alone(em.BinaryAUROC(thresholds=200, from_logits=False), hard)


def test_one_saturated_label_and_a_saturated_softmax():
    inputs = draw(np.random.default_rng(0), 300, "multilabel", {"num_labels": 30}, "logits")
    inputs["preds"][:, 7] += 45
    with pytest.warns(UserWarning, match="sigmoid"):
        alone(em.MultilabelAveragePrecision(30, thresholds=100), inputs)
    inputs = draw(np.random.default_rng(0), 300, "multiclass", {}, "logits")
    inputs["preds"] *= 100
    for metric in em.MulticlassAUROC(4, thresholds=100), em.MulticlassROC(4):
        with pytest.warns(UserWarning, match="softmax"):
            alone(metric, inputs)


@pytest.mark.parametrize("thresholds", [None, 3, 5, 11, 200, [0.5], [0.9, 0.99]])
def test_rare_classes_confident_models_and_untrained_ones_do_not_saturate(thresholds):
    rng = np.random.default_rng(0)
    for centre, scale in (-5, 1.5), (0, 10), (0, 1), (3, 2):
        logits = rng.normal(centre, scale, 5000)
        alone(em.BinaryROC(thresholds), {"preds": logits, "target": rng.random(5000) < expit(logits)})
    for classes, scale in (3, 1), (10, 3), (10, 8), (100, 1):
        logits = rng.normal(0, scale, (2000, classes))
        calibrated = (softmax(logits, 1).cumsum(1) < rng.random((2000, 1))).sum(1)
        for target in [calibrated, rng.integers(classes, size=2000)][: 1 + (scale < 5)]:
            alone(em.MulticlassROC(classes, thresholds), {"preds": logits, "target": target})


@pytest.mark.parametrize("centre", [33, 45, -900])
def test_returned_thresholds_that_saturate(centre):
    inputs = anomalies(centre, 2)
    for metric in em.BinaryROC(), em.BinaryPrecisionRecallCurve(), em.BinarySensitivityAtSpecificity(0.9):
        with pytest.warns(UserWarning, match="returned thresholds.*from_logits=False"):
            alone(metric, inputs)
    expected = roc_curve(inputs["target"], inputs["preds"], drop_intermediate=False)[2]
    assert_close(alone(em.BinaryROC(from_logits=False), inputs)[2][1:], expected[1:])


def test_masked_classes_are_not_saturated_thresholds():
    inputs = draw(np.random.default_rng(0), 200, "multiclass", {}, "logits")
    inputs["preds"][torch.arange(200), (inputs["target"] + 1) % 4] = -1e4
    alone(em.MulticlassROC(4), inputs)
