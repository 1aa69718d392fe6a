"""Bad batches that TorchMetrics checks for: the classes that are as strict raise too, and the same kind of error."""

import pytest
import torch
import torchmetrics

import exactmetrics as em
from tests.helpers import bits

SCORES = torch.tensor([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0.25, 0.125, 0.625], [0.375, 0.5, 0.125]])
LABELS = torch.tensor([0, 1, 2, 1])
TASKS = {
    "Binary": ({}, SCORES[:, 0], LABELS % 2),
    "Multiclass": ({"num_classes": 3}, SCORES, LABELS),
    "Multilabel": ({"num_labels": 3}, SCORES, torch.eye(3).long()[LABELS]),
}
FAMILIES = {
    "EER": {},
    "HingeLoss": {},
    "LogAUC": {"validate_args": True},
    "NegativePredictiveValue": {},
    "PrecisionAtFixedRecall": {"min_recall": 0.5},
    "SpecificityAtSensitivity": {"min_sensitivity": 0.5},
}
BY_ELEMENT = """
    ConcordanceCorrCoef LogCoshError MeanSquaredLogError NormalizedRootMeanSquaredError RelativeSquaredError
    SymmetricMeanAbsolutePercentageError TweedieDevianceScore WeightedMeanAbsolutePercentageError
"""
CASES = {
    **{
        task + family: ("classification", {**options, **more}, preds, target)
        for family, more in FAMILIES.items()
        for task, (options, preds, target) in TASKS.items()
        if task + family != "MultilabelHingeLoss"
    },
    **{name: ("regression", {}, SCORES[:, 0], SCORES[:, 1]) for name in BY_ELEMENT.split()},
    "CriticalSuccessIndex": ("regression", {"threshold": 0.3}, SCORES[:, 0], SCORES[:, 1]),
    "MinkowskiDistance": ("regression", {"p": 3}, SCORES[:, 0], SCORES[:, 1]),
    **{
        name: ("regression", {}, SCORES, SCORES.flip(0))
        for name in ("CosineSimilarity", "JensenShannonDivergence", "KLDivergence")
    },
}
SHAPES = {
    "a spare axis in preds": lambda preds, target: (preds[..., None], target),
    "a spare axis in target": lambda preds, target: (preds, target[..., None]),
    "one number for preds": lambda preds, target: (preds.flatten()[0], target),
}
VALUES = {
    "integer scores": lambda preds, target: ((preds > 0.3).long(), target),
    "labels as floats": lambda preds, target: (preds, target.float()),
    "negative labels": lambda preds, target: (preds, target - 1),
    "large labels": lambda preds, target: (preds, target + 5),
}


def error_from(metric, batch):
    try:
        metric.update(*batch)
    except (ValueError, RuntimeError) as error:
        return error
    return None


@pytest.mark.parametrize("name", CASES)
def test_it_refuses_what_torchmetrics_refuses(name):
    domain, options, *good = CASES[name]
    refused = 0
    for fault, spoil in {**SHAPES, **(VALUES if domain == "classification" else {})}.items():
        ours, stock = (getattr(getattr(package, domain), name)(**options) for package in (em, torchmetrics))
        if (expected := error_from(stock, spoil(*good))) is None:
            continue
        ours.update(*good)
        before, error = bits(ours.compute()), error_from(ours, spoil(*good))
        assert isinstance(error, em.InputError), fault
        assert isinstance(error, type(expected)), fault
        assert bits(ours.compute()) == before, fault
        refused += 1
    assert refused >= len(SHAPES)


@pytest.mark.parametrize("metric", [em.BinaryAccuracy(), em.MulticlassAUROC(3), em.TheilsU(3)], ids=str)
@pytest.mark.parametrize("target", [LABELS + 5, LABELS + 0.5], ids=["large", "fractions"])
def test_a_bad_label_is_also_a_runtime_error(metric, target):
    with pytest.raises(RuntimeError, match="`target` must hold") as caught:
        metric.update(SCORES[:, 0] if isinstance(metric, em.BinaryAccuracy) else SCORES, target)
    assert isinstance(caught.value, em.InputError)


def test_without_validation_and_without_rows_nothing_is_refused():
    _, preds, target = TASKS["Binary"]
    unchecked, checked = em.BinaryEER(validate_args=False), em.BinaryEER()
    unchecked.update(preds[:, None], target.float())
    checked.update([], [])
    checked.update(preds, target)
    assert unchecked.compute() == checked.compute()
