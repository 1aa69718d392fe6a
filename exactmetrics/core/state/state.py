"""What a metric holds on one rank.

A state is immutable: an update makes a new one. So a failed call leaves the old one in place, copies are
free, and the members of a `MetricCollection` can share one.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...errors import CoverageError, InputError
from ..checks import Invalid
from ..identity.cursor import Pass
from ..identity.marks import ERRORS, Mark
from .columns import moved
from .streams import Mode, Stream, StreamState
from .totalling import Spec


class State(NamedTuple):
    mode: Mode | None = None
    specs: dict[str, Spec] = {}  # noqa: RUF012
    facts: dict[str, Any] = {}  # noqa: RUF012  what all rows must have in common, such as the kind of id
    closed: tuple[StreamState, ...] = ()  # restored or merged in; no update adds to these
    live: dict[Stream, StreamState] = {}  # noqa: RUF012
    passes: tuple[tuple[int, Pass], ...] = ()  # every tracked pass with its number, even one that brought no row
    begun: int = 0  # how many numbers are taken
    reference: "State | None" = None  # FID's real images, which may be fed in another way and outlive `reset`
    invalid: Invalid | None = None  # with validate_args="deferred", the rows that have failed each check

    @property
    def streams(self) -> list[StreamState]:
        return [*self.closed, *self.live.values()]

    def begin(self, origin: Pass) -> "State":
        return self._replace(passes=(*self.passes, (self.begun, origin)), begun=self.begun + 1)

    def number_of(self, origin: Pass) -> int | None:
        return next((number for number, known in reversed(self.passes) if known is origin), None)

    def resume(self, origin: Pass) -> "State":
        """Makes a pass that starts from a checkpoint go on with the latest unfinished pass over its dataset, if any."""
        assert origin.source is not None
        for number, earlier in reversed(self.passes):
            source = earlier.source
            if (
                earlier is not origin
                and earlier.status != "finished"
                and source
                and source.dataset == origin.source.dataset
            ):
                interrupted = tuple(stream for stream in self.live.values() if stream.key[0] == number)
                return self._replace(
                    closed=self.closed + interrupted,
                    live={key: stream for key, stream in self.live.items() if key[0] != number},
                    passes=(*(entry for entry in self.passes if entry[1] is not origin), (number, origin)),
                )
        return self

    def admit(self, mode: Mode, specs: dict[str, Spec], facts: dict[str, Any]) -> "State":
        """Checks that rows of this form may join those held."""
        if mode == self.mode and specs == self.specs and facts == self.facts:
            return self
        if self.mode is None:
            return self._replace(mode=mode, specs=specs, facts=facts)
        if mode != self.mode:
            raise CoverageError(READ_AHEAD) if self.lags_behind(mode) else mixed_modes(self.mode, mode)
        if (found := difference((self.specs, self.facts), (specs, facts))) is not None:
            what, before, now = found
            raise InputError(
                f"{what} was {before} in earlier rows, but is {now} now. It must stay the same until reset()."
            )
        return self

    def lags_behind(self, mode: Mode) -> bool:
        """Whether rows of this other mode are late ones of the last tracked loop."""
        return mode == "anonymous" and any(origin.began_late for _, origin in self.passes[-1:])

    def with_stream(self, stream: StreamState) -> "State":
        return State(*self[:4], {**self.live, stream.key: stream}, *self[5:])

    def with_invalid(self, more: Invalid) -> "State":
        held = self.invalid or {}
        added = {check: rows + held[check] if check in held else rows for check, rows in more.items()}
        return self._replace(invalid={**held, **added})

    def marked(self, mark: str, without: str = "") -> "State":
        def with_mark(stream: StreamState) -> StreamState:
            return stream._replace(marks=stream.marks - {without} | {mark})

        live = {key: with_mark(stream) for key, stream in self.live.items()}
        return self._replace(closed=tuple(map(with_mark, self.closed)), live=live)

    def has_no_value(self) -> bool:
        """Whether `compute` is bound to raise, so that further rows need not be kept."""
        return any(not stream.marks.isdisjoint(ERRORS) for stream in self.streams[:1])

    def after_large_batch(self, elements: int) -> "State":
        """With nothing pending, if totalling is little work beside a batch of so many elements.

        A small tensor that outlives a large batch can keep the allocator from reusing that batch's memory.
        """
        if elements < 64 * sum(math.prod(spec.shape) for spec in self.specs.values()):
            return self
        return self._replace(live={key: stream._replace(totals=stream.sums()) for key, stream in self.live.items()})

    def merge(self, other: "State") -> "State":
        """This state and another, as if they had been those of two ranks."""
        if other.invalid:
            return self.with_invalid(other.invalid).merge(other._replace(invalid=None))
        if other.reference is not None:
            reference = (self.reference or State()).merge(other.reference)
            return self._replace(reference=reference).merge(other._replace(reference=None))
        if other.mode is None:
            return self
        merged, other = self.admit(other.mode, other.specs, other.facts).from_elsewhere(), other.from_elsewhere()
        if other.mode == "tracked":
            return merged._merge_passes(other)
        merged = merged._replace(closed=merged.closed + other.closed)
        for key, stream in other.live.items():
            held = merged.live.get(key)
            merged = merged.with_stream(stream if held is None else held.plus(stream, other.specs))
        return merged

    def from_elsewhere(self) -> "State":
        """Marks the rows as possibly those of several processes, or of an earlier run."""
        return self.marked(Mark.MERGED, without=Mark.DISTRIBUTED)

    def _merge_passes(self, other: "State") -> "State":
        """Another shard of a loader keeps that loader's number. Anything else is a further loader."""
        known = {stream.restored for stream in self.closed if stream.restored}
        arriving = [stream for stream in other.streams if stream.restored not in known]
        numbers: dict[int, int] = {}
        incoming = []
        for stream in arriving:
            number, origin = stream.key[0], stream.origin
            assert origin is not None and origin.source is not None
            held = [mine.origin.source for mine in self.streams if mine.key[0] == number and mine.origin]
            fits = all(mine and mine.dataset == origin.source.dataset and mine != origin.source for mine in held)
            numbers.setdefault(number, number if fits else self.begun + number)
            again = origin.loader is not None and any(origin.repeats(mine.origin) for mine in self.streams)
            marks = stream.marks | {Mark.REPEATED} if again and not fits else stream.marks
            incoming.append(stream._replace(key=(numbers[number], *stream.key[1:]), marks=marks))
        passes = tuple((numbers[number], origin) for number, origin in other.passes if number in numbers)
        begun = max(self.begun, *(number + 1 for number in numbers.values()), 0)
        return self._replace(closed=(*self.closed, *incoming), passes=(*passes, *self.passes), begun=begun)

    def to(self, device: torch.device | str) -> "State":
        return self._replace(
            closed=tuple(stream.to(device) for stream in self.closed),
            live={key: stream.to(device) for key, stream in self.live.items()},
            reference=self.reference and self.reference.to(device),
            invalid=self.invalid and moved(self.invalid, device),
        )


Form = tuple[Mapping[str, Spec], Mapping[str, Any]]

READ_AHEAD = (
    "The updates lag behind the tracked loader: its first batch got none, and they go on after its last. Something "
    "is reading ahead, such as a prefetcher. A metric must see each batch before the next is asked for, so loop over "
    "em.track(...) itself (the DataLoader's workers prefetch safely), or pass index= to update."
)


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
        "in one way on every rank, and call reset() before changing over. Under track(), update within the loop, with "
        "nothing reading ahead of it. In Lightning, use one metric for training and another for validation."
    )
