"""`qrels` and `ignore`: lists of ids for each query, read once into flat arrays."""

import array
import functools
import hashlib
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from ...core.identity.ids import as_id, id_kind, numbered
from ...errors import InputError, warn
from . import packed_ids

_LARGEST_USUAL_GRADE = 10


class Judgments(Mapping[Any, Mapping[Any, float]]):
    """A read-only `{query id: {document id: grade}}`. A bare collection of ids gives each the grade 1.

    Attributes:
        queries: the distinct query ids, in order, also those with an empty list.
        documents: the distinct document ids, in order.
        query: for each judgment, its place in `queries`. Judgments are sorted by query, then by document.
        document: for each judgment, its place in `documents`.
        grade: for each judgment, its grade.
    """

    def __init__(self, lists: Any, name: str, one_kind: bool = True) -> None:
        if not isinstance(lists, Mapping):
            raise InputError(f"`{name}` must be a dict from query ids to document ids, got a {type(lists).__name__}.")
        _warn_of_unclear_series(lists, name)
        rows = [_ids_and_grades(query, listed, name) for query, listed in lists.items()]
        sizes = [len(ids) for ids, _ in rows]
        self.queries, query = _numbered([list(lists)], name)
        self.documents, document = _numbered([ids for ids, _ in rows], name)
        if one_kind:  # where `index=` names both queries and documents
            _refuse_mixed_kinds(self.queries[:1] + self.documents[:1], name)
        pairs = np.repeat(query, sizes) * len(self.documents) + document
        if any(grades is not None for _, grades in rows):
            pairs, first = np.unique(pairs, return_index=True)
            self.grade = _grades(rows, lists, name)[first]
        else:
            if len(set(sizes)) == 1 and 0 in self.documents and len(self.documents) < sizes[0]:
                warn(_matrix_rows(name), UserWarning)
            pairs.sort()
            pairs = pairs[np.diff(pairs, prepend=-1) != 0]
            self.grade = np.ones(len(pairs))
        self.query, self.document = np.divmod(pairs, max(1, len(self.documents)))
        if name == "qrels" and not len(pairs):
            raise InputError("`qrels` judges no row, so no query has a positive.")

    @staticmethod
    def of(lists: Any, name: str) -> "Judgments | None":
        """Reads `lists`, unless it is None or has been read."""
        return lists if lists is None or isinstance(lists, Judgments) else Judgments(lists, name)

    @functools.cached_property
    def description(self) -> str:
        """A short text that is the same for equal judgments, however they were given."""
        digest = hashlib.sha256(repr((self.queries, self.documents)).encode())
        for column in (self.query, self.document, self.grade + 0.0):
            digest.update(column.data)
        return f"<{len(self.grade)} judgments of {len(self.queries)} queries, #{digest.hexdigest()[:16]}>"

    def also_in(self, other: "Judgments") -> np.ndarray:
        """For each judgment, whether `other` lists its pair."""
        documents = {document: place for place, document in enumerate(other.documents)}
        query = np.array([other._places.get(each, -1) for each in self.queries], np.int64)[self.query]
        document = np.array([documents.get(each, -1) for each in self.documents], np.int64)[self.document]
        listed = np.append(other.query * len(documents) + other.document, 2**62)
        wanted = np.where((query < 0) | (document < 0), -1, query * len(documents) + document)
        return listed[listed.searchsorted(wanted)] == wanted

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {query: place for place, query in enumerate(self.queries)}

    def __getitem__(self, query: Any) -> Mapping[Any, float]:
        own = slice(*self.query.searchsorted([self._places[query], self._places[query] + 1]))
        documents = map(self.documents.__getitem__, self.document[own].tolist())
        return MappingProxyType(dict(zip(documents, self.grade[own].tolist(), strict=True)))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.queries)

    def __len__(self) -> int:
        return len(self.queries)

    def __eq__(self, other: object) -> bool:
        return self.description == other.description if isinstance(other, Judgments) else super().__eq__(other)

    def __repr__(self) -> str:
        return self.description

    def __deepcopy__(self, memo: dict[int, Any]) -> "Judgments":
        return self

    def __reduce__(self) -> Any:
        """A pickle holds plain dicts, so that it does not depend on this class. Read them again with `of`."""
        return dict, ([(query, dict(grades)) for query, grades in self.items()],)


def spelt_differently(unmatched: Iterable[Any], present: Iterable[Any]) -> tuple[Any, Any] | None:
    """An id that matched nothing, and one of `present` that differs from it only in whitespace or a byte order mark."""

    def by_bare_text(ids: Iterable[Any]) -> Iterator[tuple[str, str]]:
        return ((each.replace("\ufeff", "").strip(), each) for each in ids if isinstance(each, str))

    wanted = dict(by_bare_text(unmatched))
    return next(
        ((wanted[bare], each) for bare, each in by_bare_text(present if wanted else ()) if bare in wanted), None
    )


