"""The few collectives that the package needs, over a torch process group or within one process."""

import copy
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import SyncError
from .liveness import EVERY_RANK, LivenessCheck, backends, roll_call
from .meshes import as_group

Reduction = Literal["sum", "max"]


class Transport:
    """A world of one rank. Subclasses connect several; all ranks must pass matching sizes."""

    rank = 0
    size = 1

    def members(self) -> list[int]:
        """The ranks that this transport connects, as the whole job numbers them."""
        return list(range(self.size))

    def near(self, device: torch.device) -> "Transport":
        """This transport for data on `device`. All ranks must name one type of device."""
        return self

    def alike(self, work: Callable[[], Any]) -> Any:
        """Runs work that has the same result on every rank; simulated ranks share one run. Once per collective."""
        return work()

    def roll_call(self) -> None:
        """Waits for every rank, in a way that leaves the group usable if one never comes."""

    def all_gather(self, row: Tensor) -> Tensor:
        """Every rank's 1-D tensor, stacked."""
        return row[None]

    def all_reduce(self, values: Tensor, reduction: Reduction) -> Tensor:
        """The elementwise sum or maximum over ranks. May overwrite `values`."""
        return values

    def all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Sends `send[r]` consecutive rows to rank r; returns the rows received, in rank order."""
        return values

    def broadcast(self, values: Tensor, source: int) -> Tensor:
        """The tensor of rank `source`. May overwrite `values`."""
        return values


ALONE = Transport()

# Set in the threads that `simulate` starts, and by `alone`.
simulated: ContextVar[Transport | None] = ContextVar("simulated", default=None)


@contextmanager
def alone(wanted: bool = True) -> Iterator[None]:
    """Has this process act as the whole job, for code that is given every rank's rows. False undoes an outer call."""
    current = simulated.get()
    token = simulated.set(ALONE if wanted else None if current is ALONE else current)
    try:
        yield
    finally:
        simulated.reset(token)


def is_alone() -> bool:
    return simulated.get() is ALONE


def connect(group: Any = None, timeout: float | None = None, device: torch.device | None = None) -> Transport:
    """The transport for a process group or 1-D mesh, by default the world. `device` is this rank's accelerator."""
    if (transport := simulated.get()) is not None:
        return transport
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    group = dist.group.WORLD if group is None else as_group(group)
    if isinstance(group, str):
        raise SyncError(
            "This metric was pickled in another process, and its process_group could not come along. Set "
            "metric.process_group again (to None for the world)."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise SyncError(
            f"Rank {dist.get_rank()} is not a member of the process group that it was given ({group!r}). "
            "Only members may sync over a group: pass each rank its own, as `process_group`."
        )
    return ProcessGroupTransport(group, timeout, device) if group.size() > 1 else ALONE


def world_size() -> int:
    if (transport := simulated.get()) is not None:
        return transport.size
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def has_process_group() -> bool:
    """Whether this process is one of several real ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and not is_alone()


_pickled: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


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


# Keeps each group's last collective alive. Otherwise gloo's thread may be the one to free its tensors, which needs the
# GIL. In older torch, `destroy_process_group` holds the GIL while it waits for that thread, and the two deadlock.
_last_work: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


class ProcessGroupTransport(Transport):
    """Collectives of `torch.distributed`, staged on a device that the group's backend takes."""

    def __init__(self, group: dist.ProcessGroup, timeout: float | None, device: torch.device | None) -> None:
        self.group, self.timeout = group, timeout
        self.rank, self.size = group.rank(), group.size()
        self.backends = backends(group)
        if "cpu" in self.backends:
            self.device = torch.device("cpu")
        elif device is not None and device.type in self.backends:
            self.device = device
        else:
            kind = next(iter(self.backends))
            self.device = group.bound_device_id or torch.device(kind, torch.get_device_module(kind).current_device())

    def members(self) -> list[int]:
        return dist.get_process_group_ranks(self.group)

    def near(self, device: torch.device) -> Transport:
        if self.backends.get(device.type, "gloo") == "gloo":  # gloo copies device tensors to the host anyway
            return self
        moved = copy.copy(self)
        moved.device = device
        return moved

    def roll_call(self) -> None:
        with self._failing_clearly():
            roll_call(self.group, self.timeout)

    def all_gather(self, row: Tensor) -> Tensor:
        row = self._staged(row)
        rows = row.new_empty(self.size, len(row))
        self._run(dist.all_gather, list(rows), row)
        return rows

    def all_reduce(self, values: Tensor, reduction: Reduction) -> Tensor:
        values = self._staged(values)
        self._run(dist.all_reduce, values, dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX)
        return values

    def all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        values = self._staged(values)
        received = values.new_empty(sum(receive), *values.shape[1:])
        self._run(dist.all_to_all_single, received, values, receive, send)
        return received

    def broadcast(self, values: Tensor, source: int) -> Tensor:
        values = self._staged(values)
        self._run(dist.broadcast, values, dist.get_global_rank(self.group, source))
        return values

    def _staged(self, values: Tensor) -> Tensor:
        return values.to(self.device).contiguous()

    def _run(self, collective: Callable[..., Any], *args: Any) -> None:
        with self._failing_clearly():
            work = collective(*args, group=self.group, async_op=True)
            if self.backends[self.device.type] == "gloo":
                self._watch(work)
                small = all(arg.nbytes < 2**16 for arg in args if isinstance(arg, Tensor))
                _last_work[self.group] = work if small else None  # copying a large result gives the thread time
            elif self.timeout is None:
                work.wait()
            else:
                work.wait(timedelta(seconds=max(self.timeout, 1e-3)))

    def _watch(self, work: Any) -> None:
        """Waits for a gloo collective, and looks for dead ranks. gloo itself tells only their direct neighbours."""
        liveness_check, dead = LivenessCheck(self.group), None
        while not work.is_completed():
            if dead is not None:
                raise SyncError(f"Rank {dead} died, or ended without making this call. {EVERY_RANK}")
            if self.timeout is not None and liveness_check.waited > self.timeout:
                raise SyncError(
                    f"A rank took longer than timeout={self.timeout:g} s in the middle of this call, which leaves "
                    f"the process group out of step. Raise `timeout=` if the work is that slow. {EVERY_RANK}"
                )
            dead = liveness_check.dead_rank()  # it may have finished its part first, so wait once more
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=1))
        work.wait()

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise SyncError(
                f"Rank {self.rank} lost touch with the others: one of them died, or took longer than "
                f"`timeout=` allows ({error}). {EVERY_RANK}"
            ) from error
