"""`em.by_slice` and `em.per_sample`, and the pictures."""

import copy
import enum
import io
import json
import math

import matplotlib
import numpy as np
import pandas
import pytest
import scipy.stats
import torch
import torchmetrics
from sklearn import metrics

import exactmetrics as em
from tests.analysis.samples import classified, fed, scored
from tests.analysis.test_intervals import placements
from tests.helpers import assert_close, bits

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SITES = ["north", "east", "west", "east"] * 100


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


def test_names_cross_and_keys_are_sorted():
    preds, target = scored()
    metric = fed(em.BinaryAUROC(), preds, target, slices={"site": SITES, "late": torch.arange(400) >= 150})
    found = em.by_slice(metric, "site", "late")
    assert list(found) == [(site, late) for site in ("east", "north", "west") for late in (False, True)]
    assert type(next(iter(found))[1]) is bool
    rows = (np.array(SITES) == "west") & (np.arange(400) >= 150)
    assert_close(found["west", True], metrics.roc_auc_score(target[rows], preds[rows]))
    assert found.samples["west", True] == rows.sum()
    assert found == em.by_slice(metric, ["site", "late"]) == copy.deepcopy(found)


@pytest.mark.parametrize(
    "keys",
    [
        np.array([3, 1, 3]),
        torch.tensor([[3], [1], [3]], dtype=torch.uint8),
        pandas.Series([3, 1, 3], index=[7, 8, 9]),
        pandas.Categorical(["3", "1", "3"]),
        ("3", "1", "3"),
        np.array(["3", "1", "3"]),
    ],
)
def test_keys_come_in_any_container(keys):
    found = em.by_slice(fed(em.SumMetric(), [1, 2, 4], slices={"key": keys}))
    assert {str(key): value for key, value in found.items()} == {"1": 2, "3": 5}
    assert {type(key) for key in found} <= {int, str}


def test_an_enum_stands_for_its_value():
    site = enum.Enum("Site", {"north": "n", "south": "s"}, type=str)
    metric = fed(fed(em.SumMetric(), [1, 2], slices={"site": list(site)}), [4], slices={"site": "n"})
    assert em.by_slice(fed(metric, [8], slices={"site": site.south})) == {"n": 5, "s": 10}


def test_views_in_a_collection_are_passed_over():
    total = em.SumMetric()
    collection = torchmetrics.MetricCollection({"total": total, "view": em.Statistic(total, macro="site")})
    assert em.by_slice(fed(collection, torch.ones(2), slices={"site": "a"})) == {"total": {"a": 2}}


def test_keys_and_rows_may_be_on_some_ranks_only():
    def evaluate(rank):
        metric = em.MeanMetric()
        if rank:
            metric.update([rank, 3 * rank], index=[rank, -rank], slices={"task": f"task {rank}"})
        return bits(em.by_slice(metric, "task"))

    assert (
        em.testing.simulate(3, evaluate)
        == [bits({"task 1": torch.tensor(2.0).double(), "task 2": torch.tensor(4.0).double()})] * 3
    )


def test_the_macro_mean_and_the_worst():
    values, task = [0.0, 0.0, 0.0, 1.0, 5.0], {"task": list("aaabc")}
    error = em.by_slice(fed(em.MeanAbsoluteError(), values, [0] * 5, slices=task))
    assert (error.macro, error.worst, error.worst_key) == (2, 5, "c")
    mean = fed(em.MeanMetric(), values, slices=task)
    with pytest.raises(em.InputError, match="higher_is_better"):
        _ = em.by_slice(mean).worst
    assert em.by_slice(mean, higher_is_better=True).worst_key == "a"
    assert json.loads(json.dumps(error.to_dict()))["slices"][0] == {"key": "a", "samples": 3, "value": 0}
    assert str(error).splitlines() == [
        "task        MeanAbsoluteError  samples",
        "a                      0.0000        3",
        "b                      1.0000        1",
        "c                      5.0000        1",
        "macro mean             2.0000",
        "(worst: c)",
    ]


def test_an_undefined_slice_warns_and_is_neither_averaged_nor_the_worst():
    metric = fed(em.BinaryAUROC(), [0.1, 0.9, 0.3, 0.4], [0, 1, 0, 0], slices={"site": list("aabc")})
    with pytest.warns(UserWarning, match="in the slice 'b', the targets hold no positives.* holds for 'c'"):
        found = em.by_slice(metric)
    assert (found["b"], found.macro, found.worst_key) == (0, 1, "a")
    assert str(found).endswith("(worst: a; undefined, so left out: b, c)")
    with pytest.warns(UserWarning, match="in the slice 'b', the value is NaN. R2Score needs"):
        assert em.by_slice(fed(em.R2Score(), [1, 2, 3], [1, 2, 3], slices={"site": list("aab")}))["b"].isnan()


