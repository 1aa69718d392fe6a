"""Every entry against pycocotools, and what weights, slices and replicates make of them."""

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.analysis import draws, labels
from exactmetrics.detection._shared import matching
from tests.detection.reference import by_pycocotools, encode, scenes
from tests.helpers import alone, assert_close, bits, take

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*detections of one class")
EVERYTHING = {"class_metrics": True, "extended_summary": True}


def check(inputs, **options):
    value = alone(em.MeanAveragePrecision(**options), inputs)
    assert_close(value, by_pycocotools(**inputs, **options))
    return value


def changed(inputs, key, change, sides=("preds", "target")):
    return {
        side: [{**image, key: change(image[key])} if side in sides else image for image in images]
        for side, images in inputs.items()
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"average": "micro"},
        {"max_detection_thresholds": [3, 1, 2]},
        {"max_detection_thresholds": [1, 100, 300]},
        {"max_detection_thresholds": [2]},
        {"iou_thresholds": [0.75, 0.0, 1.0, 0.3], "rec_thresholds": [0.1, 1 / 3, 1 / 3, 1.0]},
        {"iou_thresholds": np.linspace(0.05, 0.95, 19).tolist(), "rec_thresholds": [0.0]},
    ],
    ids=str,
)
def test_boxes(options):
    for seed, count in enumerate([1, 2, 5, 40]):
        check(scenes(np.random.default_rng(seed), count, objects=8), **options, **EVERYTHING)


@pytest.mark.parametrize("iou_type", ["segm", ("bbox", "segm"), ("segm", "bbox")], ids=str)
@pytest.mark.parametrize("average", ["macro", "micro"])
def test_masks(iou_type, average):
    inputs = scenes(np.random.default_rng(1), 14, masks=True)
    check(inputs, iou_type=iou_type, average=average, iou_thresholds=[0.0, 0.5, 0.8], **EVERYTHING)


def test_crowded_images_in_several_blocks_of_pairs(monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 50)
    value = check(scenes(np.random.default_rng(3), 4, labels=[0], objects=70, grid=16), **EVERYTHING)
    assert 0.1 < value["map"] < 0.9


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_boxes_count_with_the_values_that_they_hold(box_format, dtype):
    """Tenths are not exact in binary, so an IoU on a threshold falls to either side by the slightest rounding."""
    inputs = changed(scenes(np.random.default_rng(4), 25), "boxes", lambda boxes: (boxes.double() * 0.7).to(dtype))
    ious = check(inputs, box_format=box_format, extended_summary=True)["ious"]
    assert_close(ious, by_pycocotools(**inputs, box_format=box_format, extended_summary=True)["ious"], 0)


def test_scores_that_differ_only_in_float64():
    boxes = torch.tensor([[50.0, 50, 60, 60], [0, 0, 10, 10]])
    scores = torch.tensor([0.5, 0.5 + 1e-12], dtype=torch.float64)
    inputs = {
        "preds": [{"boxes": boxes, "scores": scores, "labels": torch.tensor([1, 1])}],
        "target": [{"boxes": boxes[1:], "labels": torch.tensor([1])}],
    }
    assert check(inputs)["map"] == 1


def test_tied_scores_go_by_id_and_not_by_arrival():
    inputs, metric = scenes(np.random.default_rng(5), 30, score_steps=1), em.MeanAveragePrecision()
    ids = np.random.default_rng(0).permutation(30)
    metric.update(**inputs, index=ids * 1000)
    assert_close(metric.compute(), by_pycocotools(**take(inputs, np.argsort(ids))))
    assert metric.compute()["map"] != check(inputs)["map"]


@pytest.mark.parametrize("empty", [["preds"], ["target"], ["preds", "target"]], ids=str)
def test_nothing_found_or_nothing_to_find(empty):
    inputs = scenes(np.random.default_rng(6), 6, masks=True)
    for side in empty:
        inputs[side] = [{key: torch.tensor([]) for key in image} for image in inputs[side]]
    value = check(inputs, iou_type=("bbox", "segm"), **EVERYTHING)
    assert value["bbox_map"] == value["segm_map"] == (-1 if "target" in empty else 0)


def test_every_form_of_masks_gives_the_same_bits():
    inputs = scenes(np.random.default_rng(7), 8, masks=True)
    expected = bits(alone(em.MeanAveragePrecision(iou_type="segm"), inputs))

    def uncompressed(mask):
        flat = np.append(False, mask.numpy().ravel("F"))
        return {"size": mask.shape, "counts": np.diff([0, *np.flatnonzero(np.diff(flat)), mask.numel()]).tolist()}

    for change in [
        lambda masks: masks.to(torch.uint8) * 255,
        lambda masks: masks.long().numpy(),
        lambda masks: masks.mT.contiguous().mT,
        list,
        lambda masks: [encode(mask) for mask in masks],
        lambda masks: [uncompressed(mask) for mask in masks],
    ]:
        for sides in ["preds"], ["target"], ["preds", "target"]:
            spelt = changed(inputs, "masks", change, sides)
            assert bits(alone(em.MeanAveragePrecision(iou_type="segm"), spelt)) == expected


