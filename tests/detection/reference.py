"""Random scenes, and what pycocotools makes of them. The device tests use the scenes, and must run without it."""

import contextlib
import io

import numpy as np
import torch

SIZES = ["small", "medium", "large"]


def scenes(rng, count, labels=(1, 7, 90), objects=5, masks=False, score_steps=8, grid=8, every_label=False):
    """Boxes by their corners, of all three sizes, with crowds, given areas, and images that lack either side.

    The coordinates lie on a grid and the scores take few values, so that IoUs tie and meet thresholds, and scores tie.
    With `every_label`, each image has a false alarm of each class.
    """

    def anywhere(number):
        corners = rng.integers(0, 64 // grid, (number, 2))
        return grid * np.hstack([corners, corners + rng.integers(1, 160 // grid, (number, 1)) + [0, 1]])

    def image(boxes, classes, **more):
        fields = {"boxes": boxes.astype(np.float32), "labels": classes, **more}
        if masks:  # the images differ in size
            y, x = np.ogrid[: 200 + len(target) % 3, :190]
            left, top, right, bottom = boxes.T[..., None, None]
            fields["masks"] = (left <= x) & (x < right) & (top <= y) & (y < bottom) & (x + y > left + top + 9)
        return {key: torch.from_numpy(value) for key, value in fields.items()}

    preds, target = [], []
    for _ in range(count):
        boxes = anywhere(rng.integers(objects + 1))
        classes = rng.choice(labels, len(boxes))
        seen = rng.integers(len(boxes), size=rng.integers(2 * len(boxes) + 1)) if len(boxes) else np.zeros(0, int)
        alarms = anywhere(len(labels) if every_label else rng.integers(3))
        found = np.vstack([boxes[seen] + grid * rng.integers(0, 2, (len(seen), 4)) * [-1, -1, 1, 1], alarms])
        guesses = np.append(classes[seen], labels if every_label else rng.choice(labels, len(alarms)))
        scores = (rng.integers(score_steps, size=len(found)) / score_steps).astype(np.float32)
        preds.append(image(found, guesses, scores=scores))
        more = {"iscrowd": (rng.random(len(boxes)) < 0.15).astype(np.int64)} if rng.random() < 0.7 else {}
        if rng.random() < 0.3:
            more["area"] = rng.choice([500.0, 32.0**2, 5000.0, 96.0**2, 20000.0], len(boxes))
        target.append(image(boxes, classes, **more))
    return {"preds": preds, "target": target}


def encode(mask):
    from pycocotools import mask as coco_masks

    return coco_masks.encode(np.asfortranarray(mask.numpy().astype(np.uint8)))


def as_coco(images, labels, kind, kinds, box_format, micro):
    from pycocotools.coco import COCO

    entries = []
    for number, image in enumerate(images):
        for place, label in enumerate(image["labels"].tolist()):
            entry = {"id": len(entries) + 1, "image_id": number, "category_id": 0 if micro else label}
            if "bbox" in kinds:
                a, b, c, d = image["boxes"][place].tolist()
                box = {"xyxy": [a, b, c - a, d - b], "xywh": [a, b, c, d], "cxcywh": [a - c / 2, b - d / 2, c, d]}
                entry.update(bbox=box[box_format], area=box[box_format][2] * box[box_format][3])
            if "segm" in kinds:
                entry["segmentation"] = encode(image["masks"][place])
                if kind == "segm" or "scores" not in image:
                    entry["area"] = int(image["masks"][place].sum())
            for key, name in ("scores", "score"), ("area", "area"), ("iscrowd", "iscrowd"):
                if key in image:
                    entry[name] = image[key][place].item()
            entries.append({"iscrowd": 0, **entry})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number, "height": 1, "width": 1} for number in range(len(images))],
        "annotations": entries,
        "categories": [{"id": label} for label in ([0] if micro else labels)],
    }
    coco.createIndex()
    return coco


def evaluated(truth, results, kind, **parameters):
    from pycocotools.cocoeval import COCOeval

    evaluation = COCOeval(truth, results, kind)
    vars(evaluation.params).update({name: value for name, value in parameters.items() if value is not None})
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def mean(values):
    return values[values > -1].mean() if (values > -1).any() else -1.0


def by_pycocotools(
    preds,
    target,
    box_format="xyxy",
    iou_type="bbox",
    iou_thresholds=None,
    rec_thresholds=None,
    max_detection_thresholds=(1, 10, 100),
    class_metrics=False,
    extended_summary=False,
    average="macro",
):
    """The whole dict. It averages pycocotools' tables itself, since `summarize` knows only the default limits."""
    kinds, limits = [iou_type] if isinstance(iou_type, str) else iou_type, sorted(max_detection_thresholds)
    labels = sorted({label for image in (*preds, *target) for label in image["labels"].tolist()})

    def run(kind, micro):
        with contextlib.redirect_stdout(io.StringIO()):
            sides = (as_coco(images, labels, kind, kinds, box_format, micro) for images in (target, preds))
            return evaluated(*sides, kind, iouThrs=iou_thresholds, recThrs=rec_thresholds, maxDets=limits)

    value = {"classes": labels[0] if len(labels) == 1 else labels}
    for kind in kinds:
        evaluation = run(kind, average == "micro")
        precision, recall = evaluation.eval["precision"][..., -1], evaluation.eval["recall"]
        thresholds = np.array(evaluation.params.iouThrs)
        entries = {
            "map": mean(precision[..., 0]),
            "map_50": mean(precision[thresholds == 0.5][..., 0]),
            "map_75": mean(precision[thresholds == 0.75][..., 0]),
            **{f"map_{size}": mean(precision[..., place]) for place, size in enumerate(SIZES, 1)},
            **{f"mar_{size}": mean(recall[..., place, -1]) for place, size in enumerate(SIZES, 1)},
            **{f"mar_{limit}": mean(recall[..., 0, place]) for place, limit in enumerate(limits)},
        }
        if extended_summary:
            entries.update({name: evaluation.eval[name] for name in ("precision", "recall", "scores")})
            entries["ious"] = {key: np.squeeze(x) if np.size(x) == 1 else x for key, x in evaluation.ious.items()}
        tables = (run(kind, False) if class_metrics and average == "micro" else evaluation).eval
        for name, table in ("map", "precision"), (f"mar_{limits[-1]}", "recall"):
            classes = range(len(labels) if class_metrics else 0)
            found = np.squeeze([mean(tables[table][..., place, 0, -1]) for place in classes])
            entries[f"{name}_per_class"] = found if class_metrics else -1.0
        value.update({f"{kind}_" * (len(kinds) > 1) + name: entry for name, entry in entries.items()})
    return value
