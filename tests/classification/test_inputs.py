"""Ordinary spellings of the inputs, and bad ones."""

import math

import numpy as np
import pytest
import torch

import exactmetrics as em
from tests.classification import reference
from tests.classification.samples import draw
from tests.helpers import alone, assert_close, bits

METRICS = [
    ("BinaryF1Score", {}),
    ("BinaryAveragePrecision", {}),
    ("BinaryAUROC", {"thresholds": 9}),
    ("BinaryCalibrationError", {}),
    ("MulticlassF1Score", {"num_classes": 3}),
    ("MulticlassAccuracy", {"num_classes": 3, "top_k": 2}),
    ("MulticlassAUROC", {"num_classes": 3}),
    ("MulticlassCalibrationError", {"num_classes": 3}),
    ("MultilabelExactMatch", {"num_labels": 3}),
    ("MultilabelROC", {"num_labels": 3}),
]
every_kind = pytest.mark.parametrize(("name", "options"), METRICS, ids=[name for name, _ in METRICS])


def clean(name, options, n=24, scores="logits", trailing=(), seed=0):
    """Scores that every float dtype holds."""
    inputs = draw(np.random.default_rng(seed), n, reference.split_name(name)[0], options, scores, trailing)
    return (inputs["preds"] * 16).round() / 16, inputs["target"]


@every_kind
@pytest.mark.parametrize("scores", ["probabilities", "logits"])
def test_spellings(name, options, scores):
    preds, target = clean(name, options, scores=scores)
    spellings = [(preds.tolist(), target.tolist()), (preds.numpy().astype(">f2"), target.numpy().astype(np.uint16))]
    spellings += [(preds.to(dtype), target) for dtype in (torch.float16, torch.bfloat16, torch.float64)]
    spellings += [(preds, target.to(dtype)) for dtype in (torch.uint8, torch.int8, torch.float16, torch.float64)]
    spellings += [(preds, target[..., None]), (preds[..., None], target[..., None])]
    if not name.startswith("Multiclass"):
        spellings += [(preds, target.bool()), (preds[..., None], target)]
    expected = bits(getattr(em, name)(**options)(preds, target))
    for number, spelling in enumerate(spellings):
        assert bits(getattr(em, name)(**options)(*spelling)) == expected, number


def test_spellings_of_predicted_labels():
    preds, target = torch.tensor([0, 1, 1, 0, 1]), torch.tensor([0, 1, 0, 0, 1])
    for spelt in preds.bool(), preds.to(torch.uint8), preds.float(), preds[:, None], preds.tolist():
        assert em.BinaryAccuracy()(spelt, target) == 0.8
        assert em.MulticlassAccuracy(200, average="micro")(spelt, target.to(torch.uint8)) == 0.8
        assert em.MulticlassAccuracy(average="micro")(spelt, target) == 0.8


@pytest.mark.parametrize(("name", "options"), [each for each in METRICS if not each[0].startswith("Multilabel")])
@pytest.mark.parametrize("indexed", [False, True])
def test_one_sample_without_its_first_axis(name, options, indexed):
    preds, target = clean(name, options)
    metric = getattr(em, name)(**options)
    for row, (pred, label) in enumerate(zip(preds, target, strict=True)):
        spellings = [(pred, label), (pred[None], label), (pred, label[None]), (pred.tolist(), label.item())]
        (metric if row % 3 else metric.update)(*spellings[row % 4], index=row if indexed else None)
    assert bits(metric.compute()) == bits(getattr(em, name)(**options)(preds, target))


def test_one_label_for_several_predictions_is_refused():
    assert em.MulticlassAccuracy(3)(2, 2) == em.MulticlassAccuracy(average="micro")([0.1, 0.2, 0.7], 2) == 1
    for metric, preds in (em.BinaryAUROC(), [0.1, 0.2]), (em.MulticlassAccuracy(3), [0, 1, 2]):
        with pytest.raises(em.InputError, match="single number"):
            metric.update(preds, 1)


