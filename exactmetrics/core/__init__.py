"""The one way through for every metric: identify, accumulate, reconcile, reduce, finish."""

from .data import Data
from .identity.reconcile import Coverage
from .metric import ExactMetric
from .terms import Count, Max, Sum

__all__ = ["Count", "Coverage", "Data", "ExactMetric", "Max", "Sum"]
