"""COCO's mean average precision: beside TorchMetrics and the fastest COCO libraries, and what its interval costs.

Every side starts from the tensors that a model gives, in batches of four images.
"""

import contextlib
import importlib
import io
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import exactmetrics as em
from benchmarks.measure import Case, compare

BATCH, DETECTIONS, CLASSES, HEIGHT, WIDTH = 4, 100, 80, 480, 640
KEYS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large"]
KEYS += ["mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"]


def scenes(images, scale, objects=7, with_masks=False):
    """Like COCO: few classes in an image, some crowds, and detections of which the better scored lie closer."""
    rng, preds, target = np.random.default_rng(0), [], []
    y, x = np.ogrid[:HEIGHT, :WIDTH]

    def anywhere(count):
        sizes = np.exp(rng.uniform(2.3, 5.7, (count, 1)) + rng.uniform(-0.3, 0.3, (count, 2)))
        return np.hstack([rng.random((count, 2)) * ([WIDTH, HEIGHT] - sizes), sizes])

    def image(boxes, **fields):
        fields["boxes"] = (np.round(boxes * 16) / 16).astype(np.float32)
        fields["boxes"][:, 2:] += fields["boxes"][:, :2]
        if with_masks:  # the ellipse within each box
            fields["masks"] = np.array(
                [(2 * (x - a) / w - 1) ** 2 < 1 - (2 * (y - b) / h - 1) ** 2 for a, b, w, h in boxes]
            )
        return {key: torch.from_numpy(value) for key, value in fields.items()}

    for _ in range(max(1, int(images * scale))):
        boxes = anywhere(count := 1 + rng.poisson(objects - 1))
        labels = rng.choice(rng.integers(CLASSES, size=1 + objects // 3), count)
        target.append(image(boxes, labels=labels, iscrowd=(rng.random(count) < 0.01).astype(np.int64)))
        seen, error = rng.integers(count, size=DETECTIONS), rng.uniform(0.02, 1, (DETECTIONS, 1))
        found, noise = boxes[seen], error * rng.normal(0, 0.5, (DETECTIONS, 4))
        found = np.hstack([found[:, :2] + noise[:, :2] * found[:, 2:], found[:, 2:] * np.exp(noise[:, 2:])])
        guesses = np.where(rng.random(DETECTIONS) < error[:, 0], rng.integers(CLASSES, size=DETECTIONS), labels[seen])
        scores = ((1 - error[:, 0]) ** 4 * rng.uniform(0.5, 1, DETECTIONS)).astype(np.float32)
        preds.append(image(found, labels=guesses, scores=scores))
    return preds, target


def fed(metric, preds, target):
    for start in range(0, len(preds), BATCH):
        metric.update(preds[start : start + BATCH], target[start : start + BATCH])
    return metric


def evaluated(make, kind, preds, target):
    value = fed(make(iou_type=kind), preds, target).compute()
    return [float(value[key]) for key in KEYS]


def stock_metric(**options):
    """It needs torchvision, which `make` puts beside the environment and off the path."""
    from torchmetrics.detection import mean_ap

    from tests.wrappers.vision import import_torchvision

    if "torchvision" not in sys.modules:
        sys.path.append(str(Path(sys.prefix) / "vision"))
        import_torchvision()
        mean_ap._TORCHVISION_AVAILABLE = True
    return mean_ap.MeanAveragePrecision(**options)


def coco_library(name, kind, preds, target):
    """Boxes go in as one array, which is the fastest way. Masks are encoded transposed, which spares a copy."""
    library, masks = importlib.import_module(name), importlib.import_module(f"{name}.mask")

    def table(images, column):
        number = np.repeat(np.arange(len(images)), [len(image["labels"]) for image in images])
        boxes, other, labels = (
            torch.cat([each[key] for each in images]).numpy() for key in ("boxes", column, "labels")
        )
        return np.column_stack([number, boxes[:, :2], boxes[:, 2:] - boxes[:, :2], other, labels])

    def entries(images, column, field, convert):
        found = [
            {"id": place, "image_id": int(number), "category_id": int(label), field: convert(other)}
            | ({"bbox": box, "area": box[2] * box[3]} if kind == "bbox" else {})
            for place, (number, *box, other, label) in enumerate(table(images, column).tolist(), 1)
        ]
        if kind == "segm":
            encoded = (mask for image in images for mask in masks.encode(image["masks"].numpy().view(np.uint8).T))
            for entry, mask in zip(found, encoded, strict=True):
                entry.update(segmentation=mask, area=int(masks.area(mask)))
        return found

    dataset = {
        "images": [{"id": number, "height": WIDTH, "width": HEIGHT} for number in range(len(target))],
        "annotations": entries(target, "iscrowd", "iscrowd", int),
        "categories": [{"id": label, "name": str(label)} for label in range(CLASSES)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth = library.COCO(dataset)
        results = truth.loadRes(table(preds, "scores") if kind == "bbox" else entries(preds, "scores", "score", float))
        evaluation = library.COCOeval(truth, results, kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats[:12])


def beside_each_peer(key, title, kind, make_data, target=None):
    case = partial(Case, title, make_data, partial(evaluated, em.MeanAveragePrecision, kind))
    libraries = {name: name.replace("-", "_") for name in ("hotcoco", "ultrafast-pycocotools")}
    return {
        # TorchMetrics' thresholds are rounded to float32, which moves its values.
        key: case({"TorchMetrics": partial(evaluated, stock_metric, kind)}, target, tolerance=5e-3),
        **{
            f"{key}_{module}": case({name: partial(coco_library, module, kind)}, tolerance=1e-12)
            for name, module in libraries.items()
        },
    }


CASES = {
    **beside_each_peer("map_boxes", "COCO mAP, 1,000 images x 100 boxes", "bbox", partial(scenes, 1000), 20),
    **beside_each_peer(
        "map_masks", "COCO mAP, 24 images x 100 masks of 480 x 640", "segm", partial(scenes, 24, with_masks=True)
    ),
}


def bounds(metric):
    estimate = em.interval(metric, replicates=1000, progress=False)["map"]
    return [float(estimate.low), float(estimate.high)]


def interval_case(images):
    return Case("", lambda scale: (fed(em.MeanAveragePrecision(), *scenes(images, scale)),), bounds, {})


def map_interval(repeats):
    """`em.interval` of COCO mAP alone, with 1,000 replicates and 100 boxes in each image."""
    yield "Images", "Time", "Memory"
    for images in (500, 5000):
        timing = compare(interval_case, images, 1)["ours"]
        yield f"{images:,}", f"{timing.seconds:.1f} s", f"{timing.megabytes:.0f} MB"


STUDIES = {"map_interval": map_interval}
