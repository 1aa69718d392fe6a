"""Passes gloo off as NCCL, which takes only CUDA tensors and needs a GPU for each rank."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from . import counts
from .device import map_tensors, retag

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all_single", "broadcast")


@contextmanager
def pretend_nccl(backend="nccl"):
    """Within the block, gloo groups behave as if they were made with `backend`: "nccl" or "cpu:gloo,cuda:nccl"."""
    config = "cuda:nccl" if backend == "nccl" else backend
    collectives = {name: _as_nccl(getattr(dist, name), dist.all_gather, "cpu:" in config) for name in _COLLECTIVES}
    with mock.patch.multiple(dist, get_backend_config=lambda group=None: config, **collectives):
        yield


def _as_nccl(collective, all_gather, takes_host_tensors):
    def call(*args, group=None, **kwargs):
        devices = set()
        map_tensors(lambda tensor: devices.add(tensor.device), args)
        (device,) = devices
        if device.type == "cpu" and not takes_host_tensors:
            raise RuntimeError("No backend type associated with device type cpu")
        if device.type != "cpu":
            used = torch.zeros(dist.get_world_size(group), 1, dtype=torch.int64)
            all_gather(list(used), torch.tensor([device.index]), group=group)
            if len(used.unique()) < len(used):
                raise RuntimeError("NCCL error: invalid usage. Duplicate GPU detected")
            counts.add("collectives")
        return collective(*map_tensors(lambda tensor: retag(tensor, torch.device("cpu")), args), group=group, **kwargs)

    return call