def _ids_and_grades(query: Any, listed: Any, name: str) -> tuple[Any, Any]:
    """One query's ids, and their grades or None."""
    if type(listed) in (list, set):
        return listed, None
    if isinstance(listed, Mapping):
        return listed.keys(), listed.values()
    if isinstance(listed, (str, bytes)) or not isinstance(listed, Iterable) or getattr(listed, "ndim", 1) == 0:
        raise InputError(f"`{name}`[{query!r}] must be a collection of document ids, got {listed!r}.")
    if _is_series(listed) and _holds_grades(query, listed):
        series: Any = listed
        return (series.index.tolist(), series.tolist()) if name == "qrels" else (series.index[series != 0], None)
    if hasattr(listed, "toarray"):  # a row of a SciPy matrix
        raise InputError(_matrix_rows(name))
    if isinstance(listed, Tensor):
        listed = listed.tolist()
    return listed if isinstance(listed, np.ndarray) else list(listed), None


def _is_series(listed: Any) -> bool:
    return hasattr(listed, "to_frame") and hasattr(listed, "iloc")


def _holds_grades(query: Any, series: Any) -> bool:
    """Whether the values of a pandas Series are numbers that cannot be ids."""
    return series.dtype.kind in "fb" or (series.dtype.kind in "iu" and not isinstance(query, numbers.Integral))


def _warn_of_unclear_series(lists: Mapping[Any, Any], name: str) -> None:
    """A pandas Series of integers may hold ids, or grades under an index of ids."""
    series = ((query, each) for query, each in lists.items() if _is_series(each) and each.dtype.kind in "iu")
    unclear = [each for query, each in series if len(each) and not _holds_grades(query, each)]
    if any(each.index.name is not None and each.index.is_unique and len(each) > 1 for each in unclear) or (
        unclear and max(each.max() for each in unclear) <= _LARGEST_USUAL_GRADE
    ):
        warn(
            f"`{name}` holds pandas Series of integers, which are read as ids but could be grades. Pass "
            "series.to_dict() for grades by id, or series.tolist() for ids.",
            UserWarning,
        )


def _matrix_rows(name: str) -> str:
    return (
        f"`{name}` must list integer or string ids, but seems to hold the rows of a matrix of grades. For each "
        "row, np.flatnonzero(row) gives the ids, and {id: grade for id, grade in enumerate(row) if grade} the grades."
    )


def _numbered(parts: list[Any], name: str) -> tuple[list[Any], np.ndarray]:
    """The distinct ids in all parts as plain values, in order, and the place of each id among them."""
    if (integers := _as_integers(parts)) is not None:
        distinct, places = packed_ids.numbered_integers(integers)
        return distinct.tolist(), places
    ids = list(itertools.chain.from_iterable(parts))
    types = set(map(type, ids))
    if any(issubclass(kind, (bool, np.bool_, float, np.floating)) for kind in types):
        raise InputError(_matrix_rows(name))
    if types == {str}:
        distinct, places = packed_ids.numbered(packed_ids.as_array(packed_ids.packed(ids)))
        return packed_ids.as_text(distinct).tolist(), places
    ids = [as_id(each, name) for each in ids]
    _refuse_mixed_kinds(ids, name)
    return numbered(ids)


def _as_integers(parts: list[Any]) -> np.ndarray | None:
    """All ids in one array, if they fit int64. None also if all are 0 or 1, since those may be bools."""
    if parts and all(type(part) is np.ndarray and part.ndim == 1 and part.dtype.kind == "i" for part in parts):
        return np.concatenate(parts, dtype=np.int64)
    integers = array.array("q")
    try:
        for part in parts:
            integers.fromlist(part if type(part) is list else list(part))
    except (TypeError, OverflowError, RuntimeError):  # the last is torch's for an overflow
        return None
    ids = np.array(integers, np.int64)
    return ids if len(ids) and (ids.max() > 1 or ids.min() < 0) else None


def _refuse_mixed_kinds(ids: list[Any], name: str) -> None:
    if len(kinds := {id_kind([each]): each for each in ids}) > 1:
        found = " and ".join(f"{kind} ({kinds[kind]!r})" for kind in sorted(kinds, reverse=True))
        raise InputError(f"`{name}` mixes {found}, but ids must be of one kind. Convert one to the other.")


def _grades(rows: list[tuple[Any, Any]], queries: Iterable[Any], name: str) -> np.ndarray:
    each_query = [[1] * len(ids) if grades is None else grades for ids, grades in rows]
    given = list(itertools.chain.from_iterable(each_query))
    if set(map(type, given)) <= {int, float} and np.isfinite(grades := np.array(given, np.float64)).all():
        return grades
    for query, own in zip(queries, each_query, strict=True):
        for grade in own:
            number = grade.item() if isinstance(grade, (np.generic, Tensor)) else grade
            if not isinstance(number, numbers.Real) or not math.isfinite(number):
                raise InputError(f"The grades in `{name}` must be finite numbers, but query {query!r} has {grade!r}.")
    return np.array([*map(float, given)])
