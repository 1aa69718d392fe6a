"""The units of an evaluation, which slices select from and the bootstrap draws from.

They are either the samples, which stay on the ranks that own them, or units that `derive` made, such as queries, which
every rank knows. Units of weight 0 are gone.
"""

import copy
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from ..core import Data, ExactMetric, Job, Units
from ..core.evaluation import NO_SAMPLE_IDS, Evaluation, derived_units, reusable_units
from ..core.hints import FEW_ROWS, NUMBERED
from ..core.identity.marks import Mark
from ..core.members import of_units, unit_count
from ..core.overrides import overrides_unknown_to
from ..core.state import columns
from ..core.state.columns import WEIGHT, Column
from ..core.state.streams import StreamState
from ..core.state.totalling import Term, has_term
from ..core.subjobs import in_id_order, job_of, selected, with_ledger
from ..distributed import ALONE, Peers
from ..errors import InexactWarning, InputError
from ..kernels.arrays import host
from . import labels
from .run import Run

T = TypeVar("T")


class _once(Generic[T]):
    """As `functools.cached_property`, whose lock before Python 3.12 would deadlock simulated ranks in a collective."""

    def __init__(self, method: Callable[[Any], T]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, holder: Any, cls: type) -> T:
        if holder is None:
            return self  # type: ignore[return-value]
        value = vars(holder)[self._method.__name__] = self._method(holder)
        return value


class Rows(NamedTuple):
    """The rows of a population: this rank's rows of the job, or one for each derived unit."""

    keys: np.ndarray  # of their ids
    first: np.ndarray  # whether a row is the first of its sample
    origins: np.ndarray  # their numbers before any was left out

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(*(column[rows] for column in self))


class Population:
    """The base of `Samples` and `DerivedUnits`. All methods and properties but `rows` are collective.

    Attributes:
        job: the rows, each once.
        peers: the ranks that hold the other `rows`.
        is_numbered: whether the ids are only the numbers of the samples as they arrived.
    """

    job: Job
    rows: Rows
    peers: Peers
    _whole_size: int  # that of the population which this is a subset of

    def __init__(self, metric: ExactMetric, evaluation: Evaluation) -> None:
        assert evaluation.data is not None
        self.metric, self._evaluation, self._whole = metric, evaluation, evaluation.data._job.with_weights()
        self.is_numbered = not self._whole.has_ids
        self._shared: dict[str, Any] = {}  # with the subsets

    @_once
    def data(self) -> Data:
        """What `finish` computes this population's value from."""
        raise NotImplementedError

    @_once
    def units(self) -> Units | None:
        """Units that replicates can reuse; None if each replicate must be derived anew."""
        raise NotImplementedError

    def subset(self, rows: np.ndarray) -> "Population":
        """The population of the `rows` with these ascending numbers."""
        raise NotImplementedError

    def per_row(self, values: np.ndarray, keyword: str) -> np.ndarray:
        """A value for each of `rows`, from one for each row that this rank owns of the whole job."""
        raise NotImplementedError

    def per_unit(self, values: np.ndarray) -> np.ndarray:
        """A value for each of `units`, on every rank, from one for each of `rows`."""
        raise NotImplementedError

    def ids(self) -> Column:
        """Those of `rows`."""
        raise NotImplementedError

    def weights(self) -> np.ndarray:
        """Those of `rows`."""
        raise NotImplementedError

    def unweighted(self) -> "Population":
        raise NotImplementedError

    def coded(self, column: str, keyword: str) -> tuple[list[Any], np.ndarray]:
        """The distinct values of a column of `slices=` or `cluster=`, and where that of each of `rows` lies."""
        values, codes = labels.coded(self._whole, column, keyword)
        return values, self.per_row(codes, keyword)

    def slice_names(self) -> list[str]:
        return labels.slice_names(self._whole)

    @_once
    def clusters(self) -> np.ndarray | None:
        """The key of each row's cluster; None without `cluster=`."""
        if "clusters" not in self._shared:
            self._shared["clusters"] = self._cluster_keys()
        return None if self._shared["clusters"] is None else self._shared["clusters"][self.rows.origins]

    def _cluster_keys(self) -> np.ndarray | None:
        if (found := labels.cluster_keys(self._whole)) is None:
            return None
        keys, present = (self.per_row(column, "cluster") for column in found)
        self.require_all(present, "cluster=", "A sample that is a cluster by itself needs a key of its own.")
        by_origin = np.zeros(self.rows.origins.max(initial=-1) + 1, np.int64)
        by_origin[self.rows.origins] = keys
        return by_origin

    def require_all(self, present: np.ndarray, keyword: str, advice: str) -> None:
        if lacking := labels.total(np.count_nonzero(~present & self.rows.first), self.peers):
            raise InputError(
                f"{lacking:,} of the {self.size:,} samples of {self.metric._known_as()} came without {keyword}. "
                f"Pass it in every update. {advice}"
            )

    @property
    def lacks_ids(self) -> bool:
        """Whether rows without ids lie on several ranks, so that their numbers depend on the split."""
        return self.is_numbered and self._evaluation.arbitrary_order

    @property
    def lost_ids(self) -> bool:
        """Whether the rows were tracked, but could not be matched with the samples of their batches."""
        return self.is_numbered and self._whole._ledger.mode == "tracked"

    def check_independent(self, run: Run) -> None:
        """Warns of rows that are known to be parts of samples, such as flattened pixels, but not of which."""
        rows, samples = self._whole_size, self._evaluation.tracked_samples
        if self.lost_ids and rows > samples and self.clusters is None:
            run.warn(
                f"the tracked batches held {samples:,} samples, but {rows:,} rows came, and each counts as "
                "independent. That makes intervals too narrow. Pass owner=, or cluster= with each row's sample."
            )

    def require_ids(self, run: Run, or_else: str = "") -> None:
        """Refuses rows whose numbers would depend on the split."""
        if self.lacks_ids:
            raise InputError(f"{run.caller}() takes the samples in id order. {NO_SAMPLE_IDS} {or_else}".strip())
        if Mark.SHUFFLED_SAMPLES in self._evaluation.marks:
            run.warn(
                f"the rows of an update were not in the order of their batch, so {run.caller}() takes them for other "
                "samples. Pass owner=, the position in the batch of each row's sample: after x[order], that is order.",
                InexactWarning,
            )

    def draw_keys(self, run: Run) -> np.ndarray:
        """For each of `rows`, the key by which the bootstrap draws it."""
        if self.clusters is not None:
            return self.clusters
        self.require_ids(run, "Or pass cluster=: the bootstrap then draws whole clusters, and needs no sample ids.")
        return self.rows.keys

    @_once
    def size(self) -> int:
        """The number of samples or units."""
        return labels.total(np.count_nonzero(self.rows.first), self.peers)

    @_once
    def cluster_count(self) -> int | None:
        return None if self.clusters is None else labels.count_distinct(self.clusters, self.peers)

    def _with_rows(self, rows: np.ndarray) -> Any:
        """A copy with only these rows, and without the cached properties."""
        part = copy.copy(self)
        for name in ("clusters", "size", "cluster_count", "data", "units"):
            vars(part).pop(name, None)
        part.rows = self.rows.take(rows)
        return part


