"""Fast paths for the usual update: one more batch of terms like the last, without padding.

With small batches, the bookkeeping in `append.py` costs more than the metric does. These give the same state with a
fraction of the calls, and leave anything else, errors included, to `append.py`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.dispatch import can_read, kernel
from ..identity.cursor import Cursor
from ..identity.hashing import MODULUS, digest_rows
from ..identity.ids import ID_KIND
from ..identity.marks import Mark
from ..identity.probes import FIRST_ROWS
from .append import LARGE_BATCH
from .columns import DIGEST, ID, pack
from .state import State
from .streams import NO_IDS, PACK_EVERY, StreamState, as_total
from .totalling import Term, settled

_FEW_BINS, _FEW_LIMBS = 1024, 2**12
_INTEGER_IDS = {ID_KIND: "integers"}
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
        rows = len(term)
        if not rows or (size is not None and rows != size):
            return None
        size, totals[name] = rows, _plus(total, term)
    if not totals or Mark.WEIGHTED in held.marks:
        return None
    counts = held.rows + size, held.samples + size, totals, held.covered + covered
    stream = _new(StreamState, (*counts, (held.checksum + added) % MODULUS, step, *held[6:]))
    return _new(State, (mode, specs, known, closed, {**live, held.key: stream}, passes, begun, reference, invalid))


def continued_with_ids(
    state: State, terms: Mapping[str, Any], target: Any, facts: Any, ids: Any, ignore: int | None
) -> State | None:
    """As `continued`, for an update whose only row keyword is an `index=` of int64."""
    specs, held = state.specs, state.live.get((None,))
    if held is None or type(ids) is not Tensor or ids.dtype is not torch.int64 or len(shape := ids.shape) != 1:
        return None
    if (
        not (size := shape[0])
        or not terms
        or len(terms) != len(specs)
        or {**(facts or {}), **_INTEGER_IDS} != state.facts
    ):
        return None
    if target is not None and (type(target) is not Tensor or target.shape[:1] != shape or target.nbytes >= LARGE_BATCH):
        return None
    chunk: dict[str, Any] = {ID: ids.clone()}
    for name, term in terms.items():
        if not isinstance(term, Term) or term.spec != specs.get(name) or len(term) != size:
            return None
        chunk.update(term.stored(name))
    if target is not None:
        chunk[DIGEST] = digest_rows(target, ignore)
    packed, fresh = held.packed, (*held.fresh, chunk)
    if len(fresh) >= PACK_EVERY:
        packed, fresh = (*packed, pack(fresh)), ()
    counts = held.rows + size, held.samples + size, *held[2:8], max(held.padding, size)
    stream = _new(StreamState, (*counts, packed, fresh, held.marks, "", *held[13:]))
    return _new(State, (*state[:4], {**state.live, held.key: stream}, *state[5:]))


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
    return plus_term(total, term)


def _plus_term_compiled(total: Any, term: Term) -> Any:
    """C totals a small batch in less time than it takes to set one aside, unless the total is slow to copy."""
    if not term.suits_compiled():
        return NotImplemented
    if type(total) is not np.ndarray:
        if (
            math.prod(term.spec.shape) > _FEW_LIMBS
            or type(total := settled(total)) is not Tensor
            or not can_read(total)
        ):
            return NotImplemented
        total = total.numpy()
    term.add_compiled(total := total.copy())
    return total


@kernel(compiled=_plus_term_compiled)
def plus_term(total: Any, term: Term) -> Any:
    """A total with one more batch in it."""
    return term.spec.combine(as_total(total), term.deferred())
