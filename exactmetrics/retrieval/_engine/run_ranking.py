"""Finds where the judged documents of a run lie in their rankings."""

import os
from typing import Any, NamedTuple

import numpy as np

from ...core.identity.ids import fits_int64
from ...errors import InputError
from ...search.pairs import places, ranges
from .formulas import Hits
from .judgments import Judgments, spelt_differently
from .packed_ids import as_array, hashed, numbered, packed, rows_among, unpacked
from .positives import runs_of
from .scored_rows import ScoredRows

_STRAY = [each.encode() for each in " \t\n\r\xa0\ufeff"]
_NEARLY_ALL = 0.9
LARGE_TIE = 20  # documents; BM25's ties at the top are smaller


class Matches(NamedTuple):
    """Which of a run's ids are judged."""

    rows: np.ndarray
    places: np.ndarray  # of their ids among the judged ones
    near_miss: tuple[Any, Any] | None  # a judged id, and one of the others that differs only in whitespace or a BOM


class JudgedIds:
    """Sorted ids, ready to look up those of a run."""

    def __init__(self, ids: list[Any]) -> None:
        self._ids = ids
        self._table = as_array(packed(ids)) if isinstance(ids[0], str) else np.array(ids, np.int64)
        self._hashes, self._has_stray = np.sort(hashed(self._table)), _has_stray_characters(self._table)

    def match(self, ids: np.ndarray) -> Matches:
        """`ids` is an array of `packed_ids`."""
        table, hashes = self._table, self._hashes
        if ids.dtype == object and table.dtype != object:
            hashes = np.sort(hashed(table := table.astype(object)))
        ids = ids.astype(object, copy=False) if table.dtype == object else ids
        rows = rows_among(hashed(ids), hashes)
        distinct, at = numbered(ids[rows])  # a search for sorted ids is several times as fast
        place = table.searchsorted(distinct).clip(max=len(table) - 1)[at]
        is_equal, near_miss = table[place] == ids[rows], None
        if self._has_stray or _has_stray_characters(ids):
            near_miss = spelt_differently(self._ids, unpacked(np.delete(ids, rows[is_equal])))
        return Matches(rows[is_equal], place[is_equal], near_miss)

    def equal(self, places: np.ndarray, ids: np.ndarray) -> np.ndarray | bool:
        """Whether each of `ids` is the id at that place."""
        return (ids.dtype == np.int64) == (self._table.dtype == np.int64) and self._table[places] == ids


class RunQrels(Judgments):
    """Judgments whose ids are prepared once, and not for every `forward`."""

    def __init__(self, qrels: Any) -> None:
        if isinstance(qrels, (str, os.PathLike)):
            raise InputError(f"`qrels` must be a dict, not a file's name. Pass em.read_qrels({os.fspath(qrels)!r}).")
        super().__init__(qrels, "qrels", one_kind=False)
        for each in (self.queries[0], self.queries[-1], self.documents[0], self.documents[-1]):
            if not (isinstance(each, str) or fits_int64(each)):
                raise InputError(f"The ids in `qrels` must be strings, or integers within int64, got {each!r}.")
        self.query_ids, self.document_ids = JudgedIds(self.queries), JudgedIds(self.documents)


def _has_stray_characters(ids: np.ndarray) -> bool:
    if ids.dtype == np.int64:
        return False
    text = b"".join(ids) if ids.dtype == object else ids.tobytes()
    return any(each in text for each in _STRAY)


class RunRanking:
    """Ranks distinct pairs.

    Args:
        qrels: the judgments.
        asked: the places in `qrels.queries` of the queries to evaluate, ascending.
        query: for each row, its query's place in `asked`.
        documents: for each row, its document, as an array of `packed_ids`.
        scores: for each row, its score.
        level: the least grade of a positive.
        ties: as `RunMetrics` takes it.

    Attributes:
        hits: those of the queries.
        near_miss: among the documents; see `Matches`.
        answered: the queries that retrieved a positive, as places in `asked`.
        collapsed: those whose best positive ties with nearly all documents, of which some are not positives.
        saturated: those in which a large tie at the top holds a positive, and mostly other documents.
        found_themselves: in how many queries the first document has the query's own id, and no judgment.
    """

    def __init__(
        self,
        qrels: RunQrels,
        asked: np.ndarray,
        query: np.ndarray,
        documents: np.ndarray,
        scores: np.ndarray,
        level: float,
        ties: str,
    ) -> None:
        owner, judgments = ranges(*runs_of(asked, qrels.query))
        pairs, grades = owner * len(qrels.documents) + qrels.document[judgments], qrels.grade[judgments]
        known, document, self.near_miss = qrels.document_ids.match(documents)
        wanted = query[known] * len(qrels.documents) + document
        found = rows_among(wanted, pairs)
        # Grades of 0 and below matter too, so the rows get their grade's place among all grades, counted from 1.
        scale, step = np.unique(grades, return_inverse=True)
        steps = np.zeros(len(query), np.min_scalar_type(len(scale)))
        steps[known[found]] = step[pairs.searchsorted(wanted[found])] + 1

        with np.errstate(over="ignore"):
            scores = scores.astype(np.float32) if ties == "trec" else scores
        rows = ScoredRows(query, scores, steps, np.bincount(query, minlength=len(asked)))
        judged = rows.hits(_by_id(documents, rows.tied_rows, ties) if ties in ("trec", "index") else ties)
        positions = judged.query, judged.position, scale[np.asarray(judged.gain, np.int64) - 1]
        self.hits = Hits.from_judgments(positions, (owner, grades), len(asked), rows.sizes, level)

        positives = np.flatnonzero(scale[steps[rows.relevant] - 1] >= level)
        best = positives[places(rows.query[positives]) == 0]
        tied, answered = (rows.last - rows.first + 1)[best], rows.query[best]
        retrieved = self.hits.sum(1.0)[answered]
        self.answered = answered
        self.collapsed = answered[(tied >= _NEARLY_ALL * rows.sizes[answered]) & (tied > retrieved)]
        self.saturated = answered[(rows.first[best] == 1) & (tied >= LARGE_TIE) & (tied > 2 * retrieved)]
        own = np.flatnonzero((steps == 0) & qrels.query_ids.equal(asked[query], documents))
        self.found_themselves = _first_alone(own, query, scores)


def _first_alone(rows: np.ndarray, query: np.ndarray, scores: np.ndarray) -> int:
    """How many of these rows, each of another query, have a higher score than all other rows of their query."""
    if not len(rows):
        return 0
    own = np.zeros(query.max() + 1, scores.dtype)
    own[query[rows]] = scores[rows]
    return int((np.bincount(query[scores >= own[query]])[query[rows]] == 1).sum())


def _by_id(documents: np.ndarray, tied: np.ndarray, ties: str) -> np.ndarray:
    """A number for each row, which puts the `tied` ones in order."""
    order, ids = np.zeros(len(documents), np.int64), documents[tied]
    if ties == "trec":
        order[tied] = -numbered(ids.astype("S") if ids.dtype == np.int64 else ids)[1]
    else:
        order[tied] = numbered(ids)[1]
    return order
