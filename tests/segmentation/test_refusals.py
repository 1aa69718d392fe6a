"""Bad input gets an error or a warning that names the cause and a fix, and costs no state."""

import math

import pytest
import torch

import exactmetrics as em
from tests.helpers import bits

LABELS = torch.arange(24).view(2, 3, 4) % 5
MASKS = torch.nn.functional.one_hot(LABELS, 5).movedim(-1, 1)
GOOD = {"index": (LABELS, LABELS), "one-hot": (MASKS, MASKS), "mixed": (MASKS.float(), LABELS)}


def spoilt(values, value):
    """With the value in the last place of the second image."""
    values = values.to(torch.result_type(values, value)).contiguous().clone()
    values.view(-1)[-1] = value
    return values


BAD = [
    (
        "index",
        LABELS,
        spoilt(LABELS, 255),
        "`target` must hold class labels from 0 to 4, but row 1 .* 255.*ignore_index",
    ),
    ("index", spoilt(LABELS, 5), LABELS, "`preds` must hold class labels from 0 to 4, but row 1 .* 5"),
    ("index", spoilt(LABELS, -1), LABELS, "`preds` .* holds -1. .*Only `target`"),
    ("index", LABELS, spoilt(LABELS, -2), "`target` .* holds -2"),
    ("index", LABELS, LABELS.to(torch.uint8) - 1, "`target` .* holds 255"),
    ("index", spoilt(LABELS, 0.5), LABELS, "holds 0.5"),
    ("index", LABELS, spoilt(LABELS, math.nan), "holds nan"),
    ("index", LABELS, LABELS[:, :2], "Nothing is resized"),
    ("index", MASKS.float(), LABELS, "input_format='mixed'"),
    ("index", LABELS[0, 0, 0], LABELS[0, 0, 0], "Add an axis"),
    ("one-hot", MASKS, MASKS * 255, "`target` must hold masks of 0 and 1, but row 0 .* 255"),
    ("one-hot", MASKS, spoilt(MASKS, -1), "`target` must hold masks"),
    ("one-hot", MASKS.float(), LABELS, "input_format='mixed'"),
    ("one-hot", MASKS, MASKS[:1], "must both have shape"),
    ("mixed", spoilt(MASKS, math.nan), LABELS, "`preds` must not be NaN, but row 1"),
    ("mixed", MASKS.float(), LABELS[:, None], r"squeeze\(1\)"),
    ("mixed", MASKS.movedim(1, -1).float(), LABELS, "movedim"),
    ("mixed", MASKS.repeat(1, 2, 1, 1).float(), LABELS, "`num_classes` is 5.* has 10"),
    ("mixed", MASKS[:, :1].float(), LABELS, "one channel of binary scores"),
    ("mixed", LABELS, LABELS, "input_format='index'"),
]


@pytest.mark.parametrize(("input_format", "preds", "target", "message"), BAD, ids=range(len(BAD)))
@pytest.mark.parametrize("cls", [em.DiceScore, em.GeneralizedDiceScore, em.MeanIoU])
def test_a_bad_batch_is_refused_and_changes_nothing(cls, input_format, preds, target, message):
    metric = cls(5, input_format=input_format, ignore_index=-1)
    metric.update(*GOOD[input_format])
    before = bits(metric.snapshot())
    for call in metric.update, metric:
        with pytest.raises(em.InputError, match=message):
            call(preds, target)
    assert bits(metric.snapshot()) == before


@pytest.mark.parametrize(
    "options",
    [
        {"num_classes": 0},
        {"num_classes": 10**9},
        {"num_classes": None, "input_format": "index"},
        {"input_format": "onehot"},
        {"include_background": 0},
        {"ignore_index": 0.5},
        {"ignore_index": [0, 255]},
        {"weight_type": "uniform"},
        {"absent_weight": 0},
        {"zero_division": 0.5},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused(options):
    with pytest.raises(em.InputError, match="classes" if "num_classes" in options else next(iter(options))):
        em.GeneralizedDiceScore(**{"num_classes": 3, **options})


def test_ignored_pixels_and_rows_of_weight_0_may_hold_anything():
    target = spoilt(LABELS, 255)
    assert em.DiceScore(5, input_format="index", ignore_index=255)(target, target) == 1
    assert em.DiceScore(5, input_format="mixed", ignore_index=255)(spoilt(MASKS, math.nan), target) == 1
    assert em.DiceScore(5, input_format="index")(target, target, sample_weight=[1, 0]) == 1


def test_probabilities_in_a_single_channel_are_refused():
    with pytest.raises(em.InputError, match="Threshold"):
        em.DiceScore(1)(MASKS[:, :1] * 0.9, MASKS[:, :1])


def test_labels_that_pass_for_channels_get_a_warning():
    with pytest.warns(UserWarning, match="3 classes are scored.*input_format='index'"):
        em.DiceScore(2).update(LABELS % 2, LABELS % 2)


@pytest.mark.parametrize("masks", [MASKS | MASKS.flip(1), MASKS * (LABELS > 0)[:, None]], ids=["overlap", "gaps"])
def test_masks_as_floats_get_a_warning_unless_they_are_one_hot(masks):
    with pytest.warns(UserWarning, match=r"target.bool\(\)"):
        em.DiceScore(5).update(masks, masks.float())


@pytest.mark.filterwarnings("error")
def test_scores_that_resemble_masks_get_no_warning():
    sure = MASKS * 100.0
    for scores in sure.softmax(1), sure.log_softmax(1), 2.0 * MASKS - 1, 0 * sure, (sure - 50).sigmoid():
        assert 0 < em.DiceScore(5)(scores, MASKS) <= 1


def test_the_number_of_classes_must_not_change():
    metric = em.MeanIoU()
    metric.update(MASKS, MASKS)
    with pytest.raises(em.InputError, match="number of classes"):
        metric.update(MASKS[:, :4], MASKS[:, :4])
    assert (metric.num_classes, metric.compute()) == (5, 1)


def test_without_a_pixel_that_counts_there_is_no_value():
    for cls in em.DiceScore, em.GeneralizedDiceScore, em.MeanIoU:
        metric = cls(5, input_format="index", ignore_index=255)
        assert metric(LABELS, torch.full_like(LABELS, 255)).isnan() and metric(LABELS[:, :0], LABELS[:, :0]).isnan()
        metric.update([], [])
        assert metric(LABELS[:1], LABELS[:1]) == metric.compute() == 1
