"""What `ExactMetric.finish` computes a value from."""

import copy
from typing import Any

import numpy as np
import torch

from ..kernels.arrays import host
from .state.columns import Chunk, Column
from .terms import Term
from .totals import Totals
from .units import Job, Units


class Data(Totals):
    """The whole job's totals, and the units that `derive` made. It is the same on every rank.

    Attributes:
        samples: how many rows counted; at least one.
        facts: those that were given to `accumulate`, and those that `derive` found.
        partial: whether the loop was cut short on purpose, as in Lightning's sanity check.
        is_batch: whether these are only the rows of one `forward`.
    """

    def __init__(self, job: Job, units: Units) -> None:
        terms = {name: term for name, term in units.terms.items() if isinstance(term, Term)}
        super().__init__(
            {**job._specs, **{name: term.spec for name, term in terms.items()}},
            {**job._totals, **{name: host(term.total()) for name, term in terms.items()}},
        )
        self._job, self._units = job, units
        self.samples, self.facts = job.samples, {**job.facts, **units.facts}
        self.partial, self.is_batch = job.partial, job.is_batch
        self._warnings: dict[str, type[Warning]] = {}

    def __contains__(self, name: str) -> bool:
        """Whether there is a total or a column of this name."""
        return name in self._specs or name in self._units.terms

    def ordered(self, *names: str) -> Chunk:
        """Copies of the named columns, with a row for each unit. By default those are the kept rows, in id order."""
        # A subclass may read rows that the `derive` of its base class did not pass on. They are fetched now.
        missing = [name for name in names if name not in self._units.terms]
        fetched = self._job.ordered(*missing) if missing else {}
        return {name: fetched[name] if name in fetched else _copied(self._units.terms[name]) for name in names}

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Has `compute` give a warning, once. `forward` gives none."""
        self._warnings[message] = category


def _copied(column: Any) -> Column:
    if isinstance(column, np.ndarray):
        return torch.from_numpy(column.copy())
    return column.clone() if isinstance(column, torch.Tensor) else copy.copy(column)
