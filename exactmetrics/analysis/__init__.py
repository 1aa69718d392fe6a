"""Slices, intervals, comparisons and per-sample values, for every exact metric. docs/statistics.md is the manual.

| File | Job |
|---|---|
| `intervals`, `comparison`, `slices`, `samples` | the four public functions |
| `statistic` | one of their numbers as a metric, for Lightning to log |
| `results`, `tables`, `forest` | what they return, and how that prints and plots |
| `subjects`, `values` | the metrics within a collection, and the numbers within a metric's value |
| `population`, `labels` | the units of an evaluation and their subsets; their ids, clusters and slices |
| `run`, `spread`, `pairing` | a call's options; from replicates to an interval; whether models pair |
| `bootstrap`, `draws`, `matrix` | a metric's value on each replicate, the random counts, and their totals |
| `replicates` | the same replicates, as `BootStrapper` reports them |
| `closed_forms`, `unit_values` | Wilson's and DeLong's methods, and the value of each unit that they need |
"""

from .comparison import compare
from .intervals import interval
from .results import Comparison, Comparisons, Estimate, SliceComparisons, Slices
from .samples import per_sample
from .slices import by_slice
from .statistic import Statistic

__all__ = [
    "Comparison",
    "Comparisons",
    "Estimate",
    "SliceComparisons",
    "Slices",
    "Statistic",
    "by_slice",
    "compare",
    "interval",
    "per_sample",
]
