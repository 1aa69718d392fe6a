"""Ignored and absent classes, ties, and the order of samplewise results."""

import itertools

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import exactmetrics as em
from tests.classification import reference
from tests.classification.samples import draw
from tests.helpers import alone, assert_close, bits


def test_an_ignored_class_is_not_averaged():
    assert em.MulticlassAccuracy(3, ignore_index=0)([0, 0, 1, 2, 2], [0, 1, 1, 2, 2]) == 0.75


RATES = ["Accuracy", "Precision", "Recall", "F1Score", "Specificity", "HammingDistance", "JaccardIndex"]


@pytest.mark.parametrize("family", [*RATES, "StatScores", "AUROC", "AveragePrecision"])
def test_no_macro_average_takes_in_the_ignored_class(family):
    inputs = draw(np.random.default_rng(0), 60, "multiclass", {})
    for more in [{}, {"thresholds": 9}] if family in reference.RANKED else [{}]:
        make = getattr(em, f"Multiclass{family}")
        each, mean = (alone(make(4, average=how, ignore_index=1, **more), inputs) for how in (None, "macro"))
        assert_close(mean, each[[0, 2, 3]].double().mean(0))


def test_a_multilabel_ignore_index_is_a_value_and_not_a_label():
    assert em.MultilabelJaccardIndex(3, ignore_index=2)([[1, 1, 0], [1, 1, 0]], [[1, 2, 1], [1, 1, 1]]) == 2 / 3


def test_absent_classes_are_named_in_compute_only():
    metric = em.MulticlassAveragePrecision(3, average=None)
    assert_close(metric([[0.5, 0.3, 0.2], [0.6, 0.1, 0.3]], [0, 0]), [1, np.nan, np.nan])
    with pytest.warns(UserWarning, match="no positives for 2 of 3 classes, such as 1"):
        metric.compute()


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("thresholds", [None, 5])
def test_nothing_but_ignored_entries(thresholds):
    inputs = {"preds": torch.rand(4, 2), "target": torch.full((4, 2), -1)}
    for metric in em.BinaryAUROC, em.BinaryAveragePrecision:
        assert alone(metric(thresholds=thresholds, ignore_index=-1), inputs) == 0
    assert not alone(em.BinaryROC(thresholds, -1), inputs)[1].any()
    assert alone(em.BinaryRecallAtFixedPrecision(0.5, thresholds, -1), inputs)[0] == 0
    for metric in em.BinaryAccuracy, em.BinaryMatthewsCorrCoef, em.BinaryCalibrationError:
        assert alone(metric(ignore_index=-1), inputs) == 0


