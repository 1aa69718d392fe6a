"""Areas and operating points from scores that are sorted on the device."""

import math

import pytest
import torch

import exactmetrics as em
from exactmetrics.classification._shared import device_scores
from tests.devices.helpers import on
from tests.helpers import bits

CLASSES = 5


def batches(task, kind):
    """They differ in dtype and in shape, with ties, ignored entries, and a class without positives."""
    generator = torch.Generator().manual_seed(0)
    for dtype, rows, pixels in (torch.float32, 40, ()), (torch.bfloat16, 7, (3, 2)), (torch.float64, 1, (9,)):
        shape = (rows, *pixels) if task == "binary" else (rows, CLASSES, *pixels)
        scores = torch.randint(12, shape, generator=generator) / 11
        if kind != "probabilities":
            scores = scores * 8 - 4
        if kind == "infinite":
            scores = scores.masked_fill(scores < -3, -math.inf).masked_fill(scores > 3, math.inf)
        if task == "multiclass":
            target = torch.randint(-1, CLASSES - 1, (rows, *pixels), generator=generator)
            ignored = target[:, None] < 0
        else:
            target = torch.randint(-1, 2, shape, generator=generator)
            ignored = target < 0
        yield scores.masked_fill(ignored, math.nan).to(dtype), target


@pytest.mark.parametrize("kind", ["probabilities", "logits", "infinite"])
@pytest.mark.parametrize(
    ("task", "average"), [("binary", None), ("multiclass", None), ("multilabel", None), ("multilabel", "micro")]
)
@pytest.mark.parametrize("block", [100, 2**24])
@pytest.mark.filterwarnings("ignore:.*hold no")
def test_areas_have_the_bits_of_the_cpu(cuda, deterministic, monkeypatch, task, average, kind, block):
    monkeypatch.setattr(device_scores, "_BLOCK", block)

    def evaluate(device):
        options = {"task": task, "num_classes": CLASSES, "num_labels": CLASSES, "average": average, "ignore_index": -1}
        metrics = em.MetricCollection({"auroc": em.AUROC(**options), "ap": em.AveragePrecision(**options)}).to(device)
        for batch in batches(task, kind):
            metrics.update(*on(device, batch))
        return bits(metrics.compute())

    assert evaluate(cuda) == evaluate("cpu")


@pytest.mark.parametrize("kind", ["probabilities", "logits", "infinite"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("scale", [0.3, 10_000_019], ids=["real", "whole"])
@pytest.mark.parametrize("cls", [em.AUROC, em.AveragePrecision])
@pytest.mark.filterwarnings("ignore:.*hold no")
def test_weighted_areas_have_the_bits_of_the_cpu(cuda, deterministic, monkeypatch, cls, scale, task, kind):
    """The first batch has weights, some of them 0. With the whole ones, the number of pairs passes 2**53."""
    monkeypatch.setattr(device_scores, "_BLOCK", 200)

    def evaluate(device):
        metric = cls(task=task, num_classes=CLASSES, num_labels=CLASSES, average=None, ignore_index=-1).to(device)
        weights = (torch.arange(40) % 7).double() * scale
        for batch in batches(task, kind):
            metric.update(*on(device, batch), sample_weight=weights)
            weights = None
        return bits(metric.compute())

    assert evaluate(cuda) == evaluate("cpu")


@pytest.mark.parametrize("weights", [None, [0.5, 2]])
@pytest.mark.filterwarnings("ignore:.*hold no")
def test_scores_without_a_positive(cuda, weights):
    metric = em.BinaryAUROC().to(cuda)
    assert metric(*on(cuda, (torch.tensor([0.2, 0.7]), torch.tensor([0, 0]))), sample_weight=weights) == 0
    assert metric.compute() == 0


@pytest.mark.parametrize(("score", "label", "message"), [(math.nan, 1, "NaN"), (0.5, 7, "label 7")])
def test_what_validation_would_have_refused_is_found(cuda, score, label, message):
    metric = em.MulticlassAUROC(3, validate_args=False).to(cuda)
    metric.update(*on(cuda, (torch.tensor([[0.1, 0.2, 0.7], [score, 0.2, 0.3]]), torch.tensor([0, label]))))
    with pytest.raises(em.InputError, match=message):
        metric.compute()
