"""TorchMetrics-compatible metrics that give the same bits on any number of ranks."""

import typing as _typing

import torchmetrics as _torchmetrics

from . import _pickles, aggregation, analysis, classification, regression, retrieval, testing, text, wrappers
from .aggregation import *  # noqa: F403
from .analysis import *  # noqa: F403
from .classification import *  # noqa: F403
from .core import Count, Coverage, Data, ExactMetric, Job, RowKeywords, Sum, Units
from .distributed import all_gather
from .errors import CoverageError, ExactMetricsError, InexactWarning, InputError, SyncError
from .loaders import Indexed, track
from .regression import *  # noqa: F403
from .retrieval import *  # noqa: F403
from .text import *  # noqa: F403
from .wrappers import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "Count",
    "Coverage",
    "CoverageError",
    "Data",
    "ExactMetric",
    "ExactMetricsError",
    "Indexed",
    "InexactWarning",
    "InputError",
    "Job",
    "RowKeywords",
    "Sum",
    "SyncError",
    "Units",
    "all_gather",
    "testing",
    "track",
]
__all__ += aggregation.__all__
__all__ += analysis.__all__
__all__ += classification.__all__
__all__ += regression.__all__
__all__ += retrieval.__all__
__all__ += text.__all__
__all__ += wrappers.__all__

_pickles.register_former_modules()

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        fix = ""
        if name in ("MetricCollection", "ClasswiseWrapper", "MetricTracker", "MultitaskWrapper"):
            fix = f". Use torchmetrics.{name}, which holds exact metrics as they are"
        elif name == "Metric":
            fix = ". Subclass ExactMetric, or wrap a torchmetrics.Metric in Exact"
        elif name[:1].isupper() and name in _torchmetrics.__all__:
            fix = f". Wrap TorchMetrics' own: Exact(torchmetrics.{name}(...))"
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{fix}")