def population_of(metric: ExactMetric, evaluation: Evaluation, caller: str) -> Population:
    """Collective."""
    assert evaluation.data is not None
    job, units = evaluation.data._job, evaluation.data._units
    if units.ids is None and units.members is None:
        return Samples(metric, evaluation, caller)
    if FEW_ROWS in units.facts:
        job = with_ledger(job, units.facts[FEW_ROWS], job.peers, metric)
        evaluation = evaluation._replace(data=Data(job, units))
    if job._specs:
        raise InputError(
            f"{caller}() selects among the units that {type(metric).__name__}.derive makes, and the totals "
            f"{list(job._specs)} from contribute() cannot follow them. Return those terms from derive(), for each unit."
        )
    if job.weighted and WEIGHT not in units.terms:  # it was derived from repeated rows
        units = units._replace(members=None)
    elif units.members is None:
        units = reusable_units(metric, job) or units
    return DerivedUnits(metric, evaluation, units)


class Samples(Population):
    """The samples of a job. A subset is a job of its own, and is derived like one."""

    def __init__(self, metric: ExactMetric, evaluation: Evaluation, caller: str) -> None:
        super().__init__(metric, evaluation)
        job, data = self._whole, evaluation.data
        assert data is not None
        if not all(job.gather(all(_is_kept(stream, job) for stream in job._ledger.owned))):
            raise InputError(
                f"{caller}() needs what each sample added to {metric._known_as()}, but only the totals were kept. "
                "Build the metric with keep_samples=True, or pass index=, slices= or cluster= in every update."
            )
        # A metric with `derive_per_unit` promises facts that hold for any subset, such as that the scores are logits.
        decided = type(metric).derive_per_unit is not ExactMetric.derive_per_unit
        streams = [stream.holding(list(columns.pack(stream.chunks))) for stream in job._ledger.owned]
        ledger = job._ledger._replace(owned=streams, facts=data.facts if decided else job.facts)
        self.job = self._whole = with_ledger(job, ledger, job.peers, metric).with_weights()
        self.peers, self._ids = job.peers, labels.ids(self.job)
        keys = labels.keys(self._ids)
        self.rows = Rows(keys, labels.subrows(self.job) == 0, np.arange(len(keys)))
        if job.weighted:
            vars(self).update(vars(self.subset(np.flatnonzero(self.weights()))))
        vars(self)["data"], self._whole_size = data, self.size

    @_once
    def data(self) -> Data:
        job = with_ledger(self.job, self.job._ledger, self.job.peers, self.metric)
        return Data(job, derived_units(self.metric, job))

    @_once
    def units(self) -> Units | None:
        return reusable_units(self.metric, self.job)

    def subset(self, rows: np.ndarray) -> "Samples":
        part = self._with_rows(rows)
        part.job = job_of(self.job, selected(self.job._ledger.owned, rows), self.job.peers).with_weights()
        return part

    def weights(self) -> np.ndarray:
        return labels.per_row(self.job, columns.weights, float)

    def unweighted(self) -> "Samples":
        if not self.job.weighted:
            return self
        part = self._with_rows(np.arange(len(self.rows.keys)))
        streams = [each.holding([*map(columns.without_weights, each.chunks)]) for each in self.job._ledger.owned]
        part.job = job_of(self.job, streams, self.job.peers, weighted=False)
        return part

    def per_row(self, values: np.ndarray, keyword: str) -> np.ndarray:
        return values[self.rows.origins]

    def per_unit(self, values: np.ndarray) -> np.ndarray:
        return in_id_order(self.job, values)

    def ids(self) -> Column:
        whole = columns.join([columns.moved(each, "cpu") for each in self._ids] or [torch.zeros(0, dtype=torch.int64)])
        return columns.take(whole, self.rows.origins)


