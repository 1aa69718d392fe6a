"""The positions of the relevant rows among rows with given scores."""

import functools

import numpy as np

from ...search.pairs import places
from .formulas import Hits
from .packed_ids import rows_among


class ScoredRows:
    """Looks the relevant rows up among all rows, sorted as plain integers, which is far faster than an argsort.

    Args:
        query: the number of each row's query.
        scores: each row's score. The highest comes first.
        grades: each row's grade. Those that are not 0 are relevant.
        sizes: each query's number of rows.

    Attributes:
        positives: each query's number of relevant rows.
        tied: for each query, whether a relevant row has the score of another row.
    """

    def __init__(self, query: np.ndarray, scores: np.ndarray, grades: np.ndarray, sizes: np.ndarray) -> None:
        if scores.dtype in (np.float16, np.float32):
            bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)
            level = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
        else:
            level = np.unique(scores, return_inverse=True)[1]
        self.keys, self.grades, self.sizes = (query << 33) - level, grades, sizes
        # Queries that come one after another, all of one size, are sorted each by itself.
        regular = len(sizes) and (sizes == sizes[0]).all() and (query[1:] >= query[:-1]).all()
        ordered = np.sort(self.keys.reshape(len(sizes) if regular else 1, -1)).ravel()
        relevant = np.flatnonzero(grades)
        self.relevant = relevant[np.argsort(self.keys[relevant], kind="stable")]
        self.query, wanted = query[self.relevant], self.keys[self.relevant]
        starts = (np.cumsum(sizes) - sizes)[self.query]
        self.first, self.last = (
            ordered.searchsorted(wanted) - starts + 1,
            ordered.searchsorted(wanted, "right") - starts,
        )
        self.positives = np.bincount(self.query, minlength=len(sizes))
        self.tied = np.bincount(self.query[self.first < self.last], minlength=len(sizes)) > 0

    def hits(self, ties: str | np.ndarray) -> Hits:
        """With equal scores in some order.

        That is the rows' own (`"index"`), that of a number for each row, `"pessimistic"` or `"optimistic"`. With
        `"share"` they have none, and the hits say which positions each tie spans.
        """
        wanted, gain = self.keys[self.relevant], self.grades[self.relevant].astype(np.float64)
        position, span = self.first, None
        if isinstance(ties, np.ndarray) or ties == "index":
            position = self.first + self._behind(ties)
            order = np.argsort(self.query * len(self.keys) + position, kind="stable")
            position, gain = position[order], gain[order]
        else:  # within a tie, by grade, which the rows' own order cannot change
            gain = gain[np.lexsort((-gain if ties == "optimistic" else gain, wanted))]
            if ties == "share":
                span = self.first, self.last
            else:
                after_irrelevant = (gain > 0) == (ties == "pessimistic")
                position = np.where(
                    after_irrelevant, self.last - places(wanted[::-1])[::-1], self.first + places(wanted)
                )
        return Hits(self.query, position, self.positives, self.sizes, gain, tied=span)

    @functools.cached_property
    def tied_rows(self) -> np.ndarray:
        """The rows in the ties that hold a relevant row. The order of no other row matters."""
        return rows_among(self.keys, np.unique(self.keys[self.relevant][self.first < self.last]))

    def _behind(self, ties: str | np.ndarray) -> np.ndarray | int:
        """For each relevant row, how many rows of its score come before it."""
        if not len(peers := self.tied_rows):
            return 0
        peers = peers[np.lexsort((*([] if isinstance(ties, str) else [ties[peers]]), self.keys[peers]))]
        behind = np.zeros(len(self.keys), np.int64)
        behind[peers] = places(self.keys[peers])
        return behind[self.relevant]
