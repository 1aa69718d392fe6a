"""Checks the shapes of a batch against its `input_format`.

*Labels* have shape (N, ...). A tensor with *channels* has shape (N, C, ...), and holds either masks or scores.
"""

from typing import Literal, NamedTuple

from torch import Tensor

from ...errors import InputError, ShapeError, warn

InputFormat = Literal["one-hot", "index", "mixed"]

MOST_CLASSES = 2**16  # an exact total takes a kilobyte for each class

_EXPECTED = {
    "one-hot": "both have shape (N, C, H, W), with any number of spatial axes",
    "index": "both have shape (N, H, W), with any number of spatial axes",
    "mixed": "have shapes (N, C, H, W) and (N, H, W), in either order and with any number of spatial axes",
}


class Images(NamedTuple):
    """A batch whose shapes fit together. `shape` is that of its labels, (N, ...)."""

    preds: Tensor
    target: Tensor
    shape: tuple[int, ...]
    classes: int


def holds_scores(channels: Tensor) -> bool:
    """Floats are scores, of which the highest wins. A single channel has nothing to beat, so it is a mask."""
    return channels.is_floating_point() and channels.shape[1] > 1


def checked(preds: Tensor, target: Tensor, input_format: InputFormat, num_classes: int | None) -> Images:
    """Raises unless the shapes fit the format and the number of classes. If that is None, the channels give it."""
    larger, smaller = (target, preds) if target.ndim > preds.ndim else (preds, target)
    shape = tuple(larger.shape) if input_format == "index" else _without_channels(larger)
    if len(shape) < 2 or smaller.shape != (shape if input_format == "mixed" else larger.shape):
        raise ShapeError(
            f"With input_format={input_format!r}, `preds` and `target` must {_EXPECTED[input_format]}, got "
            f"{tuple(preds.shape)} and {tuple(target.shape)}. {_fix(larger, smaller, input_format)}"
        )
    classes = num_classes if input_format == "index" else _classes(larger, input_format, num_classes)
    assert classes is not None
    return Images(preds, target, shape, checked_classes(classes))


def checked_classes(classes: int) -> int:
    if not 1 <= classes <= MOST_CLASSES:
        raise InputError(f"A segmentation metric takes 1 to {MOST_CLASSES:,} classes, got {classes:,}.")
    return classes


def _without_channels(values: Tensor) -> tuple[int, ...]:
    return *values.shape[:1], *values.shape[2:]


def _classes(values: Tensor, input_format: InputFormat, num_classes: int | None) -> int:
    channels = values.shape[1]
    if num_classes is None or num_classes == channels:
        return channels
    found = f"`num_classes` is {num_classes}, but the second axis of the shape {tuple(values.shape)} has {channels}"
    if input_format == "one-hot":
        warn(
            f"{found}, so {channels} classes are scored. If these are class labels, pass input_format='index'. Else "
            "correct `num_classes`, or move the classes to the second axis.",
            UserWarning,
        )
        return channels
    if holds_scores(values) and channels < num_classes:  # the last classes, such as "void", are never predicted
        return num_classes
    fix = "For one channel of binary scores, pass labels such as logits[:, 0] > 0, with input_format='index'."
    raise ShapeError(f"{found}. {fix if channels == 1 else 'The two must agree.'}")


def _fix(larger: Tensor, smaller: Tensor, input_format: InputFormat) -> str:
    if larger.shape == smaller.shape:
        if input_format == "index":
            return "Add an axis for the batch, as in mask[None]."
        return "For class labels on both sides, pass input_format='index'; for a channel per class, 'one-hot'."
    if smaller.ndim > 1 and smaller.shape == _without_channels(larger):
        return "For labels on one side and a channel per class on the other, pass input_format='mixed'."
    if smaller.shape == larger.shape[:-1]:
        return "The classes go on the second axis: use movedim(-1, 1)."
    if smaller.shape[1:2] == (1,) and _without_channels(smaller) == _without_channels(larger):
        return "For labels of shape (N, 1, H, W), pass labels.squeeze(1) and input_format='mixed'."
    return "Nothing is resized or broadcast: bring each prediction to the size of its target."
