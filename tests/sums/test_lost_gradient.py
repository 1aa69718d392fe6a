"""An aggregator's value has no gradient. It warns in a loss, and nowhere else."""

import copy
import io

import pytest
import torch

import exactmetrics as em
from tests.frameworks.modules import Trainable, agreed, module, trainer

pytestmark = pytest.mark.filterwarnings("error:.*combined with a tensor")


def losses():
    return torch.tensor([1.0, 2.0], requires_grad=True) * 2


def assigned(loss, value):
    loss[0] = value


@pytest.mark.parametrize("make", [em.MeanMetric, em.SumMetric, em.MaxMetric, em.CatMetric, em.RunningMean])
def test_every_aggregator_warns_in_a_loss(make):
    loss = losses()
    with pytest.warns(UserWarning, match="combined with a tensor that requires grad.*differentiable=True") as caught:
        total = loss + make()(loss)
    assert type(total) is torch.Tensor and caught[0].filename == __file__
    assert make(differentiable=True)(loss).requires_grad
    assert (loss + make(differentiable=False)(loss) + make()(loss).detach() + make()(loss.detach())).requires_grad


@pytest.mark.parametrize(
    "combine",
    [
        lambda loss, value: 0.5 * value.float().sqrt() + loss,
        lambda loss, value: loss.add_(value.to(loss)),
        lambda loss, value: torch.stack([loss.sum(), value]),
        lambda loss, value: torch.mul(loss, other=value),
        assigned,
    ],
)
def test_any_way_into_a_loss_warns(combine):
    loss = losses()
    with pytest.warns(UserWarning, match="combined with a tensor that requires grad"):
        combine(loss, em.MeanMetric()(loss))


def test_otherwise_it_is_a_plain_tensor():
    loss, plain = losses(), torch.tensor(3.0, dtype=torch.float64)
    value = em.MeanMetric()(loss)
    assert value.numpy() == value.item() == float(value) == 3 and not value.requires_grad
    assert (repr(value), f"{value:.2f}", f"{value}") == (repr(plain), "3.00", "3.0")
    torch.testing.assert_close(value, plain)
    assert (loss > value).tolist() == [False, True]
    assert (loss.to(value) + value.data + torch.zeros_like(value)).requires_grad
    with torch.no_grad():
        assert (loss + value).tolist() == [5, 7]
    torch.save(value, file := io.BytesIO())
    for each in copy.deepcopy(value), torch.load(io.BytesIO(file.getvalue()), weights_only=True):
        assert type(each) is torch.Tensor and each == 3
    for metric in em.MaxMetric(), em.CatMetric():
        metric.update(value)
        assert type(copy.deepcopy(metric).compute()) is torch.Tensor and metric.compute() == 3
    with pytest.raises(RuntimeError, match="does not require grad"):
        value.backward()


def test_in_compiled_code():
    metric = em.MeanMetric()

    @torch.compile(backend="aot_eager")
    def step(values):
        loss = values.square().mean()
        return loss, 2 * metric(loss)

    assert step(torch.tensor([1.0, 3.0], requires_grad=True)) == (5, 10)


def test_lightning_logs_it(pool):
    class Steps(Trainable):
        def __init__(self):
            super().__init__()
            self.loss, self.running = em.MeanMetric(), em.RunningMean()

        def training_step(self, rows, batch_idx):
            loss = self.weight * 0 + 3
            self.log("value", self.loss(loss), on_epoch=True, batch_size=1, sync_dist=True)
            self.running(loss)
            self.log("running", self.running)
            return loss

    def run(rank):
        (fitting := trainer()).fit(module(Steps), torch.utils.data.DataLoader(range(4), 2))
        return [fitting.callback_metrics[name].item() for name in ("value_epoch", "running")]

    assert agreed(pool, run) == [3, 3]
