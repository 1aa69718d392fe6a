"""Wrappers that change the inputs before a metric gets them. A transformation must keep the rows and their order."""

from typing import Any

import torch
from torchmetrics import wrappers

from .._mirror import mirror
from ..core.containers import Wrapper


class MetricInputTransformer(Wrapper, wrappers.MetricInputTransformer):
    """TorchMetrics' base class: override `transform_pred` or `transform_target`. Row keywords pass through.

    Lightning can log it on every step, and `persistent` reaches the metric within.
    """

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the value of this batch."""
        return self._step_value(super().forward(*args, **kwargs))


class LambdaInputTransformer(MetricInputTransformer, wrappers.LambdaInputTransformer):
    """Applies the functions `transform_pred` and `transform_target`; see `MetricInputTransformer`."""


class BinaryTargetTransformer(MetricInputTransformer, wrappers.BinaryTargetTransformer):
    """Turns targets above `threshold` into 1, and the others into 0; see `MetricInputTransformer`."""


mirror(globals())
