"""Passes gloo off as NCCL, which takes only CUDA tensors, needs a GPU for each rank, and has a watchdog."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from . import counts
from .device import map_tensors, retag

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all_single", "broadcast")


class Watchdog(BaseException):
    """Stands for the end of the process, with which torch answers a collective that outlasts its group's timeout."""


@contextmanager
def pretend_nccl(backend="nccl"):
    """Within the block, gloo groups behave as if they were made with `backend`: "nccl" or "cpu:gloo,cuda:nccl"."""
    config, unfinished = "cuda:nccl" if backend == "nccl" else backend, set()
    all_gather = dist.all_gather

    def as_nccl(collective):
        def call(*args, group=None, async_op=False):
            devices = set()
            map_tensors(lambda tensor: devices.add(tensor.device), args)
            (device,) = devices
            if device.type == "cpu":
                if "cpu:" not in config:
                    raise RuntimeError("No backend type associated with device type cpu")
                return collective(*args, group=group, async_op=async_op)
            counts.add("collectives")
            indices = torch.zeros(dist.get_world_size(group), 1, dtype=torch.int64)
            on_host = map_tensors(lambda tensor: retag(tensor, torch.device("cpu")), args)
            parts = [all_gather(list(indices), torch.tensor([device.index]), group=group, async_op=True)]
            work = _Work([*parts, collective(*on_host, group=group, async_op=True)], indices, unfinished)
            return work if async_op else work.wait()

        return call

    collectives = {name: as_nccl(getattr(dist, name)) for name in _COLLECTIVES}
    with (
        mock.patch.multiple(dist, get_backend_config=lambda group=None: config, **collectives),
        mock.patch.object(dist.ProcessGroup, "abort", lambda group: unfinished.clear()),
    ):
        yield
    if unfinished:
        raise Watchdog("A collective was given up, but its group was not aborted.")


class _Work:
    """A collective, and beside it a gather of the indices of the GPUs that the ranks used."""

    def __init__(self, parts, indices, unfinished):
        self.parts, self.indices, self.unfinished = parts, indices, unfinished
        unfinished.add(self)

    def is_completed(self):
        return all(part.is_completed() for part in self.parts)

    def wait(self, *timeout):
        self.unfinished.discard(self)
        try:
            for part in self.parts:
                part.wait(*timeout)
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise Watchdog(error) from None
            raise
        if len(self.indices.unique()) < len(self.indices):
            raise RuntimeError("NCCL error: invalid usage. Duplicate GPU detected")