def test_the_state_does_not_grow_with_the_masks():
    def stored_bytes(side):
        masks = torch.rand(3, side, side, generator=torch.Generator().manual_seed(0)) < 0.5
        image = {"masks": masks, "labels": torch.ones(3, dtype=torch.int64), "scores": torch.ones(3)}
        metric = em.MeanAveragePrecision(iou_type="segm")
        metric.update([image], [image])
        return len(metric.snapshot()["state"])

    assert stored_bytes(400) == stored_bytes(10)


@pytest.mark.parametrize("largest", [3, 40])
@pytest.mark.parametrize("seed", range(4))
def test_whole_weights_repeat_images_also_where_their_scores_tie(largest, seed):
    rng = np.random.default_rng(seed)
    inputs, weights = scenes(rng, 8, labels=[1, 2], objects=7, score_steps=2), rng.integers(largest + 1, size=8)
    weighted, repeated = (
        alone(em.MeanAveragePrecision(**EVERYTHING), each)
        for each in ({**inputs, "sample_weight": weights}, take(inputs, np.repeat(np.arange(8), weights)))
    )
    del weighted["ious"], repeated["ious"]
    assert bits(weighted) == bits(repeated)


def test_huge_whole_weights_take_no_time():
    inputs = scenes(np.random.default_rng(0), 20, score_steps=2)
    huge, large = (alone(em.MeanAveragePrecision(), {**inputs, "sample_weight": [w] * 20}) for w in (10**9, 10**6))
    assert_close(huge, large, 1e-5)


def test_a_class_in_light_images_keeps_its_precision():
    rng = np.random.default_rng(8)
    heavy, light = (scenes(rng, 15, labels=[label], score_steps=10**6) for label in (1, 2))
    both = {side: heavy[side] + light[side] for side in heavy}
    value = alone(em.MeanAveragePrecision(class_metrics=True), {**both, "sample_weight": [0.3] * 15 + [1e-30] * 15})
    assert_close(value["map_per_class"], [by_pycocotools(**each)["map"] for each in (heavy, light)])


def test_an_image_of_weight_zero_may_hold_anything():
    inputs = scenes(np.random.default_rng(9), 6)
    junk = {"boxes": torch.full((1, 4), torch.nan), "scores": torch.ones(1), "labels": torch.tensor([555])}
    spoilt = {side: [junk, *images] for side, images in inputs.items()}
    assert bits(alone(em.MeanAveragePrecision(), {**spoilt, "sample_weight": [0] + [1] * 6})) == bits(check(inputs))


def test_an_interval_is_that_of_pycocotools_on_resampled_images():
    inputs, metric = scenes(np.random.default_rng(10), 30, score_steps=3), em.MeanAveragePrecision()
    metric.update(**inputs)
    counts = draws.counts(labels.hashed(torch.arange(30)), 0, range(5))
    values = [by_pycocotools(**take(inputs, np.repeat(np.arange(30), each)))["map"] for each in counts.T]
    estimate = em.interval(metric, replicates=5, level=0.5)["map"]
    assert_close([estimate.low, estimate.high], np.quantile(values, [0.25, 0.75]))


def test_slices_and_samples_have_the_classes_of_the_whole_dataset():
    rng = np.random.default_rng(11)
    day, night = scenes(rng, 9, labels=[1, 2]), scenes(rng, 9, labels=[2, 3])
    metric = em.MeanAveragePrecision(class_metrics=True)
    metric.update(**day, slices={"time": "day"})
    metric.update(**night, slices={"time": "night"})
    found = em.by_slice(metric)
    expected = [by_pycocotools(**each, class_metrics=True) for each in (day, night)]
    assert_close(found["map_per_class"]["day"], [*expected[0]["map_per_class"], -1])
    assert_close(found["map_per_class"]["night"], [-1, *expected[1]["map_per_class"]])
    assert_close(found["map"].worst, min(each["map"] for each in expected))
    worst = em.Statistic(metric, worst="time").compute()
    assert worst["map"] == found["map"].worst and "map_per_class" not in worst
    alone_values = [by_pycocotools(**take(day, [number]))["map"] for number in range(9)]
    assert_close(em.per_sample(metric)["map"][:9].nan_to_num(-1), alone_values)


def test_sizes_that_the_dataset_lacks_have_no_interval_and_give_no_warning():
    inputs, metric = scenes(np.random.default_rng(12), 30), em.MeanAveragePrecision()
    small = [{**image, "area": torch.full([len(image["boxes"])], 100.0)} for image in inputs["target"]]
    metric.update(inputs["preds"], small)
    for found in em.interval(metric, replicates=20), em.compare(metric, metric, replicates=20):
        assert found["map_large"].low.isnan() and found["map_large"].undefined == 20
        assert found["map_small"].low <= found["map_small"].high
