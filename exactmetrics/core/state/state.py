"""What a metric holds on one rank.

A state is immutable: an update makes a new one. So a failed call leaves the old one in place, copies are
free, and the members of a `MetricCollection` can share one.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import CoverageError, InputError
from ..identity.cursor import Pass
from ..identity.hashing import MODULUS
from . import columns
from .columns import Chunk
from .totalling import Spec, Total, settled

Mode = Literal["anonymous", "indexed", "tracked"]
Stream = tuple[Any, ...]  # () if anonymous, (part,) if indexed, (pass, part, update of the batch) if tracked

_PACK_EVERY = 64


class StreamState(NamedTuple):
    """The rows that one stream has brought to this rank."""

    mode: Mode
    stream: Stream
    rows: int = 0
    padding: int = 0  # tracked: rows dropped; indexed: how many copies padding could explain
    checksum: int = 0  # of the tracked ids
    evidence: Tensor | None = None  # tracked: tells ranks with the same shard from ranks with other data
    totals: dict[str, Any] = {}  # noqa: RUF012  each a `Total`, or counts in NumPy
    packed: tuple[tuple[Chunk, ...], ...] = ()
    fresh: tuple[Chunk, ...] = ()
    marks: frozenset[str] = frozenset()  # "partial", "training", "repeated", "targetless", "unguarded"
    origin: Pass | None = None
    step: int = -1  # the last tracked batch
    restored: str = ""  # names a stored share; however many ranks hold it, it counts once

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for run in (*self.packed, self.fresh) for chunk in run]

    def holding(self, chunks: list[Chunk]) -> "StreamState":
        return self._replace(packed=(tuple(chunks),), fresh=())

    def plus(self, later: "StreamState", specs: Mapping[str, Spec], padding: int | None = None) -> "StreamState":
        """This share followed by another of its stream."""
        mode, stream, rows, dropped, checksum, evidence, totals, packed, fresh, marks, origin, _, _ = self
        totals = totals.copy()
        for name, total in later.totals.items():
            totals[name] = specs[name].combine(unstashed(totals[name]), unstashed(total)) if name in totals else total
        if later.packed:
            packed, fresh = (*packed, fresh, *later.packed), ()
        fresh += later.fresh
        if len(fresh) >= _PACK_EVERY:
            packed, fresh = (*packed, columns.pack(fresh)), ()
        if later.evidence is not None:
            evidence = later.evidence if evidence is None else evidence.to(later.evidence.device) + later.evidence
        if later.marks != marks:  # one row from outside training is enough to need the warning
            marks = (marks | later.marks) - ({"training"} - (marks & later.marks))
        rows, checksum = rows + later.rows, (checksum + later.checksum) % MODULUS
        padding = dropped + later.padding if padding is None else padding
        return StreamState(
            mode, stream, rows, padding, checksum, evidence, totals, packed, fresh, marks, origin, later.step
        )

    def sums(self) -> dict[str, Tensor]:
        """The totals, with whatever was pending in them."""
        return {name: settled(unstashed(total)) for name, total in self.totals.items()}

    def to(self, device: torch.device | str) -> "StreamState":
        parts = {"evidence": self.evidence, "totals": self.sums(), "packed": self.packed, "fresh": self.fresh}
        return self._replace(**columns.moved(parts, device))


def unstashed(total: Total | np.ndarray) -> Total:
    return torch.from_numpy(total) if isinstance(total, np.ndarray) else total


class State(NamedTuple):
    mode: Mode | None = None
    specs: dict[str, Spec] = {}  # noqa: RUF012
    facts: dict[str, Any] = {}  # noqa: RUF012  what all rows must have in common, such as the kind of id
    closed: tuple[StreamState, ...] = ()  # restored or merged in, and kept apart
    live: dict[Stream, StreamState] = {}  # noqa: RUF012
    passes: int = 0  # tracked passes begun; ranks number their loaders by it, even ranks that get no row
    current: Pass | None = None

    @property
    def shares(self) -> list[StreamState]:
        return [*self.closed, *self.live.values()]

    def begin(self, origin: Pass) -> "State":
        return self._replace(passes=self.passes + 1, current=origin)

    def number_of(self, origin: Pass) -> int | None:
        """Which pass this is. Another may have begun since, in a loop within its loop."""
        if origin is self.current:
            return self.passes - 1
        return next((share.stream[0] for share in self.live.values() if share.origin is origin), None)

    def admit(self, mode: Mode, specs: dict[str, Spec], facts: dict[str, Any]) -> "State":
        """Checks that rows of this form may join those held."""
        if mode == self.mode and specs == self.specs and facts == self.facts:
            return self
        if self.mode is None:
            return self._replace(mode=mode, specs=specs, facts=facts)
        if mode != self.mode:
            raise mixed_modes(self.mode, mode)
        if (found := difference((self.specs, self.facts), (specs, facts))) is not None:
            what, before, now = found
            raise InputError(
                f"{what} was {before} in earlier rows, but is {now} now. It must stay the same until reset()."
            )
        return self

    def with_share(self, share: StreamState) -> "State":
        live = {**self.live, share.stream: share}
        return State(self.mode, self.specs, self.facts, self.closed, live, self.passes, self.current)

    def merge(self, other: "State") -> "State":
        """This state and another, as if they had been those of two ranks."""
        if other.mode is None:
            return self
        merged = self.admit(other.mode, other.specs, other.facts)
        if other.mode == "tracked":
            return merged._merge_passes(other)
        merged = merged._replace(closed=merged.closed + other.closed)
        for stream, share in other.live.items():
            held = merged.live.get(stream)
            merged = merged.with_share(share if held is None else held.plus(share, other.specs))
        return merged

    def _merge_passes(self, other: "State") -> "State":
        """Another shard of a loader keeps that loader's number. Anything else is a further loader."""
        numbers: dict[int, int] = {}
        incoming = []
        for share in other.shares:
            number, origin = share.stream[0], share.origin
            assert origin is not None and origin.source is not None
            held = [mine.origin.source for mine in self.shares if mine.stream[0] == number and mine.origin]
            fits = all(mine and mine[:2] == origin.source[:2] and mine != origin.source for mine in held)
            if share.restored and any(mine.restored == share.restored for mine in self.closed):
                continue
            numbers.setdefault(number, number if fits else self.passes + number)
            again = origin.loader is not None and any(origin.repeats(mine.origin) for mine in self.shares)
            marks = share.marks | {"repeated"} if again and not fits else share.marks
            incoming.append(share._replace(stream=(numbers[number], *share.stream[1:]), marks=marks))
        passes = max(self.passes, *(number + 1 for number in numbers.values()), 0)
        return self._replace(closed=(*self.closed, *incoming), passes=passes, current=None)

    def to(self, device: torch.device | str) -> "State":
        return self._replace(
            closed=tuple(share.to(device) for share in self.closed),
            live={stream: share.to(device) for stream, share in self.live.items()},
        )


Form = tuple[Mapping[str, Spec], Mapping[str, Any]]


def difference(a: Form, b: Form) -> tuple[str, Any, Any] | None:
    """The first thing in which two pairs of specs and facts differ, and its two values."""
    for name in {**a[1], **b[1]}:
        if a[1].get(name) != b[1].get(name):
            return f"The {name}", a[1].get(name, "missing"), b[1].get(name, "missing")
    for name in {**a[0], **b[0]}:
        if a[0].get(name) != b[0].get(name):
            first, second = (Spec(*specs[name]) if name in specs else "missing" for specs in (a[0], b[0]))
            return f"The form of the total {name!r}", first, second
    return None


def mixed_modes(first: Mode, second: Mode) -> CoverageError:
    words = {
        "tracked": "tracked rows (from track() or ExactEvaluation)",
        "indexed": "indexed rows (with index=)",
        "anonymous": "anonymous rows (neither tracked nor with index=)",
    }
    return CoverageError(
        f"This metric got both {words[first]} and {words[second]}, so copies among them cannot be found. Feed it "
        "in one way on every rank, and call reset() before changing over. In Lightning, use one metric for "
        "training and another for validation."
    )
