"""COCO's files, as pycocotools reads them from disk."""

import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO

import exactmetrics as em
from exactmetrics.detection._shared import coco_files
from tests.detection.reference import encode, evaluated, scenes
from tests.helpers import alone, assert_close, bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEYS = "map map_50 map_75 map_small map_medium map_large mar_1 mar_10 mar_100 mar_small mar_medium mar_large"
read = em.MeanAveragePrecision.coco_to_tm


def summary(results, truth, kind):
    coco = COCO(truth)
    evaluation = evaluated(coco, coco.loadRes(str(results)), kind)
    evaluation.summarize()
    return dict(zip(KEYS.split(), evaluation.stats, strict=True))


def contents(kind):
    """Like the real files: unordered ids, decimals, polygons, uncompressed crowds, and images without annotations."""
    rng = np.random.default_rng(0)
    inputs, ids = scenes(rng, 24, masks=True), (rng.permutation(24) * 37 + 9).tolist()
    results, annotations, images = [], [], []

    def entries(key, image):
        for place, (a, b, c, d) in enumerate(image["boxes"].tolist()):
            box = [round(0.93 * each, 2) for each in (a, b, c - a, d - b)]
            yield place, {"image_id": key, "category_id": image["labels"][place].item()}, box

    for key, found, true in zip(ids, *inputs.values(), strict=True):
        height, width = true["masks"].shape[1:]
        images.append({"id": key, "height": height, "width": width})
        for place, entry, box in entries(key, found):
            mask = {"size": [height, width], "counts": encode(found["masks"][place])["counts"].decode()}
            shape = {"bbox": box} if kind == "bbox" else {"segmentation": mask}
            results.append({**entry, **shape, "score": found["scores"][place].item()})
        for _, entry, (x, y, w, h) in entries(key, true):
            is_crowd, number = int(rng.random() < 0.1), len(annotations) + 1
            outline = [[x, y, x + w, y, x + w, y + h], [x, y + 2, x, y + h, x + w, y + h]]
            mask = {"size": [height, width], "counts": [height * 9, height * (width - 9)]} if is_crowd else outline
            sizes = {"bbox": [x, y, w, h], "area": 0.8 * w * h * (number % 9 > 0), "segmentation": mask}
            annotations.append({**entry, **sizes, "id": number, "iscrowd": is_crowd})
    categories = [{"id": label} for label in (1, 2, 7, 90)]
    return results, {"images": images[1:] + images[:1], "annotations": annotations, "categories": categories}


def saved(folder, results, truth):
    for name, content in ("results.json", results), ("truth.json", truth):
        (folder / name).write_text(json.dumps(content))
    return folder / "results.json", folder / "truth.json"


@pytest.mark.parametrize(
    ("held", "kind", "decode"), [("bbox", "bbox", True), ("segm", "segm", True), ("segm", "segm", False)]
)
def test_files_give_the_summary_of_pycocotools(tmp_path, held, kind, decode):
    paths = saved(tmp_path, *contents(held))
    preds, target = read(*paths, kind, decode_masks=decode)
    assert len(target) == 24 and any(
        len(a["labels"]) > len(b["labels"]) == 0 for a, b in zip(preds, target, strict=True)
    )
    value, expected = em.MeanAveragePrecision("xywh", kind)(preds, target), summary(*paths, kind)
    assert 0.05 < value["map"] < 0.9
    assert_close({key: value[key] for key in expected}, expected)


@pytest.mark.parametrize(("held", "kind"), [("bbox", "segm"), ("segm", "bbox")])
def test_boxes_and_masks_stand_for_each_other(tmp_path, held, kind):
    paths = saved(tmp_path, *contents(held))
    value, expected = em.MeanAveragePrecision("xywh", kind)(*read(*paths, kind)), summary(*paths, kind)
    assert_close({key: value[key] for key in expected}, expected)


@pytest.mark.parametrize("iou_type", [("bbox",), ("segm",), ("bbox", "segm")], ids=str)
def test_what_is_written_reads_back(tmp_path, iou_type):
    metric = em.MeanAveragePrecision(iou_type=iou_type, keep_masks=True)
    value = alone(metric, scenes(np.random.default_rng(1), 9, masks=True))
    restored = em.MeanAveragePrecision(iou_type=iou_type, keep_masks=True)
    restored.restore(metric.snapshot())
    restored.tm_to_coco(f"{tmp_path}/run")
    paths = f"{tmp_path}/run_preds.json", f"{tmp_path}/run_target.json"
    assert bits(em.MeanAveragePrecision("xywh", iou_type)(*metric.coco_to_tm(*paths, iou_type))) == bits(value)
    expected, prefix = summary(*paths, iou_type[0]), "bbox_" * (len(iou_type) > 1)
    assert_close({key: value[prefix + key] for key in expected}, expected)


