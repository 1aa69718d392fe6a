"""Retrieval metrics by name, from one store of embeddings and one search."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Data, Job, Units
from ..core.compat.eager import without_compile_or_autocast
from ..core.compat.plotting import require_matplotlib
from ..core.hints import UnitValues
from ..core.identity.ids import as_id
from ..core.options import one_of, whole_number
from ..core.state import config
from ..core.state.columns import WEIGHT, Column
from ..errors import InputError
from ._engine.formulas import Measure, hit, judged
from ._engine.named import NamedMetric, NamedMetrics
from ._engine.pictures import Picture, draw_grid, draw_recall
from ._engine.placement import GalleryPlacement
from ._engine.relevance import Relevance
from ._engine.strategies import Ranking
from ._engine.table import Table
from .embeddings import EmbeddingMetric
from .queries import QueryMetric, Scores, nearest_rows

_MOST_PICTURES = 1000


class _Shared:
    """Pickles of 0.1.0 hold one of these in each metric. It is dropped on loading."""


class RankMetric(NamedMetric, QueryMetric):
    """One named retrieval metric: a member of `RetrievalMetrics`."""

    def __init__(self, measure: str, **options: Any) -> None:
        named = Measure.named(measure, has_qrels=options.get("qrels") is not None)
        super().__init__(**options)
        if self.qrels is None and named.needs_qrels:
            fix = (
                f" With labels, ask for 'recall@{named.k}' in lower case, which is the recall of metric learning: "
                f"whether any positive is in the top k. For the fraction of them, ask for 'ir_recall@{named.k}'."
            )
            raise InputError(
                f"{measure!r} needs relevance judgments: pass `qrels`.{'' if named.formula.all_judged else fix}"
            )
        self.measure = measure
        if named.formula.is_position:
            self._set(higher_is_better=False, plot_lower_bound=None, plot_upper_bound=None)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if attributes.pop("_shared", None) is not None:
            attributes["measure"] = attributes.pop("name")
        super().__setstate__(attributes)

    def derive_key(self) -> tuple[Any, ...]:
        options = (*config.own_parameters(EmbeddingMetric), *config.own_parameters(QueryMetric), "_chose_ties")
        return tuple(getattr(self, option) for option in options)

    def finish(self, data: Data) -> float:
        return self._averaged(data, self.measure, Measure.named(self.measure).formula.median)

    def _closed_form(self) -> str | None:
        return "wilson" if Measure.named(self.measure).formula.value is hit and self.average == "query" else None

    def _unit_values(self, data: Data) -> UnitValues | None:
        return self._query_values(data, self.measure)

    def _least_grade(self, job: Job) -> float | None:
        formulas = [measure.formula for measure in _measures(job).values()]
        if any(formula.all_judged for formula in formulas):
            return -math.inf
        return None if any(formula.graded for formula in formulas) else self.relevance_level

    def _score(
        self, job: Job, relevance: Relevance, placement: GalleryPlacement, queries: np.ndarray, ties: str
    ) -> Scores:
        measures = list(_measures(job).values())
        ranking = Ranking(relevance, placement, measures, ties, self.empty_target_action == "neg", queries)
        shortest = relevance.size - relevance.exclusions.most
        may_fall_short = any(measure.formula.value is judged and measure.k > shortest for measure in measures)
        found = np.zeros((len(ranking.tied), len(measures) + 1))
        for block, hits in ranking:
            if may_fall_short and hits.judged:
                hits.judged.gallery = relevance.ranked(block, 16 * ranking.most_pairs)
            values = [np.where(measure.empty(hits), np.nan, measure(hits)) for measure in measures]
            found[block] = np.stack([*values, np.where(hits.positives > 0, hits.first(), np.nan)], 1)
        found, tied = placement.pool(found[queries]), placement.peers.reduce(ranking.tied[queries].astype(np.int64))
        return Scores(found[:, :-1], tied > 0, found[:, -1])

    def _units(self, job: Job, relevance: Relevance, table: Table, scores: Scores) -> Units:
        measures = _measures(job)
        worst = np.array([relevance.size + 1.0 if each.formula.is_position else 0.0 for each in measures.values()])
        values = dict(zip(measures, self._filled(scores.values, worst).T, strict=True))
        assert scores.first is not None
        first = self._filled(scores.first, math.inf)
        counted = ~np.isnan(first)
        depth = int(min(relevance.size, max(each.depth(np.array(1), relevance.size) for each in measures.values())))
        weights = table.column(WEIGHT)[0] if job.weighted else np.ones(len(first))
        counted &= weights > 0
        weights = weights[counted]
        if self.average == "label" and relevance.labels is not None:
            label = np.unique(relevance.labels[0][counted], return_inverse=True)[1]
            weights /= np.bincount(label, weights)[label]
        first_hits = np.bincount(first[counted].clip(max=depth + 1).astype(np.int64), weights, depth + 1)
        recall_by_k = np.cumsum(first_hits[1 : depth + 1]) / (weights.sum() or 1)
        return self._queries(values, relevance, table, recall_by_k=recall_by_k)

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` query by query, in id order: `"index"`, and a column per name; NaN where skipped."""
        return self._per_query()

    def plot_recall(self, ax: Any = None) -> Any:
        """Draws the last `compute`'s recall against k, as deep as it searched. Returns the figure and the axes."""
        require_matplotlib()
        return draw_recall(self._last_result("plot_recall").facts["recall_by_k"], ax)

    @without_compile_or_autocast
    def plot_worst(
        self,
        image: Callable[[Any], Any],
        queries: int = 5,
        k: int = 5,
        query_image: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Draws the queries with the worst values, each beside its nearest gallery rows. Collective.

        Args:
            image: gives the image of an id: a PIL image, or an array or tensor with its channels first or last.
            queries: how many to draw.
            k: how many neighbours to draw for each.
            query_image: gives the image of a query's id, if queries and gallery number their rows separately.

        Returns:
            The figure, and its axes with a row for each query.
        """
        require_matplotlib()
        if whole_number(queries, "queries") * (whole_number(k, "k") + 1) > _MOST_PICTURES:
            raise InputError(
                f"{queries} queries with {k} neighbours each are over {_MOST_PICTURES} pictures. Draw fewer."
            )
        self.compute()
        with self._stored("plot_worst", f"queries={queries}, k={k}") as (_, relevance, placement):
            values, table = self._last_result("plot_worst").terms[self.measure], placement.table
            worst = np.argsort(values if self.higher_is_better else -values, kind="stable")[:queries]
            worst = worst[~np.isnan(values[worst])]
            found = nearest_rows(relevance, placement, np.sort(worst), k)
        positive, rows = relevance.is_positive(found.query, found.row).tolist(), []
        title = self._key or self.measure
        for query in worst.tolist():
            name = as_id(table.query_ids(np.array([query]))[0], "index")
            rows.append([Picture(name, (query_image or image)(name), f"{title} = {values[query]:.3g}")])
            for pair in np.flatnonzero(found.query == query):
                name = as_id(table.gallery_ids(found.row[[pair]])[0], "index")
                rows[-1].append(
                    Picture(name, image(name), "positive" if positive[pair] else "negative", positive[pair])
                )
        return draw_grid(rows)


def _measures(job: Job) -> dict[str, Measure]:
    return {metric.measure: Measure.named(metric.measure) for metric in job.metrics}


class RecallAtK(RankMetric):
    """The share of queries with a positive among their k nearest gallery rows.

    Distances are decided in float64 and ties go to the lower id, so no backend changes a bit. A k beyond the
    gallery searches all of it. See `EmbeddingMetric` and `QueryMetric` for the options and for `update`.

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
        dims: search only this many leading dimensions. With a list, as for a Matryoshka embedding, every name is
            computed for each, under keys such as `"recall@1/dim64"`.
        **options: those of `EmbeddingMetric` and `QueryMetric`.

    Examples:
        >>> metrics = RetrievalMetrics(["recall@1", "mrr"])
        >>> metrics.update([[0.0], [1.0], [3.0], [7.0]], [0, 0, 1, 1])
        >>> {name: round(value.item(), 4) for name, value in metrics.compute().items()}
        {'recall@1': 0.75, 'mrr': 0.8333}
        >>> metrics.per_query()["recall@1"]
        tensor([1., 1., 0., 1.], dtype=torch.float64)
    """

    def __init__(
        self,
        names: Sequence[str],
        *,
        prefix: str | None = None,
        postfix: str | None = None,
        dims: int | Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        names = self._names(names, ["recall@1", "map@r"])
        super().__init__(RankMetric._for_each(names, dims, options), prefix, postfix)

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` query by query, in id order: `"index"`, and a column per name; NaN where skipped."""
        return self._members()[0].per_query()

    def plot_recall(self, ax: Any = None) -> Any:
        """Draws the last `compute`'s recall against k, as deep as it searched. Returns the figure and the axes."""
        return self._members()[0].plot_recall(ax)

    def neighbors(self, k: int) -> tuple[Column, Column, Tensor]:
        """Query ids, gallery ids and scores of each query's k nearest rows; see `QueryMetric.neighbors`.

        With several `dims` it searches the most. For another, call it on a member: `metrics["mrr/dim64"]`.
        """
        return self._store().neighbors(k)

    def plot_worst(self, image: Callable[[Any], Any], *args: Any, by: str | None = None, **kwargs: Any) -> Any:
        """Draws the queries that are worst `by` a name, by default the first; see `RankMetric.plot_worst`."""
        self._store()
        members: dict[Any, Any] = {**self._modules, **dict(zip(self.keys(), self._members(), strict=True))}
        keys = list(members)
        return members[one_of(by or keys[0], keys, "by")].plot_worst(image, *args, **kwargs)
