"""In one process, `em.Metric` is the stock base."""

import io
import pickle

import pytest
import torch
import torchmetrics

import exactmetrics as em
from tests.custom.subclasses import (
    PREDS,
    TARGET,
    Counts,
    Holder,
    Lists,
    SquaredError,
    fed,
    loader,
    on,
    ours,
    pair,
    stock,
)
from tests.helpers import bits, needs_torchscript

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Hits(em.Metric):
    def __init__(self, threshold=0.5):
        super().__init__()
        self.threshold = threshold
        self.add_state("hits", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds, target):
        self.hits += (preds > self.threshold).sum()

    def compute(self, scale=1):
        return self.hits * scale


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("body", [Counts, SquaredError, Lists])
def test_steps_and_results_are_the_stock_ones(body, tracked):
    metric, reference = ours(body), stock(body)
    for _ in range(2):
        for rows in em.track(loader(), metric) if tracked else loader():
            assert bits(metric(*pair(rows))) == bits(reference(*pair(rows)))
            assert bits(metric.metric_state) == bits(reference.metric_state)
        assert bits(metric.compute()) == bits(reference.compute())
        metric.reset()
        reference.reset()


@pytest.mark.parametrize("tracked", [False, True])
def test_forward_carries_the_gradient(tracked):
    metric, preds = ours(SquaredError), PREDS.clone().requires_grad_()
    for rows in em.track(loader(), metric) if tracked else loader():
        (metric(preds[rows], TARGET[rows]) * len(rows)).backward()
    assert torch.allclose(preds.grad, 2 * (PREDS - TARGET))


def test_the_recorder_shows_nowhere():
    metric, reference = fed(ours(Counts), loader()), stock(Counts)
    reference.update(PREDS, TARGET)
    for each in (metric, reference):
        each.persistent(True)
    assert bits(metric.state_dict()) == bits(reference.state_dict())
    assert (repr(metric), list(metric.children())) == (repr(reference), [])
    loaded = ours(Counts)
    loaded.load_state_dict(reference.state_dict())
    loaded.update(PREDS, TARGET)
    assert loaded.total == 2 * len(PREDS)


def test_copies_arithmetic_and_arguments_of_compute():
    metric, hits = fed(Hits(), loader(shuffle=True)), (PREDS > 0.5).sum()
    assert metric.clone().compute() == pickle.loads(pickle.dumps(metric)).compute() == hits
    assert metric.to("cpu").compute(scale=2) == 2 * hits
    assert fed(Hits() + Hits(), loader()).compute() == 2 * hits


def test_merge_state():
    first, second = (fed(on(em.Metric, SquaredError)(), loader()) for _ in range(2))
    first.merge_state(second.metric_state)
    first.compute()
    assert first.total == 2 * len(PREDS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_a_model_that_holds_one_can_be_scripted():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.metric = fed(Hits(), loader())

        def forward(self, x):
            return x + 1

    torch.jit.save(torch.jit.script(Model()), io.BytesIO())


def test_lists_of_strings_and_dicts_can_be_moved():
    metric = fed(ours(Lists), loader()).to("cpu").half()
    assert metric.preds[0].dtype == torch.float32
    assert len(metric.words) == len(PREDS)


def test_a_collection_never_takes_two_for_one():
    collection = torchmetrics.MetricCollection({"low": Hits(0.3), "high": Hits(0.7)})
    for preds in ([0.9], [0.5]):
        collection.update(torch.tensor(preds), None)
    assert collection.compute() == {"low": 2, "high": 1}


def test_tracked_forward_feeds_the_metrics_within_once():
    metric, reference = ours(Holder), stock(Holder)
    reference.update(PREDS, TARGET)
    assert bits(fed(metric, loader(), call="forward").compute()) == bits(reference.compute())


def test_a_failed_forward_loses_nothing():
    metric = ours(SquaredError)
    for rows in em.track(loader(), metric):
        with pytest.raises(TypeError):
            metric(PREDS[rows], None)
        metric(*pair(rows))
    assert metric.compute() == fed(ours(SquaredError), loader()).compute()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "calls",
    [
        lambda preds, target: [(preds[target == 1], target[target == 1])],
        lambda preds, target: [(preds.repeat(3), target.repeat(3))],
        lambda preds, target: [(preds, target), (1 - preds, target)],
        lambda preds, target: list(zip(preds.split(1), target.split(1), strict=True)),
        lambda preds, target: [(preds, target)] * (len(preds) == 5),
    ],
    ids=["filtered", "flattened", "two views", "one at a time", "skipped"],
)
def test_any_tracked_loop_gives_the_stock_value(calls, shuffle):
    metric, reference = ours(SquaredError), stock(SquaredError)
    for rows in em.track(loader(shuffle=shuffle), metric):
        for arguments in calls(*pair(rows)):
            metric.update(*arguments)
            reference.update(*arguments)
    assert bits(metric.compute()) == bits(reference.compute())


def test_a_second_pass_without_reset_warns():
    with pytest.warns(em.InexactWarning, match="Hits: This metric holds a second pass"):
        fed(fed(Hits(), loader()), loader()).compute()


def test_isinstance():
    for metric in (Hits(), em.BinaryAccuracy(), em.Exact(Hits()), torchmetrics.SumMetric()):
        assert isinstance(metric, em.Metric)
        assert issubclass(type(metric), em.Metric)
        assert isinstance(metric, Hits) == (type(metric) is Hits)
        assert not isinstance(metric, em.aggregation.BaseAggregator)
    assert not isinstance(torch.nn.Linear(1, 1), em.Metric)
    with pytest.raises(TypeError, match="abstract"):
        em.Metric()


@pytest.mark.parametrize("keyword", ["index", "sample_weight", "cluster"])
def test_row_keywords_that_need_the_samples(keyword):
    given = {keyword: torch.arange(len(PREDS)) + 1}
    with pytest.raises(em.InputError, match=rf"cannot honour `{keyword}=`.*em.Exact\(metric\)"):
        Hits().update(PREDS, TARGET, **given)
    exact = em.Exact(Hits())
    exact.update(PREDS, TARGET, **given)
    assert exact.compute() == ((PREDS > 0.5) * (given[keyword] if keyword == "sample_weight" else 1)).sum()


def test_an_argument_with_the_name_of_a_row_keyword_is_the_users():
    class Weighted(Hits):
        def update(self, sample_weight):
            self.hits += sample_weight.sum()

    assert Weighted()(sample_weight=TARGET) == TARGET.sum()


def test_add_state_in_an_exact_class_names_this_one():
    with pytest.raises(em.InputError, match=r"subclass em\.Metric"):
        em.BinaryAccuracy().add_state("extra", [])
