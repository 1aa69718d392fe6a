"""Checks a batch of images, and turns each into what is kept of it. All of that stays on the host.

| Column | For each image |
|---|---|
| "detections", "objects" | a float64 table with a row for each; the constants below name its columns |
| "target" | a checksum of the objects |
| "overlaps", with masks | a row (detection, object, pixels in common) for each pair that overlaps and could match |
| "masks", with `keep_masks` | the run-length encodings of the detections, and those of the objects |
"""

import itertools
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.inputs import as_tensor, brief
from ...core.state.columns import Chunk
from ...distributed.codec import as_bytes
from ...errors import InputError, LabelError, ShapeError, warn
from ...kernels.arrays import HALVES, host
from ...kernels.dispatch import accelerator_of, can_read, send
from . import masks

LABEL, X, Y, WIDTH, HEIGHT, PIXELS, AREA = range(7)  # PIXELS is the mask's area; AREA is as given, or else 0
BOX = slice(X, HEIGHT + 1)
SCORE = CROWD = 7  # the last column, of the detections and of the objects

KEYS = {"bbox": "boxes", "segm": "masks"}  # what each IoU type reads of an image

_SIDES = ("preds", "target")
COLUMNS: dict[str, dict[str, Any]] = {
    "preds": {"labels": LABEL, "boxes": BOX, "pixels": PIXELS, "detection_area": AREA, "scores": SCORE},
    "target": {"labels": LABEL, "boxes": BOX, "pixels": PIXELS, "area": AREA, "iscrowd": CROWD},
}
_OPTIONAL = ("detection_area", "area", "iscrowd")
EMPTY = dict.fromkeys(["labels", "boxes", "masks", "scores"], ())

Fields = dict[str, Any]  # one image's tensors, by key


def as_images(preds: Any, target: Any) -> tuple[list[Any], list[Any]]:
    """Two lists of one length."""
    for name, value in zip(_SIDES, (preds, target), strict=True):
        if isinstance(value, (Mapping, Tensor, str)) or not isinstance(value, Iterable):
            raise InputError(
                f"`{name}` must be a list with a dict for each image, got a {type(value).__name__}. Put a single "
                "image in a list too."
            )
    preds, target = list(preds), list(target)
    if len(preds) != len(target):
        raise ShapeError(
            f"`preds` has {len(preds)} images but `target` has {len(target)}. An image without detections or objects "
            "needs a dict too, with empty tensors."
        )
    return preds, target


def only(images: list[Any], wanted: list[bool]) -> list[Any]:
    """With an empty image in place of each one that is not wanted."""
    return [image if is_wanted else EMPTY for image, is_wanted in zip(images, wanted, strict=True)]


@dataclass
class Reader:
    """Reads batches for a metric with these arguments."""

    box_format: str
    iou_type: tuple[str, ...]
    average: str
    backend: str
    keep_masks: bool

    def read(self, preds: list[Any], target: list[Any]) -> Chunk:
        """The columns of a batch. It waits for a device once, or for every image with `keep_masks`."""
        geometry = [KEYS[each] for each in self.iou_type]
        found = [
            self._fields(each, f"preds[{n}]", [*geometry, "scores", "detection_area"]) for n, each in enumerate(preds)
        ]
        true = [self._fields(each, f"target[{n}]", [*geometry, "area", "iscrowd"]) for n, each in enumerate(target)]
        halves = {image["boxes"].dtype for image in true if "boxes" in image}.intersection(HALVES)
        columns = self.columns(found, true)
        for side, name in zip(_SIDES, ("detections", "objects"), strict=True) if preds else ():
            self._check_values(columns[name], side)  # type: ignore[arg-type]
        for dtype in halves:
            _warn_if_coarse(np.concatenate(columns["objects"]), dtype)
        return columns

    def columns(self, found: list[Fields], true: list[Fields], box_format: str | None = None) -> Chunk:
        """From fields whose shapes are right. With `box_format`, their boxes have been converted to that."""
        columns: Chunk = {}
        if has_masks := "segm" in self.iou_type:
            pairs = [self._measure_masks(*image, f"image {n}") for n, image in enumerate(zip(found, true, strict=True))]
            if self.keep_masks:
                columns["masks"] = [[masks.encoded(side, self.backend) for side in pair] for pair in pairs]
        _move_to_host([*found, *true])
        if has_masks:
            columns["overlaps"] = [_entries(image["shared"]) for image in found]
        columns["detections"] = _tables(found, "preds", box_format or self.box_format)
        columns["objects"] = objects = _tables(true, "target", box_format or self.box_format)
        columns["target"] = torch.from_numpy(np.array([self._checksum(each) for each in objects], np.int64))
        return columns

    def _fields(self, image: Any, name: str, keys: list[str]) -> Fields:
        if type(image) is not dict and not isinstance(image, Mapping):
            raise InputError(f"`{name}` must be a dict of one image's tensors, got {brief(image)}.")
        fields, count = {}, 0
        for key in ("labels", *keys):
            if (value := image.get(key)) is None:
                if key in _OPTIONAL:
                    continue
                raise InputError(
                    f"`{name}` has no {key!r}, which iou_type={self.iou_type} needs. It has {list(image)}."
                )
            if key == "masks":
                fields[key] = masks.checked(value, count, f"{name}['masks']", self.backend)
                continue
            value = as_tensor(value, f"{name}[{key!r}]")
            count = value.numel() if key == "labels" else count
            if value.shape != (shape := (count, 4) if key == "boxes" else (count,)):
                if count or value.numel():
                    raise ShapeError(
                        f"`{name}[{key!r}]` has shape {tuple(value.shape)}; expected {shape}, since the image has "
                        f"{count} labels."
                    )
                value = value.reshape(shape)
            fields[key] = value
        return fields

    def _measure_masks(self, found: Fields, true: Fields, name: str) -> tuple[masks.Masks, masks.Masks]:
        """Takes the masks out of the fields, and puts their areas and overlaps in."""
        pair = found.pop("masks"), true.pop("masks")
        device = accelerator_of([found["labels"], true["labels"]]) or torch.device("cpu")
        wanted = send(found["labels"], device).long()[:, None] == send(true["labels"], device).long()
        if self.average == "micro":
            wanted = torch.ones_like(wanted)
        found["shared"], found["pixels"], true["pixels"] = masks.overlaps(*pair, wanted, name, self.backend)
        return pair

    def _checksum(self, objects: np.ndarray) -> int:
        """A checksum of one image's objects in float32, so that rows stored by the generated class match ours."""
        with np.errstate(over="ignore"):
            numbers = objects.astype(np.float32) + 0  # gives zeros one sign
        if self.box_format == "cxcywh":
            numbers[:, WIDTH : HEIGHT + 1] = 0
        return zlib.crc32(numbers.tobytes())

    def _check_values(self, tables: list[np.ndarray], side: str) -> None:
        table = np.concatenate(tables)

        def refuse(bad: np.ndarray, key: str, fault: str, error: type[InputError] = InputError) -> None:
            if bad.any():
                image, row = [(n, row) for n, each in enumerate(tables) for row in range(len(each))][bad.argmax()]
                raise error(f"`{side}[{image}][{key!r}][{row}]` {fault}")

        labels = table[:, LABEL]
        refuse(
            (labels != np.floor(labels)) | (abs(labels) >= 2**53), "labels", "is no integer below 2**53.", LabelError
        )
        if not np.isfinite(table).all():
            for key, column in COLUMNS[side].items():
                bad = np.isnan(table[:, column]) if key == "scores" else ~np.isfinite(table[:, column])
                fault = "is NaN or infinite. Look for a diverged model, or for an overflow in half precision."
                refuse(bad.reshape(len(table), -1).any(1), key, fault)
        if side == "target":
            refuse(is_inverted(table), "boxes", f"has a negative width or height {format_advice(self.box_format)}")


