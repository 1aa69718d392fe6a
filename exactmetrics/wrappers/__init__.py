"""Exactness for whatever the catalogue lacks: any metric, any function, or the outputs themselves."""

from .._mirror import mirror
from .collect import Collect
from .epoch import EpochMetric
from .exact import Exact

__all__ = ["Collect", "EpochMetric", "Exact"]

mirror(globals())
