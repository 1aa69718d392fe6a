"""Gives a native class the attributes of the generated class of the same name, and opens that one's stored states."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import ExactMetric, Job
from ...core.compat.twins import built_in_class, stock_class
from ...core.evaluation import own_job
from ...core.identity.ids import ID_KIND
from ...core.options import whole_number
from ...core.state import columns, config
from ...core.state.annotations import blanked
from ...core.state.batch import Batch
from ...core.state.columns import WEIGHT, Chunk, Column
from ...core.state.state import State
from ...core.state.streams import StreamState
from ...core.state.totalling import Spec, Term, by_place, has_term, settled, stored_term
from ...core.subclasses.stock_parts import state_cannot_be_set
from ...core.totals import Totals
from ..exact import Exact
from . import reduction, stock_states
from .arguments import kinds_in, path_of

Upgraded = tuple[Mapping[str, Term | Column], dict[str, Any]]  # contributions and facts, as `accumulate` takes them

_WRAPPER_ARGUMENTS = ("metric", "replay", "reduce", "chunk_size")


class FormerlyGenerated(ExactMetric):
    """A base for a native class that was released as a generated one. A subclass supplies `_from_generated`.

    Attributes:
        reduce: whether `update` drops the inputs.
        replay: True, as for every generated class: the rows count in id order.
        chunk_size: as it was given. It has no effect.
        metric: stands for the TorchMetrics metric that the generated class held. Its attributes are this metric's.
    """

    reduce: Any = True
    replay = True
    chunk_size: int | None = None
    _stock_states: tuple[str, ...] = ()  # those of TorchMetrics' class that can be read, through `_stock_state`

    def __init__(self, **kwargs: Any) -> None:
        chunk_size = kwargs.pop("chunk_size", None)
        super().__init__(**kwargs)
        if chunk_size is not None:
            self.chunk_size = whole_number(chunk_size, "chunk_size")

    def __getattr__(self, name: str) -> Any:
        """`metric` is no property, so that a subclass may hold a metric of its own under that name."""
        if name == "metric" and name not in vars(self).get("_modules", ()):
            return _AsStock(self)
        if name not in self._stock_states:
            return super().__getattr__(name)
        stock_states.check_readable(self)
        return self._stock_state(name, own_job(self, self._state))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._stock_states:
            raise state_cannot_be_set(type(self), name)
        super().__setattr__(name, value)

    def _stock_state(self, name: str, job: Job | None) -> Any:
        """One of `_stock_states`. `job` has this rank's distinct rows, and is None if there are none."""
        raise NotImplementedError

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        """The contributions and facts of some rows, from what the generated class kept of them.

        If that class was replayed, `kept` has the arguments of `update`, by name. If it was reduced, `kept` has the
        stock states: a sum as a float64 tensor of shape (rows, elements), and a list state as one list for each row.
        It also has the attributes that the stock `update` had set.

        Where only the total of the sums was kept, that total comes as if it were one row. So if the stock class has
        sums, every term must be linear in them, and `finish` must not count the term's elements.
        """
        raise NotImplementedError

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        if "replay" in arguments:  # the arguments that the native class has added were at their defaults, in effect
            own = {key: each for key, each in arguments.items() if key not in _WRAPPER_ARGUMENTS}
            arguments = {**{key: each for key, each in _defaults(type(self)).items() if key in self._owner()[1]}, **own}
        super()._check_owner(name, arguments)

    def _load(self, stored: Any, shared: bool = True) -> State:
        return _upgraded(super()._load(stored, shared), self)

    def merge_state(self, incoming_state: Any) -> None:
        """As for any metric. A pickle of the generated class opens as that class, and can be merged too."""
        super().merge_state(incoming_state.metric_state if isinstance(incoming_state, Exact) else incoming_state)


class _AsStock:
    """Reads and sets the attributes of a metric. It has no `metric` itself, so code that unwraps metrics ends here."""

    def __init__(self, metric: FormerlyGenerated) -> None:
        vars(self)["_native"] = metric

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        native: type = type(self._native)
        return stock_class(native) or _AsStock

    def __getattr__(self, name: str) -> Any:
        if name in ("metric", "_native"):
            raise AttributeError(name)
        return getattr(self._native, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._native, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _AsStock, (self._native,)


def _defaults(cls: type) -> dict[str, str]:
    """The default arguments of the built-in class."""
    parameters = inspect.signature(built_in_class(cls)).parameters.values()
    return {each.name: config.describe(each.default) for each in parameters if each.default is not each.empty}


def _upgraded(state: State, metric: FormerlyGenerated) -> State:
    state = state._replace(reference=state.reference and _upgraded(state.reference, metric))
    if reduction.REDUCED not in state.facts and not kinds_in(state.facts):
        return state
    upgrade = _Upgrade(state, metric)
    closed, live = tuple(map(upgrade.stream, state.closed)), {k: upgrade.stream(s) for k, s in state.live.items()}
    if upgrade.form is None:  # all rows were padding
        return State(passes=state.passes, begun=state.begun, reference=state.reference)
    specs, facts = upgrade.form
    facts = {**facts, **{name: fact for name, fact in state.facts.items() if name == ID_KIND}}
    return state._replace(specs=specs, facts=facts, closed=closed, live=live)


class _Upgrade:
    """Rewrites the streams of one state. `form` has the new specs and facts, once a row has been seen."""

    def __init__(self, state: State, metric: FormerlyGenerated) -> None:
        self.state, self.metric = state, metric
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
        if lists := reduction.kept_lists(chunk, torch.device("cpu")):
            kept.update({name: [row[name] for row in lists] for name in lists[0]})
        for name, spec in self.state.specs.items():
            absent = torch.zeros(columns.length(chunk), spec.columns or 1, dtype=torch.float64, device="cpu")
            kept[name] = stored_term(name, spec, chunk).values if has_term(name, chunk) else absent
        return kept

    def _batch(self, kept: dict[str, Any], chunk: Chunk) -> Batch:
        attributes = {name: json.loads(text) for name, text in reduction.changed_attributes(self.state.facts).items()}
        contributions, facts = self.metric._from_generated({**attributes, **kept})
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
