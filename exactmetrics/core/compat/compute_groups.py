"""Which metrics TorchMetrics' `MetricCollection` has put in one compute group."""

import weakref
from typing import Any

from torchmetrics.wrappers import ClasswiseWrapper


class ComputeGroup:
    """Metrics that have been given one state, as TorchMetrics does for a compute group. It refers to them weakly."""

    def __init__(self) -> None:
        self._members: dict[int, weakref.ref[Any]] = {}
        self.merged_state: Any = None  # see `merged_rows.holds_merged_rows`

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


def split_changed_groups(collection: Any) -> None:
    """Takes an exact metric out of its group once a setting, such as `threshold`, has it keep other statistics.

    Every member holds the group's state, so it goes on from there. Groups that the user has listed stay as they are.
    """
    if collection._enable_compute_groups is not True:
        return
    members, groups = collection._modules, collection._groups
    for number, names in list(groups.items()):
        handles = {vars(members[name]).get("_handle_name") for name in names}  # None once a setting has changed
        if len(names) == 1 or (len(handles) == 1 and None not in handles):
            continue
        alike: dict[Any, list[str]] = {}
        for name in names:
            alike.setdefault(_statistics(members[name]), []).append(name)
        groups[number], *others = alike.values()
        for part in others:
            groups[max(groups) + 1] = part


def _statistics(member: Any) -> Any:
    """Equal for members that may stay in one group."""
    names = tuple(member._defaults)
    # This wrapper lists the states that its metric had when it was wrapped, and cannot share any others.
    is_stale = ClasswiseWrapper in type(member).__mro__ and _statistics(member.metric) != names
    return id(member) if is_stale else names
