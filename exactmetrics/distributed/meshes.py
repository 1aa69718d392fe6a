"""Device meshes and their tensors, as ordinary process groups and tensors."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..errors import InputError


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
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists without it
    if module is None or not isinstance(tensor, module.DTensor):
        return tensor
    with torch.no_grad():
        replicated = all(placement.is_replicate() for placement in tensor.placements)
        local = tensor.to_local() if replicated else tensor.full_tensor()
        return (local.wait() if hasattr(local, "wait") else local).detach()  # a collective may still be filling it
