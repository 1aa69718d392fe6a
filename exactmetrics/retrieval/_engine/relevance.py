"""Applies a metric's options to a job's rows: each query's positives, and the rows left out of its ranking."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...search import NO_EXCLUSIONS, Exclusions
from ...search.pairs import ranges
from ...search.vectors import spans
from .formulas import Hits
from .judgments import Judgments
from .positives import Equal, Listed, Nearby, Positives, runs_of
from .table import Table

Test = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Rules(NamedTuple):
    """The options of an `EmbeddingMetric` that say which gallery rows are positives, and which are left out."""

    radius: float | None
    exclude: str | None
    min_time_gap: float | None
    qrels: Judgments | None
    ignore: Judgments | None
    level: float | None  # the least grade of a positive; None for any above 0
    least_grade: float | None  # likewise of the rows whose positions some formula needs, which a search calls positives


class Relevance:
    """Each query's positives and exclusions. Building one is collective, and gives the same on every rank."""

    def __init__(self, rules: Rules, table: Table, has_labels: bool, complete: bool) -> None:
        self.size = len(table.gallery)
        self.labels = table.column("labels") if has_labels else None
        self.level, self.is_by_id = rules.level, not has_labels and rules.radius is None and rules.qrels is None
        self.positives = self._positives(rules, table)
        self.ignored = Listed(table, rules.ignore) if rules.ignore else None
        tests: list[tuple[Test, int]] = []
        classes = None if table.selves is None else [table.selves]
        if table.selves is not None:
            tests.append(_sharing(table.selves))
        if rules.exclude is not None:
            classes = [table.column("group")]
            if rules.exclude == "same_label_and_group":
                assert self.labels is not None
                classes.append(self.labels)
            tests.append(_sharing(_combined(classes)))
        if (gap := rules.min_time_gap) is not None:
            now, then = (t.astype(np.float64 if t.dtype.kind == "f" else np.int64) for t in table.column("time"))
            tests.append((lambda q, g: now[q] - then[g] < gap, self.size))
        if rules.ignore and self.ignored:
            if complete:
                _check_match(self.ignored, rules.ignore, "ignore")
            tests.append((self.ignored.holds, int(self.ignored.sizes(np.arange(len(table.queries))).max())))
        self.exclusions = _any_of(tests)
        # Where rows are excluded only for sharing an id or a group, positives can be counted without listing them.
        repeats = table.selves is not None and rules.exclude is not None and tests[0][1] > 1
        self._countable = isinstance(self.positives, Equal) and gap is None and not rules.ignore and not repeats
        self._classes = classes

    def _positives(self, rules: Rules, table: Table) -> Positives:
        if rules.radius is not None:
            return Nearby(*table.column("positions"), rules.radius)
        if rules.qrels is None:
            return Equal(*(self.labels or table.ids or (table.queries, table.gallery)))
        grade = rules.qrels.grade
        chosen = grade > 0 if rules.least_grade is None else grade >= rules.least_grade
        listed = Listed(table, rules.qrels, chosen & ~rules.qrels.also_in(rules.ignore) if rules.ignore else chosen)
        _check_match(listed, rules.qrels, "qrels")
        return listed

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positives that are not excluded, as (place among `queries`, gallery row), by query."""
        place, rows = self.positives.pairs(queries)
        visible = self.exclusions.visible(queries[place], rows)
        return place[visible], rows[visible]

    def is_positive(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        gain = self.positives.gain(queries, rows)
        if not isinstance(self.positives, Listed):
            return gain > 0
        return self.positives.grades[gain] > 0 if self.level is None else self.positives.grades[gain] >= self.level

    def judged(self, queries: np.ndarray) -> np.ndarray:
        """An upper bound on each query's R, which includes rows in `qrels` that are not in the gallery."""
        sizes = self.positives.sizes(queries)
        return sizes + runs_of(queries, self.positives.absent[0])[1] if isinstance(self.positives, Listed) else sizes

    def counts(self, queries: np.ndarray, most_pairs: int) -> np.ndarray:
        """How many positives each query has that are not excluded."""
        sizes = self.positives.sizes(queries)
        if self._countable:
            return sizes if self._classes is None else sizes - self._left_out[queries]
        counts = np.zeros(len(queries), np.int64)
        for span in batches(sizes, most_pairs):
            counts[span] = np.bincount(self.pairs(queries[span])[0], minlength=len(span))
        return counts

    @functools.cached_property
    def _left_out(self) -> np.ndarray:
        assert isinstance(self.positives, Equal) and self._classes is not None
        queries, gallery = _combined([*self._classes, (self.positives.queries, self.positives.gallery)])
        return runs_of(queries, np.sort(gallery))[1]

    def hits(
        self, queries: np.ndarray, place: np.ndarray, position: np.ndarray, counts: np.ndarray, gain: np.ndarray | float
    ) -> Hits:
        """Builds the `Hits`. With `qrels` it adds the ideal ranking, and counts judged rows that the gallery lacks."""
        if not isinstance(self.positives, Listed):
            return Hits(place, position, counts, self.size)
        owner, rows = self.pairs(queries)
        lacking, at = ranges(*runs_of(queries, self.positives.absent[0]))
        grades = self.positives.grades
        judged = np.concatenate([grades[self.positives.gain(queries[owner], rows)], self.positives.absent[1][at]])
        found = place, position, grades[np.asarray(gain, np.int64)]
        return Hits.from_judgments(
            found, (np.concatenate([owner, lacking]), judged), len(queries), self.size, self.level
        )

    def ranked(self, queries: np.ndarray, most_pairs: int) -> np.ndarray:
        """How many gallery rows are not excluded, for each query."""
        rows, counts = np.arange(self.size), np.full(len(queries), self.size)
        for span in spans(len(queries), max(1, most_pairs // self.size)):
            counts[span] -= self.exclusions.holds(queries[span, None], rows).sum(1)
        return counts


class NoPositives(InputError):
    """No query has a positive: an error in a whole evaluation, but normal in one batch or a sanity check."""


def _check_match(listed: Listed, lists: Judgments, name: str) -> None:
    if all(listed.matched):
        return
    for query, rows in lists.items():
        if rows:
            side, example = ("gallery", next(iter(rows))) if listed.matched[0] else ("query", query)
            raise NoPositives(
                f"No {side} id in `{name}` (such as {example!r}) matches the index= of any {side} row. Use the same "
                "ids in both, and check is_query."
            )


def batches(sizes: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Consecutive indices whose sizes add up to at most `most`. A larger size gets a batch of its own."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - sizes[start] + most, side="right")))
        yield np.arange(start, stop)
        start = stop


def _combined(values: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Combines columns into one code, which two rows share if and only if they agree in every column."""
    if len(values) == 1:
        return values[0]
    code = np.zeros(sum(map(len, values[0])), np.int64)
    for sides in values:
        part = np.unique(np.concatenate(sides), return_inverse=True)[1]
        code = np.unique(code * len(code) + part, return_inverse=True)[1]
    return code[: len(values[0][0])], code[len(values[0][0]) :]


def _sharing(sides: tuple[np.ndarray, np.ndarray]) -> tuple[Test, int]:
    """A test for rows with the query's value, and the most such rows that any query has."""
    queries, gallery = sides
    return lambda q, g: queries[q] == gallery[g], int(runs_of(queries, np.sort(gallery))[1].max())


def _any_of(tests: list[tuple[Test, int]]) -> Exclusions:
    if not tests:
        return NO_EXCLUSIONS
    most = sum(most for _, most in tests)
    return Exclusions(lambda q, g: functools.reduce(np.logical_or, (test(q, g) for test, _ in tests)), most)
