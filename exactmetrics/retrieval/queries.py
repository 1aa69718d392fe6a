"""What the metrics of embeddings share that give each query a value, and average those."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from ..core import Data, Job, Units
from ..core.compat.eager import without_compile_or_autocast
from ..core.hints import NUMBERED, UnitValues
from ..core.identity.ids import as_id
from ..core.options import one_of, whole_number
from ..core.state.columns import Column
from ..errors import InexactWarning, InputError
from ..kernels.arrays import host, tensor
from ..search import Pairs
from ._engine import averages
from ._engine.formulas import EMPTY_ACTIONS, fill_empty, no_positive
from ._engine.placement import GalleryPlacement
from ._engine.relevance import NoPositives, Relevance
from ._engine.table import Table
from ._engine.ties import ORDER_DECIDES, TIES, TieCheck, Ties
from .embeddings import EmbeddingMetric

LABEL = "label"  # the term that holds a number for each query's label
MOST_NEIGHBORS = 2**28  # pairs in one call of `neighbors`, which every rank holds


class Scores(NamedTuple):
    """What a search found for some queries. It is the same on every rank."""

    values: np.ndarray  # a row for each query and a column for each name; NaN where the query has no positive
    tied: np.ndarray  # for each query, whether another order of equal distances might change its values
    first: np.ndarray | None = None  # the position of its first positive


class QueryMetric(EmbeddingMetric):
    """The further options of `RecallAtK`, `RetrievalMetrics` and `KNNAccuracy`.

    Args:
        empty_target_action: a query without positives is left out (`"skip"`, the default), a miss (`"neg"`), a
            hit (`"pos"`) or an error (`"error"`). Required with `radius`, where protocols disagree.
        ties: equal distances go to the lower id (`"index"`), to the higher id compared as text (`"trec"`), against
            the positives (`"pessimistic"`) or for them (`"optimistic"`). By default they go to the lower id, with a
            warning if they decide the values of more than 5% of the queries.
        average: over queries (`"query"`), or within each label first (`"label"`).
        **options: those of `EmbeddingMetric`.
    """

    _chose_ties = False

    def __init__(
        self,
        *,
        empty_target_action: Literal["skip", "neg", "pos", "error"] | None = None,
        ties: Ties | None = None,
        average: Literal["query", "label"] = "query",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if self.radius is not None and empty_target_action is None:
            raise InputError(
                'With `radius`, say what a query without a positive is: empty_target_action="neg" counts it as a '
                'miss, as place recognition does; "skip" leaves it out, as loop closure does.'
            )
        self.empty_target_action = one_of(empty_target_action or "skip", EMPTY_ACTIONS, "empty_target_action")
        self.ties, self._chose_ties = one_of(ties or "index", TIES, "ties"), ties is not None
        self.average = one_of(average, ("query", "label"), "average")

    def _needs_labels(self) -> str | None:
        return 'average="label"' if self.average == "label" else super()._needs_labels()

    def _table(self, job: Job) -> Table:
        return Table(job, as_trec=self.ties == "trec")

    # What a metric supplies.

    def _score(
        self, job: Job, relevance: Relevance, placement: GalleryPlacement, queries: np.ndarray, ties: str
    ) -> Scores:
        """Collective. Searches for these queries. With ties="index", equal distances go to the earlier gallery row."""
        raise NotImplementedError

    def _units(self, job: Job, relevance: Relevance, table: Table, scores: Scores) -> Units:
        raise NotImplementedError

    # From a search to a value.

    def _search(self, job: Job, relevance: Relevance, placement: GalleryPlacement) -> Units:
        everyone = np.arange(len(placement.table.queries))
        scores = self._score(job, relevance, placement, everyone, "index" if self.ties == "trec" else self.ties)
        empty = np.isnan(scores.values).all(1)
        self._check_positives(job, np.isnan(scores.values).any(1), empty.all(), placement.table)
        units = self._units(job, relevance, placement.table, scores)
        check = TieCheck(scores.tied, lambda some, ties: self._score(job, relevance, placement, some, ties).values)
        if check.order_decides(job, self.ties):
            return units._replace(facts={**units.facts, "order decides": True})
        if not self._chose_ties:
            check.warn_if_decisive(job, ~empty, self._known_as())
        return units

    def _check_positives(self, job: Job, lacking: np.ndarray, none_at_all: bool, table: Table) -> None:
        if none_at_all:
            if self.radius is not None:
                hint = "Check that `radius` has the unit of `positions`"
            elif self.qrels is not None:
                hint = "Check that `qrels` has grades above 0, or of at least `relevance_level`"
            elif "kind of labels" in job.facts:
                hint = "Check that labels are spelt alike on both sides"
            else:
                hint = "No `labels` came, so rows were matched by id. Pass labels, or check the ids"
            raise NoPositives(
                f"None of the {len(lacking)} queries has a positive among the {len(table.gallery)} gallery rows. "
                f"{hint}, and what is left out of the rankings."
            )
        if self.empty_target_action == "error" and lacking.any() and not (job.is_batch or job.partial):
            raise no_positive(as_id(table.query_ids()[int(np.argmax(lacking))], "index"))

    def _filled(self, values: np.ndarray, worst: Any = 0.0) -> np.ndarray:
        """The values, with those of queries without a positive filled in. A skipped query keeps its NaN."""
        return fill_empty(values, np.isnan(values), self.empty_target_action, worst)

    def _queries(self, values: dict[str, np.ndarray], relevance: Relevance, table: Table, **facts: Any) -> Units:
        """The units for these values of each query, which are NaN where a query is skipped."""
        skipped = int(np.isnan([*values.values()]).any(0).sum())
        labels = {} if relevance.labels is None else {LABEL: relevance.labels[0]}
        members = table.query_rows, range(len(table.queries))
        facts[NUMBERED] = table.ids is None
        return Units({**values, **labels}, table.query_ids(), facts, skipped, members)

    def derive_per_unit(self, job: Job) -> Units:
        """Weights, slices and replicates select queries. The gallery stays whole."""
        return self.derive(job)

    def _query_values(self, data: Data, name: str) -> UnitValues | None:
        return UnitValues(host(data.ordered(name)[name])) if name in data else None

    def _averaged(self, data: Data, name: str, median: bool = False) -> float:
        """The exact mean, or the median, of a term over the queries that are not skipped."""
        if name not in data:
            return math.nan
        if data.facts.get("order decides"):
            data.warn(f"{self._known_as()}: {ORDER_DECIDES}", InexactWarning)

        rows, weights = data.weighted(name, *[LABEL] * (self.average == "label"))
        values = host(rows[name])
        counted = np.flatnonzero(~np.isnan(values))
        if not len(counted):
            return math.nan
        groups = [counted]
        if self.average == "label":
            labels = host(rows[LABEL])[counted]
            order = np.argsort(labels)
            groups = np.split(counted[order], np.flatnonzero(np.diff(labels[order])) + 1)
        summary = averages.median if median else averages.mean if self.average == "query" else averages.quick_mean
        means = [summary(values[group], None if weights is None else host(weights)[group]) for group in groups]
        if self.average == "label" and (copies := data._copies_of_groups(LABEL)) is not None:
            means = np.repeat(means, [copies[label] for label in np.unique(labels).tolist()]).tolist()
        return math.fsum(means) / len(means)

    # The neighbours themselves.

    @without_compile_or_autocast
    def neighbors(self, k: int) -> tuple[Column, Column, Tensor]:
        """The k nearest gallery rows of each query, after the protocol's exclusions. Collective: it searches anew.

        Returns:
            Query ids, gallery ids and float64 scores, with an entry for each pair, as `write_run` takes them. They go
            by query id, nearest first, and equal scores by id. A higher score is nearer: it is the similarity, or
            minus the distance. Rows without ids are numbered as they arrived.
        """
        k = whole_number(k, "k")
        with self._stored("neighbors", f"k={k}") as (_, relevance, placement):
            table = placement.table
            found = nearest_rows(relevance, placement, np.arange(len(table.queries)), k)
        scores = tensor(placement.distance.similarity(found.key))
        return table.query_ids(found.query), table.gallery_ids(found.row), scores


def nearest_rows(relevance: Relevance, placement: GalleryPlacement, queries: np.ndarray, k: int) -> Pairs:
    """Collective. The nearest k rows of these queries, in order, on every rank."""
    if len(queries) * (k := min(k, relevance.size)) > MOST_NEIGHBORS:
        raise InputError(
            f"{k:,} neighbours for each of {len(queries):,} queries are more than {MOST_NEIGHBORS:,} pairs. Ask for a "
            f"k of at most {MOST_NEIGHBORS // len(queries):,}."
        )
    blocks = placement.neighbours(queries, k, relevance.exclusions)
    own = Pairs.join([found._replace(query=block[found.query]) for block, found in blocks])
    found = Pairs.join([Pairs(*piece) for piece in placement.peers.gather(list(own))])
    return found.take(np.argsort(found.query, kind="stable"))
