"""Runs NumPy code on as many threads as torch may use. That pays because NumPy releases the GIL on large arrays."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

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
    pieces = [values]
    while len(pieces[0]) > _WORTH_SPLITTING and 2 * len(pieces) <= available_threads():
        in_threads(lambda piece: piece.partition(len(piece) // 2), pieces)
        pieces = [half for piece in pieces for half in np.split(piece, [len(piece) // 2])]
    in_threads(np.ndarray.sort, pieces)
    return values


def available_threads() -> int:
    return 1 if getattr(_thread, "is_worker", False) else torch.get_num_threads()
