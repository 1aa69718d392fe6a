"""Lists of images of different sizes."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from tests.helpers import assert_close, bits, feed

SSIM, MULTISCALE = em.StructuralSimilarityIndexMeasure, em.MultiScaleStructuralSimilarityIndexMeasure
GENERATOR = torch.Generator().manual_seed(0)
TARGET = [torch.rand(3, *size, generator=GENERATOR) for size in [(12, 15), (16, 12), (16, 12), (13, 13), (14, 20)]]
INPUTS = {"preds": [each.sqrt() for each in TARGET], "target": TARGET}
METRICS = {
    "psnr": lambda: em.PeakSignalNoiseRatio(1.0),
    "mean psnr": lambda: em.PeakSignalNoiseRatio(1.0, dim=(1, 2, 3)),
    "each psnr": lambda: em.PeakSignalNoiseRatio(1.0, dim=-1, reduction="none"),
    "ssim": lambda: SSIM(data_range=1.0),
    "ssim without a range": SSIM,
    "maps": lambda: SSIM(data_range=1.0, return_full_image=True),
    "maps without a range": lambda: SSIM(return_full_image=True),
    "multiscale": lambda: MULTISCALE(data_range=1.0, betas=(0.5, 0.5)),
    "multiscale without a range": lambda: MULTISCALE(betas=(0.5, 0.5)),
}
every_metric = pytest.mark.parametrize("make", METRICS.values(), ids=METRICS)


def one_by_one(make):
    metric = make()
    for preds, target in zip(*INPUTS.values(), strict=True):
        metric.update(preds[None], target[None])
    return bits(metric.compute())


@every_metric
def test_a_list_is_a_batch(make):
    expected, metric = one_by_one(make), make()
    assert bits(metric(**INPUTS)) == expected
    metric.update([], [])
    assert bits(metric.compute()) == expected
    assert bits(make()(*([each.numpy() for each in images] for images in INPUTS.values()))) == expected
    restored = make()
    restored.restore(metric.snapshot())
    assert bits(restored.compute()) == expected


@every_metric
@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_lists_on_padded_ranks(make, way):
    values = em.testing.simulate(2, lambda rank: feed(make(), INPUTS, rank, 2, way, batch_size=3).compute())
    assert bits(values) == [one_by_one(make)] * 2


@pytest.mark.parametrize("trim", [False, True])
def test_lists_in_a_collection_with_weights_and_slices(trim):
    names, weights = ["mean psnr", "ssim", "multiscale"], torch.tensor([1, 0.5, 2, 0, 3], dtype=torch.float64)

    def evaluate(rank):
        metrics = em.MetricCollection({name: METRICS[name]() for name in names})
        for rows in em.track(
            DataLoader(range(5), 2, sampler=DistributedSampler(range(5), 2, rank)), metrics, trim=trim
        ):
            lists = ([images[row] for row in rows] for images in INPUTS.values())
            metrics.update(*lists, sample_weight=weights[rows], slices={"late": rows > 1})
        return metrics.compute(), em.by_slice(metrics)

    values, slices = em.testing.simulate(2, evaluate)[1]
    for name in names:
        each = torch.stack([METRICS[name]()([x], [y]) for x, y in zip(*INPUTS.values(), strict=True)])
        assert_close(values[name], each @ weights / weights.sum())
        assert_close(slices[name][True], each[2:] @ weights[2:] / weights[2:].sum())


@every_metric
def test_one_bad_pair_refuses_the_whole_list(make):
    metric = make()
    expected = bits(metric(**INPUTS))
    with pytest.raises(em.InputError, match=r"entry 4.*same shape"):
        metric.update(INPUTS["preds"], [*TARGET[:4], TARGET[0]])
    assert bits(metric.compute()) == expected
