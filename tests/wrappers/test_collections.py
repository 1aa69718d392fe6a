"""Our metrics inside TorchMetrics' own containers."""

import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn import metrics
from torchmetrics import ClasswiseWrapper, MetricCollection, MetricTracker, wrappers

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed, take, with_copies

THREE = {"task": "multiclass", "num_classes": 3}


def classes(seed=0):
    rng = np.random.default_rng(seed)
    scores = torch.from_numpy(rng.normal(size=(23, 3))).softmax(1)
    return {"preds": scores, "target": torch.from_numpy(rng.integers(0, 3, 23))}


def numbers(seed=0):
    return {name: torch.from_numpy(x) for name, x in zip(("preds", "target"), RANDOM[seed], strict=True)}


RANDOM = np.random.default_rng(0).random((2, 2, 23))


def classifiers():
    return {
        "precision": em.Precision(**THREE, average="macro"),
        "recall": em.Recall(**THREE, average="macro"),
        "top2": em.Accuracy(**THREE, top_k=2),
        "ap": em.AveragePrecision(**THREE),
        "auroc": em.AUROC(**THREE),
        "hinge": em.Exact(tm.HingeLoss(**THREE)),
    }


def regressors():
    return {
        "mse": em.MeanSquaredError(),
        "rmse": em.MeanSquaredError(squared=False),
        "mae": em.MeanAbsoluteError(),
        "r2": em.R2Score(),
        "variance": em.ExplainedVariance(),
        "pearson": em.PearsonCorrCoef(),
        "cosh": em.Exact(tm.LogCoshError()),
        "log": em.Exact(tm.MeanSquaredLogError()),
        "median": em.EpochMetric(metrics.median_absolute_error),
        "worst": em.EpochMetric(metrics.max_error),
    }


both_families = pytest.mark.parametrize(("members", "data"), [(classifiers, classes), (regressors, numbers)])


def one_by_one(members, inputs, prefix=""):
    return bits({prefix + name: alone(metric, inputs) for name, metric in members().items()})


@both_families
def test_a_collection_gives_its_members_own_bits_for_any_split(members, data):
    assert bits(feed(MetricCollection(members()), data()).compute()) == one_by_one(members, data())
    em.testing.assert_rank_invariant(lambda: MetricCollection(members()), **data())


@pytest.mark.parametrize(
    ("members", "data", "groups"),
    [
        (classifiers, classes, ["ap auroc", "hinge", "precision recall", "top2"]),
        (regressors, numbers, ["cosh log", "mae", "median worst", "mse rmse", "pearson r2 variance"]),
    ],
)
def test_members_with_the_same_statistics_update_once(members, data, groups, monkeypatch):
    collection, updates = MetricCollection(members()), []
    collection.update(**data())
    assert sorted(" ".join(sorted(group)) for group in collection.compute_groups.values()) == groups
    accumulate = em.ExactMetric.accumulate
    monkeypatch.setattr(em.ExactMetric, "accumulate", lambda *a, **k: updates.append(accumulate(*a, **k)))
    collection.update(**data())
    assert len(updates) == len(groups)


def test_members_that_agree_only_on_the_first_batch_stay_apart():
    collection = MetricCollection(
        {"zero": em.SumMetric(0.0), "ten": em.SumMetric(10.0), "min": em.MinMetric(0.0), "max": em.MaxMetric(0.0)}
    )
    collection.update(torch.zeros(1))
    collection.update(torch.tensor([torch.nan, 2, -1]))
    assert collection.compute() == {"zero": 1, "ten": 11, "min": -1, "max": 2}


def test_a_sum_does_not_take_the_weights_of_a_mean():
    collection = MetricCollection({"mean": em.MeanMetric(), "sum": em.SumMetric()})
    for _ in range(2):
        collection.update(value=[1.0, 4.0], weight=[2, 1])
    assert collection.compute() == {"mean": 2, "sum": 10}


@both_families
def test_update_forward_clone_and_reset_in_turn(members, data):
    inputs, collection = data(), MetricCollection(members(), prefix="train/")
    first, second, third = (take(inputs, rows) for rows in (range(9), range(9, 16), range(16, 23)))
    collection.update(**first)
    twin = collection.clone(prefix="val/")
    assert bits(collection(**second)) == one_by_one(members, second, "train/")
    collection.update(**third)
    assert bits(collection.compute()) == one_by_one(members, inputs, "train/")
    assert bits({name: member.compute() for name, member in twin.items()}) == one_by_one(members, first, "val/")
    collection.reset()
    assert bits(alone(collection, data(1))) == one_by_one(members, data(1), "train/")


