"""TorchMetrics-compatible metrics that give the same bits on any number of ranks.

Each name is loaded when it is first used. `_mirror.py` supplies those of TorchMetrics that have no file here.
"""

import importlib as _importlib
import importlib.util as _importlib_util
import typing as _typing

import torchmetrics as _torchmetrics

from . import _mirror, _pickles
from .errors import CoverageError as CoverageError
from .errors import ExactMetricsError as ExactMetricsError
from .errors import InexactWarning as InexactWarning
from .errors import InputError as InputError
from .errors import SyncError as SyncError

__version__ = "0.2.0"

_mirror.install()
_pickles.register_former_modules()

if _typing.TYPE_CHECKING:
    from . import audio as audio
    from . import classification as classification
    from . import clustering as clustering
    from . import detection as detection
    from . import functional as functional
    from . import image as image
    from . import multimodal as multimodal
    from . import nominal as nominal
    from . import regression as regression
    from . import retrieval as retrieval
    from . import segmentation as segmentation
    from . import shape as shape
    from . import testing as testing
    from . import text as text
    from . import video as video
    from . import wrappers as wrappers
    from .aggregation import *  # noqa: F403
    from .aggregation import BaseAggregator as BaseAggregator
    from .analysis import *  # noqa: F403
    from .audio import *  # noqa: F403
    from .classification import *  # noqa: F403
    from .clustering import *  # noqa: F403
    from .collections import *  # noqa: F403
    from .core import Count as Count
    from .core import Coverage as Coverage
    from .core import Data as Data
    from .core import ExactMetric as ExactMetric
    from .core import Job as Job
    from .core import RowKeywords as RowKeywords
    from .core import Sum as Sum
    from .core import Units as Units
    from .detection import *  # noqa: F403
    from .distributed import all_gather as all_gather
    from .image import *  # noqa: F403
    from .loaders import *  # noqa: F403
    from .metric import Metric as Metric
    from .multimodal import *  # noqa: F403
    from .nominal import *  # noqa: F403
    from .regression import *  # noqa: F403
    from .retrieval import *  # noqa: F403
    from .segmentation import *  # noqa: F403
    from .shape import *  # noqa: F403
    from .text import *  # noqa: F403
    from .video import *  # noqa: F403
    from .wrappers import *  # noqa: F403
else:
    _HOMES = {
        **dict.fromkeys(["Count", "Coverage", "Data", "ExactMetric", "Job", "RowKeywords", "Sum", "Units"], "core"),
        **dict.fromkeys(["Indexed", "track"], "loaders"),
        "all_gather": "distributed",
    }
    _FAMILIES = (
        "wrappers",
        "analysis",
        "retrieval",
        "text",
        "aggregation",
        "classification",
        "regression",
        "nominal",
        "segmentation",
        "detection",
    )

    def _module(name: str) -> _typing.Any:
        return _importlib.import_module(f"{__name__}.{name}")

    def _exported() -> list[str]:
        errors = ["CoverageError", "ExactMetricsError", "InexactWarning", "InputError", "SyncError"]
        families = (name for family in _FAMILIES for name in _module(family).__all__)
        return sorted({*errors, *_HOMES, *families, *_torchmetrics.__all__, "testing"})

    def _look_up(name: str) -> _typing.Any:
        if name == "__all__":
            return _exported()
        if name.isidentifier() and not name.startswith("_") and name != "utilities":
            if name.islower() and _importlib_util.find_spec(f"{__name__}.{name}"):
                return _module(name)
            if home := _HOMES.get(name) or _mirror.domain_with(name):
                return getattr(_module(home), name)
            for family in _FAMILIES:
                if name in _module(family).__all__:
                    return getattr(_module(family), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __getattr__(name: str) -> _typing.Any:
        return globals().setdefault(name, _look_up(name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_exported(), *_mirror.domains()})
