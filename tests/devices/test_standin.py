"""The stand-in itself: it must count right, and refuse what a GPU refuses."""

import pytest
import torch

from tests.devices.standin import counted

pytestmark = pytest.mark.standin


def test_a_block_is_counted(cuda):
    host = torch.arange(100.0)
    with counted() as counts:
        values = host.to(cuda, non_blocking=True)
        assert (values[:50] + 1).sum().item() == 1275
        values.cpu()
    assert (counts.waits, counts.to_device, counts.to_host, counts.peak) == (2, 400, 400, 604)
    assert counts.names["add"] == counts.names["sum"] == 1
    assert all(site.startswith("tests/devices/test_standin.py:") for site in counts.sites["waits"])


def test_atomic_adds_to_one_address_are_counted(cuda):
    index, ones = torch.tensor([0, 1, 1, 1], device=cuda), torch.ones(4, device=cuda)
    for add in torch.index_add, torch.scatter_add:
        with counted() as counts:
            add(ones, 0, index, ones)
        assert (counts.operators, counts.written, counts.contention) == (1, 16, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.numpy(), "can't convert cuda"),
        (lambda x: x + x.cpu(), "same device"),
        (lambda x: x.long() @ x.long(), "not implemented for"),
        (lambda x: x.cumsum(0), "deterministic"),
        (lambda x: x.median(0), "deterministic"),
        (lambda x: x[0].long().bincount(x[0]), "deterministic"),
    ],
)
def test_what_cuda_refuses(cuda, deterministic, call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(torch.ones(2, 2, device=cuda))


def test_division_by_a_number_on_the_host_is_rounded_twice(cuda):
    value = torch.tensor([49.0], dtype=torch.float64, device=cuda)
    assert (value / value).item() == 1 != (value / 49).item()
