"""What all metrics of embeddings share: their options, their `update`, and the way to a search."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Literal

import numpy as np
from torch import Tensor
from typing_extensions import Unpack

from ..core import Data, ExactMetric, Job, RowKeywords, Units
from ..core.checks import ValidateArgs
from ..core.hints import NUMBERED, UnitValues
from ..core.identity.hashing import digest
from ..core.identity.ids import as_id, comparable, id_kind
from ..core.inputs import as_sample_ids, same_rows
from ..core.memory import as_bytes
from ..core.options import one_of, positive_number
from ..core.state.columns import ROLE, Chunk, Column
from ..core.state.state import State
from ..errors import InexactWarning, InputError, warn
from ..kernels.arrays import host
from ..search import BACKENDS, DISTANCES, check_backend
from ._engine import averages
from ._engine.formulas import EMPTY_ACTIONS, fill_empty, no_positive
from ._engine.inputs import as_coordinates, as_embeddings, as_labels, as_roles, one_each
from ._engine.judgments import Judgments
from ._engine.placement import GalleryPlacement
from ._engine.relevance import NoPositives, Relevance, Rules
from ._engine.table import Table
from ._engine.ties import TIES_DECIDE, checked_for_ties

LABEL = "label"  # the term that holds a number for each query's label
_LISTS = ("qrels", "ignore")
# The arguments in which a metric may differ from the one whose state it restores.
_MAY_CHANGE = {"name", "k", "temperature", "dims", "ties", "relevance_level", *_LISTS}


class EmbeddingMetric(ExactMetric):
    """The options and the `update` of `RecallAtK`, `RetrievalMetrics` and `KNNAccuracy`.

    A query's positives are the gallery rows with its label; or those within `radius`; or those in `qrels`; or,
    with none of these, the other rows with its id. The query itself is always left out of its ranking.

    Args:
        distance: `"l2"`, `"cosine"` or `"dot"`. A zero vector has cosine 0 with everything.
        backend: `"auto"`, `"kdtree"`, `"faiss"` or `"torch"`. It proposes shortlists and never changes a result.
        radius: positives are the rows whose `positions` lie within this distance, inclusive.
        qrels: `{query id: {gallery id: grade}}`; a grade above 0 is a positive, in the gallery or not.
        exclude: leave out rows of the query's `group` (`"same_group"`), or only those that also have its label
            (`"same_label_and_group"`).
        min_time_gap: search only rows whose `time` is at least this much earlier than the query's.
        ignore: `{query id: gallery ids}` to leave out.
        empty_target_action: a query without positives is left out (`"skip"`, the default), a miss (`"neg"`), a
            hit (`"pos"`) or an error (`"error"`). Required with `radius`, where protocols disagree.
        ties: equal distances go to the lower id (`"index"`), against the positives (`"pessimistic"`) or for them
            (`"optimistic"`).
        average: over queries (`"query"`), or within each label first (`"label"`).
        max_memory: a bound on a search's working memory, in bytes or as `"512MB"`. By default 256 MiB on a CPU
            and 2 GiB on a GPU. Less than 1 MB gets a warning, and counts as 1 MB.
        progress: show a bar on rank 0 once a search has taken five seconds.
        validate_args: check the values of each batch, which waits for the device.
        **kwargs: the keywords of every `ExactMetric`.
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _unused: frozenset[str] = frozenset()  # inputs that have had their warning

    def __init__(
        self,
        *,
        distance: Literal["l2", "cosine", "dot"] = "l2",
        backend: Literal["auto", "kdtree", "faiss", "torch"] = "auto",
        radius: float | None = None,
        qrels: Mapping[Any, Mapping[Any, float]] | None = None,
        exclude: Literal["same_group", "same_label_and_group"] | None = None,
        min_time_gap: float | None = None,
        ignore: Mapping[Any, Iterable[Any]] | None = None,
        empty_target_action: Literal["skip", "neg", "pos", "error"] | None = None,
        ties: Literal["index", "pessimistic", "optimistic"] = "index",
        average: Literal["query", "label"] = "query",
        max_memory: int | str | None = None,
        progress: bool = True,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if radius is not None and qrels is not None:
            raise InputError("`radius` and `qrels` are two ways to name the positives: pass one.")
        if radius is not None and empty_target_action is None:
            raise InputError(
                'With `radius`, say what a query without a positive is: empty_target_action="neg" counts it as a '
                'miss, as place recognition does; "skip" leaves it out, as loop closure does.'
            )
        if distance == "euclidean":
            raise InputError('The euclidean distance is spelt distance="l2".')
        self.distance = one_of(distance, list(DISTANCES), "distance")
        self.backend = one_of(backend, BACKENDS, "backend")
        check_backend(backend)
        self.radius = None if radius is None else positive_number(radius, "radius", or_zero=True)
        self.qrels = Judgments.of(qrels, "qrels")
        self.exclude = one_of(exclude, (None, "same_group", "same_label_and_group"), "exclude")
        self.min_time_gap = None if min_time_gap is None else positive_number(min_time_gap, "min_time_gap", True)
        self.ignore = Judgments.of(ignore, "ignore")
        self.empty_target_action = one_of(empty_target_action or "skip", EMPTY_ACTIONS, "empty_target_action")
        self.ties = one_of(ties, ("index", "pessimistic", "optimistic"), "ties")
        self.average = one_of(average, ("query", "label"), "average")
        self.max_memory = as_bytes(max_memory)
        self.progress, self.validate_args = progress, validate_args

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, Judgments.of(value, name) if name in _LISTS else value)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {name: Judgments.of(attributes[name], name) for name in _LISTS})

    def _described_arguments(self) -> dict[str, str]:
        return {name: repr(getattr(self, name)) for name in _LISTS}

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        """The rows are stored as they came, so any of our embedding metrics can go on from any other's."""
        kind, own = self._owner()
        if "min_time_gap" in arguments and type(self).__module__.startswith("exactmetrics."):
            name, arguments = kind, {key: value for key, value in arguments.items() if key in own}
        super()._check_owner(name, {key: value for key, value in arguments.items() if key not in _MAY_CHANGE})

    def _load(self, stored: Any, shared: bool = True) -> State:
        state = super()._load(stored, shared)
        if state.mode not in (None, "indexed") and (self.qrels or self.ignore):
            raise InputError("`qrels` and `ignore` name rows by id, but these embeddings were stored without index=.")
        if state.mode is not None and "kind of labels" not in state.facts and (reason := self._needs_labels()):
            raise InputError(f"{reason} needs `labels`, but these embeddings were stored without them.")
        return state

    def update(
        self,
        embeddings: Any,
        labels: Any = None,
        *,
        is_query: Any = None,
        is_gallery: Any = None,
        positions: Any = None,
        group: Any = None,
        time: Any = None,
        **rows: Unpack[RowKeywords],
    ) -> None:
        """Stores a batch of embeddings, in their own dtype. With `qrels` or `ignore` it needs `index=`.

        Args:
            embeddings: of shape (N, D).
            labels: integers, strings, or any other kind of id that `index` takes.
            is_query: a bool or a mask. By default every row is both query and gallery.
            is_gallery: a bool or a mask. One of the two alone implies that the other is its opposite.
            positions: coordinates of shape (N, P), for `radius`.
            group: integers or strings, for `exclude`: a camera, say.
            time: numbers, for `min_time_gap`.
        """
        embeddings = as_embeddings(embeddings, "embeddings", self.validate_args)
        if not len(embeddings):
            self.accumulate({"embeddings": embeddings}, **rows)
            return
        kept: Chunk = {"embeddings": embeddings}
        facts: dict[str, Any] = {"embedding size": embeddings.shape[1]}
        index = rows.get("index")
        if index is not None and (self.qrels or self.ignore):
            index = as_sample_ids(index, rows.get("owner"), len(embeddings))
        self._check_presence(labels, index, positions, group, time)
        for name, values in (("labels", labels), ("group", group)):
            if values is not None:
                kept[name] = as_labels(values, name, len(embeddings), self.validate_args)
                facts[f"kind of {name}"] = id_kind(kept[name])
        if positions is not None and self.radius is not None:
            kept["positions"] = located = as_coordinates(
                positions, "positions", "radius", self.radius, self.validate_args
            )
            facts["number of coordinates"] = located.shape[1]
        if time is not None and self.min_time_gap is not None:
            times = as_coordinates(time, "time", "min_time_gap", self.min_time_gap, self.validate_args)
            kept["time"] = one_each(times, "time")
        same_rows(**kept)
        kept[ROLE] = as_roles(is_query, is_gallery, len(embeddings))
        self.accumulate(kept, target=_target(kept), facts=facts, **rows)

    def _needs_labels(self) -> str | None:
        if self.average == "label":
            return 'average="label"'
        return 'exclude="same_label_and_group"' if self.exclude == "same_label_and_group" else None

    def _check_presence(self, labels: Any, index: Any, positions: Any, group: Any, time: Any) -> None:
        inputs = [("positions", positions, "radius"), ("group", group, "exclude"), ("time", time, "min_time_gap")]
        for name, value, option in inputs:
            if value is None and getattr(self, option) is not None:
                raise InputError(f"`{option}` needs `{name}=` in every update, and this one has none.")
            if value is not None and getattr(self, option) is None and name not in self._unused:
                self._unused |= {name}
                warn(f"`{name}=` has no effect, since the metric was built without `{option}`.", UserWarning)
        if labels is None and (reason := self._needs_labels()):
            raise InputError(f"{reason} needs `labels` in every update, and this one has none.")
        for option, lists in (("qrels", self.qrels), ("ignore", self.ignore)):
            if lists is not None and index is None:
                raise InputError(f"`{option}` names rows by id, so every update needs an explicit index=.")
            if lists and (kind := id_kind(index)) != (listed := id_kind([next(iter(lists))])):
                raise InputError(
                    f"The ids in `{option}` are {listed} (such as {next(iter(lists))!r}), but index= holds {kind}, "
                    "so none can match. Convert one to the other."
                )
        by_id = labels is None and self.radius is None and self.qrels is None
        if by_id and index is None and self._cursor is None:
            raise InputError(
                "Nothing says which rows are positives. Pass `labels`; or index= with part= or is_query=, so that "
                "rows with one id match; or build the metric with `radius` or `qrels`."
            )

    def update_key(self) -> tuple[Any, ...] | None:
        if self.qrels is not None or self.ignore is not None:
            return None
        options = self.radius, self.exclude, self.min_time_gap, self._needs_labels(), self.validate_args
        return ("embeddings", *options)

    @contextmanager
    def _searching(self, job: Job) -> Iterator[tuple[Relevance, GalleryPlacement]]:
        table = Table(job)
        for side, rows, flag in (
            ("gallery", table.gallery, "is_gallery"),
            ("set of queries", table.queries, "is_query"),
        ):
            if not len(rows):
                raise (NoPositives if job.is_batch else InputError)(
                    f"The {side} is empty: none of the {job.samples} rows came with {flag}=True. Lightning computes "
                    "a logged metric after each loader: with a query and a gallery loader, log in "
                    "on_validation_epoch_end."
                )
        has_labels = "kind of labels" in job.facts
        if not has_labels and table.ids is None and self.radius is None:
            raise NoPositives(
                "These rows have neither labels nor ids, so none has a positive. Pass `labels`, or ids with owner= or "
                "index=."
            )
        rules = Rules(self.radius, self.qrels, self.exclude, self.min_time_gap, self.ignore)
        relevance = Relevance(rules, table, has_labels, complete=not (job.is_batch or job.partial))
        bar = self.progress and not job.is_batch
        with closing(GalleryPlacement(job, table, self.distance, self.backend, self.max_memory, bar)) as placement:
            yield relevance, placement

    def derive(self, job: Job) -> Units:
        """Searches. The units are the queries; there are none if a partial loop or a batch has no positive."""
        try:
            if job.arbitrary_order and self.ties == "index":
                return checked_for_ties(functools.partial(self._search, job))
            return self._search(job, self.ties)
        except NoPositives as fault:
            if job.is_batch or job.partial:
                return Units()
            raise InputError(str(fault)) from None

    def derive_per_unit(self, job: Job) -> Units:
        """Weights, slices and replicates select queries. The gallery stays whole."""
        return self.derive(job)

    def _kept_target(self, chunk: Chunk) -> Tensor | None:
        target = _target(chunk)
        return None if target is None else digest(target)

    def _search(self, job: Job, ties: str) -> Units:
        raise NotImplementedError

    def _queries(self, values: dict[str, np.ndarray], relevance: Relevance, table: Table, **facts: Any) -> Units:
        """The units for these values of each query, which are NaN where a query is skipped."""
        skipped = int(np.isnan(next(iter(values.values()))).sum())
        labels = {} if relevance.labels is None else {LABEL: relevance.labels[0]}
        members = table.query_rows, range(len(table.queries))
        facts[NUMBERED] = table.ids is None
        return Units({**values, **labels}, table.query_ids(), facts, skipped, members)

    def _scored(self, job: Job, values: np.ndarray, empty: np.ndarray, table: Table, worst: Any) -> np.ndarray:
        """Per-query values, with those of queries without a positive filled in."""
        if empty.all():
            if self.radius is not None:
                hint = "Check that `radius` has the unit of `positions`"
            elif self.qrels is not None:
                hint = "Check that `qrels` has grades above 0"
            elif "kind of labels" in job.facts:
                hint = "Check that labels are spelt alike on both sides"
            else:
                hint = "No `labels` came, so rows were matched by id. Pass labels, or check the ids"
            raise NoPositives(
                f"None of the {len(empty)} queries has a positive among the {len(table.gallery)} gallery rows. "
                f"{hint}, and what is left out of the rankings."
            )
        if self.empty_target_action == "error" and empty.any() and not (job.is_batch or job.partial):
            query = table.query_ids()[int(np.argmax(empty))]
            raise no_positive(as_id(query, "index"))
        return fill_empty(values, empty[:, None], self.empty_target_action, worst)

    def _query_values(self, data: Data, name: str) -> UnitValues | None:
        return UnitValues(host(data.ordered(name)[name])) if name in data else None

    def _averaged(self, data: Data, name: str, median: bool = False) -> float:
        """The exact mean, or the median, of a term over the queries that are not skipped."""
        if name not in data:
            return math.nan
        if data.facts.get("ties decide"):
            data.warn(f"{self._known_as()}: {TIES_DECIDE}", InexactWarning)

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


def _target(kept: Chunk) -> Column | None:
    return comparable(kept["labels"]) if "labels" in kept else kept.get("positions")
