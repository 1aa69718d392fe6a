"""`Feed` and `Verdict`: the input and the output of the rules in `coverage.py` and `replicas.py`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from ...errors import CoverageError
from .cursor import Samples, Source
from .hashing import MODULUS
from .reports import PassReport, Report

T = TypeVar("T")


class Feed(NamedTuple):
    """All that one rank's pass brought to one part: a stream for each view, and one for rows without ids."""

    streams: list[Report]

    @property
    def rank(self) -> int:
        return self.streams[0].rank

    @property
    def origin(self) -> PassReport:
        return self.streams[0].origin

    @property
    def source(self) -> Source:
        return self.streams[0].origin.source

    @property
    def covered(self) -> Samples:
        """The samples of the batches that got an update."""
        return union(stream.covered for stream in self.streams)

    @property
    def has_ids(self) -> bool:
        return all(stream.has_ids for stream in self.streams)

    @property
    def is_telling(self) -> bool:
        return any(stream.hints.is_telling for stream in self.streams)

    @property
    def evidence(self) -> list[Any] | None:
        known = [stream.evidence for stream in self.streams if stream.evidence is not None]
        return [sum(numbers) for numbers in zip(*known, strict=True)] or None


class Verdict:
    """Collects what the rules decide.

    Attributes:
        counted: the streams whose rows count.
        expected: how many samples the samplers call for, if that is known.
        covered: how many samples the batches of the counted streams held.
        marks: the faults that were found, of those that a stored state has to remember.
    """

    def __init__(self) -> None:
        self.counted: list[Report] = []
        self.expected: int | None = 0
        self.covered = 0
        self.marks: set[str] = set()
        self.warnings: list[str] = []


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def union(parts: Iterable[Samples]) -> Samples:
    parts = list(parts)
    return sum(count for count, _ in parts), sum(part for _, part in parts) % MODULUS


def overlap_error(seen: int, expected: int) -> CoverageError:
    return CoverageError(
        f"The ranks' shards overlap: together they hold {seen} rows that are not the {expected} samples that one "
        "process would see. A random sampler must be seeded alike on every rank, only DistributedSampler's way of "
        "padding is known, and a resumed loader must go on in the same order, from the same moment as its metric. "
        "Shard with DistributedSampler, or pass index=, which counts each id once."
    )
