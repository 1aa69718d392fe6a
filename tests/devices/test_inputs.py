"""Inputs and options that take a path of their own on a device, above all on one without float64."""

import pytest
import torch
import torchmetrics

import exactmetrics as em
from tests.devices.helpers import assert_agrees, on
from tests.helpers import alone, assert_close, bits

SCORES, LABELS = torch.arange(12.0).sin().abs(), torch.arange(12) % 3 % 2
IGNORED, QUERIES = LABELS.where(torch.arange(12) % 5 > 0, -1), torch.arange(12) // 4
CASES = {
    "one column with ids": (
        em.MeanSquaredError,
        {"preds": SCORES[:, None], "target": LABELS[:, None].float(), "index": torch.arange(12)},
    ),
    "retrieval with ignore_index": (
        lambda: em.RetrievalMAP(ignore_index=-1),
        {"preds": SCORES, "target": IGNORED, "indexes": QUERIES},
    ),
    "graded retrieval with ignore_index": (
        lambda: em.RetrievalNormalizedDCG(ignore_index=-1),
        {"preds": SCORES, "target": IGNORED.float(), "indexes": QUERIES, "index": torch.arange(12)},
    ),
    "integer scores": (lambda: em.AUROC(task="binary"), {"preds": (SCORES * 9).long(), "target": LABELS}),
    "large integer scores": (lambda: em.AUROC(task="binary"), {"preds": 2**40 + QUERIES, "target": LABELS}),
    "binned integer scores": (lambda: em.AUROC(task="binary", thresholds=5), {"preds": QUERIES % 2, "target": LABELS}),
    "one-hot bools": (
        lambda: em.Accuracy(task="multiclass", num_classes=3),
        {"preds": torch.eye(3, dtype=torch.bool)[QUERIES], "target": LABELS},
    ),
    "Python floats": (em.Collect, {"score": SCORES, "loss": [0.1] * 12, "boxes": [[0.1, 0.2]] * 12}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_device_agrees_with_the_cpu(device, name):
    make, inputs = CASES[name]
    expected = alone(make(), inputs)
    for metric in make().to(device), make():
        assert_agrees(device, alone(metric, on(device, inputs)), expected)


@pytest.mark.parametrize("make", [em.SpearmanCorrCoef, em.MeanSquaredError, em.Collect])
def test_float64_rows_from_the_host_keep_their_bits(device, make):
    values = 1 + 2**-40 * torch.arange(12, dtype=torch.float64)
    source = make()
    source.update(preds=values, target=values.roll(1), index=torch.arange(12))
    restored = make().to(device)
    restored.restore(source.snapshot())
    assert_agrees(device, restored.compute(), source.compute())
    assert bits(restored.cpu().compute()) == bits(source.compute())


@pytest.mark.parametrize(
    "make",
    [
        em.SpearmanCorrCoef,
        em.MeanSquaredError,
        lambda: em.Exact(torchmetrics.MeanSquaredError()),
        lambda: em.Exact(torchmetrics.MeanSquaredError(), reduce=True),
    ],
)
def test_a_batch_of_float64_arrays_after_one_from_the_device(device, make):
    def evaluate(place):
        metric = make().to(place)
        metric.update(SCORES.to(place), LABELS.float().to(place))
        metric.update(SCORES.double().numpy() / 3, LABELS.double().numpy())
        return metric.compute()

    assert_close(evaluate(device), evaluate("cpu"), 1e-6)


def test_autocast_is_off_within_a_metric(device):
    class Product(em.ExactMetric):
        def contribute(self, preds, target):
            return {"product": em.Sum(torch.bmm(preds[:, None], target[..., None]).flatten())}

        def finish(self, data):
            assert not torch.is_autocast_enabled(device)
            return data.mean("product")

    inputs = on(device, dict.fromkeys(["preds", "target"], torch.full((3, 2), 1 + 2**-11)))
    with torch.autocast(device, torch.float16):
        assert torch.bmm(*[inputs["preds"][None, :2]] * 2).dtype == torch.float16
        assert alone(Product(), inputs) == 2 * (1 + 2**-11) ** 2


@pytest.mark.standin
def test_counts_under_a_torch_whose_mps_cannot_add_int64_by_index(device, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    preds, target, owner = on(device, (torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 2, 0]), torch.arange(4) // 2))
    for rows in {}, {"sample_weight": [2.0] * 4}, {"index": [7, 8], "owner": owner}:
        metric = em.MulticlassAccuracy(3, average="micro").to(device)
        metric.update(preds, target, **rows)
        assert metric.compute() == 0.75
