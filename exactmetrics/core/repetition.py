"""Applies `sample_weight` for code that takes no weights, by repeating each row as often as its weight says."""

from typing import Any

import numpy as np

from ..errors import InputError
from .state import columns
from .state.annotations import as_weights
from .state.columns import Chunk

_MOST_BYTES = 2**32  # of the copies
_BYTES_A_ROW = 32  # besides the row's own: its number and its id


def repeats(weights: np.ndarray) -> np.ndarray:
    """Each row's number, as often as its whole weight says."""
    return np.repeat(np.arange(len(weights)), weights.astype(np.int64, copy=False))


def check_whole(sample_weight: Any, metric: Any) -> None:
    """Refuses fractional weights already in `update`, for a metric that can only repeat its rows."""
    if as_weights(sample_weight).frac().any():
        raise _real_weights_refused(metric)


def _real_weights_refused(metric: Any) -> InputError:
    return InputError(
        f"{type(metric).__name__} takes only whole numbers as `sample_weight`: it works on the rows themselves, so it "
        "can honour a weight only by repeating the row. Scale and round the weights, or use a metric that has totals. "
        "A metric of your own can read real weights with data.weighted() or job.with_weights()."
    )


def check_repeatable(metric: Any, whole: bool, copies: float, chunks: list[Chunk]) -> None:
    """Refuses weights that are not `whole`, or that call for too many `copies` of rows like those in `chunks`."""
    rows = sum(map(columns.length, chunks))
    size = sum(getattr(column, "nbytes", 8 * len(column)) for chunk in chunks for column in chunk.values())
    if copies * (size / max(rows, 1) + _BYTES_A_ROW) > _MOST_BYTES:
        raise InputError(
            f"{type(metric).__name__} honours `sample_weight` by repeating rows, and these weights call for "
            f"{copies:,.0f} more rows; the limit is {_MOST_BYTES / 2**30:.0f} GiB of copies. Scale the weights down."
        )
    if not whole:
        raise _real_weights_refused(metric)
