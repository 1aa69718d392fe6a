"""Seeded sweeps of every class's options, against TorchMetrics and against the float64 references."""

import inspect
import random

import numpy as np
import pytest
import torch
import torchmetrics.classification as stock

import exactmetrics as em
from exactmetrics.classification._shared import batches, confidences, counting
from tests.classification import reference
from tests.classification.samples import draw
from tests.helpers import alone, assert_close, bits

NAMES = [name for name in em.classification.__all__ if name.startswith(("Binary", "Multi"))]
NAMES = [name for name in NAMES if not hasattr(getattr(em.classification, name), "_stock_class")]  # the native ones
every_class = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.usefixtures("quietly")

OPTIONS = {
    "num_classes": [2, 5, 35],
    "num_labels": [2, 5],
    "threshold": [0.5, 0.3],
    "top_k": [1, 1, 2],
    "average": ["micro", "macro", "weighted", "none", None],
    "multidim_average": ["global", "global", "samplewise"],
    "ignore_index": [None, -1, 255],
    "zero_division": [0, 1],
    "beta": [0.5, 2.0],
    "normalize": [None, "true", "pred", "all"],
    "weights": [None, "linear", "quadratic"],
    "max_fpr": [None, 0.3, 1.0],
    "thresholds": [None, None, None, 11, [0.0, 0.3, 0.55, 1.0], torch.tensor([0.125, 0.625, 0.75])],
    "n_bins": [5, 15],
    "norm": ["l1", "l2", "max"],
    "min_precision": [0.25, 0.5, 1.0],
    "min_recall": [0.0, 0.5, 1.0],
    "min_sensitivity": [0.0, 0.5, 1.0],
    "fpr_range": [(0.001, 0.1), (0.25, 0.5), (0.1, 1.0)],
    "squared": [False, True],
    "multiclass_mode": ["crammer-singer", "one-vs-all"],
    "min_specificity": [0.0, 0.5, 1.0],
}


def cases(name, count, sizes, **narrowed):
    """Options that the class accepts, each with inputs."""
    choose, (task, family) = random.Random(name).choice, reference.split_name(name)
    taken = inspect.signature(getattr(em, name).__init__).parameters
    for seed in range(count):
        options = {key: choose(values) for key, values in (OPTIONS | narrowed).items() if key in taken}
        if task == "multiclass" and family in ("AUROC", "AveragePrecision") and options["average"] == "micro":
            options["average"] = "macro"
        if task == "multiclass" and family in ("ROC", "PrecisionRecallCurve", "EER"):
            options["average"] = choose([None, "micro"])
        if task != "binary" and family == "LogAUC":
            options["average"] = choose([None, "none", "macro"])
        kinds = ["probabilities", "logits"]
        if options.get("top_k", 1) == 1:
            needs_scores = family in reference.RANKED or family in ("CalibrationError", "HingeLoss")
            kinds += ["tied"] if needs_scores else ["tied", "labels"]
        trailing = choose([(3,), (2, 3)] if options.get("multidim_average") == "samplewise" else [(), (), (2, 3)])
        if options.get("top_k", 1) > 1 and trailing:
            trailing = (1,) if options["multidim_average"] == "samplewise" else ()  # all that TorchMetrics takes
        inputs = draw(np.random.default_rng(seed), choose(sizes), task, options, choose(kinds), trailing)
        yield options, inputs


