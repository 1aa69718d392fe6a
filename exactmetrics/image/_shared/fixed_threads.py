"""Uses all threads for work whose bits depend on the thread count, such as a convolution or a matrix product.

The work is cut into jobs of fixed shapes. Each job runs on one thread, and several jobs run at once.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels.dispatch import can_read
from ...wrappers._shared.isolation import THREAD_SETTINGS, one_thread

T = TypeVar("T")

_HOST_TILE, _DEVICE_TILE = 512, 4096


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


def spans(matrix: Tensor, dim: int) -> list[slice]:
    """Cuts one axis of a matrix into the sides of tiles, of a size that suits its device."""
    step = _HOST_TILE if can_read(matrix) else _DEVICE_TILE
    return [slice(start, start + step) for start in range(0, matrix.shape[dim], step)]
