"""Reads and writes COCO's JSON files: the ground truth, and a list of results."""

import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from ...core.inputs import as_integers, brief
from ...errors import InputError
from . import images, masks
from .images import BOX, CROWD, HEIGHT, LABEL, PIXELS, SCORE, WIDTH

Images = list[dict[str, Any]]


def read(results: Any, truth: Any, iou_type: tuple[str, ...], backend: str, decode: bool) -> tuple[Images, Images]:
    """The predictions and targets of every image that the ground truth lists, in the order of their ids."""
    results, truth = _loaded(results), _loaded(truth)
    if not isinstance(results, list) or not isinstance(truth, dict) or "images" not in truth:
        raise InputError(
            '`coco_preds` must hold a list of results, and `coco_target` a dict with "images" and "annotations". Got '
            f"{brief(results)} and {brief(truth)}."
        )
    try:
        listed = dict(sorted(((image["id"], image) for image in truth["images"]), key=lambda entry: entry[0]))
        found, true = _by_image(results), _by_image(truth.get("annotations", []))
        if unknown := [key for key in found if key not in listed]:
            raise InputError(
                f"`coco_preds` has results for the image {unknown[0]!r}, which `coco_target` does not list. Its ids "
                f"are {brief(list(listed))}. Pass the ground truth of these results."
            )
        preds, target = [], []
        for key, image in listed.items():
            detections, objects = found.get(key, []), true.get(key, [])
            preds.append({"scores": _column([each["score"] for each in detections])})
            target.append(
                {
                    "iscrowd": _column([each.get("iscrowd", 0) for each in objects]).long(),
                    # To `update`, 0 means that no area was given.
                    "area": _column([(each["area"] or math.ulp(0)) if "area" in each else 0 for each in objects]),
                }
            )
            for fields, entries in (preds[-1], detections), (target[-1], objects):
                fields.update(_shapes(entries, image, iou_type, backend, decode))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"An entry of the COCO files has no {error}, which iou_type={iou_type} needs.") from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"An entry of the COCO files is not in COCO's format: {error}.") from error
    return preds, target


def _loaded(file: Any) -> Any:
    if not isinstance(file, (str, os.PathLike)):
        return file
    try:
        return json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise InputError(f"{os.fspath(file)} is not a JSON file: {error}.") from error


def _by_image(entries: list[Any]) -> dict[Any, list[Any]]:
    grouped: dict[Any, list[Any]] = {}
    for entry in entries:
        grouped.setdefault(entry["image_id"], []).append(entry)
    return grouped


def _column(values: list[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _shapes(entries: list[Any], image: Any, iou_type: tuple[str, ...], backend: str, decode: bool) -> dict[str, Any]:
    """The labels, and the boxes or masks. As in pycocotools, a mask can stand for its box, and a box for a mask."""
    fields: dict[str, Any] = {"labels": as_integers(_column([each["category_id"] for each in entries]), "category_id")}
    if "bbox" in iou_type:
        fields["boxes"] = _column([_box(each, image, backend) for each in entries]).reshape(len(entries), 4)
    if "segm" in iou_type:
        found = [_mask(each.get("segmentation") or _outline(*each["bbox"]), image, backend) for each in entries]
        size = masks.common_size(f"the image {image['id']!r}", found)
        fields["masks"] = masks.decoded(found, size) if decode else found
    return fields


def _box(entry: Any, image: Any, backend: str) -> list[float]:
    if entry.get("bbox") or "segmentation" not in entry:
        return entry["bbox"]
    return masks.library(backend).toBbox(_mask(entry["segmentation"], image, backend)).tolist()


def _outline(x: float, y: float, width: float, height: float) -> list[list[float]]:
    return [[x, y, x, y + height, x + width, y + height, x + width, y]]


def _mask(segmentation: Any, image: Any, backend: str) -> masks.Encoded:
    if isinstance(segmentation, list):
        # Fewer than three corners cover no pixel, and the libraries would take four numbers for a box.
        polygons = [each for each in segmentation if len(each) >= 6] or [[0] * 6]
        library = masks.library(backend)
        segmentation = library.merge(library.frPyObjects(polygons, image["height"], image["width"]))
    return masks.compressed(segmentation, f"image {image['id']!r}", backend)


def write(name: str, kept: dict[str, Any], iou_type: tuple[str, ...]) -> None:
    """The images are numbered from 0. With masks, `kept` must have them."""
    listed: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (detections, objects) in enumerate(zip(kept["detections"], kept["objects"], strict=True)):
        found = [
            {"score": row[SCORE], "area": row[PIXELS] if "segm" in iou_type else row[WIDTH] * row[HEIGHT], "iscrowd": 0}
            for row in detections.tolist()
        ]
        sizes = zip(images.areas(objects, iou_type).tolist(), objects[:, CROWD].tolist(), strict=True)
        true = [{"area": area, "iscrowd": int(crowd != 0)} for area, crowd in sizes]
        listed.append({"id": number})
        for side, (entries, rows, details) in enumerate([(results, detections, found), (annotations, objects, true)]):
            for place, (row, entry) in enumerate(zip(rows.tolist(), details, strict=True)):
                entries.append({"id": len(entries) + 1, "image_id": number, "category_id": int(row[LABEL]), **entry})
                if "bbox" in iou_type:
                    entries[-1]["bbox"] = row[BOX]
                if "segm" in iou_type:
                    entries[-1]["segmentation"] = mask = kept["masks"][number][side][place]
                    listed[-1]["height"], listed[-1]["width"] = mask["size"]
    labels = sorted({entry["category_id"] for entry in (*results, *annotations)})
    categories = [{"id": label, "name": str(label)} for label in labels]
    truth = {"info": {}, "images": listed, "annotations": annotations, "categories": categories}
    Path(f"{name}_preds.json").write_text(json.dumps(results))
    Path(f"{name}_target.json").write_text(json.dumps(truth))