def test_whether_scores_are_logits_is_decided_for_the_whole_dataset():
    metric = fed(em.BinaryAccuracy(), [-3.0, 4.0, 0.2, 0.3], [0, 1, 1, 1], slices={"site": list("aabb")})
    assert em.by_slice(metric)["b"] == 1
    assert em.per_sample(metric)["value"].tolist() == [1] * 4


@pytest.mark.parametrize("make", [em.BinaryAccuracy, em.BinaryAUROC, em.BinaryF1Score])
def test_a_slices_interval_is_that_of_its_rows(make):
    preds, target = scored()
    found = em.by_slice(fed(make(), preds, target, slices={"site": SITES}), "site", interval=True, replicates=400)
    assert found["north"] == em.interval(fed(make(), preds[::4], target[::4], index=range(0, 400, 4)), replicates=400)
    assert_close(found.macro.value, np.mean([each.value for each in found.values()]))
    assert found.macro.stderr.item() == pytest.approx(math.hypot(*(each.stderr for each in found.values())) / 3, 0.1)
    assert found.macro.low < found.macro.value < found.macro.high and found.worst is found[found.worst_key]


def test_the_macro_mean_keeps_clusters_that_span_slices_together():
    values = torch.randn(40, generator=torch.Generator().manual_seed(0))
    metric = fed(
        em.MeanMetric(), values.repeat(4), cluster=torch.arange(160) % 40, slices={"task": torch.arange(160) // 40}
    )
    found = em.by_slice(metric, interval=True, replicates=100)
    assert_close(found.macro.stderr, found[0].stderr)


def test_the_macro_mean_of_small_slices_is_not_overconfident():
    right, task = torch.arange(200) > 1, {"task": torch.arange(200) // 5}
    macro = em.by_slice(fed(em.BinaryAccuracy(), right, torch.ones(200), slices=task), interval=True).macro
    assert_close((macro.low, macro.high), scipy.stats.binomtest(198, 200).proportion_ci(method="wilson"))
    with pytest.warns(UserWarning):  # each slice is one cluster
        found = em.by_slice(fed(em.MeanMetric(), right, slices=task, cluster=task["task"]), interval=True, replicates=9)
    assert found.macro.low.isnan()


def test_all_slices_take_one_method():
    preds, target = scored()
    owner = torch.cat([torch.arange(200), 200 + torch.arange(200) // 4])  # only the later samples have several rows
    metric = fed(em.BinaryAccuracy(), preds, target, owner=owner, slices={"late": torch.arange(250) >= 200})
    found = em.by_slice(metric, interval=True, replicates=200)
    assert found == em.by_slice(metric, interval=True, method="bootstrap", replicates=200)
    assert found.macro.low < found.macro.value < found.macro.high


@pytest.mark.parametrize("name", ["index", "value", "cluster", "sample_weight"])
def test_a_column_never_replaces_another(name):
    with pytest.raises(em.InputError, match=f"two columns named '{name}'"):
        em.per_sample(fed(em.MeanMetric(), [1.0], slices={name: "a"}, cluster=3, sample_weight=2))


def test_two_loaders_and_views_are_told_apart():
    metric = em.MeanMetric(keep_samples=True)
    for values in [1.0, 2.0], [3.0, 4.0, 5.0]:
        for batch in em.track(torch.utils.data.DataLoader(values, 3), metric):
            metric.update(batch)
    table = em.per_sample(metric)
    assert (table["index"].tolist(), table["pass"]) == ([0, 0, 1, 1, 2], [0, 1, 0, 1, 1])


def test_a_collection_and_a_dict_give_slices_for_each_key():
    stock = em.Exact(torchmetrics.MetricCollection({"mae": torchmetrics.MeanAbsoluteError()}))
    collection = torchmetrics.MetricCollection({"mse": em.MeanSquaredError(), "stock": stock})
    found = em.by_slice(fed(collection, torch.tensor([1.0, 3.0]), torch.zeros(2), slices={"site": ["a", "b"]}), "site")
    assert found == {"mse": {"a": 1, "b": 9}, "mae": {"a": 1, "b": 3}}
    assert em.per_sample(collection).keys() == {"index", "mse", "mae", "site"}


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        (["a", "b"], "must be a dict"),
        ({"site": ["a", "b", "c"]}, "2 rows but"),
        ({"site": [0.5, 1.5]}, "torch.bucketize"),
        ({"site": ["a", 1]}, "different kinds"),
        ({"site": ["a", None]}, "got None"),
        ({"site": None}, "is None"),
    ],
)
def test_bad_slices_are_refused_and_lose_nothing(slices, message):
    metric = fed(em.SumMetric(), [1], slices={"site": ["a"]})
    with pytest.raises(em.InputError, match=message):
        metric.update([1, 2], slices=slices)
    assert em.by_slice(metric) == {"a": 1}


def test_missing_or_mixed_keys_are_refused():
    metric = fed(em.SumMetric(), [1], slices={"site": ["a"], "age": [3]})
    for names, message in (["sight"], "Did you mean 'site'"), ([], "needs the name"), ([True], "by keyword"):
        with pytest.raises(em.InputError, match=message):
            em.by_slice(metric, *names)
    metric.update([2], slices={"site": [7]})
    with pytest.raises(em.InputError, match=r"1 of the 2 samples .* without slices\['age'\]"):
        em.by_slice(metric, "age")
    with pytest.raises(em.InputError, match="integers in some updates and strings in others"):
        em.by_slice(metric, "site")
    with pytest.raises(em.InputError, match="the limit is 100,000"):
        em.by_slice(fed(em.SumMetric(), torch.ones(100_001), slices={"id": torch.arange(100_001)}))


def test_the_table_of_samples_is_a_data_frame():
    metric = em.MeanSquaredError()
    metric.update(
        [1.0, 2.0, 3.0],
        [0, 0, 0],
        index=["c", "a", "b"],
        slices={"site": [7, 8, 9]},
        cluster="p",
        sample_weight=[2, 0.5, 0],
    )
    assert pandas.DataFrame(em.per_sample(metric)).to_dict("list") == {
        "index": ["a", "c"],
        "value": [4, 1],
        "site": [8, 7],
        "cluster": ["p", "p"],
        "sample_weight": [0.5, 2],
    }


def test_parts_and_values_of_several_numbers_are_columns_too():
    metric = em.MulticlassRecall(3, average=None)
    metric.update([[0, 1]], [[0, 0]], index=[5], part="flipped")
    metric.update([[0, 1]], [[0, 1]], index=[5], part="plain")
    frame = pandas.DataFrame(em.per_sample(metric))
    assert frame["part"].tolist() == ["flipped", "plain"]
    assert_close(frame["value"].tolist(), [[0.5, math.nan, math.nan], [1, 1, math.nan]])


def test_a_samples_value_in_an_auroc_is_its_placement():
    preds, target = scored(decimals=1)
    values = em.per_sample(fed(em.BinaryAUROC(), preds, target))["value"]
    assert_close((values[target == 1], values[target == 0]), placements(preds, target))
    with pytest.raises(em.InputError, match="against each other"):
        em.per_sample(fed(em.MulticlassAUROC(5), *classified()))


def drawn(ax):
    """By label, each row's interval and point."""
    rows = [line.get_xdata() for line in ax.lines]
    return {tick.get_text(): (*rows[2 * n], *rows[2 * n + 1]) for n, tick in enumerate(ax.get_yticklabels())}


def test_forest_plots_show_the_numbers_and_keep_text_as_text():
    sites = [{"north": r"$\broken{ and $5", "east": "two\nlines", "west": "_x"}[site] for site in SITES]
    models = {
        name: fed(em.BinaryAccuracy(), *scored(seed=seed), slices={"$site$": sites}) for seed, name in enumerate("ab")
    }
    slices, comparisons = em.by_slice(models["a"], interval=True), em.compare(models)
    figure, ax = slices.plot()
    figure.savefig(io.BytesIO())
    assert list(drawn(ax)) == [r"$\broken{ and $5", "_x", r"two\nlines", "macro mean"]
    assert drawn(ax)["_x"] == (slices["_x"].low, slices["_x"].high, slices["_x"].value)
    assert len(str(slices).splitlines()) == 6
    estimate, pair = comparisons.estimates["b"], comparisons["a", "b"]
    assert (
        drawn(comparisons.plot()[1])["b"]
        == drawn(estimate.plot()[1])[""]
        == (estimate.low, estimate.high, estimate.value)
    )
    assert (
        drawn(comparisons.plot(differences=True)[1])["b - a"]
        == drawn(pair.plot()[1])[""]
        == (pair.low, pair.high, pair.difference)
    )
    assert em.by_slice(models["a"]).plot(ax)[1] is ax
