"""Parses a file that has a number for each (query, document) pair: a run, or qrels."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.inputs import brief
from ...errors import InputError
from .packed_ids import WIDEST, as_array, packed

_BLOCK = 2**18  # characters
_HEADINGS = {"score", "sim", "rank", "relevance", "rel", "grade", "label"}  # of the column of numbers
_JSON = re.compile(r'\s*\{\s*(["}]|$)')
_NOT_UTF8 = re.compile(r"[\0\udc80-\udcff]")
# BEIR's files come from a CSV writer, which quotes an id that holds a quote. Any other id keeps its quotes, unless the
# header shows that the writer has quoted all text.
_QUOTED_FOR_A_QUOTE, _QUOTED = re.compile(r'"((?:[^"]*"")+[^"]*)"'), re.compile(r'"(.*)"')


class Layout(NamedTuple):
    """The fields of a line, and the places of two of them. The query is the first."""

    fields: tuple[str, ...]
    document: int
    value: int


TREC_RUN = Layout(("query", "Q0", "document", "rank", "score", "tag"), 2, 4)
TREC_QRELS = Layout(("query", "iteration", "document", "grade"), 2, 3)
SHORT = Layout(("query", "document", "value"), 1, 2)


class Rows(NamedTuple):
    lines: Sequence[int]  # their numbers; 0 in JSON
    queries: np.ndarray  # these two in UTF-8, as in `packed_ids`
    documents: np.ndarray
    values: np.ndarray


class PairFile:
    """Iterating gives the rows, some at a time. The first line with fields decides between `trec` and `SHORT`.

    Attributes:
        layout: that of the lines; None for JSON.
        heading: what a header calls the numbers, if there is one.
    """

    def __init__(self, path: Any, trec: Layout) -> None:
        self._path, self._trec, self._first_line = path, trec, 0
        self.layout: Layout | None = None
        self.heading: str | None = None
        self._most_fields: float = math.inf
        self._quoted = _QUOTED_FOR_A_QUOTE

    def error(self, line: int, fault: str) -> InputError:
        return InputError(f"{self._path}{f', line {line}' if line else ''}: {fault}")

    def __iter__(self) -> Iterator[Rows]:
        blocks, line = self._blocks(), 1
        for block in blocks:
            if self.layout is None and _JSON.match(block):
                yield from self._from_json("\n" * (line - 1) + block + "".join(blocks))
                return
            lines = range(line, line := line + block.count("\n"))
            yield self._all_at_once(block, lines) or self._line_by_line(block, lines)

    def _blocks(self) -> Iterator[str]:
        """The text, in whole lines that each end in a newline."""
        with open(self._path, "rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            with io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as text:
                try:
                    block = text.readline()  # alone, since it sets the layout that lets a block be parsed at once
                    while block:
                        yield block if block.endswith("\n") else block + "\n"
                        block = text.read(_BLOCK) + text.readline()
                except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                    raise self.error(0, f"the gzip file is damaged: {error}.") from None

    def _all_at_once(self, block: str, lines: range) -> Rows | None:
        """Parses a block as an array of bytes, ten times as fast. Returns None unless all lines are plain and valid."""
        if (layout := self.layout) is None or "\0" in block or "\ufeff" in block or self._may_be_quoted(block):
            return None
        try:
            text = np.frombuffer(b"\n" + block.encode() + bytes(WIDEST), np.uint8)
            is_word, newlines = text > ord(" "), np.flatnonzero(text == ord("\n"))
            edges = (np.flatnonzero(is_word[1:] != is_word[:-1]) + 1).reshape(len(lines), len(layout.fields), 2)
            queries, documents, values = (_words(text, *edges[:, at].T) for at in (0, layout.document, layout.value))
            values = values.astype(float)
        except ValueError:  # not UTF-8, another number of fields, a very long one, or not a number
            return None
        in_their_lines = (newlines[:-1] < edges[:, 0, 0]).all() and (edges[:, -1, 1] <= newlines[1:]).all()
        is_plain = in_their_lines and not (text[edges[:, 0, 0]] == ord("#")).any() and not np.isnan(values).any()
        return Rows(lines, queries, documents, values) if is_plain else None

    def _line_by_line(self, block: str, lines: range) -> Rows:
        self._check_encoding(block, lines.start)
        rows = []
        for number, line in zip(lines, block.split("\n"), strict=False):
            line = line.strip(" \t\ufeff\f\v")  # files that were joined may each have brought a byte order mark
            if line and line[0] != "#" and (self.layout or not self._starts_with_header(line, number)):
                rows.append((number, *self._row(line, number)))
        numbers, queries, documents, values = zip(*rows, strict=True) if rows else ((),) * 4
        return Rows(numbers, _as_bytes(queries), _as_bytes(documents), np.array(values, float))

    def _starts_with_header(self, line: str, number: int) -> bool:
        """Sets the layout from the first line with fields."""
        words, self._first_line = [word.strip('"') for word in _fields(line.lower(), len(SHORT.fields))], number
        if all(math.isnan(_number(word)) for word in words):
            for layout in (self._trec, SHORT):
                if len(words) >= len(layout.fields) and words[layout.value] in _HEADINGS:
                    self.layout, self.heading, self._most_fields = layout, words[layout.value], len(words)
                    self._quoted = _QUOTED if line[0] == '"' else self._quoted
                    return True
        self.layout = SHORT if len(_fields(line, len(self._trec.fields))) == len(SHORT.fields) else self._trec
        self._most_fields = len(SHORT.fields) if self.layout is SHORT else math.inf
        return False

    def _row(self, line: str, number: int) -> tuple[str, str, float]:
        layout = self.layout or self._trec
        fields = _fields(line, width := len(layout.fields))
        if self._may_be_quoted(line):
            fields = [m[1].replace('""', '"') if (m := self._quoted.fullmatch(each)) else each for each in fields]
        if not width <= len(fields) <= self._most_fields:
            expected = f"{' '.join(layout.fields)}, " + (
                f"or {' '.join(SHORT.fields)}" if number == self._first_line else f"as in line {self._first_line}"
            )
            raise self.error(
                number, f"got {len(fields)} fields, {brief(line)}. Expected {expected}, with tabs or spaces between."
            )
        if len(fields) > width and layout is TREC_RUN and math.isnan(_number(fields[3])):
            raise self.error(number, f"the rank {fields[3]!r} is not a number. If an id holds a space, use tabs.")
        if len(fields) >= 6 and layout is TREC_QRELS and fields[1] == "Q0" and not math.isnan(_number(fields[4])):
            raise self.error(number, f"{brief(line)} is a line of a run, not a judgment. Read it with read_run.")
        if math.isnan(value := _number(text := fields[layout.value])):
            raise self.error(number, f"the {layout.fields[layout.value]} {text!r} is not a number, in {brief(line)}.")
        return fields[0], fields[layout.document], value

    def _may_be_quoted(self, text: str) -> bool:
        return (self.layout is SHORT or self._quoted is _QUOTED) and '"' in text

    def _from_json(self, text: str) -> Iterator[Rows]:
        self._check_encoding(text, 1)
        try:
            table = json.loads(text, object_pairs_hook=self._without_repeats)
        except json.JSONDecodeError as error:
            raise self.error(error.lineno, f"this is not one JSON dict: {error.msg}.") from None
        for query, own in table.items():
            is_valid = isinstance(own, dict) and set(map(type, own.values())) <= {int, float, bool}
            if not is_valid or np.isnan(values := np.fromiter(own.values(), float, len(own))).any():
                raise self.error(0, f"expected {{document id: number}} for the query {query!r}, got {brief(own)}.")
            yield Rows([0] * len(own), _as_bytes([query]).repeat(len(own)), _as_bytes(list(own)), values)

    def _without_repeats(self, items: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(items)) < len(items):
            for key, value in items:
                if found[key] != value:
                    raise self.error(0, f"the key {key!r} has two values in one dict. Keep one of them.")
        return found

    def _check_encoding(self, text: str, first_line: int) -> None:
        if bad := _NOT_UTF8.search(text):
            raise self.error(first_line + text.count("\n", 0, bad.start()), "this is not UTF-8 text. Save it as UTF-8.")


def _words(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    lengths = ends - starts
    if (width := int(lengths.max())) > WIDEST:
        raise ValueError
    windows = np.ndarray(len(text) - width + 1, f"S{width}", text.data, strides=(1,))
    words, masks = windows[starts], np.tri(width + 1, width, -1, np.uint8)
    words[:, None].view(np.uint8)[:] *= masks.take(lengths, 0)  # clears what follows a shorter word
    return words


def _as_bytes(ids: Sequence[str]) -> np.ndarray:
    return as_array(packed(ids)) if ids else np.zeros(0, "S1")


def _fields(line: str, least: int) -> list[str]:
    """Where tabs alone give enough fields, those may hold spaces."""
    fields = [field for each in line.split("\t") if (field := each.strip(" "))]
    return fields if len(fields) >= least else [*filter(None, line.replace("\t", " ").split(" "))]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
