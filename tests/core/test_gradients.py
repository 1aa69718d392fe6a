"""`forward` returns our value with TorchMetrics' gradient, or says that it does not."""

import copy
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torchmetrics.image import StructuralSimilarityIndexMeasure as SSIM

import exactmetrics as em
from tests.helpers import bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rand(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def gradient(function, preds, *rest, **keywords):
    """The value, and the gradient of a sum that weighs each of its parts differently."""
    preds = preds.detach().requires_grad_()
    value = function(preds, *rest, **keywords)
    parts = list(value.values()) if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    sum(weight * part.sum() for weight, part in enumerate(parts, 1) if part.requires_grad).backward()
    return value, preds.grad


def native(name, **options):
    return lambda **ours: getattr(em, name)(**options, **ours), lambda: getattr(tm, name)(**options)


def wrapped(make):
    return lambda **ours: em.Exact(make(), **ours), make


COLUMNS, IMAGES = (rand(9, 2), rand(9, 2, seed=1)), (rand(2, 1, 16, 16), rand(2, 1, 16, 16, seed=1))
CASES = {
    "mse": (*native("MeanSquaredError", squared=False, num_outputs=2), COLUMNS),
    "mae": (*native("MeanAbsoluteError"), COLUMNS),
    "mape": (*native("MeanAbsolutePercentageError"), COLUMNS),
    "r2": (*native("R2Score", adjusted=2, multioutput="raw_values"), COLUMNS),
    "variance": (*native("ExplainedVariance"), COLUMNS),
    "pearson": (*native("PearsonCorrCoef", num_outputs=2), COLUMNS),
    "perplexity": (
        lambda **ours: em.Perplexity(ignore_index=0, **ours),
        lambda: tm.text.Perplexity(ignore_index=0),
        (rand(2, 3, 4), torch.tensor([[0, 1, 2], [3, 3, 0]])),
    ),
    "ssim": (*wrapped(lambda: SSIM(data_range=1.0)), IMAGES),
    "tuple": (*wrapped(lambda: SSIM(data_range=1.0, return_full_image=True)), IMAGES),
    "dict": (*wrapped(lambda: tm.MetricCollection([tm.MeanSquaredError(), tm.MeanAbsoluteError()])), COLUMNS),
    "wrapper": (*wrapped(lambda: tm.MultioutputWrapper(tm.MeanSquaredError(), 2)), COLUMNS),
}
every_case = pytest.mark.parametrize(("ours", "stock", "inputs"), CASES.values(), ids=CASES)


@every_case
def test_our_bits_with_the_stock_gradient(ours, stock, inputs):
    metric, plain = ours(differentiable=True), ours(differentiable=False)
    assert metric.is_differentiable and not plain.is_differentiable and not ours().is_differentiable
    for _ in range(2):
        value, found = gradient(metric, *inputs)
        assert bits(value) == bits(plain(*inputs))
        assert bits(found) == bits(gradient(stock(), *inputs)[1])
    assert bits(copy.deepcopy(metric).compute()) == bits(plain.compute())  # a tensor with a graph cannot be copied
    plain.restore(metric.snapshot())


@every_case
def test_released_classes_warn_once_unless_told(ours, stock, inputs):
    metric, preds = ours(), inputs[0].clone().requires_grad_()
    metric(*inputs), metric.update(preds, inputs[1]), ours(differentiable=False)(preds, inputs[1])
    with torch.no_grad():
        metric(preds, inputs[1])
    with pytest.warns(UserWarning, match="differentiable=True.*differentiable=False") as caught:
        value = metric(preds, inputs[1])
    assert [warning.filename for warning in caught] == [__file__]
    assert not getattr(value, "requires_grad", False)
    metric(preds, inputs[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    inputs = [each.to(dtype) for each in COLUMNS]
    value, found = gradient(em.MeanSquaredError(differentiable=True), *inputs)
    assert bits(value) == bits(em.MeanSquaredError()(*inputs))
    assert bits(found) == bits(gradient(tm.MeanSquaredError(), *inputs)[1])


def test_autocast_changes_the_gradient_as_in_torchmetrics_but_not_the_value():
    metric = em.Exact(SSIM(data_range=1.0), differentiable=True)
    with torch.autocast("cpu", torch.bfloat16):
        (value, found), (_, expected) = gradient(metric, *IMAGES), gradient(SSIM(data_range=1.0), *IMAGES)
    assert bits(value) == bits(metric(*IMAGES)) and bits(found) == bits(expected)


def test_infinities():
    metric = em.MeanAbsoluteError(differentiable=True)
    value, found = gradient(metric, torch.tensor([math.inf, -1.0]), torch.zeros(2))
    assert value == math.inf and found.tolist() == [0.5, -0.5]
    value, found = gradient(metric, torch.full((2,), 6e4).half(), torch.zeros(2).half())  # the stock sum overflows
    assert value == 6e4 and found.tolist() == [0.5, 0.5]


def test_second_derivatives_and_the_target():
    preds, target = (torch.tensor([x], requires_grad=True) for x in (3.0, 1.0))
    value = em.MeanSquaredError(differentiable=True)(preds=preds, target=target)
    first, of_target = torch.autograd.grad(value, (preds, target), create_graph=True)
    assert (first, of_target, *torch.autograd.grad(first, preds)) == (4, -4, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda metric, p, t: metric(p, t.numpy()),
        lambda metric, p, t: metric(list(p), t.tolist()),
        lambda metric, p, t: metric(p[..., None], t),
        lambda metric, p, t: metric(p.T, t.T),
        lambda metric, p, t: metric(p, t, index=range(9), slices={"s": [0] * 9}, cluster=range(9), mask=None),
        lambda metric, p, t: tm.MetricCollection({"mse": metric})(p, t, index=range(9))["mse"],
    ],
)
def test_inputs_that_only_we_take(call):
    _, found = gradient(lambda *inputs: call(em.MeanSquaredError(differentiable=True), *inputs), *COLUMNS)
    torch.testing.assert_close(found, gradient(torch.nn.functional.mse_loss, *COLUMNS)[1])


@pytest.mark.parametrize("name", ["MeanSquaredError", "PearsonCorrCoef", "R2Score"])
def test_a_mask(name):
    preds, target = IMAGES
    valid = target > 0.3
    metric = getattr(em, name)(differentiable=True)
    _, found = gradient(metric, preds, target.masked_fill(~valid, math.nan), mask=valid)
    assert bits(found) == bits(gradient(lambda p: getattr(tm, name)()(p[valid], target[valid]), preds)[1])


class Scaled(em.MeanSquaredError):
    def update(self, preds, target):
        super().update(3 * preds, target)

    def compute(self):
        return super().compute().log()


class Halved(em.MeanSquaredError):
    def finish(self, data):
        return super().finish(data) / 2


class Own(em.ExactMetric):
    def contribute(self, preds, target):
        return {"error": em.Sum(preds - target)}

    def finish(self, data):
        return data.mean("error")


def test_a_subclass_around_update_and_compute():
    _, expected = gradient(lambda p, t: (3 * p - t).square().mean().log(), *COLUMNS)
    torch.testing.assert_close(gradient(Scaled(differentiable=True), *COLUMNS)[1], expected)


@pytest.mark.parametrize(
    ("cls", "call", "reason"),
    [
        (em.MeanSquaredError, lambda m, p, t: m(p, t, sample_weight=rand(9)), "sample_weight"),
        (Scaled, lambda m, p, t: m(p, t, sample_weight=rand(9)), "sample_weight"),
        (em.MeanSquaredError, lambda m, p, t: m(p, np.ma.masked_less(t.numpy(), 0.3)), "masked array"),
        (em.MeanSquaredError, lambda m, p, t: m([p[:2], p[2:]], [t[:2], t[2:]]), "in one piece"),
        (em.R2Score, lambda m, p, t: m(p, t, mask=t > 0.3), "several outputs"),
        (em.R2Score, lambda m, p, t: m(p[:1], t[:1]), "TorchMetrics fails.*two samples"),
        (Halved, lambda m, p, t: m(p, t), "its own finish"),
        (Own, lambda m, p, t: m(p, t), "no such metric"),
    ],
)
def test_without_a_right_gradient_only_backward_fails(cls, call, reason):
    preds = COLUMNS[0].clone().requires_grad_()
    value = call(cls(differentiable=True), preds, COLUMNS[1])
    assert bits(value) == bits(call(cls(), *COLUMNS))
    with pytest.raises(em.InputError, match=f"has no gradient for this batch.*{reason}"):
        (preds.sum() + value).backward()
    preds.grad = None
    (preds.sum() + value.detach()).backward()
    assert (preds.grad == 1).all()


@pytest.mark.parametrize("cls", [em.MeanMetric, em.SumMetric, em.MaxMetric])
def test_a_logged_loss_neither_warns_nor_keeps_its_graph(cls):
    loss = rand(3).requires_grad_().mean()
    assert not cls()(loss).requires_grad and not cls().is_differentiable
    assert cls(differentiable=True)(loss).requires_grad


def test_a_mean_that_is_asked_for_its_gradient():
    metric = em.MeanMetric("disable", differentiable=True)
    assert gradient(metric, torch.ones(2), weight=[1, 3])[1].tolist() == [0.25, 0.75]
    values = torch.tensor([1.0, math.nan], requires_grad=True)
    em.MeanMetric(0.0, differentiable=True)(values).backward()
    assert values.grad.tolist() == [0.5, 0] and values[1].isnan()


def test_metrics_without_a_differentiable_twin_are_silent():
    preds, target = rand(9).requires_grad_(), torch.arange(9) % 2
    for metric in Own(), em.BinaryAUROC(), em.Exact(tm.classification.BinaryAccuracy()):
        assert not metric(preds, target).requires_grad and not metric.is_differentiable
    assert not em.BinaryAccuracy(differentiable=True).is_differentiable


def test_a_refused_batch_or_a_warning_made_an_error_changes_nothing():
    metric, preds = em.MeanSquaredError(), rand(3).requires_grad_()
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        metric(preds, rand(3))
    assert metric.update_count == 0
    metric = pickle.loads(pickle.dumps(em.MeanSquaredError(differentiable=True)))
    with pytest.raises(em.InputError, match="3 rows"):
        metric(preds, rand(4))
    assert metric(preds, torch.zeros(3)).requires_grad and metric.update_count == 1
    with pytest.raises(em.InputError, match="differentiable"):
        em.MeanSquaredError(differentiable="yes")