def test_narrow_labels_do_not_wrap():
    labels = torch.tensor([199, 3, 255], dtype=torch.uint8)
    assert em.MulticlassConfusionMatrix(200, ignore_index=255)(labels, labels).diagonal().sum() == 2
    assert em.MulticlassConfusionMatrix(256, ignore_index=-1)(labels, labels).diagonal().sum() == 3


def test_masks_with_a_channel_axis():
    preds, target = clean("Multiclass", {}, trailing=(5, 5))
    assert em.MulticlassJaccardIndex(4)(preds, target[:, None]) == em.MulticlassJaccardIndex(4)(preds, target)
    mask = target == 0
    assert em.BinaryJaccardIndex()(preds[:, :1], mask) == em.BinaryJaccardIndex()(preds[:, 0], mask)


@every_kind
@pytest.mark.parametrize("indexed", [False, True])
def test_ranks_and_batches_may_differ_in_dtype_and_length(name, options, indexed):
    dtypes = [torch.float16, torch.float64, torch.bfloat16, torch.float32]
    pieces = [clean(name, options, 5, trailing=(length,), seed=length) for length in (1, 7, 30, 2)]

    def evaluate(rank):
        metric = getattr(em, name)(**options, num_samples=20)
        for number in range(2 * rank, 2 * rank + 2) if rank < 2 else ():
            preds, target = pieces[number]
            metric.update(preds.to(dtypes[number]), target, index=torch.arange(5) + 5 * number if indexed else None)
        return bits(metric.compute())

    preds, target = (torch.cat([x.movedim(-1, 1).flatten(0, 1) for x in xs]) for xs in zip(*pieces, strict=True))
    assert em.testing.simulate(3, evaluate) == [bits(getattr(em, name)(**options)(preds, target))] * 3


@every_kind
@pytest.mark.parametrize("trailing", [(), (2, 2)])
def test_bad_values_name_their_row(name, options, trailing):
    preds, target = clean(name, options, trailing=trailing)
    metric = getattr(em, name)(**options)
    for which, value in ("preds", math.nan), ("target", 7), ("target", -1), ("target", 0.5):
        inputs = {"preds": preds.clone(), "target": target.to(torch.tensor(value).dtype, copy=True)}
        inputs[which].view(24, -1)[13, -1] = value
        with pytest.raises(em.InputError, match=rf"`{which}`.*row 13 .*{value}"):
            metric.update(**inputs)
    assert metric.update_count == 0


@pytest.mark.parametrize(
    ("metric", "preds", "target", "message"),
    [
        (em.BinaryAccuracy(), torch.rand(4, 2), [0, 1, 0, 1], r"\(4, 2\) and \(4,\).*multiclass"),
        (em.BinaryAccuracy(), [0, 2], [0, 1], "`preds` must hold labels from 0 to 1.*holds 2"),
        (em.BinaryAccuracy(), [0.2, 0.7], ["cat", "dog"], "`target` holds strings such as 'cat'"),
        (em.BinaryAccuracy(multidim_average="samplewise"), [0, 1], [0, 1], "needs a further axis"),
        (em.MulticlassAccuracy(3), torch.rand(2, 4), [0, 1], r"num_classes=3.*\(2, 4\) and \(2,\)"),
        (em.MulticlassAccuracy(3), torch.rand(2, 5, 3), torch.zeros(2, 5), "transpose"),
        (em.MulticlassAccuracy(3), torch.rand(3, 3), torch.eye(3), "not one-hot"),
        (em.MulticlassAccuracy(3), [0, 3], [0, 1], r"0 to 2 \(3 classes\).*holds 3"),
        (em.MulticlassAccuracy(3, top_k=2), [0, 1], [0, 1], "needs a score for each class"),
        (em.MulticlassAccuracy(None, 4, "micro"), torch.rand(2, 3), [0, 1], "`top_k` is 4.*3 classes"),
        (em.MulticlassAccuracy(average="micro"), torch.rand(2, 3), [0, 3], "0 to 2.*holds 3"),
        (em.MulticlassAUROC(3), [0, 1], [0, 1], "needs a score for each class"),
        (em.MultilabelAccuracy(3), torch.rand(2, 4), torch.ones(2, 4), r"num_labels=3.*\(2, 4\)"),
        (em.BinaryCalibrationError(from_logits=False), [0.5, 2.0], [0, 1], "probabilities.*row 1"),
    ],
)
def test_bad_batches(metric, preds, target, message):
    with pytest.raises(em.InputError, match=message):
        metric.update(preds, target)


