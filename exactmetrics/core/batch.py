"""Identify and accumulate: one update's rows are told apart from padding and join the state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed.transport import world_size
from ..errors import InputError
from . import columns
from .columns import DIGEST, ID, POSITION, Chunk, Column
from .cursor import Cursor, Pass, Placement
from .hashing import digest, mix
from .inputs import as_ids, as_part, id_kind, same_rows
from .state import Share, State
from .terms import Term

_UNMARKED: frozenset[str] = frozenset()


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
        for name, item in contributions.items():
            if isinstance(item, Term):
                self.terms[name] = item
            elif isinstance(item, (Tensor, list)):
                self.columns[name] = item
            else:
                raise InputError(f"{name!r} is a {type(item).__name__}; contribute a Sum, a Count or a tensor.")
        self.specs = {name: term.spec for name, term in self.terms.items()}
        self.target, self.ignore, self.facts = target, ignore, facts
        self.ids = None if index is None else as_ids(index)
        self.part = None if part is None else as_part(part)
        named = {f"the batch's {name}": item for name, item in contributions.items()}
        self.size = same_rows(target=target, **named, index=self.ids)

    def added_to(self, state: State, cursor: Cursor | None, on_cpu: bool) -> State:
        """The state with these rows in it."""
        marks = _UNMARKED if cursor is None or not cursor.origin.partial else frozenset(["partial"])
        if self.ids is None and cursor is not None and cursor.draw is not None:
            state, share = self._tracked(state, cursor, marks)
        elif not self.size:
            return state
        elif self.ids is not None:
            state = state.admit("indexed", self.specs, {**self.facts, "kind of id": id_kind(self.ids)})
            share = self._indexed(self.ids, marks)
        else:
            state = state.admit("anonymous", self.specs, self.facts)
            share = self._anonymous(_UNMARKED if cursor is None else frozenset(["training"]), {})
        if on_cpu:
            share = share._replace(fresh=columns.moved(share.fresh, "cpu"))
        if (held := state.live.get(share.stream)) is not None:
            # No sampler pads by more than a batch on each rank.
            share = held.plus(share, self.specs, max(held.padding, self.size) if share.mode == "indexed" else None)
        return state.with_share(share)

    def as_given(self) -> Share:
        """These rows alone, padding and all."""
        return self._anonymous(_UNMARKED, {} if self.ids is None else {ID: self.ids})

    def _anonymous(self, marks: frozenset[str], keys: Chunk) -> Share:
        totals = {name: term.total() for name, term in self.terms.items()}
        fresh = ({**self._own_columns(), **keys},) if self.columns else ()
        return Share("anonymous", (), self.size, 0, 0, None, totals, (), fresh, marks)

    def _indexed(self, ids: Column, marks: frozenset[str]) -> Share:
        chunk = {ID: ids, **self._own_columns()}
        for name, term in self.terms.items():
            chunk.update(term.stored(name))
        if self.target is not None:
            chunk[DIGEST] = digest(self.target, self.ignore)
        return Share("indexed", (self.part,), self.size, self.size, 0, None, {}, (), (chunk,), marks)

    def _tracked(self, state: State, cursor: Cursor, marks: frozenset[str]) -> tuple[State, Share]:
        placement, origin = cursor.placement(), cursor.origin
        if self.size != placement.size:
            raise _wrong_row_count(self.size, placement.size)
        state = state.admit("tracked", self.specs, self.facts)
        if state.current is not origin:  # reset within the loop: the rows before are gone on purpose
            state, marks = state.begin(origin), marks | {"partial"} if cursor.step else marks
        stream = (state.passes - 1, self.part, 0)
        while (held := state.live.get(stream)) is not None and held.step == cursor.step:
            stream = (stream[0], self.part, stream[2] + 1)
        if held is not None:
            marks = held.marks
        else:
            marks |= {"repeated"} if any(_same_loader(s.origin, origin) for s in state.shares) else set()
            marks |= {"targetless"} if self.target is None else set()

        real, rows = placement.real, len(placement.ids)
        totals: dict[str, Tensor] = {}
        fresh: tuple[Chunk, ...] = ()
        if rows:
            totals = {name: (t if real is None else t.take(real)).total() for name, t in self.terms.items()}
        if rows and self.columns:
            kept = self._own_columns() if real is None else columns.take_all(self.columns, real)
            keys = {ID: placement.ids, POSITION: placement.positions}
            fresh = ({**kept, **{name: torch.from_numpy(key.copy()) for name, key in keys.items()}},)
        assert origin.source is not None
        evidence = self._evidence(placement) if rows and origin.source.shards < world_size() else None
        return state, Share(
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
        """Copies, since the caller may overwrite its buffers."""
        return {
            name: list(column)
            if isinstance(column, list)
            else column.detach().clone(memory_format=torch.contiguous_format)
            for name, column in self.columns.items()
        }


def _same_loader(earlier: Pass | None, now: Pass) -> bool:
    if earlier is None or earlier is now or earlier.source is None or now.source is None:
        return False
    return earlier.source[:2] == now.source[:2] if earlier.loader is None else earlier.loader == now.loader


def _wrong_row_count(got: int, expected: int) -> InputError:
    if got > expected:
        fix = (
            "Keep one row per sample: pass tokens or pixels as (B, C, T) and (B, T), not flattened, "
            "and give each view its own update."
        )
    else:
        fix = "Do not filter or average rows first: mask them with ignore_index, or say who they are with index=."
    return InputError(f"This update has {got} rows, but the tracked batch has {expected}. {fix}")
