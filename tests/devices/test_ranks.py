"""Several processes with CUDA tensors, under gloo and NCCL. On the stand-in, gloo is passed off as NCCL."""

import pytest
import torch

import exactmetrics as em
from tests.catalogue.table import TABLE
from tests.devices.helpers import WAYS, on
from tests.helpers import bits, feed

BACKENDS = ["nccl", "cpu:gloo,cuda:nccl", "gloo"]


@pytest.fixture(params=BACKENDS)
def backend(request, cuda):
    if "nccl" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    return request.param


def own_gpu():
    """On the stand-in, "cuda" without an index is always the first GPU."""
    return f"cuda:{torch.cuda.current_device()}"


def evaluate_rows(rank, ranks, numbers, options):
    device = own_gpu()

    def evaluate(row, way):
        return bits(feed(row.make(**options).to(device), on(device, row.inputs()), rank, ranks, way, 14).compute())

    return {str(TABLE[number]): evaluate(TABLE[number], WAYS[1 + number % 2]) for number in numbers}


@pytest.mark.parametrize("compute_on_cpu", [False, True], ids=["on the device", "compute_on_cpu"])
def test_the_catalogue_under_each_backend(pool, backend, compute_on_cpu, pytestconfig):
    numbers, options = range(len(TABLE)), {"compute_on_cpu": compute_on_cpu}
    if pytestconfig.getoption("standin"):  # it is slow, so the six runs take every seventh row each
        numbers = numbers[BACKENDS.index(backend) + 3 * compute_on_cpu :: 7]
    expected = pool.run(1, evaluate_rows, 1, numbers, options, backend=backend, timeout=300)
    assert pool.run(2, evaluate_rows, 2, numbers, options, backend=backend, timeout=300) == expected * 2


@pytest.mark.hardware
def test_all_gather_and_its_gradient(pool, backend):
    def run(rank):
        x = torch.full((2 * rank, 3), 1.0, device="cuda", requires_grad=True)
        mixed = torch.tensor([rank], device=["cpu", "cuda"][rank])
        gathered, numbers, names = em.all_gather((x, mixed, [str(rank)]))
        (gathered.sum() * (rank + 1)).backward()
        assert (gathered.device, numbers.device) == (x.device, mixed.device)
        return gathered.tolist(), numbers.tolist(), names, x.grad.tolist()

    common = [[1.0] * 3] * 2, [0, 1], ["0", "1"]
    assert pool.run(2, run, backend=backend) == [(*common, []), (*common, [[3.0] * 3] * 2)]
