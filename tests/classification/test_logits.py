"""Logits or probabilities: decided once for the whole dataset, and without saturation."""

import math

import numpy as np
import pytest
import torch

import exactmetrics as em
from tests.classification import reference
from tests.helpers import alone, assert_close, bits, feed

BINARY = {
    "accuracy": em.BinaryAccuracy,
    "roc": em.BinaryROC,
    "binned": lambda **more: em.BinaryROC(thresholds=5, **more),
    "calibration": em.BinaryCalibrationError,
}
MULTICLASS = {
    "ap": lambda **more: em.MulticlassAveragePrecision(2, **more),
    "binned": lambda **more: em.MulticlassROC(2, thresholds=9, **more),
    "calibration": lambda **more: em.MulticlassCalibrationError(2, **more),
}


def test_a_batch_of_logits_within_the_unit_interval_is_still_logits():
    for metric, expected in (em.BinaryAveragePrecision(), 1), (em.BinaryAccuracy(), 0.5):
        metric.update([0.2, 0.9], [0, 0])
        metric.update([1.5, -1], [1, 0])
        assert metric.compute() == expected


@pytest.mark.parametrize("make", [*BINARY.values(), *MULTICLASS.values()])
@pytest.mark.filterwarnings("ignore:.*only 1 of 12 predictions")
def test_one_logit_on_one_rank_decides_for_all(make):
    preds, target = torch.tensor([0.2, 0.9, 0.4, 0.6, 0.3, 1.5]), torch.tensor([0, 1, 1, 0, 1, 0])
    preds = preds if make in BINARY.values() else torch.stack([torch.tensor([0.1, 1, 0, 0.9, 0.2, 0.1]), preds], 1)
    inputs = {"preds": preds, "target": target}
    expected = bits(alone(make(from_logits=True), inputs))
    assert expected != bits(alone(make(from_logits=False, validate_args=False), inputs))
    results = em.testing.simulate(4, lambda rank: bits(feed(make(), inputs, rank, 4, batch_size=1).compute()))
    assert results == [expected] * 4


@pytest.mark.parametrize("make", [*BINARY.values(), *MULTICLASS.values()])
@pytest.mark.parametrize("stray", [-7.0, math.nan])
def test_ignored_entries_and_dropped_copies_do_not_sway_it(make, stray):
    preds, target = torch.tensor([0.2, 0.9, 0.4, 0.6]), torch.tensor([0, 1, 1, 0])
    preds = preds if make in BINARY.values() else torch.stack([torch.tensor([0.1, 1, 0, 0.9]), preds], 1)
    metric = make(ignore_index=-1, duplicates="first")
    metric.update(preds, target, index=range(4))
    metric.update(torch.full_like(preds[:1], stray), [-1], index=[4])
    metric.update(torch.full_like(preds[:1], 9), target[:1], index=[0])
    assert bits(metric.compute()) == bits(make(from_logits=False)(preds, target))


@pytest.mark.parametrize(
    "logits",
    [
        torch.tensor([20.0, 21, 22, 23]),
        torch.tensor([7, 8, 9, 10], dtype=torch.bfloat16),
        torch.tensor([1000.0, 1001, 1002, math.inf]),
        torch.tensor([-math.inf, -1002, -1001, -1000]),
    ],
)
def test_large_logits_do_not_saturate(logits):
    target = torch.tensor([0, 0, 1, 1])
    for task in em.AveragePrecision, em.AUROC:
        assert task("binary")(logits, target) == 1
        assert task("multilabel", num_labels=2)(logits[:, None].expand(4, 2), target[:, None].expand(4, 2)) == 1
        assert task("multiclass", num_classes=2)(torch.stack([torch.zeros_like(logits), logits], 1), target) == 1