def is_inverted(table: np.ndarray) -> np.ndarray:
    return np.minimum(table[:, WIDTH], table[:, HEIGHT]) < 0


def format_advice(box_format: str) -> str:
    return (
        f"when read as {box_format!r}. Pass the box_format that the boxes are in (those of COCO files and coco_to_tm "
        "are 'xywh'), or correct them."
    )


def measured_areas(rows: np.ndarray, of_masks: bool) -> np.ndarray:
    return rows[:, PIXELS] if of_masks else rows[:, WIDTH] * rows[:, HEIGHT]


def areas(rows: np.ndarray, of_masks: bool) -> np.ndarray:
    """The areas that decide between small, medium and large: as given, or else as measured."""
    return np.where(rows[:, AREA] > 0, rows[:, AREA], measured_areas(rows, of_masks))


def fingerprints(detections: Any) -> Tensor:
    """A few numbers for each image, which are close where two ranks have the same predictions."""
    totals = [each[:, X:].clip(-1e9, 1e9).sum(0) for each in detections]
    return torch.from_numpy(np.array(totals).reshape(len(totals), SCORE))


def _move_to_host(images: list[Fields]) -> None:
    """Replaces each tensor with an array. Those on a device come in one copy."""
    remote: dict[torch.device, list[tuple[Fields, str]]] = {}
    for fields in images:
        for key, value in fields.items():
            if can_read(value):
                fields[key] = host(value)
            else:
                remote.setdefault(value.device, []).append((fields, key))
    for places in remote.values():
        places.sort(key=lambda place: -place[0][place[1]].itemsize)  # so that every tensor stays aligned
        tensors = [fields[key] for fields, key in places]
        pieces = torch.cat([as_bytes(each) for each in tensors]).cpu().split([each.nbytes for each in tensors])
        for (fields, key), tensor, piece in zip(places, tensors, pieces, strict=True):
            fields[key] = host(piece.view(tensor.dtype).view(tensor.shape))


def _entries(matrix: np.ndarray) -> np.ndarray:
    places = matrix.nonzero()
    return np.column_stack([*places, matrix[places]])


def _tables(images: list[Fields], side: str, box_format: str) -> list[np.ndarray]:
    """Boxes are widened to float64 first and converted then, so that their dtype adds no rounding."""
    ends = list(itertools.accumulate((len(image["labels"]) for image in images), initial=0))
    table = np.zeros((ends[-1], SCORE + 1))
    tables = [table[start:end] for start, end in itertools.pairwise(ends)]
    for rows, image in zip(tables, images, strict=True):
        for key, column in COLUMNS[side].items():
            if key in image:
                rows[:, column] = image[key]
    with np.errstate(invalid="ignore"):  # infinite boxes are refused later
        for corner, size in (X, WIDTH), (Y, HEIGHT):
            if box_format == "xyxy":
                table[:, size] -= table[:, corner]
            elif box_format == "cxcywh":
                table[:, corner] -= table[:, size] / 2
    return tables


def _warn_if_coarse(objects: np.ndarray, dtype: torch.dtype) -> None:
    limit = 2 / torch.finfo(dtype).eps
    if (objects[:, X : Y + 1] + objects[:, WIDTH : HEIGHT + 1] > limit).any():
        warn(
            f"The boxes of `target` are {dtype}, which cannot hold every pixel beyond {limit:.0f}, so the ground truth "
            'has been rounded. Keep it in float32; in Lightning, use a "-mixed" precision instead of a "-true" one.',
            UserWarning,
        )
