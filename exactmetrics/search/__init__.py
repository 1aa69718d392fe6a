"""Neighbours and ranks of plain tensors. It knows no metric and no rank.

A fast search proposes and float64 decides. The *key* of a pair (see `distances`) is one fixed formula on that
pair alone; a lower key ranks first, and of equal keys the earlier gallery row. Matrix products and libraries are
trusted only outside their proven rounding bounds, so nothing about how a search is run shows in its result.
"""

from .distances import DISTANCES
from .full_sort import rank_marked
from .libraries import BACKENDS, check_backend, choose_backend
from .nearest import nearest
from .pairs import NO_EXCLUSIONS, Exclusions, Pairs
from .rows_ahead import Probes, count_ahead
from .space import Space
from .vectors import Vectors

__all__ = [
    "BACKENDS",
    "DISTANCES",
    "NO_EXCLUSIONS",
    "Exclusions",
    "Pairs",
    "Probes",
    "Space",
    "Vectors",
    "check_backend",
    "choose_backend",
    "count_ahead",
    "nearest",
    "rank_marked",
]