def test_masks_that_were_dropped_cannot_be_written(tmp_path):
    with pytest.raises(em.InputError, match="keep_masks=True"):
        em.MeanAveragePrecision(iou_type="segm").tm_to_coco(f"{tmp_path}/run")


def test_no_results_score_zero_and_loaded_content_is_taken():
    preds, target = read([], contents("bbox")[1])
    assert target[0]["boxes"].dtype == torch.float64
    assert em.MeanAveragePrecision("xywh")(preds, target)["map"] == 0


def test_a_file_may_have_a_byte_order_mark(tmp_path):
    paths = saved(tmp_path, *contents("bbox"))
    expected = bits(read(*paths))
    for encoding, path in zip(("utf-8-sig", "utf-16"), paths, strict=True):
        path.write_text(path.read_text(), encoding)
    assert bits(read(*paths)) == expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda first: {**first, "image_id": str(first["image_id"])}, "which `coco_target` does not list"),
        (lambda first: {key: each for key, each in first.items() if key != "score"}, "has no 'score'"),
        (lambda first: {key: each for key, each in first.items() if key != "bbox"}, "has no 'bbox'"),
        (lambda first: {**first, "bbox": [1, 2, 3]}, "not in COCO's format"),
        (lambda first: {**first, "category_id": "cat"}, "not in COCO's format"),
        (lambda first: {**first, "category_id": 1.5}, "whole numbers"),
    ],
)
def test_a_bad_result_is_refused(spoil, message):
    (first, *rest), truth = contents("bbox")
    with pytest.raises(em.InputError, match=message):
        read([spoil(first), *rest], truth)


@pytest.mark.parametrize("segmentation", [[], [[0, 0, 1e12, 0, 5, 5]], [[0, 0, float("nan"), 0, 5, 5]], None], ids=str)
def test_an_annotation_without_a_usable_mask_is_refused(segmentation):
    results, truth = contents("segm")
    truth["annotations"][0]["segmentation"] = segmentation
    with pytest.raises(em.InputError, match=r"expected (polygons|a run-length encoding)"):
        read(results, truth, "segm")


def test_masks_stay_encoded_where_tensors_would_be_too_large(monkeypatch):
    def forms(**options):
        return {type(image["masks"]) for side in read(*contents("segm"), "segm", **options) for image in side}

    assert forms() == {torch.Tensor}
    monkeypatch.setattr(coco_files, "_MOST_DECODED_BYTES", 10**6)
    assert forms() == {list} and forms(decode_masks=True) == {torch.Tensor}


def test_swapped_and_broken_files_are_refused(tmp_path):
    results, truth = saved(tmp_path, *contents("bbox"))
    with pytest.raises(em.InputError, match="must hold a list of results"):
        read(truth, results)
    results.write_text(results.read_text()[:-9])
    with pytest.raises(em.InputError, match=r"results\.json is not a JSON file"):
        read(results, truth)


@pytest.mark.parametrize("iou_type", [("bbox",), ("segm",), ("bbox", "segm")], ids=str)
def test_results_with_boxes_and_masks_are_sized_by_either_rule(tmp_path, iou_type):
    (boxes, truth), (masks, _) = contents("bbox"), contents("segm")
    both = [{**box, **mask} for box, mask in zip(boxes, masks, strict=True)]
    value, compared = (
        em.MeanAveragePrecision("xywh", iou_type)(*read(both, truth, iou_type, detection_area=rule))
        for rule in (None, "compared")
    )
    assert (bits(value) == bits(compared)) == (iou_type == ("bbox",))
    for kind in iou_type:
        prefix = f"{kind}_" * (len(iou_type) > 1)
        for found, results in (value, both), (compared, boxes if kind == "bbox" else masks):
            expected = summary(*saved(tmp_path, results, truth), kind)
            assert_close({key: found[prefix + key] for key in expected}, expected)


def test_annotations_of_unlisted_categories_are_left_out(tmp_path):
    results, truth = contents("bbox")
    paths = saved(tmp_path, results, {**truth, "categories": truth["categories"][1:]})
    with pytest.warns(UserWarning, match="do not list"):
        value, expected = em.MeanAveragePrecision("xywh")(*read(*paths)), summary(*paths, "bbox")
    assert_close({key: value[key] for key in expected}, expected)


@pytest.mark.parametrize("categories", [[], [{"id": 0, "name": "0"}]], ids=["none", "as TorchMetrics writes them"])
def test_a_file_that_names_no_categories_keeps_its_annotations(categories):
    results, truth = contents("bbox")
    assert bits(read(results, {**truth, "categories": categories})) == bits(read(results, truth))
