"""Retrieval metrics by name, from one store of embeddings and one search."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from .._pickles import by_public_name
from ..core import Coverage, Data, Job, Units
from ..core.compat.plotting import require_matplotlib
from ..core.evaluation import Derived
from ..core.hints import UnitValues
from ..core.options import whole_number
from ..core.state import config
from ..core.state.columns import WEIGHT
from ..core.state.state import State
from ..errors import ExactMetricsError, InputError
from ._engine.formulas import Measure, hit
from ._engine.strategies import Ranking
from .embeddings import EmbeddingMetric


class _Shared:
    """Pickles of 0.1.0 hold one of these in each metric. It is dropped on loading."""


class RankMetric(EmbeddingMetric):
    """One named retrieval metric: a member of `RetrievalMetrics`."""

    _last_queries: Units | None = None  # outlives `reset`, as `coverage` does

    def __init__(self, measure: str, **options: Any) -> None:
        formula = Measure.named(measure).formula
        super().__init__(**options)
        if self.qrels is not None and measure.startswith("recall@"):
            k = measure.partition("@")[2]
            raise InputError(
                f"With `qrels`, {measure!r} is ambiguous. Ask RetrievalMetrics for 'ir_recall@{k}', the fraction of a "
                f"query's positives in the top k, or for 'hit_rate@{k}', whether any is."
            )
        self.measure = measure
        if formula.is_position:
            self._set(higher_is_better=False, plot_lower_bound=None, plot_upper_bound=None)

    def _siblings(self) -> list["RankMetric"]:
        """The members of this metric's `RetrievalMetrics`, which are reset and restored together."""
        return [each for each in self._compute_group.members() if type(each) is type(self) is RankMetric] or [self]

    def reset(self) -> None:
        """Forgets all rows, for every metric that shares them."""
        for member in self._siblings():
            member._forget()

    def _replace_state(self, state: State) -> None:
        for member in self._siblings():
            EmbeddingMetric._replace_state(member, state)

    def _known_as(self) -> str:
        return super()._known_as().replace("RankMetric", "RetrievalMetrics", 1)

    def _owner(self) -> tuple[str, dict[str, str]]:
        kind, arguments = super()._owner()
        return kind, {"name" if key == "measure" else key: value for key, value in arguments.items()}  # as stored

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_queries": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if attributes.pop("_shared", None) is not None:
            attributes["measure"] = attributes.pop("name")
        super().__setstate__(attributes)

    def derive_key(self) -> tuple[Any, ...]:
        return tuple(getattr(self, option) for option in config.own_parameters(EmbeddingMetric))

    def finish(self, data: Data) -> float:
        return self._averaged(data, self.measure, Measure.named(self.measure).formula.median)

    def _closed_form(self) -> str | None:
        return "wilson" if Measure.named(self.measure).formula.value is hit and self.average == "query" else None

    def _unit_values(self, data: Data) -> UnitValues | None:
        return self._query_values(data, self.measure)

    def _note_derived(self, derived: Derived) -> None:
        super()._note_derived(derived)
        self._set(_last_queries=derived.units)

    def _search(self, job: Job, ties: str) -> Units:
        names = list(dict.fromkeys(metric.measure for metric in job.metrics))
        measures = [Measure.named(name) for name in names]
        with self._searching(job) as (relevance, placement):
            table = placement.table
            found = np.zeros((len(table.queries), len(names) + 2))
            ranking = Ranking(relevance, placement, measures, ties, self.empty_target_action == "neg")
            for queries, hits in ranking:
                found[queries] = np.stack([*(m(hits) for m in measures), hits.first(), hits.positives], 1)
            found = placement.pool(found)
        first, empty = found[:, -2], found[:, -1] == 0
        worst = np.array([relevance.size + 1.0 if m.formula.is_position else 0.0 for m in measures])
        scored = self._scored(job, found[:, :-2], empty, table, worst)
        counted = ~np.isnan(scored[:, 0])
        first = np.where(empty & (self.empty_target_action == "pos"), 1, first)
        depth = int(ranking.depths(np.ones(1))[0])
        weights = table.column(WEIGHT)[0] if job.weighted else np.ones(len(first))
        counted &= weights > 0
        weights = weights[counted]
        if self.average == "label" and relevance.labels is not None:
            label = np.unique(relevance.labels[0][counted], return_inverse=True)[1]
            weights /= np.bincount(label, weights)[label]
        first_hits = np.bincount(first[counted].clip(max=depth + 1).astype(np.int64), weights, depth + 1)
        recall_by_k = np.cumsum(first_hits[1 : depth + 1]) / (weights.sum() or 1)
        return self._queries(dict(zip(names, scored.T, strict=True)), relevance, table, recall_by_k=recall_by_k)

    def _last_search(self, caller: str) -> Units:
        if self._last_queries is None or self._last_queries.ids is None:
            raise ExactMetricsError(f"{caller}() tells of the last compute(): call that first, on every rank.")
        return self._last_queries

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` query by query, in id order: `"index"`, and a column per name; NaN where skipped."""
        queries = self._last_search("per_query")
        names = [each.measure for each in self._siblings() if each.measure in queries.terms]
        values = {name: torch.tensor(queries.terms[name], device="cpu") for name in names}
        return {"index": copy.deepcopy(queries.ids), **values}  # type: ignore[dict-item]

    def plot_recall(self, ax: Any = None) -> Any:
        """Draws the last `compute`'s recall against k, as deep as it searched. Returns the figure and the axes."""
        require_matplotlib()
        from matplotlib import pyplot, ticker

        curve = self._last_search("plot_recall").facts["recall_by_k"]
        ax = pyplot.subplots()[1] if ax is None else ax
        ax.plot(np.arange(1, len(curve) + 1), curve, drawstyle="steps-post", marker="o" if len(curve) <= 30 else None)
        ax.set(xlabel="k", ylabel="recall@k (a positive in the top k)", xscale="log" if len(curve) > 30 else "linear")
        if len(curve) <= 30:
            ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        ax.grid(alpha=0.3)
        return ax.figure, ax


class RecallAtK(RankMetric):
    """The share of queries with a positive among their k nearest gallery rows.

    Distances are decided in float64 and ties go to the lower id, so no backend changes a bit. A k beyond the
    gallery searches all of it. See `EmbeddingMetric` for the options and for `update`.

    Examples:
        >>> recall = RecallAtK(k=1)
        >>> recall.update([[0.0], [1.0], [3.0], [7.0]], ["cat", "cat", "dog", "dog"])
        >>> recall.compute()
        tensor(0.7500, dtype=torch.float64)
    """

    def __init__(self, k: int = 1, **options: Any) -> None:
        if isinstance(k, (list, tuple)):
            raise InputError(f"`k` is one number. For several, use RetrievalMetrics({[f'recall@{n}' for n in k]}).")
        super().__init__(f"recall@{whole_number(k, 'k')}", **options)
        self.k = int(k)


class RetrievalMetrics(MetricCollection):
    """Any number of retrieval metrics from one store and one search. The results' keys are the names as given.

    Args:
        names: such as `"recall@1"`, `"map@r"`, `"ndcg@10"`.
        prefix: put before each key, as in any `MetricCollection`.
        postfix: put after each key.
        **options: those of `EmbeddingMetric`.

    Examples:
        >>> metrics = RetrievalMetrics(["recall@1", "mrr"])
        >>> metrics.update([[0.0], [1.0], [3.0], [7.0]], [0, 0, 1, 1])
        >>> {name: round(value.item(), 4) for name, value in metrics.compute().items()}
        {'recall@1': 0.75, 'mrr': 0.8333}
        >>> metrics.per_query()["recall@1"]
        tensor([1., 1., 0., 1.], dtype=torch.float64)
    """

    def __init__(
        self, names: Sequence[str], *, prefix: str | None = None, postfix: str | None = None, **options: Any
    ) -> None:
        super().__init__({}, prefix=prefix, postfix=postfix, compute_groups=False)
        names = [names] if isinstance(names, str) else list(names)
        if not names:
            raise InputError('RetrievalMetrics needs at least one name, such as ["recall@1", "map@r"].')
        members = list({name: RankMetric(name, **options) for name in names}.values())
        first = members[0]
        for member in members:
            member._set(_lineage=first._lineage, qrels=first.qrels, ignore=first.ignore)
            self[member.measure] = member
        self._store()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._store()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return by_public_name(self, super().__reduce_ex__(protocol))

    def _members(self) -> list[Any]:
        members = list(self.children())
        if not all(type(member) is RankMetric and member._lineage == members[0]._lineage for member in members):
            raise InputError("RetrievalMetrics holds only its own names. Put it and others in a MetricCollection.")
        return members

    def _store(self) -> RankMetric:
        """The first member, after all have been given the state of the one that was fed most."""
        members = self._members()
        with members[0]._exact_lock:
            fed = max(members, key=lambda member: member.update_count)
            for member in members:
                member._share_state_of(members[0], fed._state)
                member._set(_update_count=fed.update_count)
        return members[0]

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Stores a batch once for all names; see `EmbeddingMetric.update`."""
        self._store().update(*args, **kwargs)
        self._store()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self._store()._exact_lock:
            try:
                return super().forward(*args, **kwargs)
            finally:
                self._store()

    def compute(self) -> dict[str, Any]:
        self._store()
        return super().compute()

    def coverage(self) -> Coverage:
        """Which rows went into the last `compute`."""
        return next(m for m in sorted(self._members(), key=lambda member: member._last is None)).coverage()

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` query by query, in id order: `"index"`, and a column per name; NaN where skipped."""
        return self._members()[0].per_query()

    def plot_recall(self, ax: Any = None) -> Any:
        """Draws the last `compute`'s recall against k, as deep as it searched. Returns the figure and the axes."""
        return self._members()[0].plot_recall(ax)

    def plot(self, val: Any = None, ax: Any = None, together: bool = False) -> Any:
        last = {name: member._to_plot() for name, member in self.items()} if val is None else val  # type: ignore[operator]
        return super().plot(last, ax, together)

    def snapshot(self) -> dict[str, Any]:
        """The whole job's store; see `ExactMetric.snapshot`."""
        return self._store().snapshot()

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Replaces the store with a snapshot; see `ExactMetric.restore`."""
        self._store().restore(snapshot)

    def merge_state(self, incoming_state: Any) -> None:
        """Takes in the rows of another `RetrievalMetrics`, as of another rank."""
        mine = isinstance(incoming_state, RetrievalMetrics)
        self._store().merge_state(incoming_state._store() if mine else incoming_state)

    def persistent(self, mode: bool = True) -> None:
        """Whether `state_dict` holds the store, which it does once."""
        self._members()[0].persistent(mode)
