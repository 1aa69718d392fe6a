"""Reconciling tracked rows: which ranks' shares count, and whether together they are the dataset."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...errors import CoverageError
from ..state.state import Stream
from .cursor import Source
from .hashing import MODULUS, checksum

Rows = tuple[int, int]  # a count of ids and their checksum


class Report(NamedTuple):
    """What a rank tells the others about one of its shares."""

    holder: tuple[int, int]  # the rank, and the share's place in its state
    stream: Stream
    rows: int
    padding: int
    marks: list[str]
    restored: str
    checksum: int = 0
    evidence: int | None = None
    finished: bool = False
    source: Source | None = None


class Verdict(NamedTuple):
    counted: list[Report]
    expected: int | None
    warnings: list[str]


def judge(reports: list[Report], whole_job: bool, keep_first: bool) -> Verdict:
    """Decides alike on every rank. Without `whole_job`, rows that are elsewhere are not missed."""
    streams: dict[Stream, list[Report]] = defaultdict(list)
    for report in reports:
        streams[report.stream].append(report)
    counted: list[Report] = []
    warnings: list[str] = []
    expected: int | None = 0
    for stream, group in streams.items():
        _check_one_dataset(group)
        distinct = _without_replicas(group, keep_first, warnings)
        counted += distinct
        if not whole_job or any("partial" in report.marks for report in group):
            expected = None
            continue
        # A further update, or a named part, may be meant for some batches only.
        count = _check_coverage(distinct, warnings if stream[1:] == (None, 0) or _is_alone(stream, streams) else [])
        expected = None if expected is None else expected + count
    if any("repeated" in report.marks for report in reports):
        warnings.append(
            "This metric holds a second pass over the same loader, so its samples count twice. Call reset() "
            "between epochs; Lightning does if you log the metric itself, not metric.compute(). To resume "
            "from a stored state, feed rows with index=."
        )
    return Verdict(counted, expected, list(dict.fromkeys(warnings)))


def _is_alone(stream: Stream, streams: dict[Stream, list[Report]]) -> bool:
    """Whether no other stream of this loader has more rows."""
    rows = {key: sum(report.rows for report in group) for key, group in streams.items() if key[0] == stream[0]}
    return rows[stream] == max(rows.values())


def _source(report: Report) -> Source:
    assert report.source is not None
    return report.source


def _check_one_dataset(group: list[Report]) -> None:
    first = _source(group[0])
    for report in group:
        if _source(report)[:2] != first[:2]:
            size = _source(report).size
            how = "Subsets of other rows" if size == first.size else f"of {first.size} and {size} samples"
            raise CoverageError(
                f"Ranks {group[0].holder[0]} and {report.holder[0]} track different datasets ({how}), so their "
                "indices do not name the same samples. Shard one dataset with a sampler, seed random_split "
                "alike on every rank, or pass ids that hold across ranks as index=: cut each rank's Subset from "
                "em.Indexed(dataset)."
            )


def _without_replicas(group: list[Report], keep_first: bool, warnings: list[str]) -> list[Report]:
    """Of ranks that saw the same rows of the same shard, only the first."""
    first: dict[tuple[tuple[int, ...], int, int], Report] = {}
    for report in group:
        kept = first.setdefault((_source(report).shard, report.rows, report.checksum), report)
        if keep_first or kept.evidence == report.evidence or None in (kept.evidence, report.evidence):
            continue
        ranks = f"Ranks {kept.holder[0]} and {report.holder[0]} were given the same indices"
        fix = (
            "If each rank has a dataset of its own, pass ids that hold across ranks as index=. If they are "
            'copies that differ by chance (random crops or masks), build the metric with duplicates="first".'
        )
        if "targetless" not in report.marks:
            raise CoverageError(f"{ranks}, but with different targets. {fix}")
        warnings.append(f"Ranks with the same indices brought different values, and only the first counts. {fix}")
    return list(first.values())


def _check_coverage(distinct: list[Report], warnings: list[str]) -> int:
    """Compares the rows seen with those that the sampler gives one process, and returns how many those are."""
    seen = _union([(report.rows, report.checksum) for report in distinct])
    sources = list(dict.fromkeys(_source(report) for report in distinct))
    given = {(source.rows, source.checksum) for source in sources}
    size = sources[0].size
    expected = next(iter(given))
    if len(given) > 1:
        # Shards made by hand. Their checksums prove them disjoint only if they add up to the whole dataset.
        expected = _union(list(given))
        drawn = any(source.random or source.shard for source in sources)
        if drawn or (0 <= size <= expected[0] and expected != _whole(size)):
            raise _overlap(seen[0], sources[0].rows if drawn else size)
        if expected[0] != size:
            warnings.append(
                f"The ranks' samplers give {expected[0]} rows of a dataset of {size}, so tracking cannot tell "
                "whether their shards overlap. Track a Subset, or pass index=."
            )
    if seen == expected:
        return expected[0]
    if seen[0] >= expected[0] or len([report for report in distinct if report.rows]) > len(sources):
        raise _overlap(seen[0], expected[0])
    if all(report.finished for report in distinct):
        warnings.append(
            f"The loop finished with {seen[0]} of the sampler's {expected[0]} samples. Look for drop_last=True, "
            "a loader that is sharded twice or for more ranks than compute together, or skipped updates."
        )
    return expected[0]


def _union(parts: list[Rows]) -> Rows:
    return sum(count for count, _ in parts), sum(part for _, part in parts) % MODULUS


@functools.lru_cache(maxsize=8)
def _whole(size: int) -> Rows:
    return size, checksum(np.arange(size))


def _overlap(seen: int, expected: int) -> CoverageError:
    return CoverageError(
        f"The ranks' shards overlap: together they hold {seen} rows that are not the {expected} samples that one "
        "process would see. A random sampler must be seeded alike on every rank, and only DistributedSampler's "
        "way of padding is known. Shard with that, or pass index=, which counts each id once."
    )