class DerivedUnits(Population):
    """The units that `derive` made. A subset selects among them, so a retrieval slice keeps the whole gallery."""

    def __init__(self, metric: ExactMetric, evaluation: Evaluation, units: Units) -> None:
        super().__init__(metric, evaluation)
        self.job, self.peers, self._all_units = self._whole, Peers(ALONE), units
        count = unit_count(units)
        self._ids = torch.arange(count, device="cpu") if units.ids is None else columns.as_column(units.ids)
        self.rows = Rows(labels.hashed(self._ids), np.ones(count, bool), np.arange(count))
        if WEIGHT in units.terms:
            self.rows = self.rows.take(np.flatnonzero(host(units.terms[WEIGHT])))
        vars(self)["data"], self._whole_size = evaluation.data, self.size
        self.is_numbered = units.facts.get(NUMBERED, units.ids is None and self.is_numbered)

    @_once
    def units(self) -> Units:
        rows, terms = self.rows.origins, self._all_units.terms
        taken = {
            name: item.take(rows) if isinstance(item, Term) else columns.take(columns.as_column(item), rows)
            for name, item in terms.items()
        }
        return Units(taken, self.ids(), self._all_units.facts)

    @_once
    def data(self) -> Data:
        data = Data(self.job, self.units)
        data.samples, data._has_all_rows = self.weight_of(np.ones(len(self.rows.keys), np.int64)), False
        return data

    def weight_of(self, counts: np.ndarray) -> Any:
        """`Data.samples` if each unit is taken so often: the number or weight of their rows."""
        if "sizes" not in self._shared:
            members, count = self._all_units.members, len(self._ids)
            pairs = (
                np.arange(count)
                if members is None
                else np.unique(np.asarray(members[0], np.int64) * count + np.asarray(members[1]))
            )
            self._shared["sizes"] = np.bincount(pairs % max(count, 1), minlength=count)
        weights = host(self.units.terms[WEIGHT]) if WEIGHT in self.units.terms else 1
        return (self._shared["sizes"][self.rows.origins] * counts * weights).sum().item()

    def subset(self, rows: np.ndarray) -> "DerivedUnits":
        return self._with_rows(rows)

    def weights(self) -> np.ndarray:
        return host(self.units.terms[WEIGHT]) if WEIGHT in self.units.terms else np.ones(len(self.rows.keys))

    def unweighted(self) -> "DerivedUnits":
        part = self._with_rows(np.arange(len(self.rows.keys)))
        part._all_units = self._all_units._replace(terms=columns.without_weights(dict(self._all_units.terms)))
        return part

    def row_keys(self, own_keys: np.ndarray) -> np.ndarray:
        """For all rows of the job, in id order, the key of their unit; or else their own, from this rank's."""
        keys = in_id_order(self._whole, own_keys)
        if self._all_units.members is not None:
            rows, units = map(np.asarray, self._all_units.members)
            keys[rows] = labels.hashed(self._ids)[units]
        return keys

    def per_row(self, values: np.ndarray, keyword: str) -> np.ndarray:
        return of_units(in_id_order(self._whole, values), self._all_units, self._whole, keyword)[self.rows.origins]

    def per_unit(self, values: np.ndarray) -> np.ndarray:
        return values

    def ids(self) -> Column:
        return columns.take(self._ids, self.rows.origins)


def trusts(metric: ExactMetric, hook: str) -> bool:
    """False if a user's subclass has changed the value that a built-in `hook` describes."""
    return not overrides_unknown_to(type(metric), hook, ("contribute", "derive", "finish", "compute"))


def _is_kept(stream: StreamState, job: Job) -> bool:
    chunks = [chunk for chunk in stream.chunks if all(has_term(name, chunk) for name in job._specs)]
    return sum(map(columns.length, chunks)) == stream.rows
