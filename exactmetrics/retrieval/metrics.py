"""Retrieval metrics by name, from one store of embeddings and one search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Data, Job, Units
from ..core.compat.plotting import require_matplotlib
from ..core.hints import UnitValues
from ..core.options import whole_number
from ..core.state import config
from ..core.state.columns import WEIGHT
from ..errors import InputError
from ._engine.formulas import Measure, hit
from ._engine.judgments import Judgments
from ._engine.named import NamedMetric, NamedMetrics
from ._engine.strategies import Ranking
from .embeddings import EmbeddingMetric


class _Shared:
    """Pickles of 0.1.0 hold one of these in each metric. It is dropped on loading."""


class RankMetric(NamedMetric, EmbeddingMetric):
    """One named retrieval metric: a member of `RetrievalMetrics`."""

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

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` query by query, in id order: `"index"`, and a column per name; NaN where skipped."""
        return self._per_query()

    def plot_recall(self, ax: Any = None) -> Any:
        """Draws the last `compute`'s recall against k, as deep as it searched. Returns the figure and the axes."""
        require_matplotlib()
        from matplotlib import pyplot, ticker

        curve = self._last_result("plot_recall").facts["recall_by_k"]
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


class RetrievalMetrics(NamedMetrics):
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
        options |= {name: Judgments.of(options.get(name), name) for name in ("qrels", "ignore")}
        members = {name: RankMetric(name, **options) for name in self._names(names, ["recall@1", "map@r"])}
        super().__init__(members, prefix, postfix)

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` query by query, in id order: `"index"`, and a column per name; NaN where skipped."""
        return self._members()[0].per_query()

    def plot_recall(self, ax: Any = None) -> Any:
        """Draws the last `compute`'s recall against k, as deep as it searched. Returns the figure and the axes."""
        return self._members()[0].plot_recall(ax)
