"""The masks of one image: a tensor, or a list of COCO's run-length encodings, which a COCO library handles."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.inputs import RaggedInput, as_tensor, brief
from ...errors import InputError, ShapeError
from ...kernels.arrays import host
from ...kernels.dispatch import accelerator_of, send
from ...kernels.overlaps import mask_overlaps

Encoded = dict[str, Any]  # {"size": [height, width], "counts": a compressed string}
Masks = Tensor | list[Encoded]

BACKENDS = {"pycocotools": "pycocotools.mask", "faster_coco_eval": "faster_coco_eval.core.mask"}
_MOST_PIXELS = 2**32


def library(backend: str) -> Any:
    """The module that handles run-length encodings."""
    try:
        return importlib.import_module(BACKENDS[backend])
    except ImportError as error:
        raise InputError(
            f"Run-length encoded masks need {backend}, which is not installed. Install the `detection` extra, and "
            'leave backend="pycocotools". Boxes, and masks that are tensors, need no library.'
        ) from error


def checked(value: Any, count: int, name: str, backend: str) -> Masks:
    """`count` masks of one size. Without any mask, an empty list."""
    if isinstance(value, (list, tuple)) and all(isinstance(each, Mapping) for each in value):
        if len(value) != count:
            raise ShapeError(f"`{name}` has {len(value)} masks for {count} labels. Pass one mask for each label.")
        return [compressed(each, name, backend) for each in value]
    try:
        masks = as_tensor(value, name)
    except RaggedInput as error:  # these are not samples, which may differ in size
        raise ShapeError(f"{error} All masks of an image must have that image's size.") from None
    if not count and not masks.numel():
        return []
    if masks.ndim != 3 or len(masks) != count:
        raise ShapeError(
            f"`{name}` has shape {tuple(masks.shape)}; expected ({count}, height, width), with a mask for each label."
            + " Drop the channel axis with masks[:, 0]." * (masks.ndim == 4)
        )
    if masks.is_floating_point():
        raise InputError(f"`{name}` is {masks.dtype}; expected bool or uint8. For probabilities, pass masks > 0.5.")
    return masks


def compressed(mask: Mapping[str, Any], name: str, backend: str) -> Encoded:
    """A run-length encoding in one form. Its runs must cover its size: on any other, the libraries may never return."""
    try:
        (height, width), counts = map(int, mask["size"]), mask["counts"]
        counts = counts.encode() if isinstance(counts, str) else counts
        runs = _runs(counts) if isinstance(counts, bytes) else np.asarray(counts, np.int64)
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f'`{name}` holds {brief(mask)}; expected a run-length encoding, {{"size": [height, width], "counts": ...}}.'
        ) from None
    if min(height, width) < 0 or height * width >= _MOST_PIXELS:
        raise InputError(
            f"`{name}` holds an encoded mask of {height} x {width}; the COCO libraries count fewer than "
            f"{_MOST_PIXELS:,} pixels. Correct its size, or cut the image into tiles."
        )
    if runs.sum() != height * width or runs.min(initial=0) < 0:
        raise InputError(f'`{name}` holds a mask whose "counts" do not add up to its "size", {height} x {width}.')
    if not isinstance(counts, bytes):
        plain = {"size": [height, width], "counts": runs.tolist()}
        counts = library(backend).frPyObjects(plain, height, width)["counts"]
    return {"size": [height, width], "counts": counts.decode()}


def _runs(text: bytes) -> np.ndarray:
    """The run lengths in a compressed string.

    A character holds five bits of a signed number, lowest first, and a sixth that says whether more follow. From the
    fourth run on, the number is the difference from the run before the last.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero((codes & 32) == 0)
    if not len(ends) or ends[-1] != len(codes) - 1 or codes.min() < 0 or codes.max() > 63:
        raise ValueError
    lengths = np.diff(ends, prepend=-1)
    starts, bits = ends + 1 - lengths, codes & 31
    bits[ends] -= 2 * (bits[ends] & 16)
    runs = np.add.reduceat(bits << 5 * (np.arange(len(codes)) - starts.repeat(lengths)), starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def encoded(masks: Masks, backend: str) -> list[Encoded]:
    if isinstance(masks, list):
        return masks
    found = (library(backend).encode(np.asfortranarray(mask).view(np.uint8)) for mask in host(masks.bool()))
    return [{"size": list(masks.shape[1:]), "counts": each["counts"].decode()} for each in found]


def decoded(masks: list[Encoded], size: tuple[int, ...]) -> Tensor:
    """A uint8 tensor of shape (masks, *size). The runs go down the columns, and start with the background."""
    dense = np.empty((len(masks), *size), np.uint8)
    for place, mask in enumerate(masks):
        runs = _runs(mask["counts"].encode())
        dense[place] = (np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(size, order="F")
    return torch.from_numpy(dense)


def common_size(name: str, *sides: Masks) -> tuple[int, ...]:
    """The height and width of all these masks; zeros if there is none."""
    sizes: set[tuple[int, ...]] = set()
    for side in sides:
        sizes.update([tuple(side.shape[1:])] if isinstance(side, Tensor) else (tuple(each["size"]) for each in side))
    if len(sizes) > 1:
        raise ShapeError(
            f"The masks of {name} have the sizes {' and '.join(map(str, sorted(sizes)))}. Resize the predicted masks "
            "to the size of the ground truth."
        )
    return sizes.pop() if sizes else (0, 0)


def overlaps(found: Masks, true: Masks, wanted: Tensor, name: str, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """As `mask_overlaps`, for masks in either form. It runs on the masks' device, and does not wait for that."""
    size = common_size(name, found, true)
    if isinstance(found, list) and isinstance(true, list):
        return _of_encodings(found, true, wanted, backend)
    device = accelerator_of([found, true]) or torch.device("cpu")
    dense = (side if isinstance(side, Tensor) else decoded(side, size) for side in (found, true))
    return mask_overlaps(*(send(each, device) for each in (*dense, wanted)))


def _of_encodings(
    found: list[Encoded], true: list[Encoded], wanted: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    first, second = (np.array([library(backend).area(mask) for mask in side], np.int64) for side in (found, true))
    shared = np.zeros(wanted.shape, np.int64)
    if shared.size:  # the IoU with a crowd is the share of the detection that lies within it
        shares = np.asarray(library(backend).iou(found, true, [1] * len(true))).clip(0)
        shared[:] = np.rint(shares * first[:, None])
    return send(torch.from_numpy(shared), wanted.device) * wanted, torch.from_numpy(first), torch.from_numpy(second)
