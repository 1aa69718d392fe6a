"""Counts the pixels of each class in each image, a piece at a time and without a one-hot copy.

Values are checked along the way. What the checks find reaches the host with the counts, so a device is waited for once.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError, LabelError, warn
from ...kernels.arrays import Array, native, tensor, winners
from ...kernels.dispatch import accelerator_of, can_read, send, tuned
from ...kernels.histograms import histogram
from ...kernels.masks import as_mask, mask_areas
from ...kernels.threads import in_threads
from .shapes import Images, holds_scores

_NO_LABEL = -(2**62)  # stands for NaN and fractions; it is neither a class nor anybody's `ignore_index`
_FEW_CHANNELS = 32  # NumPy is slow along an innermost axis that is shorter
_FINDINGS = 4  # for each input and image: whether it has an invalid value, and the three of `_signs_of_masks`


class Overlaps(NamedTuple):
    """Numbers of pixels, of shape (images, classes): those in the prediction, in the target, and in both."""

    predicted: np.ndarray
    actual: np.ndarray
    both: np.ndarray


def count(images: Images, ignore: int | None) -> tuple[Overlaps, np.ndarray]:
    """The overlaps, and for each image whether any of its pixels is not ignored. Raises for an invalid value."""
    inputs = images.preds, images.target
    device = accelerator_of(inputs) or images.target.device
    channels = max(each.shape[1] if each.ndim > len(images.shape) else 1 for each in inputs)
    pixels, elements = tuned(device, host=(2**16, 2**20), accelerator=(2**24, 2**26))  # in one piece, at most
    most_images = max(1, elements // images.classes)  # each has a bin for each class
    size = min(pixels, elements // channels, most_images * math.prod(images.shape[1:]))
    pieces = list(_pieces(images.shape, size))

    def count_piece(piece: tuple[slice, ...]) -> Tensor:
        preds, target = (send(_flattened(each, piece, len(images.shape)), device) for each in inputs)
        return _count_piece(preds, target, images.classes, ignore)

    totals = np.zeros((images.shape[0], 3 * images.classes + 2 * _FINDINGS + 1), np.int64)
    if pieces:
        each_piece = tuned(device, host=in_threads, accelerator=lambda function, jobs: list(map(function, jobs)))
        rows = torch.cat(each_piece(count_piece, pieces)).cpu().numpy()
        totals = rows.reshape(len(totals), -1, rows.shape[1]).sum(1)  # every image has equally many pieces
    *counts, of_preds, of_target, counted = np.split(totals, np.cumsum([images.classes] * 3 + [_FINDINGS] * 2), 1)
    _report("preds", images.preds, of_preds > 0, images, None)
    _report("target", images.target, of_target > 0, images, ignore)
    return Overlaps(*counts), counted[:, 0] > 0


def _pieces(shape: tuple[int, ...], size: int) -> Iterator[tuple[slice, ...]]:
    """Cuts the shape into blocks of at most `size` elements: several whole images, or a part of one."""
    if not math.prod(shape):
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield *(slice(each, each + 1) for each in outer), slice(start, start + step)


def _flattened(values: Tensor, piece: tuple[slice, ...], label_axes: int) -> Tensor:
    """The piece, of shape (images, pixels) or (images, channels, pixels)."""
    if values.ndim == label_axes:
        return values[piece].flatten(1)
    values = values[(piece[0], slice(None), *piece[1:])].flatten(2)
    if can_read(values) and holds_scores(values) and values.stride(1) == 1 and values.shape[1] < _FEW_CHANNELS:
        return tensor(np.ascontiguousarray(native(values)))
    return values


def _count_piece(preds: Tensor, target: Tensor, classes: int, ignore: int | None) -> Tensor:
    """A row for each image: the three `Overlaps`, the findings of each input, and whether any pixel counts."""
    (guess, guess_signs), (truth, truth_signs) = _labels_or_masks(preds), _labels_or_masks(target)
    counted = _counted(target, truth, classes, ignore)
    (guess, bad_guess), (truth, bad_truth) = _validated(guess, counted, classes), _validated(truth, counted, classes)
    if guess.ndim == truth.ndim == 3:
        predicted, actual, both = (mask_areas(each) for each in (guess, truth, tensor(native(guess) & native(truth))))
    else:
        hit = _hits(guess, truth)
        predicted, actual = (_areas(each, counted, classes) for each in (guess, truth))
        both = _areas(truth if truth.ndim == 2 else guess, hit if counted is None else hit & counted, classes)
    any_counted = torch.ones_like(bad_truth) if counted is None else tensor(counted.any(1))
    findings = torch.column_stack([bad_guess, guess_signs, bad_truth, truth_signs, any_counted])
    return torch.cat([predicted, actual, both, findings], 1)


def _labels_or_masks(values: Tensor) -> tuple[Tensor, Tensor]:
    """Labels as int64, also for scores, or else the masks as they came. With `_signs_of_masks` for scores."""
    if values.ndim == 3 and holds_scores(values):
        top = values.amax(1)
        return tensor(winners(native(values))).masked_fill(top.isnan(), _NO_LABEL), _signs_of_masks(values, top)
    if values.ndim == 2:
        whole = values.long()
        values = whole.masked_fill(whole != values, _NO_LABEL) if values.is_floating_point() else whole
    return values, values.new_zeros((len(values), _FINDINGS - 1), dtype=torch.bool)


def _signs_of_masks(scores: Tensor, top: Tensor) -> Tensor:
    """For each image, whether some pixel's top score is 1, some pixel's is neither 0 nor 1, and some is not one-hot."""
    one, zero, total = top == 1, top == 0, scores.sum(1)
    return torch.stack([one, ~(one | zero), (zero & (total == 0)) | (total >= 2)], 1).any(2)


def _counted(target: Tensor, truth: Tensor, classes: int, ignore: int | None) -> Array | None:
    """The pixels that are not ignored; None stands for all. `truth` is the target's labels or masks."""
    if ignore is None:
        return None
    if target.ndim == 3 and not 0 <= ignore < classes:
        return (native(target) != ignore).any(1) if _can_hold(target.dtype, ignore) else None
    return native(truth) != ignore if truth.ndim == 2 else native(truth[:, ignore]) != 1


