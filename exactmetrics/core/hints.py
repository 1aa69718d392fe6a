"""Optional hooks that let `analysis` work faster on a built-in metric. The defaults are right for any metric."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from .data import Data
from .identity.hashing import digest
from .state.columns import Chunk
from .terms import Term
from .units import Job

# Why a metric has no interval.
CURVE = "it is a curve. Ask for an area or an operating point, such as AUROC or RecallAtFixedPrecision"
SAMPLEWISE = "it has a value for each sample, not one for the dataset"
EXTREME = "it is a maximum or a minimum, and no resample can exceed the extreme of the samples at hand"

# For a metric that repeated samples shift: whether only its replicates are biased, or also its value on a finite set.
Bias = Literal["replicates", "value"] | None

NUMBERED = "ids are row numbers"  # a fact of units whose rows had no ids to give them
# A fact of units that have very many rows each: the `Ledger` of just enough rows to tell their weights, slices and
# clusters. `Units.members` then refers to these rows, and so does all of `analysis`.
FEW_ROWS = "rows that stand for the units"


class UnitValues(NamedTuple):
    """The value of each unit by itself; NaN where it has none."""

    values: np.ndarray
    positive: np.ndarray | None = None  # for DeLong's method, each unit's class


class AnalysisHints:
    """A base of `ExactMetric`. The first four hints are not used for a subclass that changes the value."""

    ignore_index: int | None

    def _closed_form(self) -> str | None:
        """The method that gives this metric's interval from the values of its units, if any: "wilson" or "delong"."""
        return None

    def _unit_values(self, data: Data) -> UnitValues | None:
        """The value of each unit of `derive_per_unit`, if there is a better way to it than `finish` on each alone."""
        return None

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray | None:
        """As `_unit_values`, for a metric that has only totals, from terms with one element for each sample."""
        return None

    def _finishes_stacks(self) -> bool:
        """Whether `finish` takes many replicates at once: along the totals' last axis, and the value's first."""
        return False

    def _why_no_interval(self) -> str | None:
        return None

    def _comparable(self, values: dict[Any, Any]) -> dict[Any, Any]:
        """For `compare`, the values of all models, without any entries that do not line up between them."""
        return values

    def _bias(self) -> Bias:
        return None

    def _values_within_set(self, job: Job) -> np.ndarray | None:
        """Collective. For `per_sample`, where a sample alone has no value: one for each row, in id order, or an error.

        A sample with several rows gets their mean.
        """
        return None

    def _kept_target(self, chunk: Chunk) -> Tensor | None:
        """For `compare`, a digest of each row's target, if that is among the columns which the metric keeps."""
        return digest(chunk["target"], self.ignore_index) if "target" in chunk else None
