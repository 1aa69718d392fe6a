"""Starts a gloo group of processes on this machine."""

import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def launch(world_size: int, fn: Callable[..., T], *args: Any) -> list[T]:
    """Returns `fn(rank, *args)` of each rank, in rank order, or raises the first error. All must be picklable."""
    context: Any = multiprocessing.get_context("spawn")
    if "forkserver" in multiprocessing.get_all_start_methods():  # torch is then imported once, not in every rank
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(world_size, context) as processes:
        init_method = Path(folder, "store").as_uri()
        ranks = [processes.submit(_run, rank, world_size, init_method, fn, args) for rank in range(world_size)]
        for rank in as_completed(ranks):
            rank.result()
        return [rank.result() for rank in ranks]


def _run(rank: int, world_size: int, init_method: str, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    torch.set_num_threads(1)
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):  # otherwise gloo uses the host name, which may not resolve
            os.environ["GLOO_SOCKET_IFNAME"] = name
    dist.init_process_group("gloo", init_method, timedelta(minutes=2), world_size, rank)
    result = fn(rank, *args)
    dist.barrier()
    dist.destroy_process_group()
    return result
