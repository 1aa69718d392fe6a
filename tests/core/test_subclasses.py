"""Subclasses of built-in metrics, as they are written for TorchMetrics."""

import copy
import importlib
import inspect
import pickle
import warnings

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.core.compat.twins import stock_class
from exactmetrics.core.subclasses.stock_parts import why_missing
from exactmetrics.wrappers._shared.formerly_generated import FormerlyGenerated
from tests.helpers import OneFeature, assert_close, bits

_random = torch.Generator().manual_seed(0)
SCORES, LABELS = torch.rand(23, generator=_random), torch.randint(2, (23,), generator=_random)
QUERIES = torch.arange(23) % 3


def on_ranks(ranks, make, *data, batch_size=4, sharded=True):
    """Rank 0's value, and the messages of all warnings."""
    data, samples = data or (SCORES, LABELS), range(len((data or [SCORES])[0]))

    def job(rank):
        metric = make()
        sampler = DistributedSampler(samples, ranks, rank, shuffle=False) if sharded else None
        for rows in em.track(DataLoader(samples, batch_size, sampler=sampler), metric):
            metric.update(*(each[rows] if torch.is_tensor(each) else [each[row] for row in rows] for each in data))
        return metric.compute()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = em.testing.simulate(ranks, job)[0]
    return value, {str(each.message) for each in caught if each.category is em.InexactWarning}


def once(metric, *data):
    metric.update(*(data or (SCORES, LABELS)))
    return metric.compute()


def native_classes():
    domains = ("aggregation", "classification", "image", "nominal", "regression", "retrieval", "text")
    modules = [importlib.import_module(f"exactmetrics.{name}") for name in domains]
    found = dict.fromkeys(each for module in modules for each in vars(module).values() if inspect.isclass(each))
    exact = (cls for cls in found if em.ExactMetric in cls.__mro__ and em.Exact not in cls.__mro__)
    return [cls for cls in exact if stock_class(cls)]


# Private methods.


def top_score(base):
    class Own(base):
        def _metric(self, preds, target):
            return preds.max()

    return Own


def absolute(base):
    class Own(base):
        def _cast_and_nan_check_input(self, x, weight=None):
            return super()._cast_and_nan_check_input(x.abs(), weight)

    return Own


def smoothed(base):
    class AddsOne:
        def _final_state(self):
            return [count + 1 for count in super()._final_state()]

    class Own(AddsOne, base):
        pass

    return Own


@pytest.mark.parametrize(
    ("subclass", "domain", "name", "method", "data"),
    [
        (top_score, "retrieval", "RetrievalMAP", "_metric", (SCORES, LABELS, QUERIES)),
        (top_score, "retrieval", "RetrievalFallOut", "_metric", (SCORES, LABELS, QUERIES)),
        (absolute, "aggregation", "MeanMetric", "_cast_and_nan_check_input", (SCORES - 0.5,)),
        (smoothed, "classification", "BinaryRecall", "_final_state", (SCORES, LABELS)),
    ],
)
def test_an_override_that_is_never_called_is_refused_with_a_fix_that_works(subclass, domain, name, method, data):
    ours, stock = (getattr(getattr(package, domain), name) for package in (em, tm))
    with pytest.raises(em.InputError, match=rf"`{method}`.* subclass torchmetrics.{domain}.{name} .*em.Exact\(Own"):
        subclass(ours)()
    value, warned = on_ranks(3, lambda: em.Exact(subclass(stock)()), *data)
    assert_close(value, once(subclass(stock)(), *data), 1e-6)
    assert abs(value - once(stock(), *data)) > 1e-3
    assert not warned


def test_a_helper_with_the_name_of_a_private_method_keeps_working():
    class Base(em.BinaryRecall):
        def _final_state(self):
            return 2

    class Doubled(Base):
        def compute(self):
            return super().compute() * self._final_state()

    assert once(Doubled()) == 2 * once(em.BinaryRecall())


def test_a_private_method_that_is_assigned_later_is_refused():
    with pytest.raises(em.InputError, match="`_metric`"):
        em.RetrievalMAP()._metric = lambda preds, target: preds.max()

    class Patched(em.RetrievalMAP):
        pass

    Patched._metric = lambda self, preds, target: preds.max()
    with pytest.raises(em.InputError, match="`_metric`"):
        Patched()


# States.


