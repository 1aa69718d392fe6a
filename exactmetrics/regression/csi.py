"""The critical success index."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Count, Data
from ..core.options import whole_number
from ..errors import InputError
from ..kernels.arrays import bits, host, native, tensor
from ._shared.base import Regression, in_float64


class CriticalSuccessIndex(Regression):
    """hits / (hits + misses + false alarms), where an event is a value of at least `threshold`; 0 without events.

    NaN is no event.

    Args:
        threshold: the least value of an event, in predictions and targets. It is rounded to their floating dtype.
        keep_sequence_dim: an axis of the inputs, for one value at each position along it. With 0 that is one for each
            sample, in id order.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> CriticalSuccessIndex(threshold=0.5)([0.2, 0.7, 0.9], [0.4, 0.2, 0.8])
        tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = True
    _strict = True

    def __init__(self, threshold: float, keep_sequence_dim: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        try:
            self.threshold = float(threshold)
        except ValueError:
            self.threshold = math.nan
        if math.isnan(self.threshold):
            raise InputError(f"`threshold` must be a number, got {threshold!r}.")
        axis = keep_sequence_dim
        self.keep_sequence_dim = None if axis is None else whole_number(axis, "keep_sequence_dim", 0)

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Any]:
        sides = (each if each.is_floating_point() else in_float64(each) for each in (target, preds))
        outcomes, axis = tensor(bits(*(native(each >= self.threshold) for each in sides))), self.keep_sequence_dim
        if axis == 0:
            return {"outcomes": Count(outcomes, 4).per_sample()[:, 0, :4]}
        if axis is None or not len(outcomes):
            return {"outcomes": Count(outcomes, 4)}
        if axis >= outcomes.ndim:
            raise InputError(
                f"`keep_sequence_dim` is {axis}, but inputs of shape {tuple(preds.shape)} have only the axes 0 to "
                f"{preds.ndim - 1}."
            )
        return {"outcomes": Count(outcomes.movedim(axis, 1), 4, per_column=True)}

    def _restricted(self, contributions: Mapping[str, Any], mask: Tensor) -> Mapping[str, Any]:
        return contributions  # masked elements are NaN on both sides, so they are neither hits nor errors

    def finish(self, data: Data) -> np.ndarray:
        counts = host(data.ordered("outcomes")["outcomes"] if self.lists_samples() else data["outcomes"])
        hits = counts[..., 3]
        events = hits + counts[..., 2] + counts[..., 1]
        return np.divide(hits, events, out=np.full(hits.shape, data.undefined(0.0)), where=events > 0)

    def lists_samples(self) -> bool:
        return self.keep_sequence_dim == 0
