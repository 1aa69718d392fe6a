"""The base metric and the types that a subclass uses. docs/how-it-works.md shows the steps from a row to a value."""

from .data import Data
from .identity.reconcile import Coverage
from .metric import ExactMetric
from .rows import RowKeywords
from .terms import Count, Max, Sum
from .units import Job, Units

__all__ = ["Count", "Coverage", "Data", "ExactMetric", "Job", "Max", "RowKeywords", "Sum", "Units"]
