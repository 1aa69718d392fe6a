"""Reads and writes COCO's JSON files: the ground truth, and a list of results."""

import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from ...core.inputs import as_integers, brief
from ...errors import InputError, warn
from . import images, masks
from .images import BOX, CROWD, LABEL, PIXELS, SCORE

Images = list[dict[str, Any]]

_MOST_DECODED_BYTES = 4e9  # unless the caller asks for more
_PLACEHOLDER = [{"id": 0, "name": "0"}]  # the categories that TorchMetrics writes, whatever the labels are
_LARGEST_COORDINATE = 10**6  # the libraries visit every pixel along a polygon's edges


def read(
    results: Any, truth: Any, iou_type: tuple[str, ...], backend: str, decode: bool | None, area_rule: str | None
) -> tuple[Images, Images]:
    """The predictions and targets of every image that the ground truth lists, in the order of their ids."""
    results, truth = _loaded(results), _loaded(truth)
    if not isinstance(results, list) or not isinstance(truth, dict) or "images" not in truth:
        raise InputError(
            '`coco_preds` must hold a list of results, and `coco_target` a dict with "images" and "annotations". Got '
            f"{brief(results)} and {brief(truth)}."
        )
    try:
        preds, target = _images(results, truth, iou_type, backend, area_rule)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"An entry of the COCO files has no {error}, which iou_type={iou_type} needs.") from error
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"An entry of the COCO files is not in COCO's format: {error}.") from error
    if "segm" in iou_type:
        pixels = sum(math.prod(mask["size"]) for image in (*preds, *target) for mask in image["masks"])
        if decode or (decode is None and pixels <= _MOST_DECODED_BYTES):
            for number, (found, true) in enumerate(zip(preds, target, strict=True)):
                size = masks.common_size(f"image {number}", found["masks"], true["masks"])
                found["masks"], true["masks"] = masks.decoded(found["masks"], size), masks.decoded(true["masks"], size)
    return preds, target


def _images(
    results: list[Any], truth: Any, iou_type: tuple[str, ...], backend: str, area_rule: str | None
) -> tuple[Images, Images]:
    listed = {image["id"]: image for image in truth["images"]}
    found, true = _by_image(results), _by_image(_of_listed_categories(truth))
    if unknown := [key for key in found if key not in listed]:
        raise InputError(
            f"`coco_preds` has results for the image {unknown[0]!r}, which `coco_target` does not list. Its ids are "
            f"{brief(list(listed))}. Pass the ground truth of these results."
        )
    sized_by = _sized_by(results, area_rule)
    preds, target = [], []
    for key in sorted(listed):
        detections, objects = found.get(key, []), true.get(key, [])
        scores, crowds = [each["score"] for each in detections], [each.get("iscrowd", 0) for each in objects]
        areas = [_as_given(each["area"]) if "area" in each else 0 for each in objects]
        preds.append({**_shapes(detections, listed[key], iou_type, backend), "scores": _column(scores)})
        if sized_by and iou_type != (sized_by,):
            sizes = [_as_given(_area(each, sized_by, listed[key], backend)) for each in detections]
            preds[-1]["detection_area"] = _column(sizes)
        target.append(_shapes(objects, listed[key], iou_type, backend))
        target[-1].update(iscrowd=_column(crowds).long(), area=_column(areas))
    return preds, target


def _of_listed_categories(truth: Any) -> list[Any]:
    """The annotations that pycocotools would evaluate. A file that does not name its categories keeps them all."""
    categories, annotations = truth.get("categories"), truth["annotations"]
    if not categories or categories == _PLACEHOLDER:
        return annotations
    listed = {each["id"] for each in categories}
    kept = [each for each in annotations if each["category_id"] in listed]
    if len(kept) < len(annotations):
        warn(
            f'{len(annotations) - len(kept):,} annotations of `coco_target` have a category that its "categories" do '
            "not list. They are left out, as in pycocotools. Add those categories, or remove the annotations.",
            UserWarning,
        )
    return kept


def _sized_by(results: list[Any], area_rule: str | None) -> str | None:
    """The IoU type whose areas pycocotools' `loadRes` gives to all detections; None if each type keeps its own."""
    if not results or area_rule == "compared" or (area_rule is None and "area_segm" in results[0]):
        return None
    return "bbox" if results[0].get("bbox") else "segm"