def test_nested_collections():
    def make():
        return MetricCollection([MetricCollection(regressors(), prefix=prefix) for prefix in ("a/", "b/")])

    expected = one_by_one(regressors, numbers(), "a/") | one_by_one(regressors, numbers(), "b/")
    results = em.testing.simulate(2, lambda rank: bits(feed(make(), numbers(), rank, 2).compute()))
    assert results == [expected] * 2


@with_copies
def test_each_member_gets_its_own_keywords():
    members = {"mean": em.Exact(tm.MeanMetric()), "mae": em.Exact(tm.MeanAbsoluteError()), "mse": em.MeanSquaredError()}
    collection = MetricCollection(members)
    collection.update(preds=[1.0, 2.0], target=[1.0, 4.0], value=[3.0, 5.0], index=[0, 1])
    collection(preds=[1.0], target=[1.0], value=[3.0], index=[0])
    assert collection.compute() == {"mean": 4, "mae": 1, "mse": 2}


def test_classwise_wrapper_alone_and_in_a_collection():
    def classwise(metric):
        return ClasswiseWrapper(metric(**THREE, average=None), labels=list("abc"), prefix=f"{metric.__name__}_")

    def make():
        return MetricCollection({"p": classwise(em.Precision), "r": classwise(em.Recall), "f": em.F1Score(**THREE)})

    inputs = classes()
    precision, recall, *_ = metrics.precision_recall_fscore_support(inputs["target"], inputs["preds"].argmax(1))
    assert_close(list(classwise(em.Recall)(**inputs).values()), recall)
    result = feed(make(), inputs).compute()
    assert_close(
        [result[f"{name}_{label}"] for name in ("Precision", "Recall") for label in "abc"], [*precision, *recall]
    )
    em.testing.assert_rank_invariant(make, **inputs)
    em.testing.assert_rank_invariant(lambda: classwise(em.Recall), **inputs)


@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_metric_tracker_finds_the_best_epoch(way):
    def evaluate(rank):
        members = {"mse": em.MeanSquaredError(), "r2": em.R2Score(), "cosh": em.Exact(tm.LogCoshError())}
        trackers, target = [MetricTracker(MetricCollection(members)), MetricTracker(em.R2Score())], numbers()["target"]
        for tracker in trackers:
            for error in (0.5, 0.0, 0.25):
                tracker.increment()
                feed(tracker, {"preds": target + error, "target": target}, rank, 2, way)
        return [tracker.best_metric(return_step=True) for tracker in trackers]

    best = [({"cosh": 0, "mse": 0, "r2": 1}, {"cosh": 1, "mse": 1, "r2": 1}), (1, 1)]
    assert em.testing.simulate(2, evaluate) == [best] * 2


def test_arithmetic_on_metrics():
    inputs = numbers()
    expected = em.MeanSquaredError()(**inputs) + 2 * em.MeanAbsoluteError()(**inputs)
    em.testing.assert_rank_invariant(lambda: em.MeanSquaredError() + 2 * em.MeanAbsoluteError(), **inputs)
    assert feed(em.MeanSquaredError() + 2 * em.MeanAbsoluteError(), inputs).compute() == expected


def test_multitask_wrapper():
    tasks = wrappers.MultitaskWrapper({"class": em.Accuracy(**THREE), "size": em.R2Score()})
    tasks.update(*({"class": classes()[name], "size": numbers()[name]} for name in ("preds", "target")))
    assert tasks.compute() == {"class": em.Accuracy(**THREE)(**classes()), "size": em.R2Score()(**numbers())}


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.BootStrapper,
        wrappers.MinMaxMetric,
        wrappers.Running,
        lambda metric: wrappers.MultioutputWrapper(metric, 2),
    ],
)
def test_a_wrapper_that_we_cannot_serve_is_refused(wrap):
    with pytest.raises(em.InputError, match=r"cannot hold an exact metric.*exactmetrics\.wrappers\.\w+ instead"):
        wrap(em.MeanSquaredError())


def test_a_stock_wrapper_within_exact():
    preds, target = (x[:22].reshape(11, 2) for x in numbers().values())
    metric = em.Exact(wrappers.MultioutputWrapper(tm.MeanSquaredError(), 2))
    assert_close(metric(preds, target), ((preds - target) ** 2).mean(0), 1e-6)


def test_a_collection_plots_its_members():
    collection = feed(MetricCollection(regressors()), numbers())
    values = collection.compute()
    _, axes = collection.plot(together=True)
    assert [line.get_ydata().item() for line in axes.lines] == [value.item() for value in values.values()]
