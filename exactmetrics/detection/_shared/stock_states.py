"""Converts between the columns that `images.Reader` makes and the states of TorchMetrics' class."""

from typing import Any

import torch
from torchmetrics import Metric

from ...core.compat.gradients import NoGradient
from ...core.state.columns import Chunk
from . import images

_SIDES = {"detection": "detections", "groundtruth": "objects"}  # the first word of a state's name, and our column
_COMMON = {"labels": "labels", "box": "boxes", "mask": "masks"}
_KEYS = {  # for each side, the second word of a state's name, and the key in an image's dict
    "detection": {**_COMMON, "scores": "scores"},
    "groundtruth": {**_COMMON, "area": "area", "crowds": "iscrowd"},
}
NAMES = [f"{side}_{state}" for side, keys in _KEYS.items() for state in keys]


class Twin(Metric):
    """Has the keys that TorchMetrics' class leaves in a checkpoint. That class cannot be built without torchvision."""

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)
        for name in NAMES:
            self.add_state(name, [])

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise NoGradient("a ranking of detections has none")

    def compute(self) -> None:
        pass


def read(name: str, kept: Chunk, iou_type: tuple[str, ...]) -> list[Any]:
    """The state of this name, with an entry for each image. Masks must have been kept."""
    side, state = name.split("_")
    key = _KEYS[side][state]
    if not kept or key in {key for kind, key in images.KEYS.items() if kind not in iou_type}:
        return []
    if key == "masks":
        sides = (image[side == "groundtruth"] for image in kept["masks"])
        return [tuple((tuple(mask["size"]), mask["counts"].encode()) for mask in masks) for masks in sides]
    column = images.COLUMNS["preds" if side == "detection" else "target"][key]
    dtype = torch.int64 if key in ("labels", "iscrowd") else torch.float64
    return [torch.from_numpy(rows[:, column].copy()).to(dtype) for rows in kept[_SIDES[side]]]


def as_images(states: dict[str, Any], side: str) -> list[images.Fields]:
    """The fields of each image, from the states that the generated class kept of it."""
    found: list[images.Fields] = [{} for _ in states[f"{side}_labels"]]
    for state, key in _KEYS[side].items():
        for image, entries in zip(found, states[f"{side}_{state}"], strict=True):
            if entries and key == "masks":
                image[key] = [{"size": list(size), "counts": counts.decode()} for size, counts in entries[0]]
            elif entries:
                image[key] = entries[0].reshape((-1, 4) if key == "boxes" else -1)
    return found