def _as_given(area: float) -> float:
    """Replaces an area of 0 with the smallest float, since `update` takes 0 to mean that no area was given."""
    return area or math.ulp(0)


def _area(entry: Any, kind: str, image: Any, backend: str) -> float:
    if kind == "bbox":
        return math.prod(_box(entry, image, backend)[2:])
    return float(masks.library(backend).area(_mask(entry, image, backend)))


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
    try:
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError):
        raise ValueError(f"expected a number for each entry, or four for each box, got {brief(values)}") from None


def _shapes(entries: list[Any], image: Any, iou_type: tuple[str, ...], backend: str) -> dict[str, Any]:
    """The labels, and the boxes or masks."""
    fields: dict[str, Any] = {"labels": as_integers(_column([each["category_id"] for each in entries]), "category_id")}
    if "bbox" in iou_type:
        fields["boxes"] = _column([_box(each, image, backend) for each in entries]).reshape(len(entries), 4)
    if "segm" in iou_type:
        fields["masks"] = [_mask(each, image, backend) for each in entries]
    return fields


def _box(entry: Any, image: Any, backend: str) -> list[float]:
    """As in pycocotools, an entry without a box gets that of its mask."""
    if entry.get("bbox") or "segmentation" not in entry:
        return entry["bbox"]
    return masks.library(backend).toBbox(_mask(entry, image, backend)).tolist()


def _mask(entry: Any, image: Any, backend: str) -> masks.Encoded:
    """As in pycocotools, a result without a mask gets its box filled."""
    if "segmentation" not in entry and "score" in entry and "bbox" in entry:
        x, y, width, height = entry["bbox"]
        mask = [[x, y, x, y + height, x + width, y + height, x + width, y]]
    else:
        mask = entry["segmentation"]
    if isinstance(mask, list):
        if not mask or not all(abs(number) < _LARGEST_COORDINATE for polygon in mask for number in polygon):
            raise InputError(
                f"The image {image['id']!r} has the segmentation {brief(mask)}; expected polygons with coordinates "
                f'below {_LARGEST_COORDINATE:,}, or a run-length encoding. For boxes alone, pass iou_type="bbox".'
            )
        # Fewer than three corners cover no pixel, and the libraries would take four numbers for a box.
        polygons, library = [each for each in mask if len(each) >= 6] or [[0] * 6], masks.library(backend)
        mask = library.merge(library.frPyObjects(polygons, image["height"], image["width"]))
    return masks.compressed(mask, f"image {image['id']!r}", backend)


def write(name: str, kept: dict[str, Any], iou_type: tuple[str, ...]) -> None:
    """The images are numbered from 0. With masks, `kept` must have them."""
    listed: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (detections, objects) in enumerate(
        zip(kept.get("detections", ()), kept.get("objects", ()), strict=True)
    ):
        listed.append({"id": number})
        for side, (entries, rows) in enumerate([(results, detections), (annotations, objects)]):
            areas = images.areas(rows, "segm" in iou_type).tolist()
            for place, (row, area) in enumerate(zip(rows.tolist(), areas, strict=True)):
                entry = {"id": len(entries) + 1, "image_id": number, "category_id": int(row[LABEL]), "area": area}
                entry |= (
                    {"score": row[SCORE], "iscrowd": 0} if entries is results else {"iscrowd": int(row[CROWD] != 0)}
                )
                if "bbox" in iou_type:
                    entry["bbox"] = row[BOX]
                if "segm" in iou_type:
                    entry["segmentation"] = mask = kept["masks"][number][side][place]
                    listed[-1]["height"], listed[-1]["width"] = mask["size"]
                if len(iou_type) > 1:  # as TorchMetrics writes them
                    entry.update(area_bbox=math.prod(row[BOX][2:]), area_segm=row[PIXELS])
                entries.append(entry)
    labels = sorted({entry["category_id"] for entry in (*results, *annotations)})
    categories = [{"id": label, "name": str(label)} for label in labels]
    truth = {"info": {}, "images": listed, "annotations": annotations, "categories": categories}
    Path(f"{name}_preds.json").write_text(json.dumps(results))
    Path(f"{name}_target.json").write_text(json.dumps(truth))
