"""A metric's value at each of several steps, such as epochs."""

import copy
import math
from typing import Any

from torch import Tensor
from torchmetrics import wrappers

from .._mirror import mirror
from ..core.containers import Container


class MetricTracker(Container, wrappers.MetricTracker):
    """TorchMetrics' tracker, whose `best_metric` passes over the steps that have no value."""

    def best_metric(self, return_step: bool = False) -> Any:
        """The best value of all steps, and with `return_step` its step. NaN is the best only if every step has it."""
        values = self.compute_all()
        if isinstance(values, dict):
            maximize = self.maximize if isinstance(self.maximize, list) else [self.maximize] * len(values)
            ranked = zip(values.items(), maximize, strict=False)
            values = values | {name: _nan_as_worst(steps, highest) for (name, steps), highest in ranked}
        elif isinstance(values, Tensor):
            values = _nan_as_worst(values, bool(self.maximize))
        view = copy.copy(self)
        vars(view)["compute_all"] = lambda: values
        return wrappers.MetricTracker.best_metric(view, return_step)


def _nan_as_worst(steps: Tensor, maximize: bool) -> Tensor:
    if not steps.is_floating_point():
        return steps
    missing = steps.isnan()
    return steps.masked_fill(missing & ~missing.all(0), -math.inf if maximize else math.inf)


mirror(globals())