@pytest.mark.usefixtures("quietly")
def test_matthews_of_a_constant_side_is_zero():
    assert em.BinaryMatthewsCorrCoef()([0] * 1000, [1] + [0] * 999) == 0
    for preds, target in itertools.product(itertools.product([0, 1], repeat=3), repeat=2):
        expected = sk.matthews_corrcoef(target, preds)
        for metric in em.BinaryMatthewsCorrCoef(), em.MulticlassMatthewsCorrCoef(2), em.MulticlassMatthewsCorrCoef(40):
            assert_close(metric(preds, target), expected)
        assert_close(em.MultilabelMatthewsCorrCoef(3)([preds], [target]), expected)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_a_confidence_of_one_lies_in_the_last_bin(norm):
    """In bins of their own, the gap of 0.5 and that of -0.2 would not offset each other."""
    confidence, outcome, expected = np.array([1, 1, 0.8, 0.8]), [1, 0, 1, 1], 0.15
    assert_close(em.BinaryCalibrationError(4, norm)(confidence, outcome), expected)
    assert_close(em.BinaryCalibrationError(4, norm)([np.inf, np.inf, np.log(4), np.log(4)], outcome), expected)
    assert_close(em.MulticlassCalibrationError(2, 4, norm)(np.c_[1 - confidence, confidence], outcome), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
@pytest.mark.parametrize("thresholds", [None, 11])
@pytest.mark.parametrize("make", [em.AUROC, em.AveragePrecision])
def test_absent_classes_can_be_left_out(make, thresholds, task):
    labels = torch.tensor([0, 1, 3, 0, 1, 3])
    one_hot = torch.nn.functional.one_hot(labels)
    inputs = {"preds": 0.05 + 0.8 * one_hot, "target": labels if task == "multiclass" else one_hot}
    options = {"task": task, "thresholds": thresholds, "num_classes": 4, "num_labels": 4}
    with pytest.warns(UserWarning, match="1 of 4 .*skip_absent=True"):
        alone(make(**options), inputs)
    for average, expected in ("macro", 1), ("weighted", 1), (None, [1, 1, np.nan, 1]):
        assert_close(alone(make(**options, average=average, skip_absent=True), inputs), expected)


def test_leaving_out_every_class_warns():
    for average in "macro", "weighted":
        metric = em.MultilabelAUROC(2, average, skip_absent=True)
        with pytest.warns(UserWarning, match="the targets hold no"):
            assert alone(metric, {"preds": [[0.2, 0.7]], "target": [[0, 1]]}).isnan()


def test_a_zero_division_of_nan_leaves_the_class_out():
    assert em.MulticlassPrecision(3, zero_division=np.nan)([0, 0, 1], [0, 2, 1]) == 0.75


@pytest.mark.parametrize("trailing", [(), (2,), (3, 3)])
@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_of_equal_scores_the_lowest_class_wins(top_k, trailing):
    target = torch.arange(4).view(4, *[1] * len(trailing)).expand(4, *trailing)
    hits = em.MulticlassAccuracy(4, top_k, None)(torch.ones(4, 4, *trailing), target)
    assert hits.tolist() == [number < top_k for number in range(4)]


def test_top_k_of_tokens():
    options = {"num_classes": 6, "top_k": 3, "average": "micro", "ignore_index": -100}
    inputs = draw(np.random.default_rng(0), 9, "multiclass", options, "tied", (7,))
    assert_close(
        alone(em.MulticlassAccuracy(**options), inputs), reference.value("MulticlassAccuracy", options, **inputs)
    )


def test_the_two_zeros_are_one_threshold():
    curves = [em.BinaryROC()(scores, [1, 1, 0]) for scores in ([0.0, -0.0, 0.5], [-0.0, 0.0, 0.5], [-0.0, -0.0, 0.5])]
    assert bits(curves[0]) == bits(curves[1]) == bits(curves[2])


def test_samplewise_results_come_in_id_order():
    def evaluate(rank):
        metric = em.BinaryAccuracy(multidim_average="samplewise")
        metric.update(
            *[([[1, 1], [1, 0]], [[1, 1], [1, 1]]), ([[1, 0, 0, 0]], [[1] * 4])][rank], index=[[9, -2], [5]][rank]
        )
        return metric.compute().tolist()

    assert em.testing.simulate(2, evaluate) == [[0.5, 0.25, 1.0]] * 2


def test_samplewise_results_without_ids_warn_on_several_ranks():
    def evaluate(rank):
        metric = em.BinaryAccuracy(multidim_average="samplewise", num_samples=2)
        return alone(metric, {"preds": [[1, rank]], "target": [[1, 1]]})

    with pytest.warns(em.InexactWarning, match="order"):
        em.testing.simulate(2, evaluate)


@pytest.mark.parametrize("name", ["MulticlassMatthewsCorrCoef", "MulticlassCohenKappa", "MulticlassJaccardIndex"])
def test_counts_whose_products_pass_int64(name):
    metric = getattr(em, name)(4)
    once = alone(metric, draw(np.random.default_rng(0), 50, "multiclass", {}))
    for _ in range(36):
        metric.merge_state(metric.clone())
    assert_close(metric.compute(), once, 1e-15)
