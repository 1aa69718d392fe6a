"""Measures of association. They all keep one contingency table, so a collection updates them once."""

import math
import numbers
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...core import Count, Data, ExactMetric
from ...core.checks import ValidateArgs, check
from ...core.options import one_of, whole_number
from ...errors import InputError, LabelError
from ...kernels.arrays import Array, native, tensor

NanStrategy = Literal["replace", "drop"]

_MAX_CLASSES = 2**15  # a table of 8.6 GB


class Association(ExactMetric):
    """Counts the samples by (target, prediction). A subclass gives `_strength`."""

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        num_classes: int,
        nan_strategy: NanStrategy = "replace",
        nan_replace_value: float | None = 0.0,
        *,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = whole_number(num_classes, "num_classes")
        if self.num_classes > _MAX_CLASSES:
            raise InputError(
                f"{type(self).__name__} keeps a count for each pair of classes, so `num_classes` may be at most "
                f"{_MAX_CLASSES:,}, got {num_classes:,}. Map the labels to fewer classes."
            )
        self.nan_strategy = one_of(nan_strategy, ("replace", "drop"), "nan_strategy")
        if nan_strategy == "replace" and not isinstance(nan_replace_value, numbers.Real):
            raise InputError(f"`nan_replace_value` must be the class that replaces NaN, got {nan_replace_value!r}.")
        self.nan_replace_value, self.validate_args = nan_replace_value, validate_args

    def _strength(self, shares: np.ndarray, samples: float, data: Data) -> float:
        """The value, from the table without its empty rows and columns, scaled to add up to 1."""
        raise NotImplementedError

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Count]:
        sides, missing = {"preds": self._labels(preds, "preds"), "target": self._labels(target, "target")}, None
        for name, labels in sides.items():
            if labels.is_floating_point():
                nan, dropped = labels.isnan(), self.nan_strategy == "drop"
                sides[name] = labels.masked_fill(nan, 0 if dropped else self.nan_replace_value or 0)
                if dropped:
                    missing = nan if missing is None else missing | nan
        first, second = (self._checked(labels, name) for name, labels in sides.items())
        cells = tensor(second * self.num_classes + first)
        return {"pairs": Count(cells, self.num_classes**2, where=None if missing is None else ~missing)}

    def _labels(self, values: Any, name: str) -> Tensor:
        """The class of each sample, of shape (N,). It is NaN if one of the sample's scores is."""
        if not isinstance(values, Tensor) or values.ndim > 2:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else "strings"
            raise InputError(f"`{name}` must be class numbers of shape (N,) or scores of shape (N, C), got {found}.")
        if values.numel() == len(values):
            return values.reshape(-1)
        top, best = values.max(1)
        return torch.where(top.isnan(), math.nan, best.float()) if top.is_floating_point() else best

    def _checked(self, labels: Tensor, name: str) -> Array:
        """The labels as integers."""
        if not self.validate_args:
            return native(labels.long())
        given, whole = native(labels), native(labels.long().clamp(0, self.num_classes - 1))
        expected = f"`{name}` must hold whole numbers from 0 to {self.num_classes - 1}"
        fix = "Number the classes from 0, and set num_classes to fit."
        check(self.validate_args, given != whole, given, expected, fix, LabelError)
        return whole

    def finish(self, data: Data) -> float:
        table = data["pairs"].numpy().reshape(self.num_classes, -1)
        table = table[table.any(1)][:, table.any(0)]
        if not table.size:
            return math.nan
        samples = table.sum().item()
        return float(np.clip(self._strength(table / samples, samples, data), 0, 1))

    def update_key(self) -> tuple[Any, ...]:
        return self.num_classes, self.nan_strategy, self.nan_replace_value, self.validate_args


def if_independent(shares: np.ndarray) -> np.ndarray:
    """The shares that independent variables with the same margins would have."""
    return np.outer(shares.sum(1), shares.sum(0))


def phi_squared(shares: np.ndarray, continuity: float = 0.0) -> float:
    """Pearson's chi-squared over the number of samples. `continuity` is taken off each deviation, down to 0."""
    expected = if_independent(shares)
    deviations = (abs(shares - expected) - continuity).clip(min=0)
    return (deviations * deviations / expected).sum()


class ScaledPhi(Association):
    """The root of phi-squared over a `_scale` of the table's size, with or without Bergsma's correction for bias."""

    def __init__(
        self,
        num_classes: int,
        bias_correction: bool = True,
        nan_strategy: NanStrategy = "replace",
        nan_replace_value: float | None = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, nan_strategy, nan_replace_value, **kwargs)
        self.bias_correction = bool(bias_correction)

    def _scale(self, rows: float, columns: float) -> float:
        """The divisor, from the degrees of freedom of the two variables."""
        raise NotImplementedError

    def _strength(self, shares: np.ndarray, samples: float, data: Data) -> float:
        rows, columns = (size - 1 for size in shares.shape)
        if not self.bias_correction:
            return math.sqrt(phi_squared(shares) / self._scale(rows, columns)) if rows and columns else math.nan
        if not data.whole_weights:
            raise InputError(
                f"The bias correction of {type(self).__name__} counts the samples, which real weights leave open. Pass "
                "whole numbers as `sample_weight`, or bias_correction=False."
            )
        if not (rows and columns) or samples in shares.shape:
            data.warn(
                f"Unable to compute {type(self).__name__}: its bias correction needs at least two classes on each "
                "side, and more samples than classes. With few samples, pass bias_correction=False."
            )
            return math.nan
        phi = phi_squared(shares, 0.5 / samples if rows == columns == 1 else 0.0) - rows * columns / (samples - 1)
        return math.sqrt(max(phi, 0) / self._scale(*(free - free**2 / (samples - 1) for free in (rows, columns))))
