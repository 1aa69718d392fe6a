"""A fast path for the usual update: one more batch of terms like the last, without ids or padding.

With small batches, the bookkeeping in `append.py` costs more than the metric does. This gives the same state with a
fraction of the calls, and leaves anything else, errors included, to `append.py`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...kernels.dispatch import can_read
from ..identity.cursor import Cursor
from ..identity.hashing import MODULUS
from ..identity.marks import Mark
from ..identity.probes import FIRST_ROWS
from .state import State
from .streams import NO_IDS, StreamState, as_total
from .totalling import Term

_FEW_BINS = 1024
_new = tuple.__new__  # a NamedTuple's own constructor is a call in Python


def continued(state: State, terms: Mapping[str, Any], target: Any, facts: Any, cursor: Cursor | None) -> State | None:
    """The state with these rows in it, or None if they must go the long way."""
    mode, specs, known, closed, live, passes, begun, reference, invalid = state
    if len(terms) != len(specs) or (facts or {}) != known:
        return None
    size: Any = target.shape[0] if type(target) is Tensor and target.ndim else None
    if type(target) is list:
        size = len(target)
    elif size is None and target is not None:
        return None
    if cursor is None or cursor.draw is None:
        held, covered, added, step = live.get(()), 0, 0, -1
        if held is None or (Mark.TRAINING in held.marks and cursor is None):
            return None
    else:
        held, step = live.get((begun - 1, None, 0)), cursor.step
        if held is None or held.origin is not cursor.origin or held.step == step or held.rows < FIRST_ROWS:
            return None
        if held.fed is not None or (begun - 1, None, NO_IDS) in live or not (plain := cursor.plain()):
            return None
        if size not in (None, plain[0]):
            return None
        size, added = plain
        covered = size

    totals = {}
    for name, term in terms.items():
        if not isinstance(term, Term) or (total := held.totals.get(name)) is None or term.spec != specs[name]:
            return None
        rows = term.elements.shape[0]
        if not rows or (size is not None and rows != size):
            return None
        size, totals[name] = rows, _plus(total, term)
    if not totals or Mark.WEIGHTED in held.marks:
        return None
    counts = held.rows + size, held.samples + size, totals, held.covered + covered
    stream = _new(StreamState, (*counts, (held.checksum + added) % MODULUS, step, *held[6:]))
    return _new(State, (mode, specs, known, closed, {**live, held.key: stream}, passes, begun, reference, invalid))


def _plus(total: Any, term: Term) -> Any:
    """A few counts on the host stay in NumPy, which adds them three times as fast."""
    kind, columns, size = term.spec
    bins: Any = term.bins
    if kind == "count" and columns is None and size and size <= _FEW_BINS and can_read(bins):
        if type(total) is Tensor and can_read(total):
            total = total.numpy()
        try:
            if type(total) is np.ndarray:
                return total + np.bincount(bins.numpy().ravel(), None, total.size)
        except (ValueError, MemoryError):
            pass  # a bin out of range: `deferred` says so
    return term.spec.combine(as_total(total), term.deferred())
