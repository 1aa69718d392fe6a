"""Input that is refused, or that gets a warning, and the ways in which loops and containers use the metric."""

import sys

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.functional.detection import mean_average_precision
from tests.detection.reference import by_pycocotools, encode, scenes
from tests.detection.test_values import changed
from tests.helpers import alone, assert_close, bits, feed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BOXES, MASKS = torch.tensor([[10.0, 10, 30, 30], [40, 40, 50, 60]]), torch.ones(2, 6, 7, dtype=torch.bool)
IMAGE = {"boxes": BOXES, "masks": MASKS, "labels": torch.tensor([1, 2]), "scores": torch.tensor([0.5, 0.4])}
ENCODED = encode(MASKS[0])


@pytest.mark.parametrize(
    ("side", "key", "value", "message"),
    [
        ("target", "boxes", [[10, 10, 30, 30], [40, 40, 10, 20]], r"target\[1\]\['boxes'\]\[1\].*negative.*box_format"),
        ("preds", "boxes", BOXES * torch.nan, r"preds\[1\]\['boxes'\]\[0\]` is NaN"),
        ("preds", "boxes", (BOXES * 2000).half(), "infinite.*half precision"),
        ("target", "boxes", BOXES * torch.inf, "infinite"),
        ("preds", "scores", [0.5, torch.nan], r"\['scores'\]\[1\]` is NaN"),
        ("target", "area", [torch.inf, 1], "'area'.*infinite"),
        ("preds", "labels", [0.5, 1], "no integer"),
        ("target", "labels", [2**53 + 1, 1], "no integer below"),
        ("target", "labels", ["cat", "dog"], "must be a tensor"),
        ("preds", "labels", [[1], [2]], r"shape \(2, 1\); expected \(2,\)"),
        ("preds", "scores", None, "has no 'scores'"),
        ("target", "masks", None, "has no 'masks'"),
        ("preds", "scores", [0.5], r"expected \(2,\)"),
        ("target", "iscrowd", [0, 0, 1], r"expected \(2,\)"),
        ("preds", "boxes", torch.ones(2, 5), r"expected \(2, 4\)"),
        ("preds", "boxes", torch.zeros(0, 4), r"expected \(2, 4\)"),
        ("preds", "masks", MASKS.mT, r"image 1 have the sizes \(6, 7\) and \(7, 6\)"),
        ("preds", "masks", [MASKS[0], MASKS[1, 1:]], "must have that image's size"),
        ("preds", "masks", MASKS[:1], r"expected \(2, height, width\)"),
        ("preds", "masks", MASKS[:, None], r"masks\[:, 0\]"),
        ("preds", "masks", MASKS * 0.7, r"masks > 0.5"),
        ("preds", "masks", [ENCODED], "1 masks for 2 labels"),
        ("preds", "masks", [ENCODED, encode(MASKS[0, 1:])], "have the sizes"),
        ("preds", "masks", [ENCODED, {**encode(MASKS[0, 1:]), "size": [6, 7]}], "do not add up"),
        ("preds", "masks", [ENCODED, {"size": [6, 7], "counts": [50, -8]}], "do not add up"),
        ("preds", "masks", [ENCODED, {"size": [6, 7], "counts": "~ ~"}], "expected a run-length encoding"),
        ("preds", "masks", [ENCODED, {"counts": ENCODED["counts"]}], "expected a run-length encoding"),
    ],
)
def test_a_bad_image_is_named_and_changes_nothing(side, key, value, message):
    metric, good = em.MeanAveragePrecision(iou_type=("bbox", "segm")), {"preds": [IMAGE] * 2, "target": [IMAGE] * 2}
    before = bits(alone(metric, good))
    with pytest.raises(em.InputError, match=message):
        metric.update(**{**good, side: [IMAGE, {**IMAGE, key: value}]})
    assert bits(metric.compute()) == before and metric.coverage().samples == 2


@pytest.mark.parametrize(
    ("preds", "message"),
    [(IMAGE, "single image in a list"), (None, "must be a list"), ([], "0 images"), ([BOXES], "must be a dict")],
)
def test_a_batch_is_a_list_of_dicts(preds, message):
    with pytest.raises(em.InputError, match=message):
        em.MeanAveragePrecision().update(preds, [IMAGE])


