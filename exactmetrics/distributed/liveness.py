"""Waits for all ranks of a process group and detects dead ones. The group stays usable if a rank never arrives."""

import contextlib
import logging
import os
import time
import weakref

import torch
import torch.distributed as dist

from ..errors import SyncError
from .groups import backends, own_timeout, store_of

EVERY_RANK = (
    "compute() and snapshot() are collective: call them on every rank, not under `if rank == 0`. "
    "For compute() to give this rank's own value, build the metric with sync_on_compute=False."
)

_PATIENCE = 60.0  # seconds of waiting before the log says why; a group's own timeout is often half an hour
_UNUSED_TAG = 0x6578_6163
_roll_calls: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()  # how many so far


def dead_rank_error(rank: int) -> SyncError:
    return SyncError(f"Rank {rank} died, or ended without making this call. {EVERY_RANK}")


class LivenessCheck:
    """Times one wait for other ranks, and checks at growing intervals whether they are still alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.start, self.next_check = group, time.monotonic(), 1.0

    @property
    def waited(self) -> float:
        return time.monotonic() - self.start

    def dead_rank(self) -> int | None:
        """A rank whose connection has closed. A slow rank is never taken for a dead one."""
        if self.waited < self.next_check:
            return None
        self.next_check = self.waited + min(self.waited / 2, 30)
        # Only gloo can be asked, and not while it checks sequence numbers or connects on demand.
        special = dist.get_debug_level() == dist.DebugLevel.DETAIL or "TORCH_GLOO_LAZY_INIT" in os.environ
        if special or backends(self.group).get("cpu") != "gloo":
            return None
        for rank, source in enumerate(dist.get_process_group_ranks(self.group)):
            try:
                if source != dist.get_rank():  # nothing is ever sent with this tag, but a closed socket raises
                    dist.irecv(torch.empty(1, device="cpu"), source, self.group, _UNUSED_TAG)
            except RuntimeError:
                return rank
        return None


def roll_call(group: dist.ProcessGroup, timeout: float | None) -> None:
    """Returns once every rank has called it.

    A collective that has started cannot be cancelled, and would be matched with whichever one the other ranks start
    next. So the ranks first meet at a counter in the group's store, where giving up is harmless.
    """
    # Each call has its own counter, so a count left in the store by a killed job cannot block later calls.
    store, number, size = store_of(group), _roll_calls.get(group, 0), group.size()
    key, liveness_check = f"exactmetrics/roll call {number}", LivenessCheck(group)
    limit = own_timeout(group) if timeout is None else timeout
    arrived, logged = store.add(key, 1), False
    try:
        while arrived < size:
            if (dead := liveness_check.dead_rank()) is not None:
                raise dead_rank_error(dead)
            if liveness_check.waited > limit:
                raise SyncError(
                    f"Only {arrived} of {size} ranks came within {limit:g} s: the others died, are slow "
                    f"(raise `timeout=`), or did not make this call. {EVERY_RANK}"
                )
            if not logged and (logged := liveness_check.waited > _PATIENCE):
                waiting = f"Rank {group.rank()} is still waiting for {size - arrived} of {size} ranks."
                logging.getLogger("exactmetrics").warning("%s %s", waiting, EVERY_RANK)
            time.sleep(min(0.1, 1e-4 + liveness_check.waited / 20))
            arrived = int(store.get(key))
    except SyncError:
        if _withdraw(store, key, group):
            raise
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the store itself may be what failed
            _roll_calls[group] = number + (not _withdraw(store, key, group))
        raise
    _roll_calls[group] = number + 1
    if number and group.rank() == 0:
        store.delete_key(f"exactmetrics/roll call {number - 1}")


def _withdraw(store: dist.Store, key: str, group: dist.ProcessGroup) -> bool:
    """Subtracts this rank from the counter. Returns False instead if all ranks have arrived in the meantime."""
    while int(seen := store.get(key).decode()) < group.size():
        # If two ranks wrote the same value, neither would know whose swap won. Leading zeros identify the writer.
        marked = "0" * (group.rank() + 1) + str(int(seen) - 1)
        if store.compare_set(key, seen, marked).decode() == marked:
            return True
    return False
