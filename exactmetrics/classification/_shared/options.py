"""The constructor arguments of all classification metrics, each checked in one place."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ...core.checks import as_validate_args
from ...core.inputs import as_tensor
from ...core.options import one_of, positive_number, whole_number
from ...errors import InputError
from .logit_rules import Thresholds

Task = Literal["binary", "multiclass", "multilabel"]
Average = Literal["micro", "macro", "weighted", "none"] | None
Multidim = Literal["global", "samplewise"]
HingeMode = Literal["crammer-singer", "one-vs-all"]
Norm = Literal["l1", "l2", "max"]
Normalize = Literal["true", "pred", "all", "none"] | None
ThresholdsArgument = int | Sequence[float] | Tensor | None
Weights = Literal["linear", "quadratic", "none"] | None

MAX_THRESHOLDS = 10**7
MAX_BINS = 10**6
MAX_MATRIX_CLASSES = 2**15  # a matrix of 8.6 GB
MAX_CLASS_THRESHOLDS = 2**28  # classes times thresholds; again 8.6 GB of counts
FEWER_THRESHOLDS = "Pass fewer, or thresholds=None for the exact curve."


def _fraction(value: Any, name: str) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()  # such as the threshold that another metric found
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"`{name}` must be a number from 0 to 1, got {value!r}.")
    return float(value)


def _max_fpr(value: Any, name: str) -> float:
    return positive_number(_fraction(value, name), name)


def _fpr_range(value: Any, name: str) -> tuple[float, float]:
    bounds = as_tensor(value, name)
    if bounds.shape != (2,) or not 0 < bounds[0] < bounds[1] <= 1:
        raise InputError(
            f"`{name}` must be two rates with 0 < low < high <= 1, such as (0.001, 0.1), got {value!r}. "
            "A logarithmic axis has no 0."
        )
    return bounds[0].item(), bounds[1].item()


def _integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"`{name}` must be an integer or None, got {value!r}.")
    return int(value)


def _zero_division(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not (value in (0, 1) or math.isnan(value)):
        raise InputError(f"`{name}` must be 0, 1 or NaN, got {value!r}.")
    return float(value)


def _at_most(count: int, limit: int, name: str, fix: str) -> int:
    if count > limit:
        raise InputError(f"`{name}` asks for {count:,} bins, but the limit is {limit:,}. {fix}")
    return count


def _n_bins(value: Any, name: str) -> int:
    return _at_most(whole_number(value, name), MAX_BINS, name, "A bin needs many samples; 10 to 100 bins are usual.")


def _thresholds(value: Any, name: str) -> Thresholds:
    if isinstance(value, numbers.Integral):
        return _at_most(whole_number(value, name, 2), MAX_THRESHOLDS, name, FEWER_THRESHOLDS)
    given = as_tensor(value, name)
    _at_most(given.numel(), MAX_THRESHOLDS, name, FEWER_THRESHOLDS)
    values = given.cpu().double().numpy()
    if values.ndim != 1 or not len(values) or np.isnan(values).any():
        raise InputError(f"`{name}` must be None, an integer from 2 up, or a flat list of numbers, got {value!r}.")
    return tuple(values.tolist())


def _choice(*choices: Any) -> Callable[[Any, str], Any]:
    return lambda value, name: one_of(value, choices, name)


def _optional(check: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    return lambda value, name: None if value is None else check(value, name)


CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "beta": positive_number,
    "fpr_range": _fpr_range,
    "from_logits": _choice(None, True, False),
    "ignore_index": _optional(_integer),
    "max_fpr": _optional(_max_fpr),
    "min_precision": _fraction,
    "min_recall": _fraction,
    "min_sensitivity": _fraction,
    "min_specificity": _fraction,
    "multiclass_mode": _choice("crammer-singer", "one-vs-all"),
    "multidim_average": _choice("global", "samplewise"),
    "n_bins": _n_bins,
    "norm": _choice("l1", "l2", "max"),
    "normalization": _choice("sigmoid", None),
    "normalize": _choice("true", "pred", "all", "none", None),
    "num_classes": partial(whole_number, minimum=2),
    "num_labels": whole_number,
    "skip_absent": _choice(False, True),
    "squared": _choice(False, True),
    "threshold": _fraction,
    "thresholds": _optional(_thresholds),
    "top_k": whole_number,
    "validate_args": lambda value, name: as_validate_args(value),
    "weights": _choice("linear", "quadratic", "none", None),
    "zero_division": _zero_division,
}
