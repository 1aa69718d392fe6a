"""Looks for the usual ways in which a search is set up wrongly, yet gives a plausible number.

Each function is collective and yields the same warnings on every rank.
"""

from collections.abc import Iterator

import numpy as np

from ...core import Job
from ...core.identity.ids import as_id
from ...kernels.arrays import host
from .judgments import Judgments, spelt_differently
from .placement import GalleryPlacement
from .positives import Listed
from .relevance import Relevance
from .table import Table

_SAMPLE = 64
_MOST = 0.8  # of a sample


def unmatched_ids(listed: Listed, lists: Judgments, name: str, table: Table) -> Iterator[str]:
    """Ids in `qrels` or `ignore` that match no row. That is normal for some documents, and for ignored queries."""
    sides = [("query", lists.queries, table.query_ids), ("gallery", lists.documents, table.gallery_ids)]
    for (side, ids, present), (unmatched, count) in zip(sides, listed.unmatched, strict=True):
        if not len(unmatched):
            continue
        missing = [ids[place] for place in unmatched.tolist()]
        found = f"{len(missing):,} of the {count:,} {side} ids in `{name}` match no {side} row's index="
        if isinstance(missing[0], str) and (pair := spelt_differently(missing, present())):
            yield f"{found}, but {pair[0]!r} nearly matches {pair[1]!r}. Strip whitespace and byte order marks."
        elif side == "query" and name == "qrels":
            yield (
                f"{found}, such as {missing[0]!r}, so the result leaves those queries out. Check the ids and the "
                "loader; to evaluate some queries only, pass the qrels of those."
            )
        elif side == "gallery" and 2 * len(missing) > count:
            effect = "count as positives that were not found" if name == "qrels" else "leave out nothing"
            yield (
                f"{found}, such as {missing[0]!r}, so they {effect}. Check that the ids are spelt alike on both "
                "sides, and that the whole gallery arrived."
            )


def queries_in_gallery(relevance: Relevance, placement: GalleryPlacement) -> Iterator[str]:
    """Queries that were fed again as gallery rows, so that each finds itself first."""
    table = placement.table
    if table.selves is not None or relevance.is_by_id:
        return
    if isinstance(relevance.positives, Listed):
        queries, rows = _with_own_id(relevance, relevance.positives, table)
        if len(queries) and _are_the_same(placement, queries, rows):
            yield (
                f"queries such as {as_id(table.query_ids(queries)[0], 'index')!r} are also in the gallery under their "
                "own id, so each finds itself first. Leave those rows out with ignore={id: [id] for id in query_ids}."
            )
            return
    queries = _spread(np.arange(len(table.queries)))
    copies = _only_copies(placement, queries)
    queries, rows = queries[copies >= 0], copies[copies >= 0]
    # A copy that is the query's only positive, or is listed as one, is what the query is meant to find.
    meant = relevance.positives.gain(queries, rows) > 0
    if not isinstance(relevance.positives, Listed):
        meant &= relevance.positives.sizes(queries) == 1
    if (~meant & ~relevance.exclusions.holds(queries, rows)).sum() >= max(4, _MOST * len(copies)):
        yield (
            "most queries have an exact copy in the gallery, so each finds itself first. To search a set against "
            "itself, feed it once, without is_query= and is_gallery=. For queries that are a part of the gallery, feed "
            "the gallery once, with is_query=mask and is_gallery=True."
        )


def unpacked_bits(job: Job, dims: int | None) -> Iterator[str]:
    """Codes with an integer for each bit, or a wide one for each byte, as lists give.

    Whole, they rank as packed ones would, unless bytes are negative. But `dims` cuts them too short.
    """
    dtype = job.facts["dtype of the bits"]
    if dtype == "bool" or job.samples * job.facts["embedding size"] < _SAMPLE:
        return
    if (width := np.dtype(dtype).itemsize) == 1 and dims is None:
        return
    seen = np.zeros((2, 256), bool)  # the values of each integer's lowest byte, and of its other bytes
    for chunk in job.chunks():
        codes = host(chunk["embeddings"][:_SAMPLE]).reshape(-1, width)
        seen[0, codes[:, 0]] = seen[1, codes[:, 1:]] = True
        if seen[int(width > 1), 2:255].any():
            break
    lowest, others = np.any(job.gather(seen), 0)
    if others[1:255].any():
        return
    if not lowest[2:255].any():
        if dims is not None:
            yield (
                "the embeddings seem to hold 0 and 1, or -1 and 1, but integers are read as packed bits, so "
                f"dims={dims} keeps far fewer entries than that. Pass bools, such as embeddings > 0."
            )
    elif others[255] or (others[0] and dims is not None):
        effect = "a byte's sign counts many times" if others[255] else f"dims={dims} keeps far fewer bytes than meant"
        yield (
            f"the embeddings seem to hold a byte in each {dtype}, but all its bits are read, so {effect}. Convert them "
            "first, as with torch.as_tensor(embeddings).to(torch.uint8)."
        )


def _spread(numbers: np.ndarray) -> np.ndarray:
    return numbers[np.linspace(0, len(numbers) - 1, min(len(numbers), _SAMPLE)).astype(np.int64)]


def _with_own_id(relevance: Relevance, listed: Listed, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """A sample of the pairs of a query and a gallery row of one id that are neither positives nor left out."""
    assert table.ids is not None
    _, queries, rows = np.intersect1d(*table.ids, return_indices=True)
    kept = _spread(np.flatnonzero((listed.gain(queries, rows) == 0) & ~relevance.exclusions.holds(queries, rows)))
    kept = kept[np.argsort(queries[kept])]
    return queries[kept], rows[kept]


def _are_the_same(placement: GalleryPlacement, queries: np.ndarray, rows: np.ndarray) -> bool:
    """Whether the rows are copies of the queries, or are nearer to them than chance allows.

    Queries and documents are often numbered alike by chance, and a model may embed one text differently in each role.
    """
    others = _spread(np.arange(len(placement.table.gallery)))
    grid = np.column_stack([rows, np.tile(others, (len(rows), 1))])
    place = np.repeat(np.arange(len(rows)), grid.shape[1])
    keys = placement.keys(placement.space(queries), place, grid.ravel()).reshape(grid.shape)
    nearest = ((keys[:, :1] < keys[:, 1:]) | (others == rows[:, None])).all(1)
    if nearest.mean() >= _MOST and float(len(others)) ** nearest.sum() > 1e6:
        return True
    return (_only_copies(placement, queries) == rows).mean() >= _MOST


def _only_copies(placement: GalleryPlacement, queries: np.ndarray) -> np.ndarray:
    """For each query, the gallery row with its very embedding; -1 if there is none, or several."""
    asked, gallery = placement.space(queries).queries, placement.gallery
    counts, rows = gallery.equal_rows(asked.take(np.arange(len(queries))))
    found = np.stack([counts, np.zeros_like(rows)])
    found[1, counts == 1] = placement.rows[rows[counts == 1]]
    counts, rows = found if placement.whole else placement.peers.reduce(found)
    return np.where(counts == 1, rows, -1)
