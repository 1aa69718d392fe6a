"""The base metric and the types that a subclass uses. docs/how-it-works.md shows the steps from a row to a value.

| Topic | Files |
|---|---|
| what a metric's author reads | `metric`, `terms`, `units`, `data`, `totals`, `hints` |
| checking arguments | `options`, `memory` for a constructor; `inputs`, `checks`, `masked_arrays` for an update |
| around `update` | `rows`, `ragged`, `reference` |
| around `compute` | `evaluation`, `syncing`, `merged_rows`, `snapshots` |
| weights and subsets | `repetition`, `members`, `subjobs` |
| collections and wrappers | `containers` |
| small helpers | `overrides`, `patching`, `random_state` |
"""

from .data import Data
from .identity.reconcile import Coverage
from .metric import ExactMetric
from .rows import RowKeywords
from .terms import Count, Max, Sum
from .units import Job, Units

__all__ = ["Count", "Coverage", "Data", "ExactMetric", "Job", "Max", "RowKeywords", "Sum", "Units"]
