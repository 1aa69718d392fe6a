"""Prints numbers with their intervals, and tables of them."""

import math
from collections.abc import Sequence
from typing import Any

_MOST_ROWS = 60  # of a printed table; a longer one shows its two ends


def number(value: float, width: float = math.nan, sign: str = "") -> str:
    """With four decimals, or with as many as show two digits of an interval of this `width`."""
    if not math.isfinite(value):
        return str(value)
    scale = width if 0 < width < math.inf else abs(value) / 10 or 1
    decimals = max(4, 1 - math.floor(math.log10(scale)))
    return f"{value:{sign}.{decimals}f}" if decimals <= 8 and abs(value) < 1e9 else f"{value:{sign}.5e}"


def with_interval(value: float, low: float, high: float, sign: str = "") -> tuple[str, str]:
    shown = [number(each, high - low, sign) for each in (value, low, high)]
    return shown[0], f"{shown[1]} to {shown[2]}"


def p_value(p: float) -> str:
    return f"{p:.2g}" if p < 0.1 else f"{p:.2f}"


def percent(level: float) -> str:
    return f"{100 * level:.10g}%"


def label(key: Any) -> str:
    """A user's key on one line. Control characters are spelt out, so that none can break a table or a terminal."""
    if isinstance(key, tuple):
        return ", ".join(map(label, key))
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(key))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others, which hold numbers, right."""
    if len(rows) > _MOST_ROWS:
        gap = [f"({len(rows) - _MOST_ROWS:,} more)", *[""] * (len(header) - 1)]
        rows = [*rows[: _MOST_ROWS // 2], gap, *rows[-_MOST_ROWS // 2 :]]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]).rstrip()

    return "\n".join(map(line, [header, *rows]))
