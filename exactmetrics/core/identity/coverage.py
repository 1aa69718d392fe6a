"""The rules for a tracked pass as a whole: which ranks' rows count, and whether together they are the dataset."""

import functools

import numpy as np

from ...errors import CoverageError
from . import scalars
from .cursor import Samples, Source
from .feeds import Feed, Verdict, grouped, overlap_error, union
from .hashing import checksum
from .marks import Mark
from .replicas import check_disjoint, were_gathered, without_replicas, without_stragglers
from .reports import PassReport, Report

_INNER_LOOP = (
    "it got several updates within one batch of a tracked loop and none with the batch before, as from a validation "
    "loop inside a training loop. Its rows were taken for that batch's, so their padding and replicas count. Loop over "
    "em.track(...) in the inner loop too. If they are views of the batch, give each its own part=."
)
_RESUMED = (
    "The loader resumed from a checkpoint: keep the world size and the batch size, and restore the metric from the "
    "same moment, with snapshot() and restore()."
)
_OVERLAP = (
    "The ranks' shards overlap, and so miss other samples of the dataset. Seed a random sampler alike on every rank, "
    "or shard with DistributedSampler."
)


def judge(
    passes: list[tuple[int, int, PassReport]], reports: list[Report], whole_job: bool, keep_first: bool
) -> Verdict:
    """Applies the rules, with one outcome on all ranks. Without `whole_job`, rows on other ranks are not expected."""
    verdict, progress = Verdict(), grouped(passes, lambda entry: entry[2].number)
    for number, streams in grouped(reports, lambda report: report.key[0]).items():
        feeds = list(map(Feed, grouped(streams, lambda report: (id(report.origin), report.key[1])).values()))
        _check_one_dataset(feeds)
        origins = [(rank, origin) for rank, _, origin in progress[number]]
        partial = any(Mark.PARTIAL in stream.marks for stream in streams)
        uneven = None if partial else _uneven_progress(origins)
        verdict.warnings += [uneven] if uneven else []
        whole = whole_job and not partial
        count = _check_complete(feeds[0].source, [origin for _, origin in origins], verdict) if whole else None
        for part in grouped(feeds, lambda feed: feed.streams[0].key[1]).values():
            if not part[0].source.presharded:
                part = without_replicas(part, keep_first, verdict)
                part = without_stragglers(part) if uneven else part
                if whole:
                    check_disjoint(part)
            verdict.warnings += [_INNER_LOOP] if len(origins) > 1 and any(map(_has_inner_loop, part)) else []
            counted = _judge_scalars(part, verdict)
            verdict.marks |= {Mark.GATHERED} if were_gathered(part) else set()
            verdict.counted += counted
            verdict.covered += sum(feed.covered[0] for feed in part)
            views = len({stream.key for stream in counted}) if all(feed.has_ids for feed in part) else 1
            verdict.expected = None if count is None or verdict.expected is None else verdict.expected + views * count
    return verdict


def missing_samples(passes: list[tuple[int, int, PassReport]]) -> list[str]:
    """The warnings for rows that identify themselves. Their copies do no harm, so only lost samples are a fault.

    A pass may make up for an earlier one over its dataset, so only the last is judged, and not if it was resumed.
    """
    verdict = Verdict()
    latest = {origin.source.dataset: origin.number for _, _, origin in passes if origin.source}
    for dataset, number in latest.items():
        origins = [(rank, origin) for rank, _, origin in passes if origin.number == number]
        if any(origin.start for _, origin in origins):
            continue
        verdict.warnings += [uneven] if (uneven := _uneven_progress(origins)) else []
        alike = [origin for _, origin in origins if not origin.source or origin.source.dataset == dataset]
        if not (sources := [origin.source for origin in alike if origin.source and origin.source.rows]):
            continue
        try:
            _check_complete(sources[0], alike, verdict)
        except CoverageError:  # the shards overlap
            if sum(origin.handed[0] for origin in alike) <= sources[0].size:
                verdict.warnings.append(_OVERLAP)
    return list(dict.fromkeys(verdict.warnings))


def _check_one_dataset(feeds: list[Feed]) -> None:
    first = feeds[0].source
    for feed in feeds:
        ranks, source = f"Ranks {feeds[0].rank} and {feed.rank}", feed.source
        if source.presharded != first.presharded:
            raise CoverageError(f"{ranks} differ in presharded=. Every rank must track its loader in the same way.")
        if source.dataset != first.dataset:
            how = "Subsets of other rows" if source.size == first.size else f"of {first.size} and {source.size} samples"
            raise CoverageError(
                f"{ranks} track different datasets ({how}), so their indices do not name the same samples. If each "
                "rank holds its own samples, without a DistributedSampler, pass presharded=True to track() or "
                "ExactEvaluation(). Otherwise build one dataset on every rank (seed random_split alike), or pass ids "
                "that hold across ranks as index=."
            )


def _uneven_progress(origins: list[tuple[int, PassReport]]) -> str | None:
    """The warning, if some ranks have stopped and others have not, or if they broke out at different steps."""
    start = max(origin.start for _, origin in origins)
    latest = [(rank, origin) for rank, origin in origins if origin.start == start or not origin.source]
    done = [entry for entry in latest if entry[1].status in ("finished", "last")]
    unfinished = [entry for entry in latest if entry[1].status in ("running", "left")]
    if not unfinished:
        return None
    rank, behind = min(unfinished, key=lambda entry: (entry[1].status != "left", entry[1].steps))
    if done:
        other = f"rank {done[0][0]} finished it"
    elif (
        behind.status == "left" and (ahead := max(unfinished, key=lambda entry: entry[1].steps))[1].steps > behind.steps
    ):
        other = f"rank {ahead[0]} took {ahead[1].steps}"
    else:
        return None
    if behind.status == "left":
        return (
            f"Rank {rank} left the loop early, after {behind.steps} batches, while {other}, so the value lacks the "
            "rest of its samples. Let every rank finish, or have all break out at the same step."
        )
    return (
        f"Rank {rank} is still in the loop, after {behind.steps} batches, while {other}, so the value is partial and "
        "the ranks' calls of compute() are out of step. With shards of different lengths, compute only after the loop."
    )


