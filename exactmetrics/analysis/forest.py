"""Forest plots: a row for each value, with its interval."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.compat.plotting import require_matplotlib
from ..errors import InputError

_MOST_ROWS = 500
_LONGEST_LABEL = 60


class Line(NamedTuple):
    label: str
    value: float
    low: float = math.nan
    high: float = math.nan
    note: str = ""  # written on the right
    is_summary: bool = False


def forest(lines: Sequence[Line], x_label: str, ax: Any = None, reference: float | None = None) -> Any:
    """Draws the lines from the top down, and a vertical rule at `reference`. Returns the figure and the axes."""
    if len(lines) > _MOST_ROWS:
        raise InputError(f"A plot of {len(lines):,} rows could not be read; the limit is {_MOST_ROWS}. Use to_dict().")
    require_matplotlib()
    from matplotlib import pyplot

    if ax is None:
        ax = pyplot.subplots(figsize=(7.5, 1.1 + 0.3 * len(lines)), layout="constrained")[1]
    for y, line in enumerate(lines):
        colour = "black" if line.is_summary else "C0"
        ax.plot([line.low, line.high], [y, y], color=colour, marker="|")
        ax.plot([line.value], [y], color=colour, marker="D" if line.is_summary else "o")
    if reference is not None and math.isfinite(reference):
        ax.axvline(reference, color="grey", linestyle="--", linewidth=1, zorder=0)
    plain = {"parse_math": False, "usetex": False}  # users' keys are text, whatever dollar signs they hold
    rows = range(len(lines))
    ax.set_yticks(rows, [_shortened(line.label) for line in lines], **plain)
    ax.set_ylim(max(len(lines), 1) - 0.4, -0.6)
    ax.set_xlabel(x_label, **plain)
    ax.grid(axis="x", alpha=0.3)
    right = ax.secondary_yaxis("right")
    right.set_yticks(rows, [line.note for line in lines], fontsize="small", **plain)
    right.tick_params(length=0)
    return ax.figure, ax


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 2]}...{label[1 - half :]}"
