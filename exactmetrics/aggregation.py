"""Sums, means and extremes of any values, such as a loss."""

import math
import numbers
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from torch import Tensor
from typing_extensions import Unpack

from .core import Data, ExactMetric, Max, RowKeywords
from .core.identity.cursor import Cursor
from .core.inputs import as_ids, as_tensor, one_of
from .core.state.batch import Given
from .core.terms import Term, weighted
from .errors import InputError, warn
from .kernels.arrays import host
from .kernels.floats import rounded

__all__ = ["MaxMetric", "MeanMetric", "MinMetric", "SumMetric"]

NanStrategy = Literal["error", "warn", "ignore", "disable"] | float


class _NanError(InputError, RuntimeError):
    """Code written for TorchMetrics catches a RuntimeError here."""


class _Aggregator(ExactMetric):
    """Takes values of any shape, a row per sample, and deals with NaN and with one value for a whole batch."""

    _neutral = 0.0  # a value that changes no result; it stands in for one that is left out

    def __init__(self, nan_strategy: NanStrategy = "warn", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(nan_strategy, numbers.Real) and not isinstance(nan_strategy, bool):
            self.nan_strategy: NanStrategy = float(nan_strategy)
        else:
            self.nan_strategy = one_of(nan_strategy, ("error", "warn", "ignore", "disable"), "nan_strategy")

    def _term(self, value: Tensor, weight: Tensor | None) -> Term:
        return weighted(value, weight)

    def update_key(self) -> tuple[Any, ...]:
        return type(self)._term.__qualname__, self.nan_strategy

    def update(self, value: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a number, or values of shape (samples, ...)."""
        self._add(as_tensor(value, "value"), None, rows)

    def _add(self, value: Tensor, weight: Tensor | None, rows: RowKeywords) -> None:
        index = rows.get("index")
        given: Given = "tensor" if value.ndim else "number"
        if not value.ndim:
            if index is not None and rows.get("owner") is None and (ids := len(as_ids(index, 1))) != 1:
                raise InputError(
                    f"{type(self).__name__} got one value for the {ids} ids in `index`. Pass a value per sample, "
                    'such as a loss with reduction="none".'
                )
            value, weight = value[None], None if weight is None else weight[None]
        if self.nan_strategy != "disable":
            value, weight = self._without_nan(value, weight)
        self._append({"value": self._term(value, weight)}, None, None, None, rows, given)

    def _without_nan(self, value: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if _surely_no_nan(value) and (weight is None or _surely_no_nan(weight)):
            return value, weight
        missing = value.isnan() if weight is None else value.isnan() | weight.isnan()
        if isinstance(self.nan_strategy, float):
            value = _widest(value).masked_fill(missing, self.nan_strategy)
            return value, None if weight is None else weight.masked_fill(missing, 1)
        if self.nan_strategy != "ignore":
            if not missing.any():
                return value, weight
            found = "Encountered `nan` values in tensor"  # in TorchMetrics' words, which warning filters match
            if self.nan_strategy == "error":
                raise _NanError(
                    f"{found}: the first is in row {int(missing.nonzero()[0, 0])} of this batch. Look for a "
                    'diverged model or a 0/0 upstream, or leave them out with nan_strategy="ignore".'
                )
            warn(f'{found}. They are left out; nan_strategy="ignore" does so silently.', UserWarning)
        return self._leave_out(value, weight, missing)

    def _leave_out(self, value: Tensor, weight: Tensor | None, mask: Tensor) -> tuple[Tensor, Tensor]:
        if self._neutral and not value.is_floating_point():
            value = _widest(value)
        return value.masked_fill(mask, self._neutral), ~mask if weight is None else weight.masked_fill(mask, 0)


def _surely_no_nan(values: Tensor) -> bool:
    """False also where looking would mean waiting for a device."""
    if not values.is_floating_point() or not values.numel():
        return True
    if not values.is_cpu:
        return False
    array = host(values)
    return not math.isnan(array.item(array.argmax()))  # NaN wins


def _widest(values: Tensor) -> Tensor:
    return values.float() if values.is_mps else values.double()


class SumMetric(_Aggregator):
    """The sum of all values, rounded once: `math.fsum`, in any order, from a state of constant size.

    Args:
        nan_strategy: what becomes of NaN. `"warn"` and `"ignore"` leave it out, with and without a warning;
            `"error"` refuses the batch; `"disable"` lets it through; a float takes its place. Only `"warn"`
            and `"error"` wait for the device.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SumMetric()(torch.tensor([1e8, 1.0, -1e8]))
        tensor(1., dtype=torch.float64)
    """

    def _term(self, value: Tensor, weight: Tensor | None) -> Term:
        return weighted(value, None)  # unlike a Sum, it takes integers in one update and floats in the next

    def finish(self, data: Data) -> float:
        return rounded(data.exact("value")[0])


class MeanMetric(_Aggregator):
    """The sum of value times weight over the sum of the weights, from exact products, rounded once.

    Given a loss per sample, it is the exact form of `self.log(loss, sync_dist=True)`. Under tracking, one value
    for a whole batch counts once, with its weight, and `compute` gives an `InexactWarning`.
    With no weight at all it is NaN.

    Args:
        nan_strategy: as for `SumMetric`, for NaN in a value or its weight. A replacement has the weight 1.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanMetric()([1.0, 4.0], weight=[2, 1])
        tensor(2., dtype=torch.float64)
    """

    def update(self, value: Any, weight: Any = None, **rows: Unpack[RowKeywords]) -> None:
        """Adds a number, or values of shape (samples, ...), with weights that broadcast to that shape."""
        value = as_tensor(value, "value")
        self._add(value, None if weight is None else _weights_for(value, as_tensor(weight, "weight")), rows)

    def finish(self, data: Data) -> float:
        total, weight = data.exact("value")
        if isinstance(total, Fraction) and isinstance(weight, Fraction) and weight:
            return rounded(total / weight)
        with np.errstate(all="ignore"):
            return float(np.float64(rounded(total)) / rounded(weight))


def _weights_for(value: Tensor, weight: Tensor) -> Tensor:
    if weight.device != value.device:
        weight = (weight.float() if value.is_mps else weight).to(value.device, non_blocking=weight.is_cpu)
    if weight.shape == value.shape:
        return weight
    if weight.numel() == value.numel() and weight.squeeze().shape == value.squeeze().shape:
        return weight.reshape(value.shape)
    try:
        return weight.expand(value.shape)
    except RuntimeError:
        raise InputError(
            f"`weight` has shape {tuple(weight.shape)}, which does not broadcast to the shape "
            f"{tuple(value.shape)} of `value`. Pass one weight, one per element, or one per row as (N, 1)."
        ) from None


class _Extreme(_Aggregator):
    def _add(self, value: Tensor, weight: Tensor | None, rows: RowKeywords) -> None:
        index = rows.get("index")
        if value.ndim or index is not None or self._cursor is not None:
            return super()._add(value, weight, rows)
        # A lone number, such as each epoch's score, is no row of a dataset, and copies of it change no extreme.
        self._follow(Cursor())
        try:
            super()._add(value, weight, rows)
        finally:
            self._follow(None)


class MaxMetric(_Extreme):
    """The largest of all values; minus infinity if every one was left out.

    Fed lone numbers, as for the best score so far, it needs neither tracking nor `index=` on several ranks.

    Args:
        nan_strategy: as for `SumMetric`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MaxMetric(nan_strategy="ignore")([1.0, float("nan"), 3.0])
        tensor(3., dtype=torch.float64)
    """

    _neutral = -math.inf

    def _term(self, value: Tensor, weight: Tensor | None) -> Term:
        return Max(value)

    def finish(self, data: Data) -> Tensor:
        return data["value"]


class MinMetric(_Extreme):
    """The smallest of all values; infinity if every one was left out.

    Args:
        nan_strategy: as for `SumMetric`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MinMetric()([2, -1, 3])
        tensor(-1., dtype=torch.float64)
    """

    _neutral = math.inf

    def _term(self, value: Tensor, weight: Tensor | None) -> Term:
        return Max(-(value if value.is_floating_point() else _widest(value)))

    def finish(self, data: Data) -> Tensor:
        return 0.0 - data["value"]
