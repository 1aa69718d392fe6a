"""What a torch process group tells about itself, and what a pickle holds in its place."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .meshes import as_group

_pickled: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


def backends(group: dist.ProcessGroup) -> dict[str, str]:
    """The group's backend for each type of device."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {kind: backend for kind, _, backend in pairs}


def store_of(group: dist.ProcessGroup) -> dist.Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # older torch has only this private way


def own_timeout(group: dist.ProcessGroup) -> float:
    """The seconds that the group was built to wait. That is private in torch; the fallback is the store's."""
    try:
        limit = group._get_backend(torch.device(next(iter(backends(group))))).options._timeout
    except (AttributeError, RuntimeError):
        limit = store_of(group).timeout  # type: ignore[attr-defined]
    return limit.total_seconds()


def pickled_group(group: Any) -> Any:
    """What a pickle holds in place of a process group: None for the world, else a name that this process knows."""
    group = as_group(group)
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        return group
    if group is dist.group.WORLD:
        return None
    name = next((name for name, known in _pickled.items() if known is group), f"group {os.urandom(8).hex()}")
    _pickled[name] = group
    return name


def unpickled_group(name: Any) -> Any:
    return _pickled.get(name, name)
