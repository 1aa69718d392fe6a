"""The classes that need torchvision, against replay and against pycocotools. A test runs this as a script.

TorchMetrics needs only torchvision's boxes and backbones, which are plain Python. PyPI's torchvision is built for
CUDA, so beside a CPU build of torch its compiled library does not load, and its import then trips over two
operators that the library would have declared. They are declared here, without any kernel: calling one raises.
"""

import importlib.util
import json
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch


def import_torchvision():
    found = importlib.util.find_spec("torchvision")
    assert found, "torchvision is missing: `make test` installs it in the folder `vision` of the environment"
    try:
        torch.ops.load_library(next(Path(found.origin).parent.glob("_C*.so")))
    except OSError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    importlib.import_module("torchvision")


def scenes(count):
    """Images with no to three objects, found roughly, and one false alarm. Scores tie, so order matters."""
    rng, preds, target = np.random.default_rng(0), [], []
    for number in range(count):
        corners = rng.integers(0, 100, (number % 4 + 1, 2))
        boxes = torch.from_numpy(np.hstack([corners, corners + rng.integers(20, 120, corners.shape)])).float()
        labels = torch.from_numpy(rng.integers(1, 3, len(boxes)))
        target.append({"boxes": boxes[1:], "labels": labels[1:]})
        found = boxes + torch.from_numpy(rng.integers(-6, 7, boxes.shape))
        preds.append({"boxes": found, "labels": labels, "scores": torch.from_numpy(rng.integers(1, 5, len(boxes)) / 4)})
    return {"preds": preds, "target": target}


def by_pycocotools(preds, target):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def dataset(images):
        objects = []
        for number, image in enumerate(images):
            for place, (left, top, right, bottom) in enumerate(image["boxes"].tolist()):
                box = [left, top, right - left, bottom - top]
                common = {"id": len(objects) + 1, "image_id": number, "bbox": box, "area": box[2] * box[3]}
                score = {"score": image["scores"][place].item()} if "scores" in image else {}
                objects.append({**common, **score, "category_id": image["labels"][place].item(), "iscrowd": 0})
        coco, numbers = COCO(), [{"id": number} for number in range(len(images))]
        coco.dataset = {"images": numbers, "annotations": objects, "categories": [{"id": 1}, {"id": 2}]}
        coco.createIndex()
        return coco

    evaluation = COCOeval(dataset(target), dataset(preds), "bbox")
    evaluation.params.iouThrs, evaluation.params.recThrs = (np.array(each) for each in THRESHOLDS.values())
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats


# COCO's own, in float64; TorchMetrics' defaults are rounded to float32.
THRESHOLDS = {"iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(), "rec_thresholds": np.linspace(0, 1, 101).tolist()}


def boxes(rng):
    return scenes(7)


def boxes_in_every_image(rng):
    """TorchMetrics' IoU by class fails on an image without objects."""
    return {name: [each for number, each in enumerate(images) if number % 4] for name, images in scenes(10).items()}


def outlines(rng):
    def filled(image):
        masks = torch.zeros(len(image["boxes"]), 28, 28, dtype=torch.bool)
        for mask, (left, top, right, bottom) in zip(masks, (image["boxes"] // 8).clamp(0).long().tolist(), strict=True):
            mask[top:bottom, left:right] = True
        return {**image, "masks": masks}

    return {name: list(map(filled, images)) for name, images in scenes(7).items()}


def photos(rng):
    return {name: torch.from_numpy(rng.random((7, 3, 32, 32))).float() for name in ("img1", "img2")}


CASES = [
    ("CompleteIntersectionOverUnion", {}, boxes),
    ("DistanceIntersectionOverUnion", {"respect_labels": False}, boxes),
    ("GeneralizedIntersectionOverUnion", {"iou_threshold": 0.5}, boxes),
    ("IntersectionOverUnion", {"class_metrics": True}, boxes_in_every_image),
    ("MeanAveragePrecision", {"class_metrics": True}, boxes),
    ("MeanAveragePrecision", {"iou_type": ("bbox", "segm")}, outlines),
    ("LearnedPerceptualImagePatchSimilarity", {"net_type": "squeeze", "normalize": True}, photos),
]


def prove(make, stock, inputs):
    """The class is reduced, and has the value of a replay in one chunk and in three."""
    import exactmetrics as em
    from tests.helpers import alone, assert_close

    assert make().reduce
    reduced = alone(make(), inputs)
    for size in 3, None:
        assert_close(reduced, alone(em.Exact(stock(), chunk_size=size), inputs), 1e-5)


def with_random_weights():
    """LPIPS would download its backbone."""
    import torchvision

    def build(weights):
        torch.manual_seed(0)
        return torchvision.models.squeezenet.squeezenet1_1()

    torchvision.models.squeezenet1_1 = build


def main():
    # TorchMetrics ships the weights of LPIPS in an old format, which torch 2.16 loads only with this setting.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    import_torchvision()  # before TorchMetrics, which imports it if it is there
    with_random_weights()

    import pytest
    from torchmetrics.detection import MeanAveragePrecision

    import exactmetrics as em
    from exactmetrics.wrappers._shared.generated import exact_class
    from tests.detection import beside_torchmetrics
    from tests.helpers import alone, assert_close, feed
    from tests.wrappers.stock import made

    warnings.simplefilter("error", em.InexactWarning)
    for case in CASES:
        prove(*made(case))

    inputs = scenes(13)
    stats = by_pycocotools(**inputs)
    generated = exact_class(MeanAveragePrecision)
    for make in lambda: generated(**THRESHOLDS), lambda: em.Exact(MeanAveragePrecision(**THRESHOLDS)):
        result = alone(metric := make(), inputs)
        assert 0.1 < result["map"] < 0.9
        assert_close([result[name] for name in ("map", "map_50", "map_75", "mar_100")], stats[[0, 1, 2, 8]], 1e-6)
        em.testing.assert_rank_invariant(make, **inputs)
        for holder in metric, metric.metric:
            with tempfile.TemporaryDirectory() as folder:
                holder.tm_to_coco(f"{folder}/run")
                written = json.loads(Path(folder, "run_preds.json").read_text())
            assert len(written) == sum(len(image["boxes"]) for image in inputs["preds"])

    for cls in generated, em.MeanAveragePrecision:
        assert cls()([], [])["map"].isnan()
        sliced = cls()
        sliced.update(**inputs, slices={"odd": torch.arange(13) % 2})
        large = em.by_slice(sliced)["map_large"]
        assert large[0] == -1 and large.macro == large[1] > 0  # the first slice has no large object
    beside_torchmetrics.check(MeanAveragePrecision, generated)

    def streamed(rank):
        metric = feed(em.Exact(MeanAveragePrecision(**THRESHOLDS), replay=False), inputs, rank, 3, batch_size=2)
        with pytest.warns(em.InexactWarning, match="order of its samples"):  # since scores tie
            return metric.compute()

    assert em.testing.simulate(3, streamed)[0]["mar_100"] == result["mar_100"]
    print("agrees with pycocotools")


if __name__ == "__main__":
    main()
