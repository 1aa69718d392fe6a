"""What our `MetricCollection` and `FeatureShare` add to TorchMetrics'."""

import threading
import warnings

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from tests.helpers import bits

pytestmark = pytest.mark.filterwarnings("error")
PREDS, TARGET = torch.tensor([1.0, 4.0]), torch.tensor([1.0, 2.0])
ROWS = {
    "sample_weight": [3, 1],
    "index": [0, 1],
    "part": 1,
    "owner": [0, 1],
    "slices": {"a": [0, 1]},
    "cluster": [0, 1],
}


class Weighted(tm.MeanMetric):
    def update(self, preds, target, sample_weight=None):
        super().update(preds - target, sample_weight)


@pytest.mark.parametrize("keyword", ROWS)
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_stock_member_that_drops_a_row_keyword_is_named(keyword, method):
    for stock in (tm.MeanAbsoluteError(), em.MinMaxMetric(tm.MeanAbsoluteError()), 2 * tm.MeanAbsoluteError()):
        collection = em.MetricCollection({"mse": em.MeanSquaredError(), "mae": stock})
        for _ in range(2):
            with pytest.warns(em.InexactWarning, match=f"MeanAbsoluteError .* no argument `{keyword}`.*em.Exact"):
                getattr(collection, method)(PREDS, TARGET, **{keyword: ROWS[keyword]})


def test_the_advice_for_a_stock_member_works():
    collection = em.MetricCollection({"ours": em.MeanAbsoluteError(), "stock": em.Exact(tm.MeanAbsoluteError())})
    collection.update(PREDS, TARGET, sample_weight=[3, 1])
    assert collection.compute() == {"ours": 0.5, "stock": 0.5}


def test_keywords_for_some_members_or_for_none_get_no_warning():
    stock = em.MetricCollection([Weighted(), tm.MeanAbsoluteError()])
    stock.update(PREDS, TARGET, sample_weight=torch.tensor([3, 1]))
    assert stock.compute() == {"Weighted": 0.5, "MeanAbsoluteError": 1}
    mixed = em.MetricCollection([em.MeanSquaredError(), tm.MeanAbsoluteError()])
    mixed.update(preds=PREDS, target=TARGET, index=None, input_ids=[1, 2], labels=[1, 2], attention_mask=[1, 1])


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("sample_weights", "sample_weight"), ("weights", "sample_weight"), ("indices", "index"), ("masks", "mask")],
)
def test_a_misspelt_keyword_is_named_once(wrong, right):
    collection = em.MetricCollection([em.MeanSquaredError(), em.MinMaxMetric(em.MeanAbsoluteError())])
    with pytest.warns(UserWarning, match=f"`{wrong}`, so it is dropped. Did you mean `{right}`") as caught:
        collection.update(PREDS, TARGET, **{wrong: [1, 0]})
    assert len(caught) == 1


def test_stock_members_that_agree_only_on_the_first_batch_stay_apart():
    def members():
        low, high = (tm.classification.BinaryRecall(threshold) for threshold in (0.3, 0.7))
        return {"low": low, "high": high, "precision": tm.classification.BinaryPrecision(0.7)}

    ours, apart = em.MetricCollection(members()), tm.MetricCollection(members(), compute_groups=False)
    for collection in (ours, apart):
        for scores in ([0.9, 0.1], [0.5, 0.5]):
            collection.update(torch.tensor(scores), torch.tensor([1, 0]))
    assert ours.compute() == apart.compute() == {"low": 1, "high": 0.5, "precision": 1}
    assert sorted(ours.compute_groups.values()) == [["high", "precision"], ["low"]]


def test_a_second_thread_waits_for_the_first_update():
    """Without that, it finds the first member ahead of the second, and the groups are formed from unequal states."""
    inside, go_on = threading.Event(), threading.Event()

    class Slow(em.SumMetric):
        def update(self, value):
            if not inside.is_set():
                inside.set()
                go_on.wait(30)
            super().update(value)

    collection = em.MetricCollection({"a": em.SumMetric(), "b": Slow(), "c": em.SumMetric()})
    first, second = (threading.Thread(target=collection.update, args=([value],)) for value in (1.0, 10.0))
    first.start()
    inside.wait(30)
    second.start()
    second.join(0.2)
    assert collection.a.update_count == 1
    go_on.set()
    first.join(), second.join()
    assert collection.compute() == {"a": 11, "b": 11, "c": 11}
    assert sorted(collection.compute_groups.values()) == [["a", "c"], ["b"]]


@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_batch_that_one_member_refuses_changes_none(method):
    members = {"a": em.SumMetric("ignore"), "b": em.RunningSum(1, "ignore"), "c": em.MeanMetric("error")}
    collection = em.MetricCollection(members)
    for count in range(1, 3):
        with pytest.raises(em.InputError):
            getattr(collection, method)([5.0, torch.nan])
        collection.update([2.0])
        assert collection.compute() == {"a": 2 * count, "b": 2, "c": 2}


def test_a_stock_member_under_tracking_on_several_ranks_is_named():
    def evaluate(rank, stock):
        model = torch.nn.ModuleDict({"scores": em.MetricCollection([em.MeanSquaredError(), stock()])})
        for rows in em.track(DataLoader(range(2), sampler=[rank]), model):
            model["scores"].update(PREDS[rows], TARGET[rows])

    with pytest.warns(em.InexactWarning, match="MeanAbsoluteError in this MetricCollection is not tracked"):
        em.testing.simulate(2, lambda rank: evaluate(rank, tm.MeanAbsoluteError))
    em.testing.simulate(2, lambda rank: evaluate(rank, em.MeanAbsoluteError))


@pytest.mark.parametrize("collection", [em.MetricCollection, tm.MetricCollection])
def test_a_stock_member_gets_one_warning_on_each_rank(collection):
    def evaluate(rank):
        scores = collection([em.MeanSquaredError(), tm.MeanAbsoluteError()])
        for rows in em.track(DataLoader(range(2), sampler=[rank]), scores):
            scores.update(PREDS[rows], TARGET[rows])

    with pytest.warns(em.InexactWarning, match="is not tracked, so it counts padding") as caught:
        em.testing.simulate(2, evaluate)
    assert len(caught) == 2


class Features(torch.nn.Module):
    num_features, images = 2, 0

    def forward(self, images):
        type(self).images += len(images)
        return images.flatten(1)[:, :2].double()


def test_feature_share_runs_the_network_once_on_each_image():
    warnings.filterwarnings("ignore", "Metric `Kernel Inception Distance` will save")

    def members():
        return [em.image.FrechetInceptionDistance(Features()), em.image.KernelInceptionDistance(Features(), 2, 4)]

    def evaluate(collection, *split):
        for real, images in zip((True, False), torch.rand(2, 7, 3, 2, 2, generator=seeded()), strict=True):
            loader = DataLoader(images, 2, sampler=DistributedSampler(images, *split))
            for batch in em.track(loader, collection):
                collection.update(batch, real=real)
        return bits(collection.compute())

    shared, Features.images = em.wrappers.FeatureShare(members()), 0
    expected = evaluate(shared, 1, 0)
    assert Features.images == 14
    assert expected == evaluate(em.MetricCollection(members()), 1, 0)
    assert em.testing.simulate(2, lambda rank: evaluate(em.wrappers.FeatureShare(members()), 2, rank)) == [expected] * 2


def seeded():
    return torch.Generator().manual_seed(0)
