"""Which metrics TorchMetrics' `MetricCollection` has put in one compute group."""

import weakref
from typing import Any


class ComputeGroup:
    """Metrics that have been given one state, as TorchMetrics does for a compute group. It keeps none alive."""

    def __init__(self) -> None:
        self._members: dict[int, weakref.ref[Any]] = {}

    def add(self, metric: Any) -> None:
        self._members[id(metric)] = weakref.ref(metric)
        metric.__dict__["_compute_group"] = self

    def members(self) -> list[Any]:
        """In the order in which they joined."""
        metrics = (member() for member in list(self._members.values()))
        return [metric for metric in metrics if metric is not None and metric._compute_group is self]


def without_compute_groups(collection: Any) -> None:
    """Has a `MetricCollection` update every member, as if it had been built with `compute_groups=False`."""
    vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})
