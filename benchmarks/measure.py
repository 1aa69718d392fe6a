"""Times the sides of a case in turns, each in a process of its own."""

import ctypes
import gc
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.machine import best_for_faiss
from exactmetrics.distributed.transport import simulated


@dataclass
class Case:
    """`data(scale)` makes the arguments of every side; a side does the whole job and returns its values."""

    title: str
    data: Callable
    ours: Callable
    peers: dict
    target: float | None = None
    tolerance: float = 1e-5  # the peers work in float32
    floor: Callable | None = None  # the bare matrix product
    uses_faiss: bool = False  # its sides then run with the BLAS kernel that suits FAISS best

    def sides(self):
        return {"ours": self.ours, **self.peers, **({"floor": self.floor} if self.floor else {})}


@dataclass
class Timing:
    seconds: float
    megabytes: float
    value: object


def _status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def timed(job):
    """Runs a job. Its memory is the peak resident size beyond what the process held before (Linux only)."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.perf_counter()
    value = job()
    return Timing(time.perf_counter() - start, (_status("VmHWM") - before) / 1e6, value)


def print_table(rows):
    for number, row in enumerate(rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        if number == 0:
            print("|" + "---|" * len(row))
    print()


def sent_sizes():
    """A list that from now on gets the bytes which this simulated rank puts into each collective."""
    transport, sent = simulated.get(), []
    for name in ("all_gather", "all_reduce", "all_to_all", "broadcast"):
        collective = getattr(transport, name)
        setattr(transport, name, lambda x, *rest, call=collective: sent.append(x.nbytes) or call(x, *rest))
    return sent


def _serve(find, name, side, scale, variables, pipe):
    os.environ.update(variables)  # FAISS is imported later, and its OpenBLAS reads them then
    warnings.simplefilter("ignore")
    case = find(name)
    job = case.sides()[side]
    job(*case.data(scale / 50))  # loads the libraries and starts their threads
    data = case.data(scale)
    pipe.send(None)
    while pipe.recv():
        pipe.send(timed(lambda: job(*data)))


def compare(find, name, repeats, scale=1.0, sides=None):
    """The median time and the peak memory of each side of `find(name)`. Raises if their values differ."""
    case, context = find(name), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([find.__module__])
    pipes, processes, variables = {}, [], best_for_faiss()[1] if case.uses_faiss else {}
    for side in sides or case.sides():
        pipes[side], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(find, name, side, scale, variables, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes[side].recv()
    runs = {side: [] for side in pipes}
    for _ in range(repeats):
        for side, pipe in pipes.items():
            time.sleep(0.2)  # lets the last side's threads stop spinning
            pipe.send(True)
            runs[side].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    for peer in case.peers.keys() & runs.keys():
        ours, theirs = runs["ours"][0].value, runs[peer][0].value
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=case.tolerance, err_msg=f"{name}: {peer} disagrees")
    return {
        side: Timing(statistics.median(t.seconds for t in times), max(t.megabytes for t in times), times[0].value)
        for side, times in runs.items()
    }
