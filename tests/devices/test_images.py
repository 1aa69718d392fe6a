"""SSIM and its multi-scale form on a device."""

import pytest
import torch

import exactmetrics as em
from tests.devices.standin import counted
from tests.helpers import bits

SSIM, MULTISCALE = em.StructuralSimilarityIndexMeasure, em.MultiScaleStructuralSimilarityIndexMeasure
NOISE, TARGET = torch.rand(2, 8, 3, 61, 67, generator=torch.Generator().manual_seed(0))
PREDS = TARGET.lerp(NOISE, 0.3)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize(
    "make",
    [
        lambda: SSIM(data_range=255, reduction="none"),
        lambda: SSIM(data_range=(16, 235), border="valid", return_contrast_sensitivity=True),
        lambda: MULTISCALE(betas=(0.2, 0.3, 0.5), reduction="none"),
    ],
    ids=["ssim", "valid", "multiscale"],
)
def test_a_gpu_gives_the_bits_of_the_cpu(cuda, make, dtype):
    inputs = [(255 * each[:2]).to(dtype) for each in (PREDS, TARGET)]
    assert bits(make().to(cuda)(*(each.to(cuda) for each in inputs))) == bits(make()(*inputs))


@pytest.mark.standin
@pytest.mark.parametrize(("cls", "options", "waits"), [(SSIM, {}, 0), (MULTISCALE, {"betas": (0.5, 0.5)}, 1)])
def test_a_larger_batch_takes_no_more_operators(cuda, cls, options, waits):
    operators = []
    for rows in 2, 8:
        metric = cls(data_range=1.0, reduction="none", **options).to(cuda)
        inputs = [each[:rows].to(cuda) for each in (PREDS, TARGET)]
        with counted() as counts:
            metric.update(*inputs)
        assert counts.waits == waits
        operators.append(counts.operators)
    assert operators[0] == operators[1]
