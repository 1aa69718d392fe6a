import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import exactmetrics as em
from exactmetrics.core.state.totalling import Pending
from tests.helpers import assert_close, bits, feed

PREDS, TARGET = torch.rand(2, 6, 3, 4, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("reduction", ["elementwise_mean", "sum", "none"])
@pytest.mark.parametrize("dim", [1, (1, 3), (-1, -2, -3)])
def test_images_of_two_sizes_have_the_stock_value(dim, reduction):
    metrics = [package.image.PeakSignalNoiseRatio(255, 2.0, reduction, dim) for package in (em, tm)]
    preds, target = (255 * PREDS).byte(), (255 * TARGET).byte()
    for metric in metrics:
        metric.update(preds, target)
        metric.update(preds[:2, :, :3, :2], target[:2, :, :3, :2])
    assert_close(*(metric.compute() for metric in metrics), 1e-5)


@pytest.mark.parametrize("dim", [(0, 1, 2), (), (0, 2)])
def test_with_axis_0_an_update_is_one_image(dim):
    def value(package, rank=0, ranks=1):
        metric = package.image.PeakSignalNoiseRatio(1.0, dim=dim)
        for number in range(rank, 6, ranks):
            metric.update(PREDS[number], TARGET[number], **{"index": [number]} if package is em else {})
        return metric.compute()

    assert_close(value(em), value(tm), 1e-6)
    assert bits(em.testing.simulate(4, lambda rank: value(em, rank, 4))) == [bits(value(em))] * 4


def test_one_error_for_a_whole_batch_warns():
    with pytest.warns(em.InexactWarning, match="depends on the batch size"):
        em.PeakSignalNoiseRatio(1.0, dim=(0, 2, 3)).update(PREDS, TARGET)
    with pytest.warns(em.InexactWarning, match="depends on the batch size"):
        feed(em.PeakSignalNoiseRatio(1.0, dim=0), {"preds": PREDS[:, 0], "target": TARGET[:, 0]}, 0, 1, batch_size=3)


def test_a_large_batch_has_the_bits_of_its_images_and_leaves_nothing_pending():
    preds, target = torch.rand(2, 5, 3, 200, 200, generator=torch.Generator().manual_seed(0))
    whole, single = em.PeakSignalNoiseRatio(1.0), em.PeakSignalNoiseRatio(1.0)
    whole.update(preds, target)
    assert not any(isinstance(total, Pending) for total in whole._state.streams[0].totals.values())
    assert whole.compute() == feed(single, {"preds": preds, "target": target}, batch_size=1).compute()


@pytest.mark.parametrize("trim", [False, True])
def test_three_images_of_three_channels_one_by_one_do_not_pass_for_views(trim):
    def evaluate(rank, ranks):
        metric, data = em.PeakSignalNoiseRatio(1.0), TensorDataset(PREDS[:5], TARGET[:5])
        for batch in em.track(DataLoader(data, 3, sampler=DistributedSampler(data, ranks, rank)), metric, trim=trim):
            for preds, target in zip(*batch, strict=True):
                metric.update(preds, target)
        return metric.compute()

    if trim:
        assert em.testing.simulate(2, lambda rank: evaluate(rank, 2))[0] == evaluate(0, 1)
    else:
        with pytest.warns(em.InexactWarning, match="one sample at a time.*trim=True"):
            em.testing.simulate(2, lambda rank: evaluate(rank, 2))


def test_copies_of_large_images_agree_whatever_batch_they_come_in():
    preds, target = torch.rand(2, 3, 3, 100, 100, generator=torch.Generator().manual_seed(0))

    def evaluate(rank):
        metric, rows = em.PeakSignalNoiseRatio(1.0), torch.tensor([[0, 1, 2], [2]][rank])
        metric.update(preds[rows], target[rows], index=rows)
        return metric.compute()

    assert em.testing.simulate(2, evaluate)[1] == em.PeakSignalNoiseRatio(1.0)(preds, target)


def test_equal_images_give_infinity():
    assert em.PeakSignalNoiseRatio(1.0)(PREDS, PREDS) == torch.inf
    assert em.PeakSignalNoiseRatio(1.0, dim=(1, 2, 3))(PREDS, PREDS) == torch.inf


def test_it_carries_the_stock_gradient():
    preds = PREDS.clone().requires_grad_()
    values = (package.image.PeakSignalNoiseRatio((0.1, 0.9))(preds, TARGET) for package in (em, tm))
    torch.testing.assert_close(*(torch.autograd.grad(value, preds) for value in values))


def test_refusals():
    for data_range in None, 0, (1, 0), (0, 1, 2):
        with pytest.raises(em.InputError, match="data_range"):
            em.PeakSignalNoiseRatio(data_range)
    with pytest.raises(em.InputError, match="nothing is broadcast"):
        em.PeakSignalNoiseRatio(1.0).update(PREDS, TARGET[:, :1])
    with pytest.raises(em.InputError, match="only the axes 0 to 3"):
        em.PeakSignalNoiseRatio(1.0, dim=4).update(PREDS, TARGET)


def test_masks_count_as_zeros_and_ones():
    preds, target, metric = PREDS > 0.5, TARGET > 0.5, em.PeakSignalNoiseRatio(1.0)
    assert bits(metric(preds, target)) == bits(metric(preds.float(), target.float()))
