"""Checks the shapes and values of a batch, and converts it to the standard form of its task."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.checks import ValidateArgs, check
from ...core.inputs import as_integers, as_tensor, check_nan
from ...errors import InputError, LabelError, ShapeError
from ...kernels.arrays import SMALL, Array, largest, native, tensor, winners
from ...kernels.dispatch import can_read

_FEW_SCORES = 1024  # up to here one search among a few edges is faster than comparing with each


class Labelled(NamedTuple):
    """A batch whose shapes fit its task. `counted` masks the entries of `target` that are not ignored."""

    preds: Tensor
    target: Array
    counted: Array | None

    @property
    def where(self) -> Tensor | None:
        return None if self.counted is None else tensor(self.counted)


def binary(preds: Any, target: Any, labels: int | None, ignore: int | None, validate: ValidateArgs) -> Labelled:
    """Inputs of one shape: (N, ...), or (N, labels, ...) if `labels` is given."""
    _refuse_strings(preds, target)
    if not preds.shape[0]:
        preds, target = (values.reshape((0,) if labels is None else (0, labels)) for values in (preds, target))
    if preds.shape != target.shape:
        if _without_ones(preds) != _without_ones(target):
            fix = " For two scores per sample, pass those of class 1 or use task='multiclass'." * (labels is None)
            raise ShapeError(f"`preds` and `target` must have one shape, got {_shapes(preds, target)}.{fix}")
        shape = max(preds.shape, target.shape, key=lambda shape: (shape[1:2] == (labels,), -len(shape)))
        preds, target = preds.reshape(shape), target.reshape(shape)
    if labels is not None and preds.shape[1:2] != (labels,):
        raise InputError(
            f"With num_labels={labels}, `preds` and `target` must have shape (N, {labels}, ...), "
            f"got {tuple(preds.shape)}."
        )
    return _labelled(preds, target, 2, ignore, validate)


def multiclass(preds: Any, target: Any, classes: int | None, ignore: int | None, validate: ValidateArgs) -> Labelled:
    """`target` of shape (N, ...), and `preds` as scores of shape (N, classes, ...) or as labels like `target`."""
    _refuse_strings(preds, target)
    shape, target_shape = preds.shape, target.shape
    if not shape[0]:
        preds, target = preds.reshape(0, classes or 2), target.reshape(0)
    elif (
        len(shape) == len(target_shape) + 1
        and shape[1] == classes
        and (len(shape) == 2 or shape[2:] == target_shape[1:])
    ):
        pass
    elif _without_ones(preds) == _without_ones(target):
        preds = preds.reshape(target_shape)
    elif len(shape) > 1 and classes in (None, shape[1]) and _without_ones(preds[:, 0]) == _without_ones(target):
        target = target.reshape(shape[0], *shape[2:])
    else:
        fix = "The classes go on the second axis: for (B, T, C), pass preds.transpose(1, 2)."
        if len(shape) < len(target_shape):
            fix = "`preds` comes first, and `target` holds class numbers: for one-hot rows, pass target.argmax(1)."
        elif len(shape) == 2 and len(target_shape) == 1:
            fix = f"If there are {shape[1]} classes, say so in num_classes."
        raise InputError(
            f"With num_classes={classes}, `preds` must be scores of shape (N, {classes or 'C'}, ...) or labels of "
            f"shape (N, ...), for `target` of shape (N, ...); got {_shapes(preds, target)}. {fix}"
        )
    if classes is None and preds.ndim > target.ndim:
        classes = preds.shape[1]
    return _labelled(preds, target, classes, ignore, validate)


def refuse_conversions(preds: Tensor, target: Tensor, batch: Labelled, needs_scores: bool) -> None:
    """Refuses what TorchMetrics refuses and `batch` was converted from: spare axes of size 1, and integer scores."""
    if (preds.shape, target.shape) != (batch.preds.shape, batch.target.shape):
        raise ShapeError(
            f"`preds` and `target` have the shapes {_shapes(preds, target)}; expected "
            f"{_shapes(batch.preds, tensor(batch.target))}. Reshape them, as with squeeze(-1)."
        )
    if (needs_scores or preds.ndim > target.ndim) and not preds.is_floating_point():
        raise InputError(f"`preds` is {preds.dtype}; expected scores. Pass probabilities or logits as floats.")


def single_sample(preds: Any, target: Any, task: str, classes: int | None) -> tuple[Tensor, Tensor] | None:
    """A batch of one from one label and its prediction, as indexing or `squeeze()` leaves them; else None."""
    try:
        preds, target = as_tensor(preds, "preds"), as_tensor(target, "target")
    except InputError:
        return None
    if target.numel() != 1:
        return None
    if preds.numel() == 1:
        return preds.reshape(1), target.reshape(1)
    expected = classes or (preds.numel() if target.ndim == 0 else None)
    if task == "multiclass" and preds.is_floating_point() and preds.shape in ((expected,), (1, expected)):
        return preds.reshape(1, -1), target.reshape(1)
    return None


def plain_pairs(preds: Any, target: Any, classes: int) -> Tensor | None:
    """`target * classes + predicted label`, for a small and valid batch of the commonest form; else None.

    For such a batch, the general checks would cost several times as much as the counting.
    """
    if not _are_plain(preds, target):
        return None
    values, labels = preds.numpy(), target.numpy()
    if values.shape != (labels.size, classes) or labels.ndim != 1 or not 0 < values.size < SMALL:
        return None
    if (top := values.item(values.argmax())) != top:
        return None
    try:
        return torch.from_numpy(np.ravel_multi_index((labels, values.argmax(1)), (classes, classes)))
    except ValueError:  # a label outside the classes
        return None


def plain_cells(preds: Any, target: Any, edges: np.ndarray, cells: np.ndarray) -> Tensor | None:
    """Like `plain_pairs`, for binary scores: `cells[target, k]`, where k edges lie below the score."""
    if not _are_plain(preds, target):
        return None
    values, labels = preds.numpy(), target.numpy()
    if values.shape != labels.shape or not 0 < values.size <= _FEW_SCORES:
        return None
    try:
        return torch.from_numpy(cells.take(np.ravel_multi_index((labels, edges.searchsorted(values)), cells.shape)))
    except ValueError:  # a label other than 0 and 1, or NaN, which sorts after every edge
        return None


def _are_plain(preds: Any, target: Any) -> bool:
    usual = type(preds) is type(target) is Tensor and preds.dtype is torch.float32 and target.dtype is torch.int64
    return usual and can_read(preds) and can_read(target)


def scores(batch: Labelled, validate: ValidateArgs) -> Tensor:
    """The predictions as floats, none of them NaN where it counts."""
    preds = batch.preds if batch.preds.is_floating_point() else batch.preds.double()
    if validate:
        check_nan(validate, native(preds), "preds", batch.counted, by_class=preds.ndim > batch.target.ndim)
    return preds


def class_scores(batch: Labelled, validate: ValidateArgs) -> Tensor:
    """As `scores`, for a multiclass metric that needs a score for each class rather than predicted labels."""
    if batch.preds.ndim == batch.target.ndim:
        raise InputError(
            f"This metric needs a score for each class, shape (N, C, ...), but `preds` has the shape of `target`, "
            f"{tuple(batch.preds.shape)}. Pass the scores before the argmax, and `target` as class numbers."
        )
    return scores(batch, validate)


def predicted_labels(batch: Labelled, classes: int | None, validate: ValidateArgs) -> Array:
    """The class with each entry's highest score (the lowest class if tied), or `preds` if it holds labels."""
    if batch.preds.ndim > batch.target.ndim:
        values = native(batch.preds)
        if validate and batch.preds.is_floating_point():
            check_nan(validate, values, "preds", batch.counted, by_class=True)
        return winners(values)
    labels = native(batch.preds.long())
    if validate:
        if batch.preds.is_floating_point():
            given = native(batch.preds)
            fix = "Scores need one more axis than `target`, which holds class numbers and is not one-hot."
            expected = "`preds` of the shape of `target` must be labels"
            _check_labels(validate, given != labels, batch.counted, given, expected, fix)
        labels = _in_range(validate, labels, batch.counted, classes, "preds", "Pass scores as floats.")
    return labels


