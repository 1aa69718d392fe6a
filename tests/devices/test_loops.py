"""What an evaluation script does, on a device and in deterministic mode."""

import io

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.utilities import dim_zero_cat

import exactmetrics as em
import exactmetrics.functional as F
from exactmetrics._nested import leaves
from tests.devices.helpers import assert_agrees, on
from tests.functional.test_functions import STOCK, calls_of
from tests.helpers import alone, assert_close, bits

pytestmark = pytest.mark.usefixtures("deterministic")
LOGITS, LABELS = 3 * torch.arange(123.0).view(41, 3).sin(), torch.arange(41) % 3


def collection():
    options = {"task": "multiclass", "num_classes": 3}
    kinds = em.Accuracy, em.F1Score, em.ConfusionMatrix, em.AUROC, em.AveragePrecision, em.CalibrationError
    return em.MetricCollection([kind(**options) for kind in kinds])


class Hits(em.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("hits", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("best", [], dist_reduce_fx="cat")

    def update(self, preds, target):
        self.hits += (preds.argmax(1) == target).sum()
        self.best.append(preds.amax(1))

    def compute(self):
        return self.hits, dim_zero_cat(self.best)


@pytest.mark.parametrize("make", [collection, Hits])
@pytest.mark.parametrize("trim", [False, True])
def test_a_tracked_loop_with_forward_on_three_ranks(device, make, trim):
    def evaluate(rank):
        metrics, dataset = make().to(device), TensorDataset(LOGITS, LABELS)
        loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 3, rank))
        with torch.inference_mode():
            for batch in em.track(loader, metrics, trim=trim):
                assert {value.device.type for _, value in leaves(metrics(*on(device, batch)))} == {device}
        return bits(metrics.compute())

    expected = alone(make().to(device), on(device, {"preds": LOGITS, "target": LABELS}))
    assert_agrees(device, expected, alone(make(), {"preds": LOGITS, "target": LABELS}))
    assert em.testing.simulate(3, evaluate) == [bits(expected)] * 3


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_collection_goes_on_from_each_stored_form(device):
    early, late = (on(device, {"preds": LOGITS[rows], "target": LABELS[rows]}) for rows in torch.arange(41).chunk(2))
    first, loaded, restored = (collection().to(device) for _ in range(3))
    first.persistent(True)
    first.update(**early)
    loaded.load_state_dict(on(device, through_a_file(first.state_dict())))  # as with map_location=device
    for name, metric in first.items():
        restored[name].restore(on(device, through_a_file(metric.snapshot())))
    found = [bits(alone(each, late)) for each in (through_a_file(first), first.clone(), loaded, restored)]
    assert found == [bits(alone(first, late))] * 4


@pytest.mark.parametrize(
    "make", [em.classification.BinaryAccuracy, em.classification.BinaryAUROC, em.MeanAbsoluteError]
)
@pytest.mark.filterwarnings("ignore:.*undefined in")
def test_closed_forms_and_values_per_sample(device, make):
    def evaluate(place):
        baseline, candidate = make(keep_samples=True).to(place), make(keep_samples=True).to(place)
        for metric, column in (baseline, 0), (candidate, 1):
            metric.update(*on(place, [LOGITS[:, column], LABELS % 2]))
        estimates = em.interval(baseline, replicates=9), em.compare(baseline, candidate, replicates=9)
        return [(each.low, each.high) for each in estimates], em.per_sample(baseline)

    assert_agrees(device, evaluate(device), evaluate("cpu"))


@pytest.mark.parametrize("name", sorted(STOCK))
def test_a_function_leaves_its_result_on_the_device(device, name):
    function = getattr(getattr(F, STOCK[name][0]), name)
    inputs, options = next(call for call in calls_of(name) if call[1].get("task") != "binary")
    inputs = on(device, inputs)
    found = function(*inputs, **options)
    assert {value.device.type for _, value in leaves(found) if torch.is_tensor(value)} == {device}
    assert_agrees(device, found, function(*on("cpu", inputs), **options))


@pytest.mark.hardware
def test_forward_and_functions_carry_a_gradient(device):
    def gradient(place, loss):
        preds = LOGITS[:, 0].to(place, copy=True).requires_grad_()
        loss(preds, LOGITS[:, 1].to(place)).backward()
        return preds.grad

    for loss in em.MeanSquaredError(differentiable=True).to(device), F.mean_squared_error:
        assert_close(gradient(device, loss), gradient("cpu", torch.nn.functional.mse_loss), 1e-6)
