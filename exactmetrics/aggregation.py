"""Sums, means, extremes and lists of any values, such as a loss."""

import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import torch
import torchmetrics
from torch import Tensor
from typing_extensions import Unpack

from ._mirror import mirror
from .core import Data, ExactMetric, Max, RowKeywords
from .core.compat.relatives import related_as_in_stock
from .core.hints import SAMPLEWISE
from .core.identity.cursor import Cursor
from .core.inputs import as_ids, as_tensor_and_mask
from .core.options import one_of
from .core.state.batch import Given
from .core.terms import Term, weighted
from .distributed.transport import world_size
from .errors import InputError, warn
from .kernels.arrays import host
from .kernels.dispatch import can_read, send, widest_float
from .kernels.floats import rounded
from .metric import Metric
from .wrappers.running import Running

__all__ = ["CatMetric", "MaxMetric", "MeanMetric", "MinMetric", "RunningMean", "RunningSum", "SumMetric"]

NanStrategy = Literal["error", "warn", "ignore", "disable"] | float


class BaseAggregator(torchmetrics.aggregation.BaseAggregator, Metric):
    """TorchMetrics' base for an aggregator of your own, as a `Metric`: exact, or with a warning that it is not."""

    __subclasshook__: Any = classmethod(related_as_in_stock)


class _NanError(InputError, RuntimeError):
    """Code written for TorchMetrics catches a RuntimeError here."""


