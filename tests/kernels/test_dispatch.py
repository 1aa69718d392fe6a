"""The dispatcher chooses by device, and no other file does."""

import ast
import re
from pathlib import Path

import pytest
import torch

import exactmetrics
from exactmetrics.kernels import dispatch, floats, histograms

PACKAGE = Path(exactmetrics.__file__).parent
MAY_ASK = {
    "kernels/dispatch.py",
    "distributed/transport.py",  # a process group has a backend for each type of device, and must be given its tensors
}

FLAGS = {f"is_{kind}" for kind in ("cpu", "cuda", "mps", "xpu", "meta", "xla")} | {"get_device"}
DEVICE = re.compile(r"torch\.device\(.*\)|'(cpu|cuda|mps|xpu|meta|xla)(:\d+)?'")


def asks_for_the_device(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        owner = ast.unparse(node.value)
        return node.attr in FLAGS or (node.attr == "type" and (owner.endswith("device") or bool(DEVICE.match(owner))))
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        return any(DEVICE.fullmatch(ast.unparse(each)) for side in sides for each in getattr(side, "elts", [side]))
    return False


def questions(source: str) -> list[str]:
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if asks_for_the_device(node)]


def test_only_the_dispatcher_asks_which_device_it_is_on():
    found = {path.relative_to(PACKAGE).as_posix(): questions(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert all(found[name] for name in MAY_ASK)
    assert {name: asked for name, asked in found.items() if asked and name not in MAY_ASK} == {}


@pytest.mark.parametrize(
    "source", ["x.is_mps", "self._device.type", "str(d) == 'cuda:0'", "d != torch.device('cpu')", "k in ('cpu', 'mps')"]
)
def test_the_scan_finds_each_way_to_ask(source):
    assert questions(source)


def test_the_scan_allows_moving_tensors_and_comparing_their_devices():
    assert not questions("x.to('cpu') if x.device != y.device else torch.zeros(1, device='cpu').type(y.dtype)")


def test_a_kernel_runs_the_version_for_its_first_argument(monkeypatch):
    monkeypatch.setattr(dispatch, "KERNELS", {})
    which = dispatch.kernel(device=lambda x, n: ("device", n))(lambda x, n: ("reference", n))
    assert which(torch.ones(1), 2) == ("reference", 2)
    assert which(torch.ones(1, device="meta"), 3) == ("device", 3)


class Accelerated(torch.Tensor):
    """A tensor that claims to be on Apple's MPS, until it is copied to the host."""

    is_cpu, device = False, torch.device("mps")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_float64_work_leaves_a_device_without_float64():
    values, cells = torch.tensor([[0.1, 0.2, 0.3]]), torch.tensor([[0, 1, 0]])
    moved = floats.accumulate(values.as_subclass(Accelerated), cells.as_subclass(Accelerated), 2)
    assert type(moved) is torch.Tensor and torch.equal(moved, floats.accumulate(values, cells, 2))
    assert type(dispatch.where_float64_works(values.as_subclass(Accelerated))) is torch.Tensor
    assert dispatch.where_float64_works(values.to("meta")).is_meta
    widest = [dispatch.widest_float(torch.device(kind)) for kind in ("cpu", "cuda", "mps")]
    assert widest == [torch.float64, torch.float64, torch.float32]


def test_a_histogram_too_large_for_memory_is_not_blamed_on_the_labels():
    with pytest.raises(MemoryError):
        histograms.histogram(torch.tensor([0, 1]), 2**58, (1, 2**58))
    with pytest.raises(exactmetrics.InputError, match="Bins must lie in 0 to 1"):
        histograms.histogram(torch.tensor([0, 2**58]), 3, (1, 3))
