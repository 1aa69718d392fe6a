"""Our collectives through NCCL in a world of one, which one GPU is enough for. `connect` would skip them there."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import exactmetrics as em
from exactmetrics.distributed import Peers, codec, transport
from exactmetrics.distributed.peers import _Step

every_config = pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])


@every_config
@pytest.mark.parametrize("staged_bytes", [transport.STAGED_BYTES, 1000])
def test_every_collective(pool, cuda, backend, staged_bytes):
    def run(rank):
        link = transport.transport_of(dist.group.WORLD, None, None)
        link.roll_call()
        with mock.patch.object(transport, "STAGED_BYTES", staged_bytes):
            for device, each in [("cpu", link), (cuda, link), (cuda, link.near(torch.device(cuda, 0)))]:
                for rows in 0, 1, 3001:
                    raw, totals = torch.arange(rows, device=device).byte(), torch.arange(rows, device=device) << 50
                    table = raw[:, None].expand(-1, 3)
                    assert each.all_to_all(table, [rows], [rows]).tolist() == table.tolist()
                    if rows:
                        assert each.all_gather(raw).tolist() == [raw.tolist()]
                        assert each.broadcast(raw.clone(), 0).tolist() == raw.tolist()
                        assert each.all_reduce(totals.clone(), "sum").tolist() == totals.tolist()
                        assert each.all_reduce(-totals, "max").tolist() == (-totals).tolist()
        return True

    assert pool.run(1, run, backend=backend) == [True]


@every_config
def test_headers_and_long_messages(pool, cuda, backend):
    def run(rank):
        peers = Peers(transport.transport_of(dist.group.WORLD, 30, torch.device(cuda, 0)), "a test")
        messages = [peers._open(_Step.GATHER, value)[0] for value in ("short", "long" * 1000)]
        return [codec.decode(message) for message in messages]

    assert pool.run(1, run, backend=backend) == [["short", "long" * 1000]]


@pytest.mark.hardware
def test_a_stalled_collective_raises_and_the_process_lives_on(pool, cuda):
    def run(rank):
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"  # or the watchdog would wait a minute to strike
        group, values = dist.new_group(timeout=timedelta(seconds=2)), torch.ones(4, device=cuda)
        link = transport.transport_of(group, None, None).near(values.device)
        link.all_reduce(values, "sum")
        torch.cuda._sleep(8 * 10**9)  # cycles, so about four seconds, which the next collective has to wait for
        with pytest.raises(em.SyncError, match="Raise the timeout of the process group"):
            link.all_reduce(values, "sum")
        torch.cuda.synchronize()
        time.sleep(3)  # the watchdog would have struck by now
        return transport.transport_of(dist.group.WORLD, None, None).all_reduce(values, "sum").tolist()

    assert pool.run(1, run, backend="nccl") == [[1.0] * 4]
    assert pool.run(1, lambda rank: dist.get_world_size(), backend="nccl") == [1]
