"""Parses a file that has a number for each (query, document) pair: a run, or qrels."""

import gzip
import io
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.inputs import brief
from ...errors import InputError
from .layouts import SHORT, TREC_QRELS, TREC_RUN, Layout, from_header
from .packed_ids import WIDEST, as_array, packed

_BLOCK = 2**18  # characters
_BLANK = " \t\ufeff\f\v"  # files that were joined may each have brought a byte order mark
_JSON = re.compile(r'\s*\{\s*(["}]|$)')
_NOT_UTF8 = re.compile(r"[\0\udc80-\udcff]")
# BEIR's files come from a CSV writer, which quotes an id that holds a quote. Any other id keeps its quotes, unless the
# header shows that the writer has quoted all text.
_QUOTED_FOR_A_QUOTE, _QUOTED = re.compile(r'"((?:[^"]*"")+[^"]*)"'), re.compile(r'"(.*)"')


class Rows(NamedTuple):
    lines: Sequence[int]  # their numbers; 0 in JSON
    queries: np.ndarray  # these two in UTF-8, as in `packed_ids`
    documents: np.ndarray
    values: np.ndarray


class PairFile:
    """Iterating gives the rows, some at a time. The first line with fields is a header, or is `trec` or `SHORT`.

    Attributes:
        layout: that of the lines; None for JSON.
        heading: what a header calls the numbers, if there is one.
    """

    def __init__(self, path: Any, trec: Layout) -> None:
        self._path, self._trec, self._first_line = path, trec, 0
        self.layout: Layout | None = None
        self.heading: str | None = None
        self._is_named: list[bool] = []  # for each of a header's cells between tabs; pandas' index has no name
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
        if self.heading is not None and any(empty_cell in "\n" + block for empty_cell in ("\t\t", "\t\n", "\n\t")):
            return None
        try:
            text = np.frombuffer(b"\n" + block.encode() + bytes(WIDEST), np.uint8)
            is_word, newlines = text > ord(" "), np.flatnonzero(text == ord("\n"))
            edges = (np.flatnonzero(is_word[1:] != is_word[:-1]) + 1).reshape(len(lines), len(layout.fields), 2)
            places = layout.query, layout.document, layout.value
            queries, documents, values = (_words(text, *edges[:, at].T) for at in places)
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
            is_comment_or_blank = line.lstrip(_BLANK)[:1] in ("#", "")
            if not is_comment_or_blank and (self.layout or not self._starts_with_header(line, number)):
                rows.append((number, *self._row(line, number)))
        numbers, queries, documents, values = zip(*rows, strict=True) if rows else ((),) * 4
        return Rows(numbers, _as_bytes(queries), _as_bytes(documents), np.array(values, float))

    def _starts_with_header(self, line: str, number: int) -> bool:
        """Sets the layout from the first line with fields."""
        words, self._first_line = _fields(line, len(SHORT.fields)), number
        if "\t" in line and words == [*map(str, range(len(words)))]:
            raise self.error(
                number,
                f"{brief(line)} may be pandas' numbering of the columns. If so, remove it. If it is data, put a header "
                "with the names of the columns before it, such as 'query_id doc_id score'.",
            )
        if len(words) >= len(SHORT.fields) and all(math.isnan(_number(word.strip('"'))) for word in words):
            try:
                self.layout = from_header(words, self._trec)
            except ValueError as error:
                raise self.error(number, str(error)) from None
        if self.layout is None:
            self.layout = SHORT if len(_fields(line, len(self._trec.fields))) == len(SHORT.fields) else self._trec
            return False
        self.heading, self._is_named = self.layout.fields[self.layout.value], [*map(bool, _cells(line))]
        self._quoted = _QUOTED if words[0][0] == '"' else self._quoted
        return True

    def _row(self, line: str, number: int) -> tuple[str, str, float]:
        layout = self.layout or self._trec
        width = len(layout.fields)
        if sum(self._is_named) == width and len(cells := _cells(line)) == len(self._is_named):
            fields = list(itertools.compress(cells, self._is_named))  # in a table, a cell may be empty
        else:
            fields = _fields(line, width)
        if self._may_be_quoted(line):
            fields = [m[1].replace('""', '"') if (m := self._quoted.fullmatch(each)) else each for each in fields]
        if len(fields) < width or (len(fields) > width and layout is not self._trec):
            expected = f"{' '.join(layout.fields)}, " + (
                f"or {' '.join(SHORT.fields)}" if number == self._first_line else f"as in line {self._first_line}"
            )
            raise self.error(
                number, f"got {len(fields)} fields, {brief(line)}. Expected {expected}, with tabs or spaces between."
            )
        if not (fields[layout.query] and fields[layout.document]):
            raise self.error(number, f"an id is missing in {brief(line)}.")
        if len(fields) > width and layout is TREC_RUN and math.isnan(_number(fields[3])):
            raise self.error(number, f"the rank {fields[3]!r} is not a number. If an id holds a space, use tabs.")
        if len(fields) >= 6 and layout is TREC_QRELS and fields[1] == "Q0" and not math.isnan(_number(fields[4])):
            raise self.error(number, f"{brief(line)} is a line of a run, not a judgment. Read it with read_run.")
        if math.isnan(value := _number(text := fields[layout.value])):
            raise self.error(number, f"the {layout.fields[layout.value]} {text!r} is not a number, in {brief(line)}.")
        return fields[layout.query], fields[layout.document], value

    def _may_be_quoted(self, text: str) -> bool:
        return self.layout is not self._trec and '"' in text

    def _from_json(self, text: str) -> Iterator[Rows]:
        self._check_encoding(text, 1)
        try:
            table = json.loads(text, object_pairs_hook=self._without_repeats)
        except json.JSONDecodeError as error:
            expected = "Expected {query id: {document id: number}}, and not JSON Lines."
            raise self.error(error.lineno, f"this is not one JSON dict: {error.msg}. {expected}") from None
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
            line = first_line + text.count("\n", 0, bad.start())
            raise self.error(line, "this is not UTF-8 text. Save it as UTF-8, and compress it only with gzip.")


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


def _cells(line: str) -> list[str]:
    return [cell.strip(_BLANK) for cell in line.split("\t")]


def _fields(line: str, least: int) -> list[str]:
    """Where tabs alone give enough fields, those may hold spaces."""
    fields = [*filter(None, _cells(line))]
    return fields if len(fields) >= least else [*filter(None, " ".join(fields).split(" "))]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
