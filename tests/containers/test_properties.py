"""What holds for every container, ours or TorchMetrics' own."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics._pickles import new_metric
from exactmetrics.core.containers import Container
from tests.helpers import assert_close, bits, take

RNG = np.random.default_rng(0)
PREDS, TARGET = torch.from_numpy(RNG.random((2, 23, 2)))
TARGET[[0, 5, 22], [0, 1, 1]] = torch.nan  # in the row that padding repeats, too
GAPS = {"preds": PREDS, "target": TARGET}
PAIRS = {"preds": PREDS[:, 0], "target": PREDS[:, 1]}
CLASSES = {"preds": torch.from_numpy(RNG.integers(3, size=23)), "target": torch.arange(23) % 3}
VALUES = {"value": PREDS[:, 0]}


# Each takes the package of the containers, `c`, and that of the metrics, `p`.
CONTAINERS = {
    "MetricCollection": (lambda c, p: c.MetricCollection([p.MeanSquaredError(), p.R2Score()], prefix="a/"), PAIRS),
    "FeatureShare": (lambda c, p: c.wrappers.FeatureShare([with_network(p.MeanSquaredError())]), PAIRS),
    "MinMaxMetric": (lambda c, p: c.MinMaxMetric(p.MeanSquaredError()), PAIRS),
    "MultioutputWrapper": (lambda c, p: c.MultioutputWrapper(p.MeanSquaredError(), 2), GAPS),
    "Running": (lambda c, p: c.wrappers.Running(p.R2Score(), 30), PAIRS),
    "RunningMean": (lambda c, p: p.RunningMean(30), VALUES),
    "RunningSum": (lambda c, p: p.RunningSum(30), VALUES),
    "BootStrapper": (lambda c, p: c.BootStrapper(p.MeanSquaredError(), quantile=0.3, raw=True), PAIRS),
    "ClasswiseWrapper": (lambda c, p: c.ClasswiseWrapper(p.Recall("multiclass", num_classes=3, average=None)), CLASSES),
    "MultitaskWrapper": (
        lambda c, p: c.MultitaskWrapper({"a": p.R2Score(), "b": c.MetricCollection([p.MeanSquaredError()])}),
        PAIRS,
    ),
    "MetricInputTransformer": (lambda c, p: c.wrappers.MetricInputTransformer(p.R2Score()), PAIRS),
    "LambdaInputTransformer": (lambda c, p: c.wrappers.LambdaInputTransformer(p.R2Score(), torch.square), PAIRS),
    "BinaryTargetTransformer": (lambda c, p: c.wrappers.BinaryTargetTransformer(p.R2Score(), 0.5), PAIRS),
    "MetricTracker": (lambda c, p: incremented(c.MetricTracker(c.MetricCollection([p.MeanSquaredError()]))), PAIRS),
    "arithmetic": (lambda c, p: p.MeanSquaredError() + 2 * p.MeanAbsoluteError(), PAIRS),
    "nested": (
        lambda c, p: c.MetricCollection(
            {
                "each": c.ClasswiseWrapper(c.MultioutputWrapper(c.wrappers.Running(p.MeanSquaredError(), 30), 2)),
                "best": c.MinMaxMetric(c.MultioutputWrapper(p.MeanAbsoluteError(), 1) * 2),
            }
        ),
        GAPS,
    ),
}
every_container = pytest.mark.parametrize("name", CONTAINERS)


def incremented(tracker):
    tracker.increment()
    return tracker


def with_network(metric):
    metric.feature_network, metric.network = "network", torch.nn.Identity()
    return metric


def make(name, containers=em, metrics=em):
    return CONTAINERS[name][0](containers, metrics)


def call(metric, method, name, rows=range(23), **keywords):
    inputs = list(take(CONTAINERS[name][1], rows).values())
    if name == "MultitaskWrapper":
        inputs = [dict.fromkeys("ab", each) for each in inputs]
    return getattr(metric, method)(*inputs, **keywords)


def whole(name, *packages):
    call(metric := make(name, *packages), "update", name)
    return metric.compute()


def test_the_table_has_every_container():
    ours = [name for name in em.__all__ if isinstance(cls := getattr(em, name), type) and issubclass(cls, Container)]
    assert len(ours) > 10
    assert set(ours) <= CONTAINERS.keys()


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "BootStrapper"])
@pytest.mark.parametrize("metrics", [em, tm], ids=["exact", "stock"])
def test_torchmetrics_values(name, metrics):
    ours, stock = make(name, em, metrics), make(name, tm, tm)
    assert_close(call(ours, "forward", name, range(9)), call(stock, "forward", name, range(9)), 1e-5)
    assert_close(ours.compute(), stock.compute(), 1e-5)
    for reset in (False, True):
        for metric in (ours, stock):
            metric.reset() if reset else None
            call(metric, "update", name, range(9, 23))
        assert_close(ours.compute(), stock.compute(), 1e-5)


@every_container
@pytest.mark.parametrize("way", ["tracked", "indexed", "trimmed"])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_same_bits_on_padded_ranks(name, way, method):
    def evaluate(rank):
        metric = make(name)
        loader = DataLoader(range(23), 4, sampler=DistributedSampler(range(23), 3, rank))
        for rows in loader if way == "indexed" else em.track(loader, metric, trim=way == "trimmed"):
            call(metric, method, name, rows, **{"index": rows} if way == "indexed" else {})
        return bits(metric.compute())

    expected = make(name)
    call(expected, "update", name, index=range(23))
    assert em.testing.simulate(3, evaluate) == [bits(expected.compute())] * 3


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "BootStrapper"])
def test_a_weight_is_repetition(name):
    weighted, repeated, weights = make(name), make(name), np.arange(23) % 3
    call(weighted, "update", name, sample_weight=weights)
    call(repeated, "update", name, np.repeat(np.arange(23), weights))
    assert bits(weighted.compute()) == bits(repeated.compute())


def through_state_dict(metric, name):
    for each in metric.children() if name == "MetricTracker" else [metric]:
        each.persistent(True)
    torch.save(metric.state_dict(), file := io.BytesIO())
    twin = make(name)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return twin


COPIES = {
    "clone": lambda metric, name: copy.deepcopy(metric),
    "pickle": lambda metric, name: pickle.loads(pickle.dumps(metric)),
    "state_dict": through_state_dict,
}


@every_container
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_goes_on_by_itself(name, how):
    metric, untouched = make(name), make(name)
    for each in (metric, untouched):
        call(each, "update", name, range(9), index=range(9))
    twin = COPIES[how](metric, name)
    call(twin, "update", name, range(9, 23), index=range(9, 23))
    assert bits(twin.compute()) == bits(whole(name))
    assert bits(metric.compute()) == bits(untouched.compute())


@pytest.mark.parametrize("name", [name for name in CONTAINERS if hasattr(em, name) and name != "MetricTracker"])
def test_a_pickle_holds_the_public_name(name):
    assert make(name).__reduce_ex__(4)[:2] == (new_metric, (name,))


@pytest.mark.parametrize("name", ["MinMaxMetric", "Running", "BootStrapper", "LambdaInputTransformer"])
def test_in_a_collection_a_wrapper_gets_the_keywords_of_its_metric(name):
    collection = em.MetricCollection({"wrapper": make(name)})
    call(collection, "update", name, index=range(23), attention=[1] * 23)
    assert bits(collection["wrapper"].compute()) == bits(whole(name))
