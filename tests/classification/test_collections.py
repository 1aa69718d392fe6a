"""Inside TorchMetrics' containers."""

import numpy as np
import pytest
from torchmetrics import ClasswiseWrapper, MetricCollection, MetricTracker

import exactmetrics as em
from exactmetrics.classification._shared import kept_scores
from tests.classification.samples import draw
from tests.helpers import alone, bits, feed


def test_metrics_that_agree_on_the_first_batch_stay_apart():
    metrics = MetricCollection({"low": em.BinaryAccuracy(0.3), "high": em.BinaryAccuracy(0.7)})
    metrics.update([0.1, 0.9], [0, 1])
    metrics.update([0.5, 0.6], [1, 1])
    assert metrics.compute() == {"low": 1, "high": 0.5}


def groups(classes):
    """Lists of metrics that keep the same statistics."""
    counting = [em.MulticlassAccuracy, em.MulticlassF1Score, em.MulticlassPrecision, em.MulticlassRecall]
    counting += [em.MulticlassJaccardIndex, em.MulticlassMatthewsCorrCoef, em.MulticlassCohenKappa]
    matrices = [em.MulticlassConfusionMatrix(classes), em.MulticlassCohenKappa(classes, weights="linear")]
    counts = [*(make(classes) for make in counting), em.MulticlassAccuracy(classes, average="micro")]
    ranked = [em.MulticlassAveragePrecision, em.MulticlassAUROC, em.MulticlassROC]
    return [
        *([counts + matrices] if classes < 10 else [counts, matrices]),
        [*(make(classes) for make in ranked), em.MulticlassRecallAtFixedPrecision(classes, 0.5)],
        [make(classes, thresholds=5) for make in ranked],
        [em.MulticlassAUROC(classes, thresholds=[0.0, 0.1, 0.2, 0.3, 1.0])],
        [em.MulticlassAUROC(classes, thresholds=5, from_logits=True)],
        [em.MulticlassCalibrationError(classes, norm=norm) for norm in ("l1", "max")],
        [em.MulticlassCalibrationError(classes, 4)],
        [em.MulticlassAccuracy(classes, top_k=2)],
        [em.MulticlassAccuracy(classes, ignore_index=0)],
        [em.MulticlassExactMatch(classes)],
    ]


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("classes", [3, 40])
def test_metrics_with_the_same_statistics_update_once(classes):
    def named():
        return {f"{g:02}/{n}": metric for g, group in enumerate(groups(classes)) for n, metric in enumerate(group)}

    inputs = draw(np.random.default_rng(0), 60, "multiclass", {"num_classes": classes})
    metrics = feed(MetricCollection(named()), inputs, batch_size=20)
    found = sorted(sorted({name[:2] for name in names}) for names in metrics.compute_groups.values())
    assert found == [[f"{g:02}"] for g in range(len(groups(classes)))]
    assert bits(metrics.compute()) == bits({name: alone(metric, inputs) for name, metric in named().items()})


def curves(task, **options):
    options |= {"task": task, "num_classes": 4, "num_labels": 4}
    made = [make(**options) for make in (em.AUROC, em.AveragePrecision, em.ROC, em.PrecisionRecallCurve)]
    made += [em.RecallAtFixedPrecision(min_precision=0.6, **options), em.AUROC(max_fpr=0.4, **options)]
    return {str(number): metric for number, metric in enumerate(made)}


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("scores", ["tied", "logits"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_curves_sort_once_and_keep_their_bits(task, scores, ranks, monkeypatch):
    inputs = draw(np.random.default_rng(0), 90, task, {"ignore_index": -1}, scores)
    expected = bits({name: alone(metric, inputs) for name, metric in curves(task, ignore_index=-1).items()})
    kept, sorts = kept_scores.ClassScores if task == "multiclass" else kept_scores.LabelScores, []
    sorted_negatives = kept.negatives
    monkeypatch.setattr(kept, "negatives", lambda *args: sorts.append(1) or sorted_negatives(*args))

    def evaluate(rank):
        metrics = feed(MetricCollection(curves(task, ignore_index=-1)), inputs, rank, ranks)
        return [bits(metrics.compute()) for _ in range(2)]

    assert em.testing.simulate(ranks, evaluate) == [[expected] * 2] * ranks
    assert len(sorts) == ranks


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("target", [[0, 0, 0], [1, 1, 1], [-1, -1, -1], [1, 0, 1], [0, 1, 0]])
def test_shared_curves_of_degenerate_targets(target):
    inputs = {"preds": [0.2, 0.7, 0.7], "target": target}
    expected = {name: alone(metric, inputs) for name, metric in curves("binary", ignore_index=-1).items()}
    assert bits(alone(MetricCollection(curves("binary", ignore_index=-1)), inputs)) == bits(expected)


def test_curves_that_rank_other_scores_do_not_share_a_sort():
    def made():
        return {
            "softmax": em.MulticlassAUROC(4),
            "raw": em.MulticlassAUROC(4, from_logits=False),
            "pooled": em.MulticlassROC(4, average="micro"),
        }

    inputs = draw(np.random.default_rng(0), 60, "multiclass", {}, "logits")
    expected = {name: alone(metric, inputs) for name, metric in made().items()}
    assert bits(alone(MetricCollection(made()), inputs)) == bits(expected)


@pytest.mark.parametrize("make", [em.MulticlassJaccardIndex, em.MulticlassAveragePrecision])
def test_classwise_wrapper(make):
    inputs = draw(np.random.default_rng(0), 31, "multiclass", {})

    def evaluate(rank):
        return bits(feed(ClasswiseWrapper(make(4, average=None), list("abcd"), "of_"), inputs, rank, 3).compute())

    expected = dict(zip(["of_a", "of_b", "of_c", "of_d"], alone(make(4, average=None), inputs), strict=True))
    assert em.testing.simulate(3, evaluate) == [bits(expected)] * 3


def test_metric_tracker():
    tracker = MetricTracker(MetricCollection([em.BinaryAccuracy(), em.BinaryHammingDistance(), em.BinaryAUROC()]))
    for preds in [0.2, 0.4], [0.2, 0.9], [0.8, 0.1]:
        tracker.increment()
        tracker.update(preds, [0, 1])
    assert tracker.compute_all()["BinaryAccuracy"].tolist() == [0.5, 1, 0]
    best, steps = tracker.best_metric(return_step=True)
    assert (best["BinaryHammingDistance"], steps["BinaryHammingDistance"], steps["BinaryAccuracy"]) == (0, 1, 1)