@every_class
def test_torchmetrics_value(name, monkeypatch):
    """The batches are small, so classes are absent and ratios undefined."""
    if name.endswith("LogAUC"):  # TorchMetrics' unstable sort shuffles the points that have one false positive rate
        monkeypatch.setattr(torch, "argsort", lambda values, **how: values.argsort(stable=True, **how))
    compared = 0
    # TorchMetrics has no usable value for these on a grid that the curve leaves, nor for LogAUC without negatives.
    narrowed = {"thresholds": [None, None, 11]} if name.endswith(("LogAUC", "FixedRecall")) else {}
    for options, inputs in cases(name, 24, [30] if name.endswith("LogAUC") else [3, 8, 30], **narrowed):
        counted = inputs["target"][inputs["target"] != (options["ignore_index"] or -1)]
        if name.startswith("Multiclass") and not counted.any():
            continue  # TorchMetrics takes these targets for a binary task's without positives
        if options.get("average") == "micro" and options.get("thresholds") is not None and "Multiclass" in name:
            continue  # its state has the wrong shape
        expected = alone(getattr(stock, name)(**options), inputs)
        if name.endswith("MatthewsCorrCoef") and len(counted):  # TorchMetrics is wrong where a side is constant
            expected = reference.value(name, options, **inputs)
        assert_close(alone(getattr(em, name)(**options), inputs), expected, 1e-5)
        compared += 1
    assert compared >= 12


@every_class
def test_reference_value(name):
    """The batches are large enough to hold every class."""
    narrowed = {"num_classes": [2, 4], "top_k": [1], "thresholds": [None, None, 11], "zero_division": [0]}
    if name == "MultilabelStatScores":
        narrowed["average"] = ["micro", "macro", None]
    for options, inputs in cases(name, 5, [40], **narrowed):
        assert_close(alone(getattr(em, name)(**options), inputs), reference.value(name, options, **inputs))


@pytest.mark.parametrize("name", ["MulticlassROC", "MulticlassPrecisionRecallCurve", "MulticlassEER"])
@pytest.mark.parametrize("thresholds", [None, 7])
def test_macro_curves(name, thresholds):
    inputs = draw(np.random.default_rng(0), 25, "multiclass", {})
    ours, theirs = (getattr(library, name)(4, thresholds, "macro") for library in (em, stock))
    assert_close(alone(ours, inputs), alone(theirs, inputs), 1e-4)


@pytest.mark.parametrize("name", ["BinaryROC", "BinaryPrecisionRecallCurve"])
@pytest.mark.parametrize("thresholds", [101, [0.7, 0.1, 0.35, 0.35, 0.9]])
def test_scores_on_the_grid_and_thresholds_in_any_order(name, thresholds):
    inputs = {"preds": torch.arange(101) / 100, "target": torch.arange(101) % 3 % 2}
    assert_close(*(alone(getattr(library, name)(thresholds), inputs) for library in (em, stock)), 1e-6)


@every_class
def test_the_code_for_other_devices_gives_the_same_bits(name, monkeypatch):
    runs = list(cases(name, 5, [20]))
    expected = [bits(alone(getattr(em, name)(**options), inputs)) for options, inputs in runs]
    monkeypatch.setattr(batches, "_are_plain", lambda *batch: False)
    monkeypatch.setattr(confidences, "has_array", lambda values: False)
    for module in (batches, confidences, counting):
        monkeypatch.setattr(module, "native", lambda values: values)
    assert [bits(alone(getattr(em, name)(**options), inputs)) for options, inputs in runs] == expected


@every_class
def test_without_validation_an_update_reads_no_value(name):
    """A tensor on the meta device has none, so anything that would wait for a GPU raises."""
    for options, inputs in cases(name, 4, [6]):
        metric = getattr(em, name)(**options, validate_args=False)
        metric.update(**{key: value.to("meta") for key, value in inputs.items()})
        assert metric.update_count == 1


@every_class
def test_the_result_without_samples_has_the_usual_shape(name):
    narrowed = {"multidim_average": ["global"], "thresholds": [5]}
    for options, inputs in cases(name, 4, [20], **narrowed):
        metric = getattr(em, name)(**options)
        empty, full = metric([], []), alone(metric, inputs)
        for nothing, something in zip(*((x if isinstance(x, tuple) else [x]) for x in (empty, full)), strict=True):
            assert nothing.shape == something.shape
            assert nothing.isnan().all()
