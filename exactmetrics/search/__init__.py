"""Exact nearest-neighbour search on tensors, in one process.

Matrix products or a library propose candidates, and a float64 formula decides between them. Estimates are trusted only
beyond their proven error bounds, so block sizes, threads and backends never change a result.

| Word | Meaning |
|---|---|
| key | the number that orders a query's gallery rows, lowest first (`distances.py`); ties go to the earlier row |
| position | a row's place in a query's ranking, counted from 1 |
| exclusions | pairs that are left out of the rankings, such as a query with itself |
| tile | estimated keys of a block of queries with a block of gallery rows |
| slack | the most by which an estimate can lie below the true key |
| screen | a first pass in int8, which leaves each query a few candidates |
| part | the share of a search that one caller does, where several callers split it |

There are three searches: `nearest`, `count_ahead` and `positions_by_sorting`. For a sharded gallery, the last is
`positions_across_shards`.
"""

from .distances import DISTANCES
from .full_sort import positions_across_shards, positions_by_sorting, suits_sorting
from .libraries import BACKENDS, check_backend, choose_backend
from .nearest import nearest
from .pairs import NO_EXCLUSIONS, Exclusions, Pairs
from .rows_ahead import Probes, count_ahead
from .space import Space
from .vectors import PackedBits, Vectors

__all__ = [
    "BACKENDS",
    "DISTANCES",
    "NO_EXCLUSIONS",
    "Exclusions",
    "PackedBits",
    "Pairs",
    "Probes",
    "Space",
    "Vectors",
    "check_backend",
    "choose_backend",
    "count_ahead",
    "nearest",
    "positions_across_shards",
    "positions_by_sorting",
    "suits_sorting",
]
