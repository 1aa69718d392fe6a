"""A subclass of `em.Metric` within our containers, against the stock subclass within TorchMetrics'."""

import pytest
import torch
import torchmetrics

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.custom.subclasses import PREDS, SIZE, TARGET, Accuracy, Counts, fed, loader, ours, pair, stock, with_warnings
from tests.helpers import bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Classes(Counts):
    def compute(self):
        return self.smoothed


class Ordered:
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("preds", [], dist_reduce_fx="cat")

    def update(self, preds, target, **unused):
        assert not unused
        self.preds.append(preds)

    def compute(self):
        return torch.cat(self.preds).cumsum(0).sum()


def with_nans(rows):
    preds, target = (torch.stack([each, 1 - each], 1) for each in pair(rows))
    preds[(rows % 4 == 1) | (rows > 18), 0] = torch.nan  # in some batches, every row
    return preds, target


def by_task(rows):
    return {"a": PREDS[rows]}, {"a": TARGET[rows]}


def tracker(package, metric):
    made = package.MetricTracker(metric, maximize=True)
    made.increment()
    return made


CONTAINERS = {
    "collection": (lambda tm, new: tm.MetricCollection({"a": new(Accuracy), "b": new(Classes)}), pair),
    "minmax": (lambda tm, new: tm.MinMaxMetric(new(Accuracy)), pair),
    "classwise": (lambda tm, new: tm.ClasswiseWrapper(new(Classes)), pair),
    "multioutput": (lambda tm, new: tm.MultioutputWrapper(new(Ordered), 2), with_nans),
    "multitask": (
        lambda tm, new: tm.MultitaskWrapper({"a": new(Accuracy)}),
        by_task,
    ),
    "tracker": (lambda tm, new: tracker(tm, new(Accuracy)), pair),
    "arithmetic": (lambda tm, new: 2 * new(Accuracy) + new(Ordered), pair),
}


def plain_loop(metric, arguments=pair, batches=None):
    for rows in batches or loader():
        metric.update(*arguments(rows))
    return metric


@pytest.mark.parametrize(("ranks", "call"), [(1, "update"), (2, "forward"), (3, "update")])
@pytest.mark.parametrize("name", CONTAINERS)
def test_the_stock_value_of_one_process(name, ranks, call):
    make, arguments = CONTAINERS[name]
    expected = bits(plain_loop(make(torchmetrics, stock), arguments).compute())
    results = simulate(ranks, lambda rank: bits(fed(make(em, ours), loader(rank, ranks), arguments, call).compute()))
    assert results == [expected] * ranks
    assert bits(plain_loop(make(em, ours), arguments).compute()) == expected


def test_a_collection_gives_a_keyword_only_to_the_member_that_names_it():
    class Weighted(Accuracy):
        def update(self, preds, target, sample_weight):
            super().update(preds[sample_weight > 0], target[sample_weight > 0])

    metrics = em.MetricCollection([ours(Accuracy), ours(Weighted)])
    metrics.update(PREDS, TARGET, sample_weight=TARGET)
    assert [each.total for each in metrics.values()] == [SIZE, TARGET.sum()]
    with pytest.warns(em.InexactWarning, match="The Accuracy in this MetricCollection has no argument `index`"):
        em.MetricCollection([ours(Accuracy), em.BinaryRecall()]).update(PREDS, TARGET, index=torch.arange(SIZE))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_running_value_in_training(ranks):
    def run(rank):
        return plain_loop(em.Running(ours(Accuracy), 2), batches=loader(rank, ranks, size=20)).compute()

    last = slice(20 - 10 * ranks, 20)
    assert simulate(ranks, run) == [((PREDS > 0.5) == TARGET)[last].float().mean()] * ranks


def test_a_tracked_window_drops_the_padding_and_warns():
    def run(rank):
        return with_warnings(fed(em.Running(ours(Accuracy), 2), loader(rank, 2)))

    for value, (message,) in simulate(2, run):
        assert value == ((PREDS > 0.5) == TARGET)[10:].float().mean()
        assert "use the metric without a window" in message


def test_the_bootstrap_draws_as_for_a_native_metric():
    def replicates(metric, rank=0, ranks=1):
        return fed(em.BootStrapper(metric, 5, raw=True), loader(rank, ranks)).compute()["raw"].float().tolist()

    assert simulate(2, lambda rank: replicates(ours(Accuracy), rank, 2)) == [replicates(em.BinaryAccuracy())] * 2
