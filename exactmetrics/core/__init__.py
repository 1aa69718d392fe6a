"""The one way through for every metric: contribute, accumulate, reconcile, derive, finish."""

from .data import Data
from .identity.reconcile import Coverage
from .metric import ExactMetric
from .rows import RowKeywords
from .terms import Count, Max, Sum
from .units import Job, Units

__all__ = ["Count", "Coverage", "Data", "ExactMetric", "Job", "Max", "RowKeywords", "Sum", "Units"]