@pytest.mark.filterwarnings("ignore:Metric `.*` will save all")
def test_every_stock_state_is_explained_and_cannot_be_set():
    needed = {"num_classes": 3, "num_labels": 3, "beta": 2.0, "p": 2, "threshold": 0.5, "data_range": 1.0}
    for cls in native_classes():
        parameters = inspect.signature(stock_class(cls).__init__).parameters
        required = [name for name, each in parameters.items() if each.default is each.empty]
        arguments = {name: needed.get(name, 0.5) for name in parameters if name in ("num_classes", *required)}
        arguments = {name: value for name, value in arguments.items() if name not in ("self", "kwargs")}
        if "feature" in parameters:  # in place of Inception, whose weights are a download
            arguments["feature"] = OneFeature()
        metric, states = cls(**arguments), set(stock_class(cls)(**arguments).metric_state)
        if "thresholds" in parameters:
            states |= set(stock_class(cls)(**arguments, thresholds=5).metric_state)
        for state in states - set(vars(metric)):
            if isinstance(metric, FormerlyGenerated):  # its states were released as readable
                assert_close(getattr(metric, state), getattr(stock_class(cls)(**arguments), state))
            else:
                with pytest.raises(AttributeError, match=f"'{state}'. That is a state of TorchMetrics' {cls.__name__}"):
                    getattr(metric, state)
            with pytest.raises(em.InputError, match="reset"):
                setattr(metric, state, torch.zeros(()))
        settings = set(vars(stock_class(cls)(**arguments))) - states
        assert not [name for name in settings if why_missing(cls, name)], cls


@pytest.mark.parametrize("base", [em.WordErrorRate, em.StructuralSimilarityIndexMeasure])
def test_an_own_compute_cannot_read_one_ranks_states(base):
    class Total(base):
        def compute(self):
            return self.total

    with pytest.raises(em.InputError, match="only this rank's part"):
        Total().compute()


def test_a_refused_assignment_loses_no_rows():
    class Zeroing(em.BinaryConfusionMatrix):
        def reset(self):
            self.confmat = torch.zeros(2, 2)

    metric = Zeroing()
    before = once(metric)
    with pytest.raises(em.InputError, match="`confmat` is a state"):
        metric.reset()
    assert bits(metric.compute()) == bits(before)


def test_a_subclass_may_use_the_name_of_a_state():
    class Scaled(em.MeanSquaredError):
        def __init__(self):
            super().__init__()
            self.total = 2

        def compute(self):
            self.sum_squared_error = super().compute()
            return super().compute() * self.total

    metric = Scaled()
    metric.total = 3
    assert once(metric) == 3 * once(em.MeanSquaredError()) == 3 * metric.sum_squared_error


def test_missing_attributes():
    with pytest.raises(AttributeError, match=r"private method .*em.Exact\(YourClass"):
        em.BinaryStatScores()._final_state()
    with pytest.raises(AttributeError, match="private method"):
        em.retrieval.RetrievalFallOut()._metric(SCORES, LABELS)
    with pytest.raises(AttributeError, match=r"has no attribute 'typo'$"):
        _ = em.MeanMetric().typo


# What a subclass accumulates by itself.


def accumulating(base, start, step, read=lambda held: held):
    class Own(base):
        def __init__(self):
            super().__init__()
            self.held = start()

        def update(self, preds, target):
            super().update(preds, target)
            self.held = step(self.held, preds)

        def compute(self):
            return super().compute() * read(self.held)

    return Own


def counting(base):
    class Own(base):
        rows = 0

        def _count(self, target):
            self.rows += len(target)

        def update(self, preds, target):
            super().update(preds, target)
            self._count(target)

        def compute(self):
            return super().compute() * self.rows

    return Own


@pytest.mark.parametrize(("ranks", "samples", "batch_size"), [(3, 23, 4), (2, 8, 4), (4, 2, 1)])
def test_a_counter_warns_with_a_fix_that_works(ranks, samples, batch_size):
    data = SCORES[:samples], LABELS[:samples]
    _, (message,) = on_ranks(ranks, counting(em.BinaryAccuracy), *data, batch_size=batch_size)
    assert "`rows`" in message and "subclass torchmetrics.classification.BinaryAccuracy" in message
    stock = counting(tm.classification.BinaryAccuracy)
    value, warned = on_ranks(ranks, lambda: em.Exact(stock()), *data, batch_size=batch_size)
    assert_close(value, once(stock(), *data), 1e-6)
    assert not warned


