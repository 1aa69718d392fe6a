"""What `ExactMetric.finish` computes a value from."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..kernels.arrays import host
from ..kernels.dispatch import has_float64, is_host
from .repetition import check_repeatable, repeats
from .state import columns
from .state.batch import Batch
from .state.columns import WEIGHT, Chunk, Column
from .terms import Term
from .totals import Totals
from .units import Job, Units


class Data(Totals):
    """The whole job's totals, and the units that `derive` made. It is the same on every rank.

    For `by_slice` and `interval`, it is those of one slice or one bootstrap replicate.

    Attributes:
        samples: how many rows counted, or the sum of their weights; above 0.
        facts: those that were given to `accumulate`, and those that `derive` found.
        partial: whether the loop was cut short on purpose, as in Lightning's sanity check.
        is_batch: whether these are only the rows of one `forward`.
        whole_weights: whether all weights, if there are any, are whole numbers. Counts are then integers.
    """

    _strict = False  # whether an undefined value is NaN, whatever the metric's rule
    _has_all_rows = True  # False for a replicate, or a selection of derived units
    _counts: Callable[[], np.ndarray] | None = None  # in a replicate, how often each unit was drawn
    _clusters: np.ndarray | None = None  # in a replicate, each unit's cluster, if `cluster=` was given
    _is_stack = False  # see `AnalysisHints._finishes_stacks`

    def __init__(self, job: Job, units: Units) -> None:
        specs, totals = dict(job._specs), dict(job._totals)
        for name, term in units.terms.items():
            if isinstance(term, Term):
                specs[name], totals[name] = (
                    term.spec,
                    columns.on_host(term.weighted_by(units.terms.get(WEIGHT)).total()),
                )
        super().__init__(specs, totals, job._whole_weights)
        self._job, self._units = job, units
        self.samples, self.facts = job._weight, {**job.facts, **units.facts}
        self.partial, self.is_batch, self.whole_weights = job.partial, job.is_batch, job._whole_weights
        self._warnings: dict[str, type[Warning]] = {}

    def __contains__(self, name: str) -> bool:
        """Whether there is a total or a column of this name."""
        return name in self._specs or name in self._units.terms

    def ordered(self, *names: str) -> Chunk:
        """Copies of the named columns, with a row for each unit. By default those are the kept rows, in id order.

        A unit with a weight comes as often as that says, and real weights are refused. To read them, see `weighted`.
        """
        chunk, weights = self.weighted(*names)
        if weights is None:
            return chunk
        check_repeatable(self._job.metrics[0], self.whole_weights, float(weights.sum()) - len(weights), [chunk])
        return columns.take_all(chunk, repeats(weights.numpy()))

    def weighted(self, *names: str) -> tuple[Chunk, Tensor | None]:
        """As `ordered`, with each unit once, and their float64 weights, or None. Units of weight 0 are left out."""
        terms, weights = self._units.terms, self._units.terms.get(WEIGHT)
        # A subclass may read rows that the `derive` of its base class did not pass on. They are fetched now.
        missing = [name for name in names if name not in terms]
        if missing and (weights is not None or not self._has_all_rows):
            raise InputError(
                f"{type(self._job.metrics[0]).__name__}.finish reads {missing}, which derive() did not pass on, so "
                "they cannot be weighted, sliced or resampled. Override derive(), and return them in its Units."
            )
        if weights is None and self._counts is None:
            fetched = self._job.ordered(*missing) if missing else {}
            return {name: fetched[name] if name in fetched else _copied(terms[name]) for name in names}, None
        counts = 1 if self._counts is None else self._counts()
        rows = repeats(counts if weights is None else counts * (host(weights) > 0))  # type: ignore[arg-type]
        chunk = {name: columns.take(columns.as_column(terms[name]), rows) for name in names}
        return chunk, None if weights is None else weights[rows]

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Has `compute` give a warning, once. `forward` gives none."""
        self._warnings[message] = category

    def undefined(self, value: float) -> float:
        """`value`, for a metric whose rule gives an undefined case a number, such as 0; but NaN in a replicate."""
        return math.nan if self._strict else value

    def _copies_of_groups(self, name: str) -> dict[int, int] | None:
        """In a replicate that draws whole groups, how often each was drawn. The named column has each unit's group.

        A mean of the groups' means needs this: within one group, repeating all units changes nothing.
        """
        if self._counts is None or self._clusters is None:
            return None
        groups, firsts, places = np.unique(self._units.terms[name], return_index=True, return_inverse=True)
        if (self._clusters != self._clusters[firsts][places]).any():
            return None
        return dict(zip(groups.tolist(), self._counts()[firsts].tolist(), strict=True))

    def _strictly(self) -> "Data":
        """A view of the same data, on which an undefined value is NaN and warnings are discarded."""
        data = object.__new__(Data)
        vars(data).update(vars(self), _strict=True, _warnings={})
        return data

    def _replicate(self, totals: Mapping[str, Any], samples: float, counts: Callable[[], np.ndarray] | None) -> "Data":
        """The data of one bootstrap replicate. `counts` gives each unit's draws, or is None if only totals exist."""
        data = self._strictly()
        data._totals, data.samples, data._counts, data._has_all_rows = totals, samples, counts, False
        return data


class DeviceData(Data):
    """The counts of one batch as float64 on its accelerator, so that `forward` finishes without waiting for it."""

    is_batch, partial, whole_weights = True, False, True

    def __init__(self, batch: Batch) -> None:
        self._specs, self._terms, self.samples, self.facts = batch.specs, batch.terms, batch.size, batch.facts
        self._warnings = {}

    @staticmethod
    def serves(batches: list[Batch]) -> bool:
        if len(batches) != 1 or batches[0].columns or WEIGHT in batches[0].annotations:
            return False
        devices = {term.elements.device if term.spec.kind == "count" else None for term in batches[0].terms.values()}
        return all(device and not is_host(device) and has_float64(device) for device in devices)

    def __contains__(self, name: str) -> bool:
        return name in self._specs

    def __getitem__(self, name: str) -> Tensor:
        return self._specs[name].visible(self._terms[name].total()).double()


def _copied(column: Any) -> Column:
    if isinstance(column, np.ndarray):
        return torch.from_numpy(column.copy())
    return column.clone() if isinstance(column, torch.Tensor) else copy.copy(column)
