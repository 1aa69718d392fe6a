"""The best and the worst value so far."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, wrappers

from .._mirror import mirror
from ..core.containers import Wrapper, followers_within
from ..errors import InputError

Extremes = tuple[Tensor, Tensor]  # the smallest value and the largest


class _NotScalarError(InputError, RuntimeError):
    """Code written for TorchMetrics catches a RuntimeError here."""


class MinMaxMetric(Wrapper, wrappers.MinMaxMetric):
    """A metric's value as `"raw"`, with the `"min"` and `"max"` of all values that `compute` has returned.

    `reset` forgets the rows and keeps the extremes, so they run over the epochs. Lightning's sanity check does not
    enter them. `forward` accumulates, and returns the batch's value with extremes that include all batches' values.
    Those depend on the split, so they stay out of the extremes of `compute`.

    Args:
        base_metric: a metric whose value is one number.
        **kwargs: those of `torchmetrics.Metric`.

    Examples:
        >>> import exactmetrics as em
        >>> error = MinMaxMetric(em.MeanAbsoluteError())
        >>> for preds in ([3.0], [1.0], [2.0]):
        ...     error.reset()
        ...     error.update(preds, [0.0])
        ...     values = error.compute()
        >>> {name: value.item() for name, value in values.items()}
        {'raw': 2.0, 'max': 3.0, 'min': 1.0}
    """

    def __init__(self, base_metric: Metric, **kwargs: Any) -> None:
        super().__init__(base_metric, **kwargs)
        self._with_batches: Extremes = self.min_val, self.max_val
        self._was_computed = False  # since the last batch

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch to the metric."""
        self._base_metric.update(*args, **kwargs)
        self._was_computed = False

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Accumulates like `update`, and returns the value of this batch."""
        with self._one_batch():
            # TorchMetrics' forward discards all earlier rows, so programs that call it need no reset() after compute().
            # Tracked rows and rows with ids stay: a repeated sample among those gets a warning of its own.
            exact = followers_within(self)
            if self._was_computed and all(each._cursor is None and each._state.mode != "indexed" for each in exact):
                self._base_metric.reset()
            value = self._scalar(self._base_metric(*args, **kwargs))
            self._with_batches, self._was_computed = _including(value, self._with_batches), False
            return self._step_value(_reported(value, self._with_batches))

    def compute(self) -> dict[str, Tensor]:
        """The metric's value, which joins the extremes. Collective."""
        value = self._scalar(self._base_metric.compute())
        extremes, self._was_computed = _including(value, (self.min_val, self.max_val)), True
        last_passes = [origin for metric in followers_within(self) for _, origin in metric._state.passes[-1:]]
        if not any(origin.is_sanity_check for origin in last_passes):  # its few batches depend on the split
            (self.min_val, self.max_val), self._with_batches = extremes, _including(value, self._with_batches)
        return _reported(value, extremes)

    def _scalar(self, value: Any) -> Tensor:
        if not self._is_suitable_val(value):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise _NotScalarError(
                f"Returned value from base metric should be a float or a tensor of one element, got {found}. Choose "
                "an average, or pick one number, as in MinMaxMetric(metric[0])."
            )
        return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)

    def _stored(self) -> dict[str, Tensor]:
        return {"min_val": self.min_val.clone(), "max_val": self.max_val.clone()}

    def _restore(self, stored: dict[str, Tensor]) -> None:
        self.min_val, self.max_val = self._with_batches = stored["min_val"].clone(), stored["max_val"].clone()


def _including(value: Tensor, extremes: Extremes) -> Extremes:
    """NaN changes neither extreme."""
    low, high = (each.to(value.device) for each in extremes)
    value = value.detach().clone()
    return value if value < low else low, value if value > high else high


def _reported(value: Tensor, extremes: Extremes) -> dict[str, Tensor]:
    return {"raw": value, "max": extremes[1].clone(), "min": extremes[0].clone()}


mirror(globals())