@pytest.mark.parametrize(
    "parts",
    [
        (list, lambda held, preds: held.extend(preds.tolist()) or held, len),
        (lambda: torch.zeros(0), lambda held, preds: torch.cat([held, preds]), len),
        (lambda: torch.zeros(()), lambda held, preds: held.add_(len(preds))),
        (float, lambda held, preds: max(held, preds.max().item())),
    ],
)
def test_other_ways_to_accumulate_warn(parts):
    _, (message,) = on_ranks(3, accumulating(em.BinaryAccuracy, *parts))
    assert "`held`" in message


def test_a_list_in_a_generated_class_warns():
    class WithMatches(em.text.MatchErrorRate):
        def __init__(self):
            super().__init__()
            self.matches = []

        def update(self, preds, target):
            super().update(preds, target)
            self.matches += [a == b for a, b in zip(preds, target, strict=True)]

        def compute(self):
            return super().compute(), sum(self.matches) / len(self.matches)

    _, (message,) = on_ranks(2, WithMatches, ["a b", "a c", "a b"], ["a b"] * 3)
    assert "`matches`" in message and "torchmetrics.text.MatchErrorRate" in message


def test_a_compute_that_never_calls_ours_warns():
    class Rows(counting(em.BinaryAccuracy)):
        def compute(self):
            return self.rows

    assert on_ranks(1, Rows) == (23, set())
    assert "`rows`" in on_ranks(2, Rows)[1].pop()


def test_copies_in_one_process_warn_until_reset():
    metric = counting(em.BinaryAccuracy)()
    metric.update(SCORES[[0, 1, 0]], LABELS[[0, 1, 0]], index=[0, 1, 0])
    with pytest.warns(em.InexactWarning) as caught:
        metric.compute()
    assert any("`rows`" in str(each.message) for each in caught)
    metric.reset()
    once(metric)


@pytest.mark.parametrize(("ranks", "sharded"), [(1, True), (2, False)])
def test_a_rank_that_has_every_sample_does_not_warn(ranks, sharded):
    value, warned = on_ranks(ranks, counting(em.BinaryAccuracy), sharded=sharded)
    assert value == 23 * once(em.BinaryAccuracy())
    assert not warned


class Careful(em.BinaryAccuracy):
    """Has attributes of every harmless kind."""

    def __init__(self):
        super().__init__()
        self.calls, self.scale, self.axes, self.one, self.memo, self.result = 0, 2, 0, None, {}, None

    def _factor(self, key):
        if key not in self.memo:
            self.memo[key] = 1
        return self.memo[key]

    def update(self, preds, target):
        self.calls += 1
        if not self.axes:
            self.axes = preds.ndim
        self.one, self.result = preds.new_ones(()), None
        super().update(preds * self.scale / 2 * self._factor(preds[0].item()), target)

    def compute(self):
        if self.result is None:
            self.result = super().compute() * self.scale * self.axes * self.one * self._factor(0)
        return self.result


@pytest.mark.parametrize("batch_size", [2, 23])
def test_settings_caches_and_unread_counters_do_not_warn(batch_size):
    assert on_ranks(3, Careful, batch_size=batch_size) == (2 * once(em.BinaryAccuracy()), set())