def _labelled(
    preds: Tensor, target: Tensor, classes: int | None, ignore: int | None, validate: ValidateArgs
) -> Labelled:
    labels = native(target if target.dtype is torch.int64 else as_integers(target, "target", validate))
    counted = None if ignore is None else labels != ignore
    if validate:
        fix = "To leave such entries out, name them with ignore_index=."
        labels = _in_range(validate, labels, counted, classes, "target", fix)
    return Labelled(preds, labels, counted)


def _in_range(
    validate: ValidateArgs, labels: Array, counted: Array | None, classes: int | None, name: str, fix: str
) -> Array:
    """Checks the labels. Since the refusal may come later, it returns them with none out of range where they count."""
    if type(labels) is np.ndarray and classes:
        # Read as unsigned, a negative label is huge, so one comparison checks both bounds.
        unsigned = labels.view(np.uint64)
        if largest(unsigned) < classes if counted is None else not largest((unsigned >= classes) & counted):
            return labels
    clamped = native(tensor(labels).clamp(0, classes and classes - 1))
    limits = "from 0 up" if classes is None else f"from 0 to {classes - 1} ({classes} classes)"
    _check_labels(validate, clamped != labels, counted, labels, f"`{name}` must hold labels {limits}", fix)
    return clamped


def _check_labels(
    validate: ValidateArgs, bad: Array, counted: Array | None, values: Array, expected: str, fix: str
) -> None:
    check(validate, bad if counted is None else bad & counted, values, expected, fix, LabelError)


def _refuse_strings(preds: Any, target: Any) -> None:
    if type(preds) is list or type(target) is list:
        name, strings = ("target", target) if type(target) is list else ("preds", preds)
        raise InputError(f"`{name}` holds strings such as {strings[0]!r}; expected numbers. Number the classes from 0.")


def _without_ones(values: Tensor) -> list[int]:
    return [size for size in values.shape[1:] if size != 1]


def _shapes(preds: Tensor, target: Tensor) -> str:
    return f"{tuple(preds.shape)} and {tuple(target.shape)}"