def test_a_curve_finds_nan_that_was_not_validated():
    with pytest.raises(em.InputError, match="NaN"):
        alone(em.BinaryAUROC(validate_args=False), {"preds": [0.1, math.nan], "target": [0, 1]})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: em.Accuracy("multi-class", num_classes=3), "Did you mean 'multiclass'"),
        (lambda: em.Accuracy("multiclass"), "needs `num_classes`"),
        (lambda: em.AUROC("multilabel", num_classes=3), "needs `num_labels`"),
        (lambda: em.ExactMatch("binary"), "multiclass.*multilabel"),
        (lambda: em.MulticlassAccuracy(), "`num_classes`.*None"),
        (lambda: em.MulticlassSpecificity(average="micro"), "`num_classes`.*None"),
        (lambda: em.MulticlassF1Score(3, top_k=4), "`top_k` is 4.*3 classes"),
        (lambda: em.MulticlassRecall(3, average="marco"), "Did you mean 'macro'"),
        (lambda: em.MulticlassAUROC(3, average="micro"), "`average`"),
        (lambda: em.BinaryAccuracy(threshold=1.5), "from 0 to 1, got 1.5"),
        (lambda: em.BinaryAccuracy(top_k=2), "no argument `top_k`"),
        (lambda: em.BinaryAccuracy(ignore_index=0.5), "`ignore_index`"),
        (lambda: em.BinaryF1Score(zero_division=2), "`zero_division`"),
        (lambda: em.BinaryAUROC(max_fpr=0), "`max_fpr`"),
        (lambda: em.BinaryROC(thresholds=1), "`thresholds`"),
        (lambda: em.BinaryROC(thresholds=[[0.5]]), "flat list"),
        (lambda: em.BinaryROC(thresholds=[0.5, 2.0]), "from_logits=False"),
        (lambda: em.BinaryROC(normalization=None, from_logits=True), "cannot be True"),
        (lambda: em.BinaryROC(thresholds=10**9), "limit is 10,000,000.*thresholds=None"),
        (lambda: em.BinaryROC(thresholds=torch.zeros(1).expand(10**9)), "limit is 10,000,000"),
        (lambda: em.MulticlassAUROC(50_000, thresholds=10_000), "limit is 268,435,456 in all"),
        (lambda: em.BinaryCalibrationError(10**9), "limit is 1,000,000"),
        (lambda: em.MulticlassConfusionMatrix(50_257), "20 GB; the limit is 32,768 classes"),
        (lambda: em.MulticlassCohenKappa(50_257, weights="linear"), "limit is 32,768 classes"),
        (lambda: em.MulticlassAUROC(3, skip_absent="yes"), "`skip_absent`"),
        (lambda: type("Mine", (em.Accuracy,), {})("binary"), "Subclass BinaryAccuracy"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(em.InputError, match=message):
        build()


def test_the_counts_of_each_class_need_no_matrix():
    counts = em.MulticlassStatScores(50_257, average=None)([50_256, 3], [50_256, 4])
    assert counts[[3, 4, 50_256]].tolist() == [[0, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]]


def test_a_found_threshold_can_be_passed_on():
    preds, target = torch.tensor([0.9, 0.8, 0.3, 0.7, 0.2]), torch.tensor([0, 1, 0, 1, 0])
    _, threshold = em.BinaryRecallAtFixedPrecision(0.6)(preds, target)
    assert_close(em.BinaryRecall(threshold)(preds, target), 0.5)
