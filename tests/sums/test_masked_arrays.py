"""NumPy's masked arrays: the mask is applied, or else there is a warning."""

import numpy as np
import pytest
import torch
import torchmetrics

import exactmetrics as em
from tests.helpers import bits
from tests.sums.classes import REGRESSION, STRICT

pytestmark = pytest.mark.filterwarnings("error")

VALUES = np.ma.array([1.0, np.inf, 3.0, np.nan, 8.0, -50.0, 2.0], mask=[0, 1, 0, 1, 0, 1, 0])
SPELLINGS = {
    "array": VALUES,
    "list of its entries": list(VALUES),
    "list of arrays": list(VALUES[:, None]),
    "column": VALUES[:, None],
}


@pytest.mark.parametrize("cls", REGRESSION)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_regression_metrics_apply_the_masks_of_both_sides(cls, spelling):
    other = np.ma.array([2.0, 1.0, 2.5, 4.0, 7.0, 1.0, np.nan], mask=[0, 0, 0, 0, 0, 0, 1])
    if cls in STRICT and spelling in ("list of arrays", "column"):
        other = other[:, None]
    assert bits(cls()(SPELLINGS[spelling], other)) == bits(cls()([1, 3, 8], [2, 2.5, 7]))
    assert bits(cls()(other, SPELLINGS[spelling], mask=VALUES > 1)) == bits(cls()([2.5, 7], [3, 8]))


def test_a_masked_array_does_not_change_what_the_outputs_are():
    preds, target = np.random.default_rng(0).random((2, 9, 2, 2))
    score = em.R2Score(multioutput="raw_values")
    score.update(preds[:8], np.ma.array(target[:8]))
    score.update(preds[8:], np.ma.array(target[8:], mask=True))
    assert bits(score.compute()) == bits(em.R2Score(multioutput="raw_values")(preds[:8], target[:8]))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("nan_strategy", ["warn", "error", "ignore", "disable", 100.0])
def test_aggregators_apply_the_mask(spelling, nan_strategy):
    classes = em.SumMetric, em.MeanMetric, em.MinMetric, em.MaxMetric
    assert [cls(nan_strategy)(SPELLINGS[spelling]) for cls in classes] == [14, 3.5, 1, 8]


def test_masked_weights_integers_and_single_numbers():
    assert em.MeanMetric()([1.0, 9.0, 4.0], weight=np.ma.array([2, 5, 1], mask=[0, 1, 0])) == 2
    assert em.MeanMetric()(np.ma.array([[1, 9], [4, 4]], mask=[[0, 1], [0, 0]]), weight=[[4], [1]]) == 2
    assert em.MaxMetric()(np.ma.array([-3, 9], mask=[0, 1])) == -3
    mean = em.MeanMetric()
    for value in VALUES:
        mean.update(value)
    assert mean.compute() == 3.5


SCORES, LABELS = np.array([0.9, 0.1, 0.8]), np.ma.array([1, 0, 0], mask=[0, 0, 1])
UNAPPLIED = {
    "target": lambda labels: em.BinaryAccuracy().update(SCORES, labels),
    "list of targets": lambda labels: em.BinaryAUROC().update(SCORES[:, None], list(labels[:, None])),
    "ids": lambda labels: em.SumMetric().update(SCORES, index=labels),
    "string ids": lambda labels: em.SumMetric().update(SCORES, index=labels.astype(str)),
    "query ids": lambda labels: em.RetrievalMAP().update(SCORES, [1, 0, 1], labels),
    "labels": lambda labels: em.RecallAtK(1).update(torch.eye(3), labels.astype(str)),
    "Exact": lambda labels: em.Exact(torchmetrics.MeanSquaredError()).update(SCORES, labels),
    "Collect": lambda labels: em.Collect().update(boxes=[{"x": labels}]),
    "EpochMetric": lambda labels: em.EpochMetric(max).update([labels[:1], labels], [0, 1]),
    "EpochMetric of strings": lambda labels: em.EpochMetric(max).update(SCORES, labels.astype(str)),
}


@pytest.mark.parametrize("place", UNAPPLIED)
def test_a_mask_that_is_not_applied_gets_a_warning(place):
    UNAPPLIED[place](np.ma.array(LABELS.data, mask=False))
    with pytest.warns(UserWarning, match="masked array.*masked entries count") as caught:
        UNAPPLIED[place](LABELS)
    assert {warning.filename for warning in caught} == {__file__}


def test_the_advice_of_the_warning():
    assert em.BinaryAccuracy(ignore_index=-1)(SCORES, LABELS.filled(-1)) == 1
    assert em.BinaryAccuracy()(SCORES[~LABELS.mask], LABELS[~LABELS.mask]) == 1
