"""Where a TorchMetrics function differs from its class: in the arguments, and in the shape of the result."""

import functools
import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.compat.delivery import delivered
from ..core.inputs import as_tensor, refuse
from ..detection import MeanAveragePrecision
from ..image import PeakSignalNoiseRatio
from ..nominal._shared.association import Association


@functools.cache
def input_names(cls: Any) -> list[str]:
    """The arguments that `update` requires."""
    parameters = list(inspect.signature(cls.update).parameters.values())[1:]
    return [each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD]


@functools.cache
def own_arguments(cls: Any) -> frozenset[str]:
    """The arguments that the constructor names."""
    return frozenset(inspect.signature(cls.__init__).parameters)


def for_class(cls: type, inputs: dict[str, Any], options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of `update` and of the constructor. An option that the class lacks is refused by the class."""
    tensors, taken = list(inputs.values()), dict(options)
    if "task" in options:  # each task reads only its own options
        taken = {name: value for name, value in options.items() if name in own_arguments(cls) or name == "task"}
    if "num_outputs" in own_arguments(cls) and "num_outputs" not in options:
        taken["num_outputs"] = max(tensors[0].shape[1], 1) if tensors[0].ndim == 2 else 1
    if "indexes" in input_names(cls):
        tensors = _as_one_query(*tensors)
    if issubclass(cls, Association):
        replacement = options["nan_replace_value"] if options["nan_strategy"] == "replace" else None
        sides = [_numbered(as_tensor(value, name), name, replacement) for name, value in inputs.items()]
        tensors, taken["num_classes"] = [side for side, _ in sides], max(2, *(classes for _, classes in sides))
    if cls is PeakSignalNoiseRatio and options["dim"] is not None:
        axes = _listed_axes(options["dim"], tensors[0].ndim)
        # With axis 0 the class warns that its value depends on the batches, so all becomes one sample.
        if 0 in axes and len(tensors[0]) and all(0 <= axis < tensors[0].ndim for axis in axes):
            tensors, taken["dim"] = [each[None] for each in tensors], tuple(axis + 1 for axis in axes)
    return tensors, taken


def as_function_returns(
    cls: type, value: Any, shape: Sequence[int], options: dict[str, Any], device: torch.device
) -> Any:
    """The result of `finish` in tensors of the stock function's shapes. `shape` is that of the first input."""
    value = delivered(value, device, squeeze=_has_scalar_for_one(cls, len(shape)))
    if cls is MeanAveragePrecision:  # the matrices within "ious" keep their axes
        return {key: each if key.endswith("ious") else delivered(each, device) for key, each in value.items()}
    if cls is PeakSignalNoiseRatio and options["dim"] is not None and options["reduction"] in ("none", None):
        axes = _listed_axes(options["dim"], len(shape))
        return value.reshape([size for axis, size in enumerate(shape) if axis not in axes])
    return value


@functools.cache
def _has_scalar_for_one(cls: type, input_axes: int) -> bool:
    """Whether the stock function gives a scalar for a result of one element. A class always does."""
    arguments, name = own_arguments(cls), cls.__name__
    if "multioutput" in arguments or name == "SpearmanCorrCoef":
        return input_axes < 2
    if any(each.startswith("min_") for each in arguments):  # an operating point
        return getattr(cls, "task", None) == "binary"
    return name.endswith("EER") or ("num_outputs" in arguments and name != "ConcordanceCorrCoef")


def _listed_axes(dim: Any, ndim: int) -> list[int]:
    """The axes that `dim` names, counted from the first. Any that do not exist stay, for the class to refuse."""
    given = (dim or range(ndim)) if isinstance(dim, Sequence) else [dim]
    return [axis + ndim if -ndim <= axis < 0 else axis for axis in given]


def _as_one_query(preds: Any, target: Any) -> list[Any]:
    """A retrieval function scores one query: the scores and targets as rows, and the same query id for all."""
    preds, target = as_tensor(preds, "preds"), as_tensor(target, "target")
    if preds.shape == target.shape:
        preds, target = preds.reshape(-1), target.reshape(-1)
    return [preds, target, torch.zeros_like(preds, dtype=torch.int64)]


def _numbered(values: Tensor, name: str, replacement: Any) -> tuple[Tensor, int]:
    """One side of a nominal metric with its labels numbered from 0, and how many classes that side needs.

    NaN becomes the label `replacement`. If that is None, NaN stays, for the class to drop.
    """
    if values.ndim > 2:
        return values, 0  # the class refuses it
    if values.ndim == 2 and values.shape[1] > 1:
        top, best = values.max(1)
        values = torch.where(top.isnan(), math.nan, best.float())
    labels = values.detach().reshape(-1)
    if not labels.is_floating_point():
        distinct, numbered = labels.unique(return_inverse=True)
        return numbered, len(distinct)
    if isinstance(replacement, numbers.Real):
        labels = labels.masked_fill(labels.isnan(), float(replacement))
    known = ~labels.isnan()
    if (wrong := known & (labels.frac() != 0)).any():
        refuse(wrong, labels, f"`{name}` must hold whole numbers", "Pass class labels, or scores of shape (N, C).")
    distinct, numbered = labels[known].unique(return_inverse=True)
    return torch.full_like(labels, math.nan, dtype=torch.float32).masked_scatter(known, numbered.float()), len(distinct)
