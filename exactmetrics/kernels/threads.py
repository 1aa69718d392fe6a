"""Runs code on as many threads as torch may use. That pays because NumPy, torch and the extension release the GIL."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# The thread count is the whole process's. Do not hold this during a collective: simulated ranks are threads.
THREAD_SETTINGS = threading.RLock()
_WORTH_SPLITTING = 2**18
_thread = threading.local()


def in_threads(function: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """`list(map(function, jobs))`, in parallel. A job that calls this again runs its own jobs one by one."""
    threads = min(available_threads(), len(jobs))
    if threads < 2:
        return list(map(function, jobs))
    with ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "is_worker", True)) as pool:
        return list(pool.map(function, jobs))


def sort(values: np.ndarray) -> np.ndarray:
    """Sorts a 1-D array in place and returns it. A large one is first partitioned into a piece for each thread."""
    if len(values) <= _WORTH_SPLITTING:
        values.sort()
        return values
    pieces = [values]
    while len(pieces[0]) > _WORTH_SPLITTING and 2 * len(pieces) <= available_threads():
        in_threads(lambda piece: piece.partition(len(piece) // 2), pieces)
        pieces = [half for piece in pieces for half in np.split(piece, [len(piece) // 2])]
    in_threads(np.ndarray.sort, pieces)
    return values


def available_threads() -> int:
    return 1 if getattr(_thread, "is_worker", False) else torch.get_num_threads()


def each_on_one_thread(function: Callable[[Any], T], jobs: Sequence[Any], parallel: bool = True) -> list[T]:
    """`list(map(function, jobs))` without gradients, with torch, BLAS and LAPACK on one thread for each job."""
    inference = torch.is_inference_mode_enabled()

    def run(job: Any) -> T:
        with torch.inference_mode(inference), torch.no_grad():  # a new thread inherits neither
            return function(job)

    with THREAD_SETTINGS:
        threads = min(torch.get_num_threads(), len(jobs)) if parallel else 1
        with one_thread():
            if threads < 2:
                return list(map(run, jobs))
            with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                return list(pool.map(run, jobs))


@contextmanager
def one_thread() -> Iterator[None]:
    """Runs code on one thread, since the last bits of float sums and matrix products vary with the thread count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools(len(sys.modules)).limit(limits=1):
            yield
    finally:
        torch.set_num_threads(threads)


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Finding them takes milliseconds, so it is done again only after an import, which may have loaded another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
