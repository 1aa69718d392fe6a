"""The orders in which equal scores or distances can go, and how much that choice decides."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ...core import Job
from ...core.evaluation import NO_SAMPLE_IDS
from ...errors import warn

Ties = Literal["index", "trec", "pessimistic", "optimistic"]
TIES = ("index", "trec", "pessimistic", "optimistic")

ORDER_DECIDES = f"some scores or distances are tied, so the value depends on the order of the rows. {NO_SAMPLE_IDS}"

_NOTICEABLE = 0.01  # the least change of a query's value that counts; a deep `map` moves a little with any tie
MANY = 0.05  # of the queries
_SAMPLE = 200  # queries, at first


def trec_order(ids: Any) -> np.ndarray:
    """The places of the ids in the order that trec_eval gives to equal scores: descending, compared as text."""
    texts = ids if isinstance(ids, list) else ids.tolist()
    texts = texts if texts and isinstance(texts[0], (str, bytes)) else [*map(str, texts)]
    return np.array(sorted(range(len(texts)), key=texts.__getitem__, reverse=True), np.int64)


class TieCheck:
    """Scores queries again, with ties against the positives and for them. That is collective if `rescore` is.

    Args:
        tied: for each query, whether it may have a tie that matters. No other query is scored again.
        rescore: given some queries' numbers and a rule for ties, a row of values for each of them.
    """

    def __init__(self, tied: np.ndarray, rescore: Callable[[np.ndarray, str], np.ndarray]) -> None:
        self.tied, self.rescore = tied, rescore

    def _changes(self, queries: np.ndarray) -> np.ndarray:
        """For those of the queries that may be tied, by how much each value can change; for a position, relatively."""
        if not len(queries := np.sort(queries[self.tied[queries]])):
            return np.zeros((0, 1))
        worst, best = (self.rescore(queries, ties) for ties in ("pessimistic", "optimistic"))
        return np.nan_to_num(np.abs(best - worst) / np.maximum(best, 1))

    def order_decides(self, job: Job, ties: str) -> bool:
        """Whether any value depends on an order of the rows that, for lack of ids, depends on the ranks."""
        by_id = ties in ("index", "trec")
        return job.arbitrary_order and by_id and bool(self._changes(np.arange(len(self.tied))).any())

    def warn_if_decisive(self, job: Job, counted: np.ndarray, name: str) -> None:
        """Warns if ties decide a value of many of the `counted` queries. For a user who has not chosen `ties=`."""
        queries = np.flatnonzero(counted)
        if job.is_batch or job.partial or self.tied[queries].sum() <= MANY * len(queries):
            return
        # Ever larger samples, until the share is clearly on one side: more than 3 standard errors from the limit.
        queries, decided, seen = np.random.default_rng(0).permutation(queries), 0, 0
        while seen < len(queries):
            some = queries[seen : max(seen * 3 // 2, _SAMPLE)]
            decided, seen = decided + (self._changes(some) > _NOTICEABLE).any(1).sum(), seen + len(some)
            if abs(decided - MANY * seen) > 3 * math.sqrt(seen * MANY * (1 - MANY) * (1 - seen / len(queries))):
                break
        if (share := decided / seen) > MANY:
            warn(
                f"{name}: ties decide the values of about {share:.0%} of the queries, and they went to the lower id. "
                'If the model has collapsed, ties="pessimistic" shows it. If such ties are expected, as with binary '
                'codes, choose their order: ties="index", "trec", "pessimistic" or "optimistic".',
                UserWarning,
            )
