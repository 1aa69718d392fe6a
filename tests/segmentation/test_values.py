"""Every argument and form of input, against sets of pixels, TorchMetrics and scikit-learn."""

import math

import numpy as np
import pytest
import torch
import torchmetrics.functional.segmentation as stock_functions
import torchmetrics.segmentation as stock
from sklearn.metrics import jaccard_score
from torch.utils.data import DataLoader

import exactmetrics as em
from benchmarks.measure import timed
from exactmetrics.functional import segmentation as functions
from exactmetrics.segmentation._shared import pixel_counts
from exactmetrics.wrappers._shared.generated import exact_class
from tests.helpers import alone, assert_close, bits, feed, take
from tests.segmentation.naive import REFERENCES

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*currently defaults to")
CLASSES, LEVELS = 5, ("samplewise", "global")
FUNCTIONS = {"DiceScore": "dice_score", "GeneralizedDiceScore": "generalized_dice_score", "MeanIoU": "mean_iou"}
STOCK_CASES = [
    *(
        ("DiceScore", {"average": average, "aggregation_level": level})
        for average in ("micro", "macro", "weighted", "none")
        for level in LEVELS
    ),
    *(("MeanIoU", {"per_class": each}) for each in (False, True)),
    ("GeneralizedDiceScore", {"weight_type": "linear"}),
    ("GeneralizedDiceScore", {"per_class": True}),
]
CASES = [
    *STOCK_CASES,
    *(("MeanIoU", {"per_class": each, "aggregation_level": "global"}) for each in (False, True)),
    ("GeneralizedDiceScore", {}),
    ("GeneralizedDiceScore", {"weight_type": "simple", "zero_division": 1, "absent_weight": "max"}),
    ("GeneralizedDiceScore", {"absent_weight": "max", "zero_division": math.nan}),
    ("GeneralizedDiceScore", {"per_class": True, "zero_division": 1}),
]


def labels(*size, seed=0):
    """Class 3 never occurs. Image 0 is all background, and the target of image 1 too."""
    rng = np.random.default_rng(seed)
    target = rng.choice([0, 1, 2, 4], (6, *size)) % rng.choice([2, 3, 5], (6, *[1] * len(size)))
    preds = np.where(rng.random(target.shape) < 0.6, target, rng.choice([0, 1, 2, 4], target.shape))
    preds[0] = target[:2] = 0
    return torch.from_numpy(preds), torch.from_numpy(target)


def one_hot(labels):
    return torch.nn.functional.one_hot(labels, CLASSES).movedim(-1, 1)


def logits(labels):
    return 2 * one_hot(labels) - torch.rand(one_hot(labels).shape, generator=torch.Generator().manual_seed(0))


def overlapping(labels):
    return one_hot(labels) | one_hot(labels.flip(-1))


FORMS = {
    "labels": ("index", torch.clone, torch.clone),
    "one-hot": ("one-hot", one_hot, one_hot),
    "overlapping masks": ("one-hot", lambda x: overlapping(x).bool(), lambda x: overlapping(x).bool()),
    "logits and one-hot": ("one-hot", logits, lambda x: one_hot(x).to(torch.uint8)),
    "logits and float one-hot": ("one-hot", logits, lambda x: one_hot(x).float()),
    "logits and labels": ("mixed", logits, torch.clone),
    "masks and labels": ("mixed", overlapping, torch.clone),
    "labels and masks": ("mixed", torch.clone, overlapping),
}
every_form = pytest.mark.parametrize("form", FORMS)


def batch(form, *size):
    (input_format, *converters), pair = FORMS[form], labels(*size)
    inputs = {name: convert(each) for name, convert, each in zip(("preds", "target"), converters, pair, strict=True)}
    return inputs, {"num_classes": CLASSES, "input_format": input_format}


@every_form
@pytest.mark.parametrize(("background", "size"), [(True, (4, 5)), (False, (2, 3, 3))])
def test_classes_and_functions_equal_torchmetrics(form, background, size):
    inputs, common = batch(form, *size)
    for name, own in STOCK_CASES:
        options = {**common, **own, "include_background": background}
        assert_close(alone(getattr(em, name)(**options), inputs), alone(getattr(stock, name)(**options), inputs), 1e-6)
        assert_close(
            *(getattr(each, FUNCTIONS[name])(**inputs, **options) for each in (functions, stock_functions)), 1e-6
        )


@every_form
@pytest.mark.parametrize(("ignore", "background"), [(None, False), (255, True), (-1, False), (0, True), (2, False)])
def test_they_equal_a_naive_count(form, ignore, background):
    inputs, common = batch(form, 3, 4)
    if ignore in (255, -1):
        void = torch.rand(6, 3, 4, generator=torch.Generator().manual_seed(1)) < 0.3
        void[2] = True
        target = inputs["target"] if inputs["target"].is_floating_point() else inputs["target"].short()
        inputs["target"] = target.masked_fill(void if target.ndim == 3 else void[:, None], ignore)
    for name, own in CASES:
        options = {**common, **own, "include_background": background, "ignore_index": ignore}
        assert_close(alone(getattr(em, name)(**options), inputs), REFERENCES[name](**inputs, **options))


