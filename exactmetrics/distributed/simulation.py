"""Simulates many ranks in one process. Each is a thread, and they exchange data through shared memory."""

import numbers
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, SyncError
from .liveness import EVERY_RANK
from .transport import Reduction, Transport, simulated

T = TypeVar("T")


def simulate(world_size: int, fn: Callable[[int], T]) -> list[T]:
    """Runs `fn(rank)` for every rank in this process, through the real sync code.

    Metrics and `all_gather` see a world of `world_size` ranks; `torch.distributed` itself stays
    uninitialised, so give samplers their `num_replicas` and `rank`. Only one rank runs at a time, in rank
    order, up to its next collective, so a run is repeatable. Each rank has warning filters of its own, but
    they share the random generators, and there are no subgroups.

    Returns:
        What each rank returned, in rank order. If ranks raised, the first error is raised instead.

    Examples:
        >>> import torch, exactmetrics as em
        >>> em.testing.simulate(2, lambda rank: em.all_gather(torch.tensor([rank])).tolist())
        [[0, 1], [0, 1]]
    """
    if not isinstance(world_size, numbers.Integral) or world_size < 1:
        raise InputError(f"world_size must be a whole number from 1 up, got {world_size!r}.")
    world = _World(int(world_size))
    results: list[Any] = [None] * world_size
    errors: list[BaseException] = []
    callers_filters = warnings.catch_warnings()

    def run(rank: int) -> None:
        simulated.set(_ThreadTransport(world, rank))
        world.turns[rank].acquire()
        try:
            callers_filters.__exit__(None, None, None)  # start from the caller's filters, not the previous rank's
            with warnings.catch_warnings():
                results[rank] = fn(rank)
        except BaseException as error:
            errors.append(error)
        world.finished.add(rank)
        world.pass_turn(rank)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(world_size)]
    for thread in threads:
        thread.start()
    with callers_filters:
        world.turns[0].release()
        for thread in threads:
            thread.join()
    if errors:
        # One rank's failure reaches the others as a SyncError; the cause says more.
        raise next((error for error in errors if not isinstance(error, SyncError)), errors[0])
    return results


class _World:
    """Lets one rank run at a time, in rank order. A collective is complete when every rank has had its turn."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.turns = [threading.Semaphore(0) for _ in range(size)]
        self.finished: set[int] = set()
        self.inputs: list[Any] = []
        self.outcome: list[Any] = []
        self.alike: list[Any] = []

    def pass_turn(self, rank: int) -> None:
        for step in range(1, self.size + 1):
            following = (rank + step) % self.size
            if following == 0:
                self.inputs, self.outcome, self.alike = [], [], []
            if following not in self.finished:
                self.turns[following].release()
                return

    def meet(self, rank: int, given: Any, combine: Callable[[list[Any]], T]) -> T:
        inputs, outcome = self.inputs, self.outcome
        inputs.append(given)
        if len(inputs) == self.size:
            outcome.append(combine(inputs))
        with warnings.catch_warnings():  # puts this rank's filters back when its turn comes again
            self.pass_turn(rank)
            self.turns[rank].acquire()
        if not outcome:
            raise SyncError(f"Rank {min(self.finished)} ended without making this call. {EVERY_RANK}")
        return outcome[0]


class _ThreadTransport(Transport):
    def __init__(self, world: _World, rank: int) -> None:
        self.world, self.rank, self.size = world, rank, world.size

    def alike(self, work: Callable[[], Any]) -> Any:
        # Do it once for all ranks. It grows with the world size, so repeating it on each would take minutes.
        if not self.world.alike:
            self.world.alike.append(work())
        return self.world.alike[0]

    def all_gather(self, row: Tensor) -> Tensor:
        return self.world.meet(self.rank, row.cpu(), torch.stack).clone()

    def all_reduce(self, values: Tensor, reduction: Reduction) -> Tensor:
        def reduce(inputs: list[Tensor]) -> Tensor:
            total = inputs[0].clone()
            for given in inputs[1:]:
                (torch.add if reduction == "sum" else torch.maximum)(total, given, out=total)
            return total

        return self.world.meet(self.rank, values.cpu(), reduce).clone()

    def all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        def deal(inputs: list[tuple[Tensor, np.ndarray]]) -> tuple[Tensor, ...]:
            rows, destinations = (torch.cat([torch.as_tensor(given[i]) for given in inputs]) for i in (0, 1))
            sizes = destinations.bincount(minlength=self.size).tolist()
            return rows[destinations.argsort(stable=True)].split(sizes)

        given = (values.cpu(), np.repeat(np.arange(self.size), send))
        return self.world.meet(self.rank, given, deal)[self.rank]

    def broadcast(self, values: Tensor, source: int) -> Tensor:
        return self.world.meet(self.rank, values.cpu(), lambda inputs: inputs[source].clone()).clone()
