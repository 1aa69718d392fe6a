"""The few collectives that the package needs, over a torch process group or within one process."""

import math
import time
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
from .groups import backends, own_timeout
from .liveness import EVERY_RANK, LivenessCheck, dead_rank_error, roll_call
from .meshes import as_group

Reduction = Literal["sum", "max"]

STAGED_BYTES = 2**25  # of host data that one collective may put on an accelerator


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
        """Runs work with the same result on all ranks, at most once per collective. Simulated ranks share one run."""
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
    if not _is_initialized():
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
    return transport_of(group, timeout, device) if group.size() > 1 else ALONE


def transport_of(group: dist.ProcessGroup, timeout: float | None, device: torch.device | None) -> Transport:
    """Collectives on the host if the group has a backend for it, and else through this rank's accelerator."""
    kinds = backends(group)
    if "cpu" in kinds:
        return ProcessGroupTransport(group, timeout, torch.device("cpu"))
    if device is None or device.type not in kinds:
        device = None
    return StagedTransport(group, timeout, group.bound_device_id or device or _device_in_use(next(iter(kinds))))


def _device_in_use(kind: str) -> torch.device:
    """This rank's accelerator. Without `set_device` the current one is 0 on every rank, so its memory is consulted."""
    module = torch.get_device_module(kind)
    index = module.current_device()
    if index == 0 and module.device_count() > 1 and hasattr(module, "memory_reserved"):
        index = next((each for each in range(module.device_count()) if module.memory_reserved(each)), 0)
    return torch.device(kind, index)


def world_size() -> int:
    if (transport := simulated.get()) is not None:
        return transport.size
    return dist.get_world_size() if _is_initialized() else 1


def has_process_group() -> bool:
    """Whether this process is one of several real ranks."""
    return _is_initialized() and dist.get_world_size() > 1 and not is_alone()


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


# Keeps each group's last collective alive. Otherwise gloo's thread may be the one to free its tensors, which needs the
# GIL. In older torch, `destroy_process_group` holds the GIL while it waits for that thread, and the two deadlock.
_last_work: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


class ProcessGroupTransport(Transport):
    """Collectives of `torch.distributed` on one device, which the group's backend must take."""

    def __init__(self, group: dist.ProcessGroup, timeout: float | None, device: torch.device) -> None:
        self.group, self.timeout, self.device = group, timeout, device
        self.rank, self.size = group.rank(), group.size()
        self.backends = backends(group)

    def members(self) -> list[int]:
        return dist.get_process_group_ranks(self.group)

    def near(self, device: torch.device) -> Transport:
        if self.backends.get(device.type, "gloo") == "gloo":  # gloo copies device tensors to the host anyway
            return self
        return ProcessGroupTransport(self.group, self.timeout, device)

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
            work, backend = collective(*args, group=self.group, async_op=True), self.backends[self.device.type]
            if backend == "gloo":
                self._watch_gloo(work)
                small = all(arg.nbytes < 2**16 for arg in args if isinstance(arg, Tensor))
                _last_work[self.group] = work if small else None  # copying a large result gives the thread time
            elif backend == "nccl":
                self._watch_nccl(work)
            elif self.timeout is None:
                work.wait()
            else:
                work.wait(timedelta(seconds=max(self.timeout, 1e-3)))

    def _watch_gloo(self, work: Any) -> None:
        for _ in self._while_unfinished(work, self.timeout or math.inf):
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=1))
        work.wait()

    def _watch_nccl(self, work: Any) -> None:
        """NCCL's `wait` only orders the streams, and torch's watchdog ends the process at the group's timeout.

        So the host polls, gives up a little before the watchdog would, and aborts the group, which frees the GPU.
        """
        own = own_timeout(self.group)
        try:
            for waited in self._while_unfinished(work, min(self.timeout or own, own - min(1, own / 4))):
                if waited > 1e-3:  # most take less time than the shortest sleep
                    time.sleep(min(0.05, waited / 20))
        except SyncError:
            # In torch 2.6 only the backend can be aborted.
            (self.group if hasattr(self.group, "abort") else self.group._get_backend(self.device)).abort()
            raise
        work.wait()

    def _while_unfinished(self, work: Any, limit: float) -> Iterator[float]:
        """Yields the seconds waited, and looks for dead ranks. gloo itself tells only their direct neighbours."""
        liveness_check, dead = LivenessCheck(self.group), None
        while not work.is_completed():
            if dead is not None:
                raise dead_rank_error(dead)
            if liveness_check.waited > limit:
                fix = "`timeout=`" if limit == self.timeout else "the timeout of the process group"
                raise SyncError(
                    f"A rank took longer than timeout={limit:g} s in the middle of this call, which leaves "
                    f"the process group out of step. Raise {fix} if the work is that slow. {EVERY_RANK}"
                )
            dead = liveness_check.dead_rank()  # it may have finished its part first, so wait once more
            yield liveness_check.waited

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise SyncError(
                f"Rank {self.rank} lost touch with the others: one of them died, or took longer than "
                f"`timeout=` allows ({error}). {EVERY_RANK}"
            ) from error


class StagedTransport(ProcessGroupTransport):
    """For a backend such as NCCL that takes no host tensors. Data passes through the accelerator in bounded slices.

    Results are on the device of the input.
    """

    def all_gather(self, row: Tensor) -> Tensor:
        rows, step = row.new_empty(self.size, len(row)), self._step(row, self.size + 1)
        for sent, received in zip(row.split(step), rows.split(step, 1), strict=True):
            received.copy_(super().all_gather(sent))
        return rows

    def all_reduce(self, values: Tensor, reduction: Reduction) -> Tensor:
        return self._elementwise(super().all_reduce, values, reduction)

    def broadcast(self, values: Tensor, source: int) -> Tensor:
        return self._elementwise(super().broadcast, values, source)

    def all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        result, step = values.new_empty(sum(receive), *values.shape[1:]), self._step(values, 2 * self.size)
        longest = int(super().all_reduce(torch.tensor([max(send)], device="cpu"), "max"))  # all take as many rounds
        for start in range(0, longest, step):
            sent = [rows[start : start + step] for rows in values.split(send)]
            places = [rows[start : start + step] for rows in result.split(receive)]
            sizes = list(map(len, places))
            received = super().all_to_all(torch.cat(sent), list(map(len, sent)), sizes).to(result.device)
            for place, rows in zip(places, received.split(sizes), strict=True):
                place.copy_(rows)
        return result

    def _elementwise(self, collective: Callable[[Tensor, Any], Tensor], values: Tensor, option: Any) -> Tensor:
        flat, result = values.reshape(-1), values.new_empty(values.numel())
        step = self._step(flat, 1)
        for sent, received in zip(flat.split(step), result.split(step), strict=True):
            received.copy_(collective(sent, option))
        return result.view(values.shape)

    @staticmethod
    def _step(values: Tensor, copies: int) -> int:
        """How many rows may go in one slice, if the accelerator has to hold `copies` times as many."""
        return max(1, STAGED_BYTES // (copies * max(1, math.prod(values.shape[1:])) * values.itemsize))
