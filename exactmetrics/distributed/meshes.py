"""Device meshes and their tensors, as ordinary process groups and tensors."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..errors import InputError

_DTENSOR_MODULE = "torch.distributed.tensor"  # never imported here: that is slow, and a DTensor's owner has imported it


def as_group(group: Any) -> Any:
    """The process group of a one-dimensional `DeviceMesh`, such as `mesh["dp"]`. Anything else is returned as it is."""
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise InputError(
            f"A DeviceMesh can stand for a process group only if it has one dimension, but this one has {group.ndim} "
            f"(names: {group.mesh_dim_names}). Pass the dimension along which the samples are split, as in "
            'mesh["dp"] or mesh.get_group(0). If they are split along several, pass None, for all ranks.'
        )
    if group.get_coordinate() is None:
        raise InputError("This rank is not in the DeviceMesh that it was given. Pass each rank its own mesh.")
    return group.get_group()


def whole_tensor(tensor: Tensor) -> Tensor:
    """The whole value of a `DTensor` as an ordinary tensor without a graph. Any other tensor is returned as it is.

    A replicated DTensor gives its local tensor, without communication. One that is sharded or partial is gathered or
    reduced first. Like any operation on such a tensor that is collective: every rank of its mesh must make the call.
    """
    return _local(tensor, keep_row_shards=False) if any_dtensor(tensor) else tensor


def tracked_rows(value: Any, samples: int) -> Any:
    """An argument of a tracked update, whose batch has this many `samples` on this rank.

    A DTensor that is sharded by rows may hold one batch, or a batch for each rank. In the second case every rank
    must count only its own. Anything else is returned as it is.
    """
    if (
        not any_dtensor(value)
        or not any(_shards_rows(each, value) for each in value.placements)
        or len(value) == samples
    ):
        return value
    own = _local(value, keep_row_shards=True)
    if len(own) != samples:
        raise InputError(
            f"A DTensor has {len(value)} rows, {len(own)} of them on this rank, but the tracked batch has {samples} "
            "samples. Pass its .to_local() if each rank's shard comes from that rank's own batch, else .full_tensor()."
        )
    return own


def any_dtensor(*values: Any) -> bool:
    module = sys.modules.get(_DTENSOR_MODULE)
    return module is not None and any(isinstance(value, module.DTensor) for value in values)


def _shards_rows(placement: Any, tensor: Any) -> bool:
    return placement.is_shard(0) or placement.is_shard(-tensor.ndim)


def _local(tensor: Any, keep_row_shards: bool) -> Tensor:
    replicate = sys.modules[_DTENSOR_MODULE].Replicate()
    wanted = tuple(each if keep_row_shards and _shards_rows(each, tensor) else replicate for each in tensor.placements)
    # In inference mode, torch 2.6 cannot redistribute a tensor that requires grad.
    with torch.inference_mode(False), torch.no_grad():
        local = (tensor if wanted == tuple(tensor.placements) else tensor.redistribute(placements=wanted)).to_local()
        return (local.wait() if hasattr(local, "wait") else local).detach()  # a collective may still be filling it
