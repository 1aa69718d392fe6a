"""A short way for the usual update: one more batch of terms like the last, without ids or padding.

With small batches the bookkeeping of `Batch` costs more than the metric does. This gives the same state with a
fraction of the calls, and leaves anything else, errors included, to `Batch`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..identity.cursor import Cursor
from ..identity.hashing import MODULUS
from ..terms import Term
from .state import State, StreamState, unstashed

_FEW_BINS = 1024
_new = tuple.__new__  # a NamedTuple's own constructor is a call in Python


def continued(state: State, terms: Mapping[str, Any], target: Any, facts: Any, cursor: Cursor | None) -> State | None:
    """The state with these rows in it, or None if they must go the long way."""
    mode, specs, known, closed, live, passes, current = state
    size: Any = target.shape[0] if type(target) is Tensor and target.ndim else None
    if (size is None and target is not None) or len(terms) != len(specs) or (facts or {}) != known:
        return None
    if cursor is None:
        held, added, step = live.get(()), 0, -1
        if held is None or held.marks:
            return None
    else:
        held, step = live.get((passes - 1, None, 0)), cursor.step
        if held is None or held.origin is not cursor.origin or held.step == step or not (plain := cursor.plain()):
            return None
        if size not in (None, plain[0]):
            return None
        size, added = plain

    totals = {}
    for name, term in terms.items():
        if not isinstance(term, Term) or (total := held.totals.get(name)) is None or term.spec != specs[name]:
            return None
        rows = term.elements.shape[0]
        if not rows or (size is not None and rows != size):
            return None
        size, totals[name] = rows, _plus(total, term)
    if not totals:
        return None
    rows, checksum = held.rows + size, (held.checksum + added) % MODULUS
    share = _new(
        StreamState, (mode, held.stream, rows, held.padding, checksum, held.evidence, totals, *held[7:11], step, "")
    )
    return _new(State, (mode, specs, known, closed, {**live, held.stream: share}, passes, current))


def _plus(total: Any, term: Term) -> Any:
    """A few counts on the host stay in NumPy, which adds them three times as fast."""
    kind, columns, size = term.spec
    bins: Any = term.bins
    if kind == "count" and columns is None and size and size <= _FEW_BINS and bins.is_cpu:
        if type(total) is Tensor and total.is_cpu:
            total = total.numpy()
        try:
            if type(total) is np.ndarray:
                return total + np.bincount(bins.numpy().ravel(), None, total.size)
        except (ValueError, MemoryError):
            pass  # a bin out of range: `deferred` says so
    return term.spec.combine(unstashed(total), term.deferred())
