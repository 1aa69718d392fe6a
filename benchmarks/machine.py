"""What the benchmarks run on, and the BLAS kernel with which FAISS is fastest there.

The faiss-cpu wheel bundles an old OpenBLAS. It falls back to a slow kernel on a processor that it does not know, and
`OPENBLAS_CORETYPE` may pin one. Run as a script, this file times FAISS with the kernel that the environment selects.
"""

import functools
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

FEATURES = ["avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16", "asimddp", "sve"]
KERNELS = {"Haswell": "avx2", "Zen": "avx2", "SkylakeX": "avx512vl", "Cooperlake": "avx512_bf16"}  # and what each needs


def _cpuinfo(*fields):
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() in fields), "")


def _flags():
    return _cpuinfo("flags", "Features").split()


def processor():
    features = " ".join(name for name in FEATURES if name in _flags())
    return f"{_cpuinfo('model name') or platform.machine()} ({features}), {os.cpu_count()} cores"


@functools.cache
def best_for_faiss():
    """The name of the fastest kernel that gives correct distances, and the environment variables that select it."""
    trials = []
    for variables in [{}, *({"OPENBLAS_CORETYPE": name} for name, needs in KERNELS.items() if needs in _flags())]:
        trial = subprocess.run([sys.executable, "-I", __file__], env=os.environ | variables, capture_output=True)
        if trial.returncode == 0:
            trials.append((*json.loads(trial.stdout), variables))
    if not trials:
        raise RuntimeError(f"FAISS failed with every BLAS kernel:\n{trial.stderr.decode()}")
    return min(trials, key=lambda trial: trial[0])[1:]


def _time_faiss():
    import faiss
    import threadpoolctl

    x = np.random.default_rng(0).normal(size=(4096, 256))
    index, rows, seconds = faiss.IndexFlatL2(x.shape[1]), x.astype(np.float32), []
    index.add(rows)
    for _ in range(4):
        start = time.perf_counter()
        distances, found = index.search(rows, 2)
        seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(distances, np.square(x[:, None] - x[found]).sum(2), atol=0.01)
    bundled = [each for each in threadpoolctl.threadpool_info() if "faiss" in each["filepath"]]
    return min(seconds), next((each["architecture"] for each in bundled if "architecture" in each), "the system's")


if __name__ == "__main__":
    print(json.dumps(_time_faiss()))
