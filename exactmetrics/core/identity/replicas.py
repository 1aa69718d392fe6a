"""The rules for ranks that hold the same samples: an unsharded loader, a tensor-parallel group, gathered rows."""

from collections.abc import Iterable
from typing import Any

from ...errors import CoverageError
from .feeds import Feed, Verdict, grouped, overlap_error, union
from .fingerprints import disagreement
from .marks import Mark
from .probes import is_telling


def without_replicas(feeds: list[Feed], keep_first: bool, verdict: Verdict) -> list[Feed]:
    """Keeps only the first of the ranks that took the same batches of the same shard."""
    first: dict[Any, Feed] = {}
    for feed in feeds:
        # Replicas that shuffle differently and skip the batches without rows have updates for different batches.
        others = first.items() if feed.evidence else ()
        alike = (key for key, other in others if key[0] == feed.source.shard and _surely_alike(other, feed))
        kept = first.setdefault(next(alike, (feed.source.shard, feed.covered)), feed)
        if keep_first or kept is feed or (ours := kept.evidence) is None or (theirs := feed.evidence) is None:
            continue
        by_id = kept.has_ids and feed.has_ids and Mark.ANY_ORDER not in feed.streams[0].marks
        differing = None if _surely_alike(kept, feed) else disagreement(ours, theirs, by_id)
        if differing == "targets":
            raise CoverageError(
                f"Ranks {kept.rank} and {feed.rank} were given the same indices, but with different targets. If each "
                "rank's loader holds other samples, or each updates with other rows of it, pass presharded=True to "
                "track() or ExactEvaluation(), or ids that hold across ranks as index=. If they are the same samples "
                'and differ by chance (random crops or masks), build the metric with duplicates="first".'
            )
        verdict.marks |= {Mark.UNLIKE_REPLICAS} if differing else set()
    return list(first.values())


def _surely_alike(a: Feed, b: Feed) -> bool:
    """Whether two feeds have the same rows in some order, and those vary too much for that to be chance."""
    ours, theirs = a.evidence, b.evidence
    return ours is not None and theirs is not None and a.is_telling and not disagreement(ours, theirs, by_id=False)


def _by_shard(feeds: list[Feed]) -> Iterable[list[Feed]]:
    return grouped(feeds, lambda feed: (feed.source, feed.origin.start)).values()


def without_stragglers(feeds: list[Feed]) -> list[Feed]:
    """Among replicas that stopped at different points, keeps only the one that got furthest."""
    kept = []
    for same in _by_shard(feeds):
        replicas = all(2 * feed.covered[0] > feed.origin.handed[0] for feed in same)  # else they share out the batches
        kept += [max(same, key=lambda feed: feed.covered[0])] if replicas else same
    return kept


def check_disjoint(feeds: list[Feed]) -> None:
    """Ranks with one shard that are not replicas must have shared its batches out among them."""
    for same in _by_shard([feed for feed in feeds if feed.covered[0]]):
        covered, handed = union(feed.covered for feed in same), max(feed.origin.handed for feed in same)
        if len(same) > 1 and covered != handed:
            raise overlap_error(covered[0], handed[0])


def were_gathered(feeds: list[Feed]) -> bool:
    """Whether ranks that should hold different samples brought the same rows."""
    streams = [stream for feed in feeds for stream in feed.streams if not stream.has_ids and stream.hints.variety]
    alike = list(grouped(streams, lambda stream: stream.hints.content).values())
    if feeds[0].source.presharded:
        # Ranks that shuffle one dataset differently still agree in its first sample.
        hints = [
            (feed.source.size, stream.hints.first)
            for feed in feeds
            for stream in feed.streams
            if stream.hints.is_telling
        ]
        firsts = [(size, *first) for size, first in hints if first and is_telling(first[2])]
        telling = [[stream.samples for stream in same] for same in alike if same[0].hints.is_telling]
        return len(set(firsts)) < len(firsts) or any(len(set(sizes)) < len(sizes) for sizes in telling)
    if len(alike) != 1 or len(streams) < 2:
        return False
    # Rows can begin alike, as the tokens of a shared prompt do, so their numbers must fit too.
    sizes = [sum(each.samples for each in feed.streams) for feed in feeds if not feed.has_ids]
    padding = sum(each.padding for feed in feeds for each in feed.streams)
    whole_job = sum(feed.covered[0] for feed in feeds)
    if streams[0].hints.is_telling:  # the numbers differ only by what came with a batch of padding
        return padding > 0 or len(set(sizes)) == 1
    return len(streams) == len(feeds) and whole_job <= max(sizes) <= whole_job + padding
