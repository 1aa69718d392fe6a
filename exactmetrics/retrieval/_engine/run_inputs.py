"""Reads the forms in which a run may be given into flat columns, with a row for each (query, document) pair."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.inputs import as_ids, as_tensor, brief, has_rows
from ...core.state import columns
from ...core.state.columns import Column
from ...errors import InputError, ShapeError
from ...kernels.dispatch import send
from .packed_ids import packed

_FORMS = (
    "Pass one query id, document id and score for each row; or a list of documents and of scores for each query, such "
    "as (Q,) with (Q, K) and (Q, K); or one query id with its documents and scores."
)


class ScoredPairs(NamedTuple):
    """Each of `queries` has the next `sizes` of the documents and scores, or one of each if `sizes` is None.

    The ids are columns of `packed_ids`.
    """

    queries: Column
    documents: Column
    scores: Tensor
    sizes: np.ndarray | None

    def for_each_pair(self, column: Column) -> Column:
        """Repeats a column that has an entry for each of `queries`."""
        if self.sizes is None:
            return column
        if isinstance(column, list):
            return list(itertools.chain.from_iterable(map(itertools.repeat, column, self.sizes.tolist())))
        repeats = send(torch.from_numpy(self.sizes), column.device)
        return column.repeat_interleave(repeats, 0, output_size=len(self.scores))


def as_scored_pairs(query_ids: Any, doc_ids: Any, scores: Any) -> ScoredPairs:
    if isinstance(run := query_ids, Mapping) and doc_ids is None and scores is None:
        if not all(isinstance(ranking, Mapping) for ranking in run.values()):
            raise InputError(f"A run as a dict must be {{query id: {{document id: score}}}}, got {brief(run)}.")
        query_ids, doc_ids, scores = list(run), [*map(list, run.values())], [[*each.values()] for each in run.values()]
    if doc_ids is None or scores is None:
        raise InputError(f"A run needs query ids, document ids and scores. {_FORMS}")
    values, score_sizes = _flattened(scores)
    values = as_tensor(values, "scores")
    if values.shape[1:].numel() != 1 and len(values):
        raise ShapeError(f"`scores` must hold one number for each document, got shape {tuple(values.shape)}.")
    values = values.reshape(-1)
    (queries, _), (documents, sizes) = _ids(query_ids, "query_ids"), _ids(doc_ids, "doc_ids")

    if sizes is not None and score_sizes is not None:
        _check_nesting(doc_ids, scores, sizes, score_sizes)
    if len(documents) == len(values):
        if sizes is not None and len(queries) == len(sizes):
            return ScoredPairs(queries, documents, values, sizes)
        if len(queries) == len(values):
            return ScoredPairs(queries, documents, values, None)
        if len(queries) == 1 and sizes is None:
            return ScoredPairs(queries, documents, values, np.array([len(values)]))
    raise ShapeError(f"Got {len(queries)} query ids, {len(documents)} document ids and {len(values)} scores. {_FORMS}")


def _flattened(value: Any) -> tuple[Any, np.ndarray | None]:
    """The items of a table, or of a list of rows, end to end, and the length of each row; None for anything flat."""
    if hasattr(value, "__array__") and not isinstance(value, Tensor):
        value = np.asanyarray(value)
    if getattr(value, "ndim", 0) > 1:
        return value.reshape(value.shape[0] * value.shape[1], *value.shape[2:]), np.full(len(value), value.shape[1])
    if isinstance(value, Tensor) or not (has_rows(value) and len(value) and all(map(has_rows, value))):
        return value, None
    sizes = np.fromiter(map(len, value), np.int64, len(value))
    if all(isinstance(row, Tensor) and row.ndim == 1 for row in value):
        return columns.join(list(value)), sizes
    return list(itertools.chain.from_iterable(row.tolist() if hasattr(row, "tolist") else row for row in value)), sizes


def _ids(value: Any, name: str) -> tuple[Column, np.ndarray | None]:
    flat, sizes = _flattened(value)
    if type(flat) is np.ndarray and flat.dtype.kind == "U" and flat.ndim == 1 and len(flat):
        return packed(flat), sizes
    ids = as_ids(flat, None, name)
    if isinstance(ids, list) and not isinstance(ids[0], str):
        raise InputError(f"`{name}` must be strings, or integers within int64, got {brief(ids[0])}. Pass strings.")
    return packed(ids) if isinstance(ids, list) else ids, sizes


def _check_nesting(doc_ids: Any, scores: Any, sizes: np.ndarray, score_sizes: np.ndarray) -> None:
    collated = "A DataLoader collates the samples' lists of ids rank by rank: for those, pass np.array(doc_ids).T."
    if not np.array_equal(sizes, score_sizes):
        raise ShapeError(
            f"The rows of `doc_ids` have the lengths {brief(sizes.tolist())}, but those of `scores` have "
            f"{brief(score_sizes.tolist())}. They must agree. {collated}"
        )
    if getattr(scores, "ndim", 0) > 1 and len(sizes) > 1 and len(sizes) == sizes[0] and _are_tuples_of_text(doc_ids):
        raise InputError(
            f"`doc_ids` holds {len(sizes)} tuples of {len(sizes)} ids, so each could be a query's or a rank's. "
            f"{collated} If each tuple is one query's, pass np.array(doc_ids)."
        )


def _are_tuples_of_text(rows: Any) -> bool:
    return isinstance(rows, list) and isinstance(rows[0], tuple) and isinstance(rows[0][0], str)
