"""Identify and accumulate: one update's rows are told apart from padding and join the state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..identity.cursor import Cursor, Pass, Placement
from ..identity.hashing import digest, mix
from ..inputs import as_ids, as_part, common_rows, id_kind, same_rows
from . import columns
from .columns import DIGEST, ID, POSITION, Chunk, Column
from .state import State, StreamState
from .totalling import Spec, Term, Total

_UNMARKED, _PARTIAL, _TRAINING = frozenset[str](), frozenset(["partial"]), frozenset(["training"])


class Batch:
    """What the rows of one update contribute: terms to total, columns to keep, and who they are."""

    __slots__ = ("columns", "facts", "ids", "ignore", "part", "size", "specs", "target", "terms")

    def __init__(
        self,
        contributions: Mapping[str, Term | Column],
        target: Column | None,
        ignore: int | None,
        index: Any,
        part: Any,
        facts: dict[str, Any],
    ) -> None:
        self.terms: dict[str, Term] = {}
        self.columns: Chunk = {}
        self.specs: dict[str, Spec] = {}
        self.target, self.ignore, self.facts = target, ignore, facts
        self.ids = None if index is None else as_ids(index)
        self.part = None if part is None else as_part(part)
        inputs: list[Any] = [target, self.ids]
        for name, item in contributions.items():
            if isinstance(item, Term):
                self.terms[name], self.specs[name] = item, item.spec
                inputs.append(item.elements)
            elif isinstance(item, (Tensor, list)):
                self.columns[name] = item
                inputs.append(item)
            else:
                raise InputError(f"{name!r} is a {type(item).__name__}; contribute a Sum, a Count or a tensor.")
        if (size := common_rows(inputs)) is None:
            named = {f"the batch's {name}": item for name, item in contributions.items()}
            size = same_rows(target=target, **named, index=self.ids)
        self.size = size

    def added_to(self, state: State, cursor: Cursor | None, on_cpu: bool) -> State:
        """The state with these rows in it."""
        marks = _UNMARKED if cursor is None or not cursor.origin.partial else _PARTIAL
        padding = None
        if self.ids is None and cursor is not None and cursor.draw is not None:
            state, share = self._tracked(state, cursor, marks)
        elif not self.size:
            return state
        elif self.ids is not None:
            state = state.admit("indexed", self.specs, {**self.facts, "kind of id": id_kind(self.ids)})
            share = self._indexed(self.ids, marks)
        else:
            state = state.admit("anonymous", self.specs, self.facts)
            fresh = (self._own_columns(),) if self.columns else ()
            marks = _UNMARKED if cursor is None else _TRAINING
            share = StreamState("anonymous", (), self.size, 0, 0, None, self._totals(None), (), fresh, marks)
        if on_cpu:
            share = share._replace(fresh=columns.moved(share.fresh, "cpu"))
        if (held := state.live.get(share.stream)) is not None:
            if self.ids is not None:  # no sampler pads by more than a batch on each rank
                padding = max(held.padding, self.size)
            share = held.plus(share, self.specs, padding)
        return state.with_share(share)

    def as_given(self) -> StreamState:
        """These rows alone, padding and all."""
        totals: dict[str, Total] = {name: term.total() for name, term in self.terms.items()}
        keys = {} if self.ids is None else {ID: self.ids}
        fresh = ({**self._own_columns(), **keys},) if self.columns else ()
        return StreamState("anonymous", (), self.size, totals=totals, fresh=fresh)

    def _totals(self, rows: np.ndarray | None) -> dict[str, Total]:
        totals = {}
        for name, term in self.terms.items():
            totals[name] = (term if rows is None else term.take(rows)).deferred()
        return totals

    def _indexed(self, ids: Column, marks: frozenset[str]) -> StreamState:
        chunk = {ID: ids, **self._own_columns()} if self.columns else {ID: ids}
        for name, term in self.terms.items():
            chunk.update(term.stored(name))
        if self.target is not None:
            chunk[DIGEST] = digest(self.target, self.ignore)
        return StreamState("indexed", (self.part,), self.size, self.size, 0, None, {}, (), (chunk,), marks)

    def _tracked(self, state: State, cursor: Cursor, marks: frozenset[str]) -> tuple[State, StreamState]:
        placement, origin = cursor.placement(), cursor.origin
        if self.size != placement.size:
            raise _wrong_row_count(self.size, placement.size)
        state = state.admit("tracked", self.specs, self.facts)
        if (number := state.number_of(origin)) is None:  # reset within the loop: the rows before are gone on purpose
            state, number = state.begin(origin), state.passes
            marks = _PARTIAL if cursor.step else marks
        stream = (number, self.part, 0)
        while (held := state.live.get(stream)) is not None and held.step == cursor.step:
            stream = (number, self.part, stream[2] + 1)
        marks = self._first_marks(state, origin, marks) if held is None else held.marks

        real, rows = placement.real, len(placement.ids)
        totals = self._totals(real) if rows else {}
        fresh: tuple[Chunk, ...] = ()
        if rows and self.columns:
            kept = self._own_columns() if real is None else columns.take_all(self._own_columns(), real)
            keys = {ID: placement.ids, POSITION: placement.positions}
            fresh = ({**kept, **{name: torch.from_numpy(key.copy()) for name, key in keys.items()}},)
        evidence = self._evidence(placement) if rows and cursor.replicated else None
        return state, StreamState(
            "tracked",
            stream,
            rows,
            self.size - rows,
            placement.checksum,
            evidence,
            totals,
            (),
            fresh,
            marks,
            origin,
            cursor.step,
        )

    def _first_marks(self, state: State, origin: Pass, marks: frozenset[str]) -> frozenset[str]:
        """The marks of a tracked stream that begins with these rows."""
        found = {
            "partial": any(share.origin is origin and "partial" in share.marks for share in state.shares),
            "repeated": any(origin.repeats(share.origin) for share in state.shares),
            "targetless": self.target is None,
        }
        return marks | {mark for mark, holds in found.items() if holds}

    def _evidence(self, placement: Placement) -> Tensor:
        """A checksum of (id, target) pairs; of (id, value) pairs for a metric that has no target."""
        witnesses = [*(term.elements for term in self.terms.values()), *self.columns.values()]
        weights = torch.from_numpy(mix(placement.ids).view(np.int64) | 1)
        sums = []
        for witness in witnesses if self.target is None else [self.target]:
            digests: Any = digest(witness, self.ignore)
            digests = digests if placement.real is None else columns.take(digests, placement.real)
            sums.append((digests * weights.to(digests.device, non_blocking=True)).sum())
        return sum(sums[1:], sums[0])

    def _own_columns(self) -> Chunk:
        return {name: _owned(column) for name, column in self.columns.items()}


def _owned(value: Any) -> Any:
    """A copy without a graph, since the caller may overwrite its buffers."""
    if isinstance(value, Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return [_owned(row) if isinstance(row, Tensor) else row for row in value]


def _wrong_row_count(got: int, expected: int) -> InputError:
    if got > expected:
        fix = (
            "Keep one row per sample: pass tokens or pixels as (B, C, T) and (B, T), not flattened, "
            "give each view its own update, and do not gather other ranks' rows first."
        ) + " If the dataset's items are whole batches, pass index=." * (expected == 1)
    else:
        fix = "Do not filter or average rows first: mask them with ignore_index, or say who they are with index=."
    return InputError(f"This update has {got} rows, but the tracked batch has {expected}. {fix}")
