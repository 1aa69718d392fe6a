"""Converts a state that a generated class has stored into one of the native class that has replaced it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.identity.ids import ID_KIND
from ...core.state import columns
from ...core.state.annotations import blanked
from ...core.state.batch import Batch
from ...core.state.columns import WEIGHT, Chunk, Column
from ...core.state.state import State
from ...core.state.streams import StreamState
from ...core.state.totalling import Spec, Term, by_place, has_term, settled, stored_term
from ...core.totals import Totals
from . import reducing
from .arguments import kinds_in, path_of

Upgraded = tuple[Mapping[str, Term | Column], dict[str, Any]]  # contributions and facts, as `accumulate` takes them
Convert = Callable[[dict[str, Any]], Upgraded]  # see `FormerlyGenerated._from_generated`


def upgraded(state: State, convert: Convert) -> State:
    """The state in the native class's form. One that the native class has stored is returned as it is."""
    state = state._replace(reference=state.reference and upgraded(state.reference, convert))
    if reducing.REDUCED not in state.facts and not kinds_in(state.facts):
        return state
    upgrade = _Upgrade(state, convert)
    closed, live = tuple(map(upgrade.stream, state.closed)), {k: upgrade.stream(s) for k, s in state.live.items()}
    if upgrade.form is None:  # all rows were padding
        return State(passes=state.passes, begun=state.begun, reference=state.reference)
    specs, facts = upgrade.form
    facts = {**facts, **{name: fact for name, fact in state.facts.items() if name == ID_KIND}}
    return state._replace(specs=specs, facts=facts, closed=closed, live=live)


class _Upgrade:
    """Rewrites the streams of one state. `form` has the new specs and facts, once a row has been seen."""

    def __init__(self, state: State, convert: Convert) -> None:
        self.state, self.convert = state, convert
        self.form: tuple[dict[str, Spec], dict[str, Any]] | None = None

    def stream(self, stream: StreamState) -> StreamState:
        chunks = [chunk for chunk in stream.chunks if columns.length(chunk)]
        batches = [self._batch(self._kept(chunk), chunk) for chunk in chunks]
        totals = {name: total for name, total in stream.totals.items() if name == WEIGHT}
        if stream.mode != "indexed" and stream.rows:  # indexed rows are totalled once their copies are known
            totals.update(self._from_totals(stream, chunks) if self.state.specs else _sum_of(batches))
        kept = [{**self._bookkeeping(chunk), **batch.kept()} for chunk, batch in zip(chunks, batches, strict=True)]
        needed = [chunk for chunk, batch in zip(kept, batches, strict=True) if batch.keeps_rows]
        return stream._replace(totals=totals).holding(needed)

    def _bookkeeping(self, chunk: Chunk) -> Chunk:
        return {name: column for name, column in chunk.items() if columns.is_bookkeeping(name, ())}

    def _kept(self, chunk: Chunk) -> dict[str, Any]:
        kept: dict[str, Any] = {str(path_of(name)[0]): chunk[name] for name in kinds_in(self.state.facts)}
        if WEIGHT in chunk and not (weights := columns.weights(chunk)).all():
            kept = {name: _blanked(column, weights) for name, column in kept.items()}
        if lists := reducing.kept_lists(chunk, torch.device("cpu")):
            kept.update({name: [row[name] for row in lists] for name in lists[0]})
        for name, spec in self.state.specs.items():
            absent = torch.zeros(columns.length(chunk), spec.columns or 1, dtype=torch.float64, device="cpu")
            kept[name] = stored_term(name, spec, chunk).values if has_term(name, chunk) else absent
        return kept

    def _batch(self, kept: dict[str, Any], chunk: Chunk) -> Batch:
        attributes = {name: json.loads(text) for name, text in reducing.changed_attributes(self.state.facts).items()}
        contributions, facts = self.convert({**attributes, **kept})
        keeps_samples = all(has_term(name, chunk) for name in self.state.specs)
        batch = Batch(contributions, None, None, None, {}, facts, keeps_samples=keeps_samples)
        if WEIGHT in chunk:
            batch.terms = {name: term.weighted_by(chunk[WEIGHT]) for name, term in batch.terms.items()}
        self.form = batch.specs, facts
        return batch

    def _from_totals(self, stream: StreamState, chunks: list[Chunk]) -> dict[str, Any]:
        """Each place of a weighted total is a sum by itself."""
        sums = {name: by_place(columns.on_host(stream.sums()[name])) for name in self.state.specs}
        some_row = self._kept(columns.take_all(chunks[0], np.arange(1))) if chunks else {}
        totals: dict[str, dict[int, Any]] = {}
        for place in sorted(next(iter(sums.values()))):
            rounded = Totals(self.state.specs, {name: each[place] for name, each in sums.items()})
            batch = self._batch({**some_row, **{name: rounded[name][None] for name in sums}}, {})
            for name, term in batch.terms.items():
                totals.setdefault(name, {})[place] = term.total()
        return totals if WEIGHT in stream.totals else {name: each[0] for name, each in totals.items()}


def _blanked(inputs: Column, weights: np.ndarray) -> Column:
    """With zeros in the rows of weight 0, which were kept unchecked. Rows of different sizes come as a list."""
    if isinstance(inputs, Tensor):
        return blanked([inputs], {"sample_weight": weights}, lambda: None)[0]
    rows = zip(inputs, weights.tolist(), strict=True)
    return [torch.zeros_like(row) if isinstance(row, Tensor) and not weight else row for row, weight in rows]


def _sum_of(batches: list[Batch]) -> dict[str, Any]:
    totals = batches[0].totals()
    for batch in batches[1:]:
        totals = {name: batch.specs[name].combine(totals[name], total) for name, total in batch.totals().items()}
    return {name: settled(total) for name, total in totals.items()}
