"""The few collectives that the package needs, over a torch process group or within one process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import SyncError

Reduction = Literal["sum", "max"]

EVERY_RANK = (
    "compute() and snapshot() are collective: call them on every rank, not under `if rank == 0`, "
    "or build the metric with sync_on_compute=False for this rank's own value."
)


class Transport:
    """A world of one rank. Subclasses connect several; all ranks must pass matching sizes."""

    rank = 0
    size = 1
    device = torch.device("cpu")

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

# Set in the threads that `simulate` starts.
simulated: ContextVar[Transport | None] = ContextVar("simulated", default=None)


def connect(group: Any = None, timeout: float | None = None) -> Transport:
    """The transport for a process group, by default the world."""
    if (transport := simulated.get()) is not None:
        return transport
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise SyncError(
            f"Rank {dist.get_rank()} is not a member of the process group that it was given ({group!r}). "
            "Only members may sync over a group: pass each rank its own, as `process_group`."
        )
    return ProcessGroupTransport(group, timeout) if group.size() > 1 else ALONE


def world_size() -> int:
    if (transport := simulated.get()) is not None:
        return transport.size
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class ProcessGroupTransport(Transport):
    """Collectives of `torch.distributed`, staged on a device that the group's backend takes."""

    def __init__(self, group: dist.ProcessGroup, timeout: float | None) -> None:
        self.group, self.timeout = group, timeout
        self.rank, self.size = group.rank(), group.size()
        self.device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if "cpu" not in self.device_types:
            kind = self.device_types[0]
            self.device = torch.device(kind, torch.get_device_module(kind).current_device())

    def roll_call(self) -> None:
        # A collective that was posted cannot be taken back, and would pair up with whatever the other ranks
        # post next. So the ranks first meet at a counter in the group's store, where giving up is harmless.
        store, key = self.group.get_group_store(), f"exactmetrics/arrivals/{self.size}"
        limit = self.timeout if self.timeout is not None else store.timeout.total_seconds()  # type: ignore[attr-defined]
        start = time.monotonic()
        with self._failing_clearly():
            arrived = store.add(key, 1)
            complete = -(-arrived // self.size) * self.size
            while arrived < complete:
                waited = time.monotonic() - start
                # Leave only by lowering the count that was read: if it moved meanwhile, look again.
                if waited > limit and self._withdraw(store, key, arrived):
                    raise SyncError(
                        f"Only {arrived % self.size} of {self.size} ranks came within {limit:g} s: the others "
                        f"died, are slow (raise `timeout=`), or did not make this call. {EVERY_RANK}"
                    )
                time.sleep(min(0.1, 1e-4 + waited / 20))
                arrived = int(store.get(key))

    def _withdraw(self, store: dist.Store, key: str, arrived: int) -> bool:
        # The store's reply to a swap is ambiguous if two ranks write the same value. Leading zeros sign it.
        signed = "0" * (self.rank + 1) + str(arrived - 1)
        seen = store.get(key).decode()
        return int(seen) == arrived and store.compare_set(key, seen, signed).decode() == signed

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
            if self.timeout is None:
                work.wait()
            else:
                work.wait(timedelta(seconds=max(self.timeout, 1e-3)))

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise SyncError(
                f"Rank {self.rank} lost touch with the others: one of them died, or took longer than "
                f"`timeout=` allows ({error}). {EVERY_RANK}"
            ) from error
