"""A stand-in for a GPU on a CPU build of torch: plain tensors that report `cuda:0` or `mps:0` and live in host memory.

`pytest --standin=cuda tests/devices` runs the device tests on it. A script calls `install()` before it makes a tensor.
It cannot be uninstalled, and it uses private parts of torch, so it needs a process of its own and the CPU build of
the pinned torch on Linux. CONTRIBUTING.md says what it cannot show.

| File | Job |
|---|---|
| `device.py` | registers the device with torch, and runs each operator on the CPU |
| `rules.py` | what CUDA and MPS refuse, where they make the host wait, and how they round |
| `counts.py` | counts operators, waits and bytes |
| `nccl.py` | passes gloo off as NCCL |
"""

from .counts import Counts, counted
from .device import install, why_unavailable
from .nccl import pretend_nccl

__all__ = ["Counts", "counted", "install", "pretend_nccl", "why_unavailable"]
