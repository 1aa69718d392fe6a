"""Metrics give the same values and stored states with the C extension and without."""

import pytest
import torch

import exactmetrics as em
from exactmetrics.kernels import extension
from tests.helpers import bits

METRICS = {
    "mse": (em.MeanSquaredError, ()),
    "mse of images": (em.MeanSquaredError, (20, 20)),
    "mae of columns": (lambda: em.MeanAbsoluteError(num_outputs=3), (3,)),
    "r2": (em.R2Score, ()),
    "r2 of columns": (em.R2Score, (3,)),
    "mean": (em.MeanMetric, ()),
    "psnr": (lambda: em.PeakSignalNoiseRatio(1.0), (3, 9, 9)),
}
KEYWORDS = {
    "plain": lambda ids: {},
    "index": lambda ids: {"index": ids},
    "weights": lambda ids: {"sample_weight": ids % 7 / 3},
}


@pytest.mark.parametrize("keywords", KEYWORDS)
@pytest.mark.parametrize("name", METRICS)
def test_the_extension_changes_no_bit(name, keywords):
    def run():
        (make, row), generator = METRICS[name], torch.Generator().manual_seed(0)
        metric, dtypes = make(), [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.float32]
        for ids, dtype in zip(torch.arange(700).split([3, 600, 1, 6, 90]), dtypes, strict=True):
            preds, target = (5 * torch.randn(2, len(ids), *row, generator=generator, dtype=torch.float64)).to(dtype)
            metric.update(preds, target, **KEYWORDS[keywords](ids))
            preds.zero_(), target.zero_()  # the caller may reuse its buffers
        return bits(metric.compute()), metric.snapshot()["state"].tolist()

    with extension.using(None):
        expected = run()
    assert run() == expected


def test_a_subclass_that_contributes_in_its_own_way_is_asked():
    class Shifted(em.MeanSquaredError):
        def contribute(self, preds, target):
            return super().contribute(preds + 1, target)

    metric = Shifted()
    for _ in range(3):
        metric.update(torch.ones(2), torch.zeros(2))
    assert metric.compute() == 4


@pytest.mark.parametrize("ones", [torch.ones(2).to(torch.float8_e5m2), torch.full((2,), -1j).conj().imag])
def test_tensors_that_numpy_cannot_view(ones):
    metric = em.MeanSquaredError()
    for step in range(3):
        metric.update(torch.full((2,), 3.0), ones, index=torch.arange(2) + 2 * step)
    assert metric.compute() == 4


@pytest.mark.parametrize("odd_first", [False, True])
def test_products_of_tensors_that_numpy_cannot_view(odd_first):
    plain, other = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0.5, 3.0, 2.0])

    def correlation(values, **keywords):
        metric = em.PearsonCorrCoef()
        for _ in range(3):
            metric.update(*(values, other)[:: 1 if odd_first else -1], **keywords)
        return metric.compute()

    assert correlation((plain * -1j).conj().imag) == correlation(plain)
    weights = {"sample_weight": other}
    assert correlation(plain.to(torch.float8_e5m2), **weights) == correlation(plain, **weights)


@pytest.mark.parametrize("stride", [1, -1, 2**40])
@pytest.mark.parametrize("again", [[], [0], [5], [9]])
def test_a_copy_is_found_among_ordered_close_and_scattered_ids(stride, again):
    metric = em.MeanMetric(duplicates="first")
    for ids in range(6), [*again, *range(6, 10)]:
        ids = torch.tensor(sorted(ids))
        metric.update(ids.double(), index=ids * stride)
    assert (metric.compute(), metric.coverage().duplicates) == (4.5, len(again))
