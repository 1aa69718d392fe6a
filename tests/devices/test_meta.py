"""What the meta device can show of an accelerator, with any version of torch. Its tensors have no values."""

import pytest
import torch
import torch.distributed as dist

import exactmetrics as em
from exactmetrics.distributed import transport
from tests.devices.helpers import rows_where, update_in_every_way, validates


@rows_where(validates)
def test_update_reads_no_value_without_validation(row):
    update_in_every_way(row, "meta")  # whatever would wait for a value raises


def test_the_meta_device_shows_a_wait():
    with pytest.raises((RuntimeError, NotImplementedError), match=r"[Mm]eta"):
        em.Accuracy(task="binary").update(torch.rand(3, device="meta"), torch.ones(3, device="meta"))


@pytest.mark.parametrize(
    ("backends", "header", "payload"),
    [
        ("cpu:gloo,meta:nccl", "cpu", "meta"),
        ("cpu:gloo,meta:gloo", "cpu", "cpu"),
        ("cpu:gloo", "cpu", "cpu"),
        ("meta:nccl", "meta", "meta"),
    ],
)
def test_where_bytes_are_staged(pool, backends, header, payload):
    def run(rank):
        with pytest.MonkeyPatch.context() as patch:  # the meta device stands in for a GPU
            patch.setattr(dist, "get_backend_config", lambda group: backends)
            link = transport.connect(device=torch.device("meta"))
        return link.device.type, link.near(torch.device("meta")).device.type

    assert pool.run(2, run) == [(header, payload)] * 2
