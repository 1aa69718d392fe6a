"""Ignored and absent classes, ties, and the order of samplewise results."""

import numpy as np
import pytest
import torch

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
