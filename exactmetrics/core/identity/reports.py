"""What each rank tells the others about the rows that it holds, in a few hundred bytes."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..state.state import State
from ..state.streams import NO_IDS, Stream, StreamState
from .cursor import Pass, Samples, Source, Status
from .probes import Hints


class PassReport(NamedTuple):
    """How far one pass over a loader has come on one rank. All but `number` and `epoch` come from `Pass`."""

    number: int
    status: Status
    start: int
    steps: int
    handed: Samples
    epoch: int  # how many of the earlier passes had a result taken before this one began
    filtered: bool
    source: Source | None


class Report(NamedTuple):
    """One stream of one rank. The other fields are those of `StreamState`."""

    rank: int
    place: int  # among the streams of that rank's state
    key: Stream
    samples: int
    padding: int
    marks: list[str]
    restored: str
    origin: Any = None  # tracked: a `PassReport`
    covered: Samples = (0, 0)
    evidence: list[Any] | None = None
    hints: Hints = Hints()
    scalars: Any = None  # the (batch size, numbers) pairs, and whether any came beside padding

    @property
    def has_ids(self) -> bool:
        return self.origin is None or self.key[2] != NO_IDS


def describe(state: State, metric: int) -> list[Any]:
    """This rank's passes and streams, as plain lists. `metric` is the `id` of the metric that holds them."""
    places = {(number, id(origin)): place for place, (number, origin) in enumerate(state.passes)}
    results = sorted(origin.computed_at.get(metric, math.inf) for _, origin in state.passes)
    tracked = state.passes if state.mode in (None, "tracked") else ()
    passes = [
        _describe_pass(number, origin, _status(origin, state), bisect.bisect(results, origin.began_at))
        for number, origin in tracked
    ]
    return [state.begun, passes, [_describe_stream(stream, places) for stream in state.streams]]


def describe_passes(state: State, metric: int) -> list[Any]:
    """As `describe`, for a state whose rows belong to no pass. An empty stream stands for each pass that fed it."""
    streams = tuple(
        StreamState.of("tracked", (number, None, NO_IDS), 0, 0, {}, origin=origin)
        for number, origin in state.passes
        if metric in origin.fed
    )
    return describe(State("tracked", closed=streams, passes=state.passes, begun=state.begun), metric)


def _status(origin: Pass, state: State) -> Status:
    """A loop that broke off within its last batch is finished only for the metrics that got that batch."""
    if origin.broke_off and origin.status == "finished":
        own = [stream for stream in state.live.values() if stream.origin is origin]
        had_all_others = sum(stream.covered for stream in own) * origin.steps >= origin.handed[0] * (origin.steps - 1)
        if own and had_all_others and all(stream.step < origin.steps - 1 for stream in own):
            return "left"
    return origin.status


def _describe_pass(number: int, origin: Pass, status: Status, epoch: int) -> list[Any]:
    source = origin.source and [list(field) if isinstance(field, tuple) else field for field in origin.source]
    return [number, status, origin.start, origin.steps, list(origin.handed), epoch, int(origin.filtered), source]


def _describe_stream(stream: StreamState, places: dict[tuple[int, int], int]) -> list[Any]:
    common = [list(stream.key), stream.samples, stream.padding, sorted(stream.marks), stream.restored]
    if stream.origin is None:
        return common
    hints = Hints.of(stream.probes, stream.key[2] != NO_IDS)
    return [
        *common,
        places[stream.key[0], id(stream.origin)],
        [stream.covered, stream.checksum],
        stream.evidence and stream.evidence.numbers(),
        [list(hint) if isinstance(hint, tuple) else hint for hint in hints],
        stream.scalars and [sorted(stream.scalars.pairs()), stream.scalars.beside_padding],
    ]


def read(described: list[list[Any]]) -> tuple[list[tuple[int, int, PassReport]], list[Report]]:
    """Every rank's passes, each with its rank and place, and its streams; a restored one only from its first holder.

    Passes are numbered alike on all ranks.
    """
    aligned = len({begun for begun, _, _ in described}) == 1
    passes = [[_read_pass(*fields) for fields in own] for _, own, _ in described]
    if not aligned:
        origins = ({Report(0, 0, *fields).origin for fields in own} for _, _, own in described)
        passes = _renumbered(passes, [places - {None} for places in origins])
    reports: dict[Any, Report] = {}
    for rank, (_, _, streams) in enumerate(described):
        for place, (key, *fields) in enumerate(streams):
            report = Report(rank, place, tuple(key), *fields)
            if report.origin is not None:
                origin = passes[rank][report.origin]
                covered, hints = (report.covered[0], report.covered[1]), Hints(*report.hints)
                report = report._replace(key=(origin.number, *key[1:]), origin=origin, covered=covered, hints=hints)
            reports.setdefault(report.restored or (rank, place), report)
    fed = {report.origin.number for report in reports.values() if report.origin}
    listed = [(rank, place, each) for rank, own in enumerate(passes) for place, each in enumerate(own)]
    return [entry for entry in listed if entry[2].number in fed], list(reports.values())


def _read_pass(*fields: Any) -> PassReport:
    report = PassReport(*fields)
    source = report.source and Source(*report.source)._replace(shard=tuple(report.source[2]))
    return report._replace(handed=(report.handed[0], report.handed[1]), source=source)


def _renumbered(passes: list[list[PassReport]], with_rows: list[set[int]]) -> list[list[PassReport]]:
    """For ranks that began different numbers of passes, as when one peeks at a batch.

    Passes then match by their dataset and their order. One that brought no row takes part only if it was finished and
    another rank has a pass with rows to match it. The others get the number -1.
    """
    fed = [_by_dataset(own[place] for place in places) for own, places in zip(passes, with_rows, strict=True)]
    most = {dataset: max(len(each.get(dataset, ())) for each in fed) for own in fed for dataset in own}
    numbers: dict[Any, int] = {}
    result = []
    for own, has_rows in zip(passes, fed, strict=True):
        finished, keys = _by_dataset(each for each in own if each.status == "finished"), {}
        for dataset, count in most.items():
            chosen = has_rows.get(dataset, set())
            chosen |= set(sorted(finished.get(dataset, set()) - chosen, reverse=True)[: count - len(chosen)])
            keys.update({number: (dataset, place) for place, number in enumerate(sorted(chosen))})
        new = {number: numbers.setdefault(keys[number], len(numbers)) for number in sorted(keys)}
        result.append([each._replace(number=new.get(each.number, -1)) for each in own])
    # A rank that ran through a dataset without a row for this metric has still handed out its part of that dataset.
    for own, ((dataset, _), number) in itertools.product(result, reversed(numbers.items())):
        idle = [n for n, each in enumerate(own) if each.number < 0 and each.source and each.source.dataset == dataset]
        if idle and own[idle[-1]].status == "finished" and all(each.number != number for each in own):
            own[idle[-1]] = own[idle[-1]]._replace(number=number)
    return result


def _by_dataset(passes: Iterable[PassReport]) -> dict[Any, set[int]]:
    numbers = defaultdict(set)
    for each in passes:
        if each.source is not None:
            numbers[each.source.dataset].add(each.number)
    return dict(numbers)
