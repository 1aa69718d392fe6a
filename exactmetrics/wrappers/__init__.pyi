# Written by `python -m tests.stubs.make`.
from exactmetrics.wrappers.bootstrapping import BootStrapper as BootStrapper
from exactmetrics.wrappers.classwise import ClasswiseWrapper as ClasswiseWrapper
from exactmetrics.wrappers.collect import Collect as Collect
from exactmetrics.wrappers.epoch import EpochMetric as EpochMetric
from exactmetrics.wrappers.exact import Exact as Exact
from exactmetrics.wrappers.feature_share import FeatureShare as FeatureShare
from exactmetrics.wrappers.minmax import MinMaxMetric as MinMaxMetric
from exactmetrics.wrappers.multioutput import MultioutputWrapper as MultioutputWrapper
from exactmetrics.wrappers.multitask import MultitaskWrapper as MultitaskWrapper
from exactmetrics.wrappers.running import Running as Running
from exactmetrics.wrappers.tracker import MetricTracker as MetricTracker
from exactmetrics.wrappers.transformations import BinaryTargetTransformer as BinaryTargetTransformer, LambdaInputTransformer as LambdaInputTransformer, MetricInputTransformer as MetricInputTransformer
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...