@pytest.mark.parametrize(
    "options",
    [
        {"box_format": "yxyx"},
        {"iou_type": "keypoints"},
        {"iou_type": ()},
        {"iou_thresholds": 0.5},
        {"iou_thresholds": [50, 75]},
        {"rec_thresholds": [torch.nan]},
        {"rec_thresholds": np.linspace(0, 1, 20_000)},
        {"max_detection_thresholds": [1, 10, -1]},
        {"class_metrics": 1},
        {"average": "weighted"},
        {"backend": "other"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(em.InputError, match=next(iter(options))):
        em.MeanAveragePrecision(**options)


def test_inverted_predictions_get_the_value_of_pycocotools_and_a_warning():
    inputs = scenes(np.random.default_rng(0), 12)
    inputs = changed(inputs, "boxes", lambda x: torch.cat([x[:, :2], x[:, 2:] - x[:, :2]], 1), ["preds"])
    with pytest.warns(UserWarning, match="negative width or height when read as 'xyxy'"):
        assert_close(alone(em.MeanAveragePrecision(), inputs), by_pycocotools(**inputs))


def test_only_detections_that_the_limit_cuts_off_get_a_warning():
    metric = em.MeanAveragePrecision(max_detection_thresholds=[1])
    assert alone(metric, {"preds": [IMAGE], "target": [IMAGE]})["map"] == 1  # two detections, but of two classes
    metric.update([{**IMAGE, "labels": [1, 1]}], [IMAGE])
    with pytest.warns(UserWarning, match="more than 1 detections of one class"):
        warned = metric.compute()
    metric.warn_on_many_detections = False
    assert bits(metric.compute()) == bits(warned)


def test_ground_truth_that_half_precision_has_rounded_gets_a_warning():
    image = {**IMAGE, "boxes": (BOXES * 9).bfloat16()}
    em.MeanAveragePrecision().update([image], [IMAGE])
    with pytest.warns(UserWarning, match="bfloat16, which cannot hold every pixel beyond 256"):
        em.MeanAveragePrecision().update([IMAGE], [image])


def test_tensors_may_be_spelt_in_any_way_and_overwritten_later():
    inputs = scenes(np.random.default_rng(1), 10)
    expected = bits(alone(em.MeanAveragePrecision(), inputs))
    for spell in [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: x.double().requires_grad_(),
    ]:
        spelt = (tuple({key: spell(x) for key, x in image.items()} for image in side) for side in inputs.values())
        assert bits(em.MeanAveragePrecision()(*spelt)) == expected
    metric = em.MeanAveragePrecision()
    metric.update(**inputs)
    for image in inputs["preds"]:
        image["boxes"].zero_()
    assert bits(metric.compute()) == expected


def test_only_run_length_encodings_need_a_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    metric = em.MeanAveragePrecision(iou_type=("bbox", "segm"))
    assert metric([IMAGE], [IMAGE])["segm_map"] == 1
    with pytest.raises(em.InputError, match=r"need pycocotools.*`detection` extra"):
        metric.update(*[[{**IMAGE, "masks": [ENCODED] * 2}]] * 2)


def test_tied_scores_have_the_same_bits_on_any_split():
    inputs = scenes(np.random.default_rng(2), 13, score_steps=2)
    em.testing.assert_rank_invariant(lambda: em.MeanAveragePrecision(extended_summary=True), **inputs)


def test_in_a_collection_with_tiles_as_rows():
    inputs = scenes(np.random.default_rng(3), 6)
    both = em.MetricCollection({key: em.MeanAveragePrecision(average=key) for key in ("macro", "micro")})
    both.update(**inputs, index=[5, 8, 9], owner=[0, 0, 1, 2, 2, 2])
    for key in both:
        assert_close(both.compute()[f"{key}_map"], by_pycocotools(**inputs, average=key)["map"])


def test_compare_takes_models_that_predict_different_classes_but_not_different_targets():
    inputs = scenes(np.random.default_rng(4), 40)
    stray = changed(inputs, "labels", lambda labels: labels + (labels == 7), ["preds"])
    moved = changed(inputs, "boxes", lambda boxes: boxes + 1, ["target"])
    baseline, candidate, other = (
        feed(em.MeanAveragePrecision(class_metrics=True), each) for each in (inputs, stray, moved)
    )
    found = em.compare(baseline, candidate, replicates=20)
    assert_close(found["map"].difference, by_pycocotools(**stray)["map"] - by_pycocotools(**inputs)["map"])
    assert found["map"].high < 0 and "map_per_class" not in found
    assert "map_per_class" in em.compare(baseline, baseline, replicates=20)
    with pytest.raises(em.InputError, match="targets differ"):
        em.compare(baseline, other)


def test_the_states_of_torchmetrics_can_be_read_and_the_value_plotted():
    metric = em.MeanAveragePrecision()
    assert metric.detection_labels == []
    metric.update([IMAGE], [IMAGE])
    assert metric.groundtruth_box[0].tolist() == [[10, 10, 20, 20], [40, 40, 10, 20]]
    assert bits(metric.detection_labels) == bits([IMAGE["labels"]])
    assert "map_50" in [text.get_text() for text in metric.plot()[1].get_legend().get_texts()]


@pytest.mark.parametrize("options", [{}, {"iou_type": ("bbox", "segm"), "class_metrics": True}])
def test_the_function_gives_the_value_of_the_class(options):
    inputs = scenes(np.random.default_rng(0), 5, masks=True)
    value = mean_average_precision(**inputs, **options, warn_on_many_detections=False)
    assert bits(value) == bits(em.MeanAveragePrecision(**options)(**inputs))
    assert mean_average_precision([], [])["map"] == -1


def test_the_states_of_boxes_and_masks_follow_the_iou_type():
    inputs = scenes(np.random.default_rng(0), 3, masks=True)
    boxes, kept, dropped = (
        em.MeanAveragePrecision(iou_type=kind, keep_masks=keep)
        for kind, keep in [("bbox", False), ("segm", True), ("segm", False)]
    )
    assert boxes.detection_box == []
    for metric in boxes, kept, dropped:
        metric.update(**inputs)
    assert boxes.groundtruth_mask == kept.groundtruth_box == []
    assert kept.groundtruth_mask[0][0] == ((200, 190), encode(inputs["target"][0]["masks"][0])["counts"])
    with pytest.raises(AttributeError, match="keep_masks=True"):
        _ = dropped.detection_mask
    with pytest.raises(em.InputError, match="cannot be set"):
        boxes.detection_box = []


@pytest.mark.parametrize(("side", "counts"), [(-2, [1, 3]), (2**16, [2**31, 2**31])])
def test_an_encoding_that_the_libraries_cannot_count_is_refused(side, counts):
    image = {"masks": [{"size": [side, side], "counts": counts}], "labels": [1], "scores": [0.5]}
    with pytest.raises(em.InputError, match="Correct its size"):
        em.MeanAveragePrecision(iou_type="segm").update([image], [image])
