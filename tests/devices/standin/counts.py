"""Counts what the stand-in does. The counts are deterministic, so tests can hold them."""

import sys
import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, fields


@dataclass
class Counts:
    """What the device did in one block. `print` shows the lines of code that caused each count."""

    operators: int = 0  # without views and bare allocations, which start no kernel
    waits: int = 0  # times that the host waited for the device
    to_host: int = 0  # bytes
    to_device: int = 0  # bytes
    written: int = 0  # bytes of the operators' results
    collectives: int = 0  # under `pretend_nccl`
    peak: int = 0  # the most device memory in use, in bytes, beyond what was in use at the start
    contention: int = 0  # the most atomic adds that one operator made to one address
    names: Counter = field(default_factory=Counter, repr=False)  # operators by name
    sites: dict = field(default_factory=lambda: defaultdict(Counter), repr=False)  # as in sites["waits"]["file:line"]
    memory_before: int = field(default_factory=lambda: memory.in_use, repr=False)

    def __str__(self):
        lines = []
        for name in (each.name for each in fields(self) if each.repr):
            lines.append(f"{name}: {getattr(self, name):,}")
            lines += [f"  {amount:>13,}  {site}" for site, amount in self.sites[name].most_common(8)]
        return "\n".join(lines)


active = []  # the `Counts` of the blocks that are running


@contextmanager
def counted():
    """Counts what the device does in the block.

    with counted() as counts:
        metric.update(preds, target)
    assert counts.waits <= 1, str(counts)
    """
    active.append(Counts())
    try:
        yield active[-1]
    finally:
        active.pop()


def add(what, amount=1):
    for counts in active:
        setattr(counts, what, getattr(counts, what) + amount)
        counts.sites[what][_call_site()] += amount


def raise_to(counts, what, amount):
    if amount > getattr(counts, what):
        setattr(counts, what, amount)
        counts.sites[what] = Counter({_call_site(): amount})


def _call_site():
    """The innermost line that belongs to neither torch nor the stand-in."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__package__, "torch.")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__', '').replace('.', '/')}.py:{frame.f_lineno}"


class _Memory:
    """The bytes that live tensors take on the devices."""

    def __init__(self):
        self.by_index, self.peak = Counter(), 0

    @property
    def in_use(self):
        return self.by_index.total()

    def allocate(self, storage, index):
        self.by_index[index] += storage.nbytes()
        self.peak = max(self.peak, self.in_use)
        weakref.finalize(storage, self.by_index.subtract, {index: storage.nbytes()})
        for counts in active:
            raise_to(counts, "peak", self.in_use - counts.memory_before)

    def reset_peak(self):
        self.peak = self.in_use


memory = _Memory()
