"""What all metrics of embeddings share: their options, their `update`, and the way to a search."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Literal

from torch import Tensor
from typing_extensions import Unpack

from ..core import ExactMetric, Job, RowKeywords, Units
from ..core.checks import ValidateArgs
from ..core.evaluation import request
from ..core.identity.hashing import digest
from ..core.identity.ids import comparable, id_kind
from ..core.identity.marks import Mark
from ..core.identity.reconcile import reconcile
from ..core.inputs import as_sample_ids, same_rows
from ..core.memory import as_bytes
from ..core.options import one_of, positive_number, whole_number
from ..core.state.columns import ROLE, Chunk, Column
from ..core.state.state import State
from ..errors import ExactMetricsError, InputError, warn
from ..search import BACKENDS, DISTANCES, check_backend
from ._engine import mistakes
from ._engine.inputs import as_coordinates, as_embeddings, as_labels, as_packed_bits, as_roles, one_each
from ._engine.judgments import Judgments
from ._engine.placement import GalleryPlacement
from ._engine.positives import Listed
from ._engine.relevance import NoPositives, Relevance, Rules
from ._engine.table import Table

_LISTS = ("qrels", "ignore")
# The arguments in which a metric may differ from the one whose state it restores.
_MAY_CHANGE = {"name", "k", "temperature", "dims", "ties", "relevance_level", *_LISTS}


class EmbeddingMetric(ExactMetric):
    """The options and the `update` of every metric that searches embeddings.

    A query's positives are the gallery rows with its label; or those within `radius`; or those in `qrels`; or,
    with none of these, the other rows with its id. The query itself is always left out of its ranking.

    Args:
        distance: `"l2"`, `"cosine"`, `"dot"`, or `"hamming"` for packed bits. A zero vector has cosine 0 with all.
        backend: `"auto"`, `"kdtree"`, `"faiss"` or `"torch"`. It proposes shortlists and never changes a result.
        radius: positives are the rows whose `positions` lie within this distance, inclusive.
        qrels: `{query id: {gallery id: grade}}`; a grade above 0 is a positive, in the gallery or not.
        exclude: leave out rows of the query's `group` (`"same_group"`), or only those that also have its label
            (`"same_label_and_group"`).
        min_time_gap: search only rows whose `time` is at least this much earlier than the query's.
        ignore: `{query id: gallery ids}` to leave out.
        relevance_level: the least grade in `qrels` that is a positive. nDCG takes all grades in any case.
        dims: search only this many leading dimensions, as of a Matryoshka embedding.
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
    _took_default_roles = False  # whether an update since the last reset had neither `is_query` nor `is_gallery`
    relevance_level: float | None = None  # pickles of 0.1.0 lack these
    dims: int | None = None

    def __init__(
        self,
        *,
        distance: Literal["l2", "cosine", "dot", "hamming"] = "l2",
        backend: Literal["auto", "kdtree", "faiss", "torch"] = "auto",
        radius: float | None = None,
        qrels: Mapping[Any, Mapping[Any, float]] | None = None,
        exclude: Literal["same_group", "same_label_and_group"] | None = None,
        min_time_gap: float | None = None,
        ignore: Mapping[Any, Iterable[Any]] | None = None,
        relevance_level: float | None = None,
        dims: int | None = None,
        max_memory: int | str | None = None,
        progress: bool = True,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if radius is not None and qrels is not None:
            raise InputError("`radius` and `qrels` are two ways to name the positives: pass one.")
        if relevance_level is not None and qrels is None:
            raise InputError(
                "`relevance_level` is the least grade in `qrels` that is a positive, but there are no qrels."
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
        self.relevance_level = None if relevance_level is None else positive_number(relevance_level, "relevance_level")
        self.dims = None if dims is None else whole_number(dims, "dims")
        if distance == "hamming" and (self.dims or 0) % 8:
            raise InputError(f"Packed bits are cut between bytes, so `dims` must be a multiple of 8, got {dims}.")
        self.max_memory = as_bytes(max_memory)
        self.progress, self.validate_args = progress, validate_args

    @classmethod
    def _for_each(cls: Any, names: list[str], dims: Any, options: dict[str, Any]) -> dict[str, Any]:
        """The members of a collection by their keys: one for each name, and for each of several `dims`."""
        options = options | {name: Judgments.of(options.get(name), name) for name in _LISTS}
        if not isinstance(dims, Iterable):
            return {name: cls(name, dims=dims, **options) for name in names}
        # The widest comes first, since the first member checks each batch.
        if not (cuts := sorted((whole_number(each, "dims") for each in dims), reverse=True)):
            raise InputError("`dims` is empty. Pass the numbers of dimensions to search, such as [64, 256].")
        return {f"{name}/dim{cut}": cls(name, dims=cut, **options) for cut in cuts for name in names}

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
        facts: dict[str, Any] = {}
        if self.distance == "hamming":
            embeddings, facts["dtype of the bits"] = as_packed_bits(embeddings, "embeddings")
        embeddings = as_embeddings(embeddings, "embeddings", self.validate_args)
        if not len(embeddings):
            self.accumulate({"embeddings": embeddings}, **rows)
            return
        kept: Chunk = {"embeddings": embeddings}
        facts["embedding size"] = embeddings.shape[1]
        self._width(embeddings.shape[1])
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
        if is_query is None and is_gallery is None:
            self._set(_took_default_roles=True)

    def _needs_labels(self) -> str | None:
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
        return ("embeddings", self.distance == "hamming", *options)

    def derive(self, job: Job) -> Units:
        """Searches. There are no units if a partial loop or a batch has no positive."""
        complete = not (job.is_batch or job.partial)
        try:
            with self._searching(job) as (relevance, placement):
                if relevance.is_by_id and placement.table.ids is None:
                    raise NoPositives(
                        "These rows have neither labels nor ids, so none has a positive. Pass `labels`, or ids with "
                        "owner= or index=."
                    )
                doubts = [*self._mistakes(job, relevance, placement)] if complete else []
                units = self._search(job, relevance, placement)
        except NoPositives as fault:
            if complete:
                raise InputError(str(fault)) from None
            return Units()
        for doubt in doubts:
            warn(f"{self._known_as()}: {doubt}", UserWarning)
        return units

    def _search(self, job: Job, relevance: Relevance, placement: GalleryPlacement) -> Units:
        """Collective. What a metric supplies. It may raise `NoPositives`."""
        raise NotImplementedError

    def _table(self, job: Job) -> Table:
        return Table(job)

    def _least_grade(self, job: Job) -> float | None:
        """The rows in `qrels` that the search must find: those of at least this grade, or with None those above 0."""
        return self.relevance_level

    @contextmanager
    def _searching(self, job: Job) -> Iterator[tuple[Relevance, GalleryPlacement]]:
        table = self._table(job)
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
        width = self._width(job.facts["embedding size"])
        lists = self.qrels, self.ignore, self.relevance_level, self._least_grade(job)
        rules = Rules(self.radius, self.exclude, self.min_time_gap, *lists)
        relevance = Relevance(rules, table, "kind of labels" in job.facts, complete=not (job.is_batch or job.partial))
        options = self.distance, self.backend, self.max_memory, self.progress and not job.is_batch
        with closing(GalleryPlacement(job, table, width, *options)) as placement:
            yield relevance, placement

    @contextmanager
    def _stored(self, caller: str, arguments: str) -> Iterator[tuple[Job, Relevance, GalleryPlacement]]:
        """Collective. Prepares a search of the stored rows outside `compute`."""
        with self._peers(caller, arguments) as peers:
            outcome = reconcile(self._state, peers, request(self, peers))
            if not outcome.ledger.rows:
                raise ExactMetricsError(
                    f"{caller}() searches the stored embeddings, but there are none. Call it before reset(); in "
                    "Lightning, in on_validation_epoch_end or on_test_epoch_end."
                )
            if Mark.UNGUARDED in outcome.marks:
                raise InputError(
                    f"{caller}() names rows by id, but these came on several ranks without ids. Loop over "
                    "em.track(loader, metric), or pass index= to update."
                )
            job = Job(outcome.ledger, peers, [self], partial=Mark.PARTIAL in outcome.marks).with_weights()
            with self._searching(job) as (relevance, placement):
                yield job, relevance, placement
        self._warn(outcome.warnings)

    def _mistakes(self, job: Job, relevance: Relevance, placement: GalleryPlacement) -> Iterator[str]:
        """Collective."""
        table = placement.table
        if table.selves is not None and not table.one_set:
            fed = self._compute_group.members()  # of which a collection updates only one
            if any(job.gather(any(getattr(each, "_took_default_roles", False) for each in fed))):
                yield (
                    "some updates had is_query= or is_gallery= and others neither, which makes their rows both queries "
                    "and gallery. Give every update its role; if those rows are both, pass is_query=True and "
                    "is_gallery=True."
                )
        for name, listed in zip(_LISTS, (relevance.positives, relevance.ignored), strict=True):
            if isinstance(listed, Listed):
                yield from mistakes.unmatched_ids(listed, getattr(self, name), name, table)
        yield from mistakes.queries_in_gallery(relevance, placement)
        if self.distance == "hamming":
            yield from mistakes.unpacked_bits(job, self.dims)

    def _forget(self) -> None:
        super()._forget()
        self._set(_took_default_roles=False)

    def _width(self, stored: int) -> int:
        """How many of the stored columns are searched."""
        per_column = 8 if self.distance == "hamming" else 1
        if self.dims is not None and self.dims > stored * per_column:
            raise InputError(f"`dims` is {self.dims}, but the embeddings have only {stored * per_column} dimensions.")
        return stored if self.dims is None else self.dims // per_column

    def _kept_target(self, chunk: Chunk) -> Tensor | None:
        target = _target(chunk)
        return None if target is None else digest(target)


def _target(kept: Chunk) -> Column | None:
    return comparable(kept["labels"]) if "labels" in kept else kept.get("positions")