class _Aggregator(ExactMetric):
    """Takes a number, or values with a row per sample, and leaves out NaN, masked entries and zero weights."""

    _neutral = 0.0  # a value that changes no result; it stands in for one that is left out

    def __init__(self, nan_strategy: NanStrategy = "warn", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(nan_strategy, numbers.Real) and not isinstance(nan_strategy, bool):
            self.nan_strategy: NanStrategy = float(nan_strategy)
        else:
            self.nan_strategy = one_of(nan_strategy, ("error", "warn", "ignore", "disable"), "nan_strategy")

    def _term(self, value: Tensor, weight: Tensor | None) -> Term:
        return weighted(value, weight)

    def _stock_twin(self) -> Any:
        twin: Any = super()._stock_twin()
        if twin is not None and self.nan_strategy in ("warn", "disable"):
            twin.nan_strategy = "ignore"  # with the first it would warn a second time, with the second drop weights
        return twin

    def update_key(self) -> tuple[Any, ...]:
        return type(self)._term.__qualname__, self.nan_strategy

    def update(self, value: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a number, or values of shape (samples, ...)."""
        value, valid = as_tensor_and_mask(value, "value")
        weight = None
        if valid is not None:
            value, weight = self._leave_out(value, weight, ~valid)
        self._add(value, weight, rows)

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
        if rows or self._waiting_rows:
            value, weight = self._blanked(rows, value, weight)
        finite = weight is not None and _surely_finite(value)
        if weight is not None and not finite:  # or a zero weight times NaN or infinity would be NaN
            value = value.masked_fill(weight == 0, self._neutral)
        if self.nan_strategy != "disable" and not ((finite or _surely_no_nan(value)) and _surely_no_nan(weight)):
            value, weight = self._without_nan(value, weight)
        self._append_batch({"value": self._term(value, weight)}, None, None, None, rows, given)

    def _without_nan(self, value: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Applies `nan_strategy`."""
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


def _surely_no_nan(values: Tensor | None) -> bool:
    """Whether there is no NaN. False if finding out would mean waiting for an accelerator."""
    if values is None or not values.is_floating_point() or not values.numel():
        return True
    if not can_read(values):
        return False
    array = host(values)
    return not math.isnan(array.item(array.argmax()))  # argmax finds a NaN if there is one


def _surely_finite(values: Tensor) -> bool:
    """As `_surely_no_nan`, for infinities too."""
    if not values.is_floating_point() or not values.numel():
        return True
    if not can_read(values):
        return False
    array = host(values)
    return math.isfinite(array.item(array.argmax())) and math.isfinite(array.item(array.argmin()))


def _widest(values: Tensor) -> Tensor:
    return values.to(widest_float(values.device))


class SumMetric(_Aggregator):
    """The sum of all values, rounded once: `math.fsum`, in any order, from a state of constant size.

    Args:
        nan_strategy: what becomes of NaN. `"warn"` and `"ignore"` leave it out, with and without a warning;
            `"error"` refuses the batch; `"disable"` lets it through; a float takes its place. Only `"warn"`
            and `"error"` wait for the device.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SumMetric()([1e20, 1.0, -1e20])
        tensor(1., dtype=torch.float64)
    """

    def _term(self, value: Tensor, weight: Tensor | None) -> Term:
        return weighted(value, None)  # unlike a Sum, it takes integers in one update and floats in the next

    def finish(self, data: Data) -> float:
        return rounded(data.exact("value")[0])

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        return host(terms["value"].elements).ravel().astype(np.float64) + 0


class MeanMetric(_Aggregator):
    """The sum of value times weight over the sum of the weights, from exact products, rounded once.

    Given a loss per sample, it is the exact form of `self.log(loss, sync_dist=True)`. Under tracking, one value
    for a whole batch counts once, with its weight, and `compute` gives an `InexactWarning`.
    With no weight at all it is NaN.

    Args:
        nan_strategy: as for `SumMetric`, for NaN in a value or its weight. A replacement has the weight 1.
            A value whose weight is 0 is left out before that, even if it is NaN or infinite.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MeanMetric()([1.0, 4.0], weight=[2, 1])
        tensor(2., dtype=torch.float64)
    """

    def update(self, value: Any, weight: Any = None, **rows: Unpack[RowKeywords]) -> None:
        """Adds a number, or values of shape (samples, ...), with weights that broadcast to that shape."""
        value, valid = as_tensor_and_mask(value, "value")
        if weight is not None:
            weight = _weights_for(value, weight)
        if valid is not None:
            value, weight = self._leave_out(value, weight, ~valid)
        self._add(value, weight, rows)

    def finish(self, data: Data) -> float:
        total, weight = data.exact("value")
        if isinstance(total, Fraction) and isinstance(weight, Fraction) and weight:
            return rounded(total / weight)
        with np.errstate(all="ignore"):
            return float(np.float64(rounded(total)) / rounded(weight))

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        values, weights = host(terms["value"].elements).ravel().astype(np.float64) + 0, terms["value"].factors
        return (
            values
            if weights is None
            else np.where(np.isfinite(w := host(weights).ravel()) & (w != 0), values, math.nan)
        )


def _weights_for(value: Tensor, given: Any) -> Tensor:
    """The weights with the shape and device of `value`. Those that a masked array hides are zero."""
    weight, valid = as_tensor_and_mask(given, "weight")
    if valid is not None:
        weight = weight.masked_fill(~valid, 0)
    if weight.device != value.device:
        weight = send(weight, value.device)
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
        # A single number, such as an epoch's score, is not a sample, and duplicates cannot change an extreme.
        # An empty cursor marks it as a training row, so that several ranks get no warning about missing ids.
        self._follow(Cursor())
        try:
            super()._add(value, weight, rows)
        finally:
            self._follow(None)


class MaxMetric(_Extreme):
    """The largest of all values; minus infinity if every one was left out.

    Given single numbers, as for the best score so far, it needs neither tracking nor `index=` on several ranks.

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


class CatMetric(_Aggregator):
    """All values as one float64 tensor, in id order and without the padding, on every rank.

    The rows keep their shape, unless they differ in it or a NaN is left out: the result is then flat. Under tracking on
    several ranks, an update needs a row for each sample of its batch, or else `owner=`.

    Args:
        nan_strategy: as for `SumMetric`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> values = CatMetric(nan_strategy="ignore")
        >>> values.update([3.0, float("nan"), 1.0], index=[2, 1, 0])
        >>> values.compute()
        tensor([1., 3.], dtype=torch.float64)
    """

    _neutral = math.nan  # what is left out keeps its place until `finish`, so that rows stay whole
    _empty_result = "empty"

    def update_key(self) -> tuple[Any, ...]:
        return "values", self.nan_strategy

    def update(self, value: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a number, or values of shape (samples, ...)."""
        value, valid = as_tensor_and_mask(value, "value")
        value = torch.atleast_1d(value if valid is None else value.masked_fill(~valid, 0))
        if rows or self._waiting_rows:
            (value,) = self._blanked(rows, value)
        if self.nan_strategy != "disable" and not _surely_no_nan(value):
            value, _ = self._without_nan(value, None)
        if valid is not None:
            value, _ = self._leave_out(value, None, ~valid)
        self.accumulate({"value": value}, **rows)

    def finish(self, data: Data) -> Tensor:
        rows = data.ordered("value")["value"]
        values = (rows if isinstance(rows, Tensor) else torch.cat([row.double().flatten() for row in rows])).double()
        return values if self.nan_strategy == "disable" or _surely_no_nan(values) else values[~values.isnan()]

    def undefined_value(self) -> Tensor:
        return torch.zeros(0, dtype=torch.float64, device="cpu")

    def lists_samples(self) -> bool:
        return world_size() > 1  # one process has an order for rows without ids too: that of their arrival

    def depends_on_order(self) -> bool:
        return True

    def _why_no_interval(self) -> str:
        return SAMPLEWISE


class RunningMean(Running):
    """`MeanMetric` of the last `window` updates; see `Running`.

    Args:
        window: how many updates count.
        nan_strategy: as for `MeanMetric`.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> loss = RunningMean(window=2)
        >>> for value in (9.0, 2.0, 1.0):
        ...     loss.update(value)
        >>> loss.compute()
        tensor(1.5000, dtype=torch.float64)
    """

    def __init__(self, window: int = 5, nan_strategy: NanStrategy = "warn", **kwargs: Any) -> None:
        super().__init__(MeanMetric(nan_strategy, **kwargs), window)


class RunningSum(Running):
    """`SumMetric` of the last `window` updates, with the arguments of `RunningMean`."""

    def __init__(self, window: int = 5, nan_strategy: NanStrategy = "warn", **kwargs: Any) -> None:
        super().__init__(SumMetric(nan_strategy, **kwargs), window)


mirror(globals())
