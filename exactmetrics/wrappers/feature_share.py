"""A collection whose members share one network."""

from torchmetrics import wrappers

from .._mirror import mirror
from ..collections import MetricCollection


class FeatureShare(MetricCollection, wrappers.FeatureShare):
    """TorchMetrics' collection of metrics that share a feature network, with the checks of our `MetricCollection`."""


mirror(globals())
