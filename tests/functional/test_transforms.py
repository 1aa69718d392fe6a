"""Under a transform or a trace, a function is TorchMetrics' own in our dtypes."""

import pytest
import torch
import torchmetrics.functional as stock
from torch.autograd import forward_ad

import exactmetrics.functional as F
from tests.helpers import bits, needs_torchscript

_GENERATOR = torch.Generator().manual_seed(0)
PREDS, TARGET = torch.rand(2, 6, 3, generator=_GENERATOR)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, preds, target):
        return self.function(preds, target)


def with_tangent(function):
    def call(preds, target):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(preds, target), target)).tangent

    return call


def one_graph(function):
    return torch.compile(function, backend="eager", fullgraph=True)


TRANSFORMS = {
    "grad": torch.func.grad,
    "vmap": torch.vmap,
    "gradients by sample": lambda function: torch.vmap(torch.func.grad(function)),
    "forward mode": with_tangent,
    "one graph": one_graph,
    "export": lambda function: torch.export.export(Model(function), (TARGET + 1, TARGET)).module(),
    "trace": lambda function: torch.jit.trace(function, (TARGET + 1, TARGET)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit", "ignore::FutureWarning")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[needs_torchscript] * (n == "trace")) for n in TRANSFORMS])
def test_the_stock_result(name):
    found = TRANSFORMS[name](lambda preds, target: F.mean_squared_error(preds, target, squared=False))(PREDS, TARGET)
    expected = TRANSFORMS[name](lambda preds, target: stock.mean_squared_error(preds, target, False).double())
    assert bits(found) == bits(expected(PREDS, TARGET))


def test_one_graph_has_the_gradient():
    preds = PREDS.clone().requires_grad_()
    one_graph(F.mean_squared_error)(preds, TARGET).backward()
    torch.testing.assert_close(preds.grad, 2 * (PREDS - TARGET) / PREDS.numel())


@pytest.mark.xfail(torch.__version__ < "2.7", reason="torch 2.6 cannot trace how TorchMetrics reads `task`")
def test_counts_are_int64():
    def counts(package):
        return lambda preds, target: package.stat_scores(preds, target, "binary", validate_args=False)

    labels = TARGET.round().long()
    assert bits(one_graph(counts(F))(labels, labels)) == bits(counts(stock)(labels, labels).long())


def test_a_graph_that_may_break_keeps_the_exact_value():
    compiled = torch.compile(lambda preds, target: F.mean_squared_error(preds + 0, target), backend="eager")
    assert compiled(PREDS, TARGET) == F.mean_squared_error(PREDS, TARGET) != stock.mean_squared_error(PREDS, TARGET)
