"""`Exact`, `EpochMetric` and `Collect`, and versions of TorchMetrics' wrappers that can hold exact metrics."""

from .._mirror import mirror
from .bootstrapping import BootStrapper
from .classwise import ClasswiseWrapper
from .collect import Collect
from .epoch import EpochMetric
from .exact import Exact
from .feature_share import FeatureShare
from .minmax import MinMaxMetric
from .multioutput import MultioutputWrapper
from .multitask import MultitaskWrapper
from .running import Running
from .tracker import MetricTracker
from .transformations import BinaryTargetTransformer, LambdaInputTransformer, MetricInputTransformer

__all__ = [
    "BinaryTargetTransformer",
    "BootStrapper",
    "ClasswiseWrapper",
    "Collect",
    "EpochMetric",
    "Exact",
    "FeatureShare",
    "LambdaInputTransformer",
    "MetricInputTransformer",
    "MetricTracker",
    "MinMaxMetric",
    "MultioutputWrapper",
    "MultitaskWrapper",
    "Running",
]

mirror(globals())