def test_a_confident_softmax_stays_below_the_last_threshold():
    logits, target = torch.tensor([[90.0, 0], [0, 90], [0, 80]]), torch.tensor([0, 1, 1])
    assert em.MulticlassAUROC(2, thresholds=5)(logits, target) == 1
    assert em.BinaryAUROC(thresholds=5)(logits[:, 1] - logits[:, 0], target) == 1


def test_rows_with_the_same_softmax_tie():
    """The order of the other classes and a shift of all logits change no bit."""
    rng = np.random.default_rng(0)
    others = rng.integers(-40, 40, 30) / 8
    rows = np.array([np.append(1.0, rng.permutation(others)) + shift for shift in range(20)])
    with pytest.warns(UserWarning, match="no positives"):
        areas = alone(em.MulticlassAUROC(31, None), {"preds": rows, "target": np.arange(20) % 2})
    assert areas[0] == 0.5


def test_infinite_logits_share_the_probability():
    logits = torch.tensor([[math.inf, math.inf, 0], [-math.inf, 0, -math.inf], [-math.inf] * 3, [math.inf, 0, 0]])
    _, _, thresholds = em.MulticlassPrecisionRecallCurve(3)(logits, [0, 1, 2, 0])
    assert_close(thresholds[0], [0, 1 / 3, 1 / 2, 1])


def test_a_softmax_over_a_vocabulary():
    logits = torch.randn(6, 30_000, generator=torch.Generator().manual_seed(0)) * 6
    options, target = {"num_classes": 30_000}, torch.arange(6)
    expected = reference.value("MulticlassCalibrationError", options, logits, target)
    assert_close(em.MulticlassCalibrationError(**options)(logits, target), expected, 1e-14)


def test_a_score_just_outside_the_unit_interval_is_a_probability():
    assert em.BinaryAccuracy()([0.1, 0.3, 0.8, 1.00001], [0, 0, 1, 1]) == 1
    assert em.BinaryAccuracy()([0.1, 0.3, 0.8, 1.02], [0, 0, 1, 1]) == 0.5
    assert em.BinaryAUROC(thresholds=3)([-0.005, 0.1, 0.8, 0.9], [0, 0, 1, 1]) == 1
    assert_close(em.BinaryCalibrationError()([-0.005, 1.005], [0, 1]), 0)


def test_from_logits_says_it():
    assert em.BinaryAccuracy(from_logits=True)([0.1, 0.3], [1, 1]) == 1
    assert em.BinaryAccuracy(from_logits=False)([0.1, 3.0], [0, 1]) == 1
    assert em.BinaryROC(normalization=None)([-2.0, 3.0], [0, 1])[2].tolist() == [1, 3, -2]
    assert em.BinaryROC([-5.0, 2.0], from_logits=False)([-2.0, 3.0], [0, 1])[0].tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_thresholds_are_compared_exactly(dtype):
    for threshold in 0.1, 0.3, 0.7, 0.9:
        for center in threshold, math.log(threshold / (1 - threshold)):
            middle = torch.tensor([center], dtype=dtype)
            scores = torch.cat([middle.nextafter(middle - 1), middle, middle.nextafter(middle + 1)])
            logits = center != threshold
            positives = em.BinaryStatScores(threshold, from_logits=logits)(scores, [1, 1, 1])[0]
            assert positives == (scores.double() > center if logits else scores > threshold).sum()


def test_one_stray_score_among_a_few_probabilities():
    metric = em.BinaryAccuracy()
    metric.update([0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 1.02], [0] * 4 + [1] * 4)
    with pytest.warns(UserWarning, match="from_logits"):
        metric.compute()


def test_scores_that_share_one_cell_of_the_grid():
    scores, labels = torch.linspace(1e-4, 9e-4, 40), torch.arange(40) // 20
    metric = em.BinaryAUROC(thresholds=200)
    metric.update(scores, labels)
    with pytest.warns(UserWarning, match="so close together.*thresholds=None"):
        metric.compute()
    assert em.BinaryAUROC(thresholds=None)(scores, labels) == 1