def test_a_watched_metric_can_be_copied_and_takes_row_keywords():
    metric = Careful()
    metric(SCORES, LABELS, index=torch.arange(23))
    for twin in (copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert twin.compute() == metric.compute()
    assert "sample_weight" in inspect.signature(metric.update).parameters


def test_only_a_class_that_could_accumulate_is_watched():
    class Shifted(em.MeanMetric):
        def update(self, value):
            self.last = value
            super().update(value + 1)

    assert all(cls._exact_watch is None for cls in (Shifted, *native_classes()))


def over_largest(base, child, call=lambda metric, value: metric.update(value)):
    class Own(base):
        def __init__(self):
            super().__init__()
            self.largest = child()

        def update(self, value):
            super().update(value)
            call(self.largest, value)

        def compute(self):
            largest = self.largest.compute()
            return super().compute() / (largest["MaxMetric"] if isinstance(largest, dict) else largest)

        def reset(self):
            super().reset()
            self.largest.reset()

    return Own


@pytest.mark.parametrize("child", [em.MaxMetric, tm.MaxMetric, lambda: em.MetricCollection([em.MaxMetric()])])
@pytest.mark.parametrize("call", [lambda metric, value: metric.update(value), lambda metric, value: metric(value)])
def test_forward_gives_the_value_of_the_batch_with_a_metric_within(child, call):
    metric = over_largest(em.MeanMetric, child, call)()
    assert metric(torch.tensor([8.0, 4.0])) == 0.75
    assert metric(torch.tensor([2.0, 0.0])) == 0.5
    assert metric.compute() == 3.5 / 8


def test_forward_with_a_metric_within_is_not_collective():
    def job(rank):
        metric = over_largest(em.MeanMetric, em.MaxMetric)()
        for rows in em.track(DataLoader(range(23), 4, sampler=[range(3), range(3, 23)][rank]), metric):
            assert_close(metric(SCORES[rows]), SCORES[rows].mean() / SCORES[rows].max(), 1e-6)
        return metric.compute()

    assert em.testing.simulate(2, job) == [once(over_largest(em.MeanMetric, em.MaxMetric)(), SCORES)] * 2


def test_a_stock_metric_within_warns_and_an_exact_one_does_not():
    _, (message,) = on_ranks(3, over_largest(em.MeanMetric, tm.MaxMetric), SCORES)
    assert "`largest` holds a metric from torchmetrics" in message
    for child in (em.SumMetric, lambda: em.Exact(tm.SumMetric())):
        exact = over_largest(em.MeanMetric, child)
        assert on_ranks(3, exact, SCORES) == (once(exact(), SCORES), set())


# The names of our keywords.


class Clashing(em.BinaryAccuracy):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.name, self.num_samples, self.duplicates, self.timeout = "accuracy", 0, [], "never"

    def update(self, preds, target):
        super().update(preds, target)
        self.num_samples += len(target)
        if self.timeout == "never":
            self.duplicates.append(target[0].item())


def test_attributes_with_the_names_of_our_keywords_are_harmless():
    metric = Clashing()
    once(metric)
    metric.reset()
    assert once(metric) == once(em.BinaryAccuracy())
    assert metric.num_samples == 46
    assert on_ranks(3, lambda: Clashing(num_samples=23, timeout=60)) == (once(em.BinaryAccuracy()), set())
    with pytest.raises(em.CoverageError, match="num_samples is 5, but 23"):
        once(Clashing(num_samples=5))


def test_a_subclass_that_only_assigns_num_samples_sets_the_option():
    class Expecting(em.BinaryAccuracy):
        def __init__(self, samples):
            super().__init__()
            self.num_samples = samples

    assert once(Expecting(23)) == once(em.BinaryAccuracy())
    with pytest.raises(em.CoverageError, match=r"Expecting assigns to `self.num_samples`"):
        once(Expecting(0))


# Collections and isinstance.


@pytest.mark.parametrize("changed", ["a", "b"])
@pytest.mark.parametrize("resets", [True, False])
def test_a_member_whose_setting_changes_leaves_its_group(changed, resets):
    def run(package, **options):
        family = package.classification
        members = {"a": family.BinaryF1Score(), "b": family.BinaryRecall(), "c": family.BinaryPrecision()}
        collection = package.MetricCollection(members, **options)
        collection.update(SCORES, LABELS)
        if resets:
            collection.reset()
        collection[changed].threshold = 0.8
        collection.update(SCORES[:15], LABELS[:15])
        return collection

    collection = run(em)
    assert_close(collection.compute(), run(tm, compute_groups=False).compute(), 1e-6)
    assert sorted(collection.compute_groups.values(), key=len) == [[changed], sorted({"a", "b", "c"} - {changed})]


def test_a_wrapped_member_leaves_its_group_too():
    def wrapped(cls, **options):
        return em.ClasswiseWrapper(cls(2, average=None, **options))

    data = SCORES[:22].view(11, 2), LABELS[:22].view(11, 2)
    collection = em.MetricCollection({"a": wrapped(em.MultilabelRecall), "b": em.MultilabelPrecision(2)})
    collection.update(*data)
    collection.reset()
    collection["a"].metric.threshold = 0.8
    expected = {**once(wrapped(em.MultilabelRecall, threshold=0.8), *data), "b": once(em.MultilabelPrecision(2), *data)}
    assert once(collection, *data) == expected


def test_isinstance_is_as_in_torchmetrics():
    classes = native_classes()
    for cls in classes:
        for base in classes:
            assert issubclass(cls, base) == issubclass(stock_class(cls), stock_class(base)), (cls, base)
        assert not issubclass(cls, em.Exact)
    assert isinstance(Careful(), em.BinaryStatScores)
    assert not isinstance(em.BinaryAccuracy(), Careful)
    assert isinstance(em.MeanMetric(), em.aggregation.BaseAggregator)
    for metric in (em.RetrievalMAP(), em.retrieval.RetrievalFallOut()):
        assert isinstance(metric, em.retrieval.base.RetrievalMetric)
        assert not isinstance(metric, em.aggregation.BaseAggregator)