def _can_hold(dtype: torch.dtype, value: int) -> bool:
    """Torch would wrap a value that does not fit: -1 equals 255 in uint8."""
    return dtype.is_floating_point or (
        dtype != torch.bool and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    )


def _validated(values: Tensor, counted: Array | None, classes: int) -> tuple[Tensor, Tensor]:
    """Labels within the classes, or bool masks that are 0 where ignored; and which images had an invalid value."""
    if values.ndim == 3:
        return as_mask(values if counted is None else values.where(tensor(counted)[:, None], values.new_zeros(())))
    labels = values.int().clamp_(0, classes - 1)
    invalid = native(labels) != native(values)
    return labels, tensor((invalid if counted is None else invalid & counted).any(1))


def _hits(first: Tensor, second: Tensor) -> Array:
    """The pixels at which the labels of one are among the labels or masks of the other."""
    if first.ndim == second.ndim:
        return native(first) == native(second)
    masks, labels = (first, second) if first.ndim == 3 else (second, first)
    return native(masks.gather(1, labels[:, None].long())[:, 0])


def _areas(values: Tensor, where: Array | None, classes: int) -> Tensor:
    """The pixels of each image and class. Labels count only at `where`; masks are already 0 elsewhere."""
    if values.ndim == 3:
        return mask_areas(values)
    size = len(values) * classes
    bins = native(values) + native(torch.arange(1, size + 1, classes, dtype=torch.int32, device=values.device)[:, None])
    if where is not None:
        bins *= where  # bin 0 takes the pixels that do not count
    return histogram(tensor(bins), size + 1, (size + 1,))[1:].view(-1, classes)


def _report(name: str, values: Tensor, findings: np.ndarray, images: Images, ignore: int | None) -> None:
    invalid, has_one, has_other, not_one_hot = findings.T
    if invalid.any():
        raise _refusal(name, values, int(invalid.argmax()), images, ignore)
    if (has_one & ~has_other & not_one_hot).any():
        warn(
            f"`{name}` looks like 0/1 masks in which some pixels have several classes or none. But floats are read as "
            f"scores, as in TorchMetrics, so each pixel gets exactly one class. To score masks, pass {name}.bool().",
            UserWarning,
        )


def _refusal(name: str, values: Tensor, row: int, images: Images, ignore: int | None) -> InputError:
    has_channels, where = values.ndim > len(images.shape), f"row {row} of this batch holds"
    if has_channels and holds_scores(values):
        return InputError(f"`{name}` must not be NaN, but {where} NaN. Look for a diverged model or a 0/0 upstream.")
    found = np.unique(native(values[row].cpu()))
    found = found[~np.isin(found, range(2 if has_channels else images.classes))].tolist()
    shown = ", ".join(map(str, ([each for each in found if each != ignore] or found)[:3]))
    if has_channels:
        expected = "masks of 0 and 1"
        fix = (
            "For class labels, pass input_format='index'. Threshold the scores of a single channel, and masks of 0 "
            "and 255, as in logits > 0."
        )
    else:
        expected = f"class labels from 0 to {images.classes - 1}"
        fix = "Check `num_classes`. Only `target` may mark pixels to leave out, with the label given as ignore_index=."
    return LabelError(f"`{name}` must hold {expected}, but {where} {shown}. {fix}")
