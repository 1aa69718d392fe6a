"""Reads and writes the files in which runs and qrels are exchanged."""

import gzip
import itertools
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.inputs import check_nan
from ..core.state import columns
from ..errors import InputError
from ..kernels.arrays import host
from ..search.pairs import places
from ._engine import run_rows
from ._engine.layouts import SHORT, TREC_QRELS, TREC_RUN
from ._engine.packed_ids import as_text, numbered, starts_of_runs, unpacked
from ._engine.pair_file import PairFile
from ._engine.run_inputs import as_scored_pairs
from ._engine.run_rows import DOCUMENT, QUERY, SCORE, STATUS

_LINES = 2**14  # written at a time
_BREAKS_A_LINE = re.compile(r"[\s\0\ufeff\ud800-\udfff]")


def read_qrels(path: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    """Reads judgments as `{query id: {document id: grade}}`. Ids stay strings, and whole grades are integers.

    The file may have TREC's lines, `query iteration document grade`; or BEIR's, `query document grade`; or any columns
    that a header names; or hold such a dict as JSON. It is UTF-8, and may be compressed with gzip.
    """
    file, qrels = PairFile(path, TREC_QRELS), dict[str, dict[str, Any]]()
    for rows in file:
        if np.isinf(rows.values).any():
            row = int(np.isinf(rows.values).argmax())
            raise file.error(rows.lines[row], f"a grade must be finite, got {rows.values[row]}.")
        documents, grades = as_text(rows.documents).tolist(), _plain_grades(rows.values)
        starts = starts_of_runs(rows.queries)
        spans = itertools.pairwise([*starts.tolist(), len(documents)])
        for query, (start, end) in zip(as_text(rows.queries[starts]).tolist(), spans, strict=True):
            if query not in qrels:
                qrels[query] = dict(zip(documents[start:end], grades[start:end], strict=True))
                if len(qrels[query]) == end - start:
                    continue
                qrels[query] = {}  # a document repeats, so its grades have to be compared
            for row in range(start, end):
                if (earlier := qrels[query].setdefault(documents[row], grades[row])) != grades[row]:
                    raise file.error(
                        rows.lines[row],
                        f"the document {documents[row]!r} has the grade {grades[row]:g} for the query {query!r}, but "
                        f"earlier it had {earlier}. Keep one of the two.",
                    )
    if not qrels:
        raise file.error(0, "the file holds no judgment.")
    return qrels


def _plain_grades(grades: np.ndarray) -> list[float]:
    """Python's numbers, of which the whole ones are integers."""
    distinct, places = np.unique(grades, return_inverse=True)
    return np.array([int(each) if each.is_integer() else each for each in distinct.tolist()], object)[places].tolist()


def read_run(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Reads a run for `RunMetrics.update`: arrays of the query and document ids as strings, and the float64 scores.

    The file may have TREC's lines, `query Q0 document rank score tag`, whose rank is ignored; or MS MARCO's,
    `query document rank`, which get minus the rank as their score; or `query document score`; or any columns that a
    header names; or hold `{query: {document: score}}` as JSON. It is UTF-8, and may be compressed with gzip.
    """
    file = PairFile(path, TREC_RUN)
    parts = [(np.zeros(0, "S1"), np.zeros(0, "S1"), np.zeros(0)), *(rows[1:] for rows in file)]
    queries, documents, values = map(np.concatenate, zip(*parts, strict=True))
    del parts
    is_rank = file.heading == "rank" or (file.layout is SHORT and _holds_ranks(file, queries, values))
    return as_text(queries), as_text(documents), torch.from_numpy(-values if is_rank else values)


def _holds_ranks(file: PairFile, queries: np.ndarray, values: np.ndarray) -> bool:
    if (values != np.floor(values)).any():
        return False
    query = numbered(queries)[1]
    order = np.argsort(query, kind="stable")
    if values[0] not in (0, 1) or (values[order] != values[0] + places(query[order])).any():
        raise file.error(
            0,
            "the third column holds whole numbers that do not count up from 1 in each query, so they could be ranks or "
            "scores. Add a first line that says which: 'query document rank' or 'query document score'.",
        )
    return True


def write_run(
    path: str | os.PathLike[str], query_ids: Any, doc_ids: Any = None, scores: Any = None, *, tag: str = "exactmetrics"
) -> None:
    """Writes a run in TREC's format: by query, then by score, highest first. The scores read back exactly.

    It is not collective. The file appears only once it is whole, and is compressed if its name ends in `.gz`.

    Args:
        path: the file to write.
        query_ids: with `doc_ids` and `scores`, the run in any form that `RunMetrics.update` takes.
        doc_ids: strings or integers, like the query ids. One that is empty or holds whitespace is refused.
        scores: higher is better. Copies of a pair are written once.
        tag: the run's name, in the last column.
    """
    pairs = as_scored_pairs(query_ids, doc_ids, scores)
    check_nan(True, host(pairs.scores), "scores")
    _check_writable("tag", [str(tag)])
    rows = {QUERY: pairs.for_each_pair(pairs.queries), DOCUMENT: pairs.documents, SCORE: pairs.scores}
    rows = columns.moved({**rows, STATUS: torch.zeros_like(pairs.scores, dtype=torch.uint8)}, "cpu")
    _write_whole(Path(path), _lines(run_rows.Rows.of(run_rows.distinct_pairs([rows], keep_first=False)), tag))


def _lines(rows: run_rows.Rows, tag: str) -> Iterator[str]:
    queries, scores = _check_writable("query id", unpacked(rows.queries)), host(rows.scores.double())
    order = np.lexsort((-scores, rows.query))
    ranks = places(rows.query[order]) + 1
    for start in range(0, len(order), _LINES):
        some = order[start : start + _LINES]
        documents = _check_writable("document id", unpacked(rows.documents[some]))
        numbers = (each.tolist() for each in (rows.query[some], ranks[start : start + _LINES], scores[some]))
        lines = zip(documents, *numbers, strict=True)
        yield "".join([f"{queries[at]} Q0 {document} {rank} {score!r} {tag}\n" for document, at, rank, score in lines])


def _check_writable(name: str, ids: list[Any]) -> list[Any]:
    for each in ids if ids and isinstance(ids[0], str) else ():
        if not each or _BREAKS_A_LINE.search(each) or (name == "query id" and each[0] == "#"):
            raise InputError(
                f"The {name} {each!r} would break its line: in TREC's format no field is empty or holds whitespace, "
                "and a line that starts with # is a comment. Rename it, in the qrels too."
            )
    return ids


def _write_whole(path: Path, parts: Iterable[str]) -> None:
    """Writes beside the file and then renames, so that neither an error nor a second writer leaves half of it."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    is_stream = path.exists() and not path.is_file()  # such as a pipe
    written = path if is_stream else (path := path.resolve()).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with opener(written, "wt", encoding="utf-8", newline="\n") as file:
            file.writelines(parts)
        if not is_stream:
            written.replace(path)
    finally:
        if not is_stream:
            written.unlink(missing_ok=True)