def _check_complete(first: Source, origins: list[PassReport], verdict: Verdict) -> int | None:
    """Compares the samples that the loaders handed out with those of one process, and returns how many those are."""
    if first.presharded:
        verdict.warnings += _lost_from_presharded([origin for origin in origins if origin.source])
        return None
    known = [origin for origin in origins if origin.source and origin.source.rows]
    placed = [origin for origin in known if origin.source and origin.source.dataset == first.dataset]
    if len(placed) < len(known):
        verdict.warnings.append(
            "A rank that brought no rows tracks another dataset than the others, so it is not known whether samples "
            "are missing. If each rank holds its own samples, pass presharded=True to track() or ExactEvaluation()."
        )
    stretches = grouped(placed, lambda origin: (origin.source, origin.start))
    seen = union(max(origin.handed for origin in same) for same in stretches.values())
    expected = _one_process(list(dict.fromkeys(source for source, _ in stretches)), seen, verdict)
    if seen[0] > expected[0] or (seen[0] == expected[0] and seen != _resolved(expected)):
        raise overlap_error(seen[0], expected[0])
    start = max(origin.start for origin in placed)
    if seen[0] < expected[0] and all(origin.status == "finished" for origin in origins if origin.start == start):
        cause = (
            _RESUMED
            if start
            else "Look for drop_last=True, or a loader that is sharded twice or for more ranks than compute together."
        )
        verdict.warnings.append(f"The loop finished with {seen[0]} of the sampler's {expected[0]} samples. {cause}")
    return expected[0]


def _lost_from_presharded(origins: list[PassReport]) -> list[str]:
    """Warnings for presharded passes. Their size is unknown, but resuming and `drop_last` are known to lose samples."""
    if all(origin.start for origin in origins):
        return [f"The loop began in the middle of a pass, so the samples before are missing. {_RESUMED}"]
    if any(origin.status == "finished" and origin.source and origin.source.rows for origin in origins):
        return [
            "The loop finished with drop_last=True, which leaves out a last batch that is not full. Keep that batch."
        ]
    return []


def _one_process(sources: list[Source], seen: Samples, verdict: Verdict) -> tuple[int, int | None]:
    """The samples that the ranks' samplers would give one process."""
    given = {(source.rows, source.checksum) for source in sources}
    if len(given) > 1:
        given = set(map(_resolved, given))
    if len(given) == 1:
        return next(iter(given))
    # Shards made by hand. Their checksums prove them disjoint only if they add up to the whole dataset.
    expected, size = union(map(_resolved, given)), sources[0].size
    drawn = any(source.random or source.shard for source in sources)
    if drawn or (0 <= size <= expected[0] and expected != _resolved((size, None))):
        raise overlap_error(seen[0], sources[0].rows if drawn else size)
    if expected[0] != size:
        verdict.warnings.append(
            f"The ranks' samplers give {expected[0]} rows of a dataset of {size}, so tracking cannot tell whether "
            "their shards overlap. If they do not, pass presharded=True; otherwise pass index=."
        )
    return expected


def _has_inner_loop(feed: Feed) -> bool:
    """Whether a metric that is computed within the loop got more rows than a batch has, now and then, in a burst."""
    burst = any(Mark.BURST in stream.marks for stream in feed.streams)
    more_rows = sum(stream.samples for stream in feed.streams) > feed.covered[0]
    return burst and more_rows and feed.origin.status == "running" and feed.covered[0] < feed.origin.handed[0]


def _judge_scalars(feeds: list[Feed], verdict: Verdict) -> list[Report]:
    """The feeds' streams. Where an aggregator's numbers stand for whole batches, they count those batches' samples."""
    streams = [stream for feed in feeds for stream in feed.streams]
    if not (counts := [stream.scalars for stream in streams if stream.scalars]):
        return streams
    marks = {mark for stream in streams for mark in stream.marks}
    # A tensor with one value may just be a batch that a filter has left one row of.
    filtered = Mark.NUMBERS not in marks and (
        Mark.VECTORS in marks or any(feed.origin.filtered or feed.covered[0] < feed.origin.handed[0] for feed in feeds)
    )
    if not filtered and (
        message := scalars.whole_batch_warning([tuple(pair) for pairs, _ in counts for pair in pairs])
    ):
        verdict.warnings.append(message)
        return [each._replace(samples=max(each.samples, each.covered[0])) if each.scalars else each for each in streams]
    if any(beside_padding for _, beside_padding in counts):
        verdict.warnings.append(scalars.BESIDE_PADDING)
    return streams


@functools.lru_cache(maxsize=16)
def _resolved(samples: tuple[int, int | None]) -> Samples:
    """With the checksum of range(count) filled in where it is None."""
    count, known = samples
    if known is not None:
        return count, known
    return union(
        (len(ids), checksum(ids)) for ids in (np.arange(a, min(a + 2**16, count)) for a in range(0, count, 2**16))
    )