@pytest.mark.parametrize("weight_type", ["square", "simple"])
def test_generalized_dice_equals_torchmetrics_without_absent_classes_and_on_single_images(weight_type):
    options = {"num_classes": CLASSES, "weight_type": weight_type, "input_format": "index"}
    inputs = batch("labels", 4, 5)[0]
    ours = alone(em.GeneralizedDiceScore(**options), inputs)
    theirs = stock.GeneralizedDiceScore(**options)
    for row in range(6):
        theirs.update(**take(inputs, [row]))
    assert_close(ours, theirs.compute(), 1e-6)
    inputs["target"][:, 0] = torch.arange(CLASSES)
    assert_close(*(alone(each.GeneralizedDiceScore(**options), inputs) for each in (em, stock)), 1e-6)


@pytest.mark.parametrize(("classes", "ignore"), [(150, 255), (151, 0)])
def test_the_global_level_is_the_miou_of_a_confusion_matrix(classes, ignore):
    rng = np.random.default_rng(0)
    target = [rng.choice([ignore, *range(classes)], (30 + n, 40 - n)).astype(np.uint8) for n in range(4)]
    preds = [
        np.where(rng.random(each.shape) < 0.6, each % classes, rng.integers(classes, size=each.shape))
        for each in target
    ]
    metric = em.MeanIoU(classes, input_format="index", aggregation_level="global", ignore_index=ignore)
    truth, guess = (np.concatenate([each.ravel() for each in side]) for side in (target, preds))
    scored = [each for each in range(classes) if each != ignore]
    expected = jaccard_score(truth[truth != ignore], guess[truth != ignore], labels=scored, average="macro")
    assert_close(metric(preds, target), expected)


@every_form
def test_pieces_threads_layouts_and_dtypes_change_no_bit(form, monkeypatch):
    inputs, options = batch(form, 3, 4, 5)
    expected = bits(alone(em.DiceScore(**options, average=None, ignore_index=1), inputs))
    for spell in torch.Tensor.contiguous, lambda x: x.mT.contiguous().mT, lambda x: x.to(narrow(x)):
        for pixels in 3, 11, 45, 130:
            sizes = {"host": (pixels, 2**20)}
            monkeypatch.setattr(
                pixel_counts, "tuned", lambda _, host, accelerator, s=sizes: host if callable(host) else s["host"]
            )
            spelt = {name: spell(each) for name, each in inputs.items()}
            assert bits(alone(em.DiceScore(**options, average=None, ignore_index=1), spelt)) == expected


def narrow(values):
    return torch.bfloat16 if values.is_floating_point() else torch.uint8


def test_of_tied_scores_the_first_class_wins():
    scores = torch.tensor([[[0.0, -math.inf, 1.0], [0.0, -math.inf, math.inf], [0.0, -math.inf, math.inf]]])
    assert em.DiceScore(3, input_format="mixed")(scores, [[0, 0, 1]]) == 1


@pytest.mark.parametrize("form", ["labels", "one-hot", "logits and labels"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_images_of_different_sizes(name, form):
    images = [take(batch(form, 2 + n, 3)[0], [n]) for n in range(6)]
    inputs = {key: [each[key][0] for each in images] for key in ("preds", "target")}
    options = batch(form, 1, 1)[1]
    value = alone(getattr(em, name)(**options), inputs)
    assert_close(value, REFERENCES[name](**inputs, **options))
    ranks = em.testing.simulate(
        2, lambda rank: feed(getattr(em, name)(**options), inputs, rank, 2, batch_size=2).compute()
    )
    assert bits(ranks) == [bits(value)] * 2


def test_mean_iou_takes_one_image_without_a_batch_axis():
    preds, target = labels(7)
    for pair in (preds, target), (preds[3], target[3]):
        assert_close(*(each.MeanIoU(CLASSES, input_format="index")(*pair) for each in (em, stock)), 1e-6)
    assert_close(
        *(each.MeanIoU(CLASSES, input_format="mixed")(logits(preds[None]), target) for each in (em, stock)), 1e-6
    )


def test_rows_of_labels_are_samples_for_mean_iou_where_the_loop_says_so():
    inputs, options = batch("labels", 7)
    expected = bits(alone(em.MeanIoU(**options), {name: each[:, None] for name, each in inputs.items()}))
    for way in "tracked", "indexed":
        assert bits(feed(em.MeanIoU(**options), inputs, way=way, batch_size=5).compute()) == expected
    assert bits(alone(em.MeanIoU(**options), {name: list(each) for name, each in inputs.items()})) == expected
    assert bits(alone(em.MeanIoU(**options), {**inputs, "slices": {"site": [0] * 6}})) == expected
    image_by_image = em.MeanIoU(**options)
    for row in em.track(DataLoader(range(6)), image_by_image):
        image_by_image.update(inputs["preds"][row].view(7, 1), inputs["target"][row].view(7, 1))
    assert bits(image_by_image.compute()) == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_single_channel_is_a_mask(dtype):
    preds, target = torch.tensor([[[1, 1, 0, 0]]]).to(dtype), torch.tensor([[[1, 0, 0, 0]]]).to(dtype)
    assert em.DiceScore(1)(preds, target) == em.DiceScore(1, include_background=False)(preds, target) == 2 / 3
    assert em.DiceScore(1, ignore_index=255)(preds, [[[1, 255, 0, 0]]]) == 1


def test_scores_may_lack_the_last_classes():
    inputs, options = batch("logits and labels", 4, 5)
    inputs["preds"] = inputs["preds"][:, :-1]
    assert_close(*(alone(each.MeanIoU(**options, per_class=True), inputs) for each in (em, stock)), 1e-6)


@pytest.mark.parametrize("way", ["anonymous", "indexed", "tracked"])
@pytest.mark.parametrize("classes", [CLASSES, None])
def test_states_of_the_generated_classes_go_on(way, classes):
    inputs = {**batch("one-hot", 3, 4)[0], "sample_weight": torch.tensor([1, 2, 1, 3, 1, 1])}
    for name, own in [*STOCK_CASES[1::2], *STOCK_CASES[8::2], ("GeneralizedDiceScore", {})]:
        if classes or name == "MeanIoU":
            options = {"num_classes": classes, "include_background": False, **own}
            stored, metric = exact_class(getattr(stock, name))(**options), getattr(em, name)(**options)
            metric.restore(feed(stored, inputs, way=way, batch_size=2, shard=range(4)).snapshot())
            found = (
                feed(metric, take(inputs, [4, 5]), way=way, shard=[0, 1])
                if way != "indexed"
                else feed(metric, inputs, way=way, shard=[4, 5])
            )
            assert_close(found.compute(), alone(getattr(em, name)(**options), inputs), 1e-6)


def large(form):
    """Two images of 150 classes, whose channels take no memory."""
    labels = torch.arange(2 * 256 * 512).view(2, 256, 512) % 150
    channels = torch.arange(150).view(1, 150, 1, 1)
    scores, masks = (each.expand(2, 150, 256, 512) for each in (channels.float(), channels == 0))
    return {"index": (labels, labels), "mixed": (scores, labels), "one-hot": (masks, masks)}[form]


@pytest.mark.parametrize("input_format", ["index", "mixed", "one-hot"])
@pytest.mark.parametrize("way", ["indexed", "tracked"])
def test_large_images_need_far_less_memory_than_a_one_hot_copy(input_format, way, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # each thread holds a piece
    inputs = large(input_format)

    def evaluate():
        metric, loader = em.MeanIoU(150, input_format=input_format), DataLoader(range(2), 2)
        for rows in em.track(loader, metric) if way == "tracked" else loader:
            metric.update(*inputs, index=rows if way == "indexed" else None)

    evaluate()
    assert timed(evaluate).megabytes < 25  # a copy takes 39 as bools, and 315 as int64


def test_copies_of_a_large_target_are_still_compared():
    masks = torch.zeros(2, 1, 2, 400, 400, dtype=torch.bool)
    masks[1, 0, 1, 7, 7] = True

    def evaluate(rank):
        return alone(em.DiceScore(2), {"preds": masks[rank], "target": masks[rank], "index": [0]})

    with pytest.raises(em.CoverageError, match="target"):
        em.testing.simulate(2, evaluate)


@pytest.mark.parametrize("level", LEVELS)
def test_the_state_does_not_grow(level):
    inputs, options = batch("labels", 3, 4)

    def stored_bytes(repeats):
        rows = take(inputs, list(range(6)) * repeats)
        return feed(em.DiceScore(**options, aggregation_level=level), rows, batch_size=200).snapshot()["state"].numel()

    assert stored_bytes(500) < stored_bytes(50) + 100


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(("name", "count"), [("MeanIoU", "num_batches"), ("GeneralizedDiceScore", "samples")])
def test_the_sum_states_of_torchmetrics_can_be_read(name, count, per_class):
    inputs, options = batch("labels", 4, 5)
    metrics = [getattr(each, name)(**options, per_class=per_class, include_background=False) for each in (em, stock)]
    for row in range(6):
        for state in "score", count:
            ours, theirs = (getattr(metric, state) for metric in metrics)
            assert ours.shape == theirs.shape and torch.allclose(ours, theirs.double())
        for metric in metrics:
            metric.update(**take(inputs, [row]))


def test_a_copy_of_weight_0_is_known_for_a_copy():
    inputs, options = batch("labels", 4, 5)
    metric = em.MeanIoU(**options)
    metric.update(**take(inputs, [2, 3, 2]), index=[2, 3, 2], sample_weight=[1, 1, 0])
    with pytest.warns(UserWarning, match="repeat an id"):
        assert metric.compute() == alone(em.MeanIoU(**options), take(inputs, [2, 3]))
