import math
import pickle
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
finite = st.floats(allow_nan=False, allow_infinity=False)
AGGREGATORS = [em.SumMetric, em.MeanMetric, em.MinMetric, em.MaxMetric]


def test_a_small_addend_survives_large_ones():
    assert em.SumMetric()(torch.tensor([1e8, 1, -1e8])) == 1


def test_single_zeros_still_count_after_many_ones():
    mean = em.MeanMetric()
    mean.update(torch.ones(2**24))
    for _ in range(2000):
        mean.update(0.0)
    assert mean.compute().item() == 2**24 / (2**24 + 2000)


@seeded
@given(st.lists(st.floats(-1e305, 1e305), min_size=1, max_size=30), st.randoms(), st.integers(1, 9))
def test_a_sum_is_fsum_in_any_order(values, random, batch_size):
    values += [-value for value in values[::2]]
    random.shuffle(values)
    total = em.SumMetric()
    for start in range(0, len(values), batch_size):
        total.update(values[start : start + batch_size])
    assert total.compute().item() == math.fsum(values)


@seeded
@given(st.lists(st.tuples(finite, st.floats(5e-324, 1e308)), min_size=1, max_size=8))
def test_a_weighted_mean_is_rounded_once(pairs):
    exact = sum(Fraction(v) * Fraction(w) for v, w in pairs) / sum(Fraction(w) for _, w in pairs)
    assert em.MeanMetric()(*zip(*pairs, strict=True)).item() == float(exact)


def test_the_edges_of_float64():
    assert em.SumMetric()([1.7e308, 1.7e308, -1.7e308]) == 1.7e308
    assert em.SumMetric()([1.7e308, 1.7e308]) == math.inf
    assert em.MeanMetric()([1.7e308, 1.7e308]) == 1.7e308
    assert em.SumMetric()([5e-324] * 3).item() == 1.5e-323
    assert em.MeanMetric()([1.0, -math.inf]) == -math.inf
    assert em.SumMetric()([math.inf, -math.inf]).isnan()
    assert em.MeanMetric()([1.0, 2.0], 0).isnan()


@pytest.mark.parametrize("indexed", [False, True])
def test_integers_are_exact_and_mix_with_floats(indexed):
    total = em.SumMetric()
    for number, value in enumerate([[2**62 + 1], [2**62 + 1], 0.5, -(2**63), True, np.float32(0.25), np.uint8(200)]):
        total.update(value, index=number if indexed else None)
    assert total.compute() == 203.75


def test_weights_may_come_and_go():
    mean = em.MeanMetric()
    mean.update([1, 2])
    mean.update(torch.tensor(4.0), 3)
    mean.update(torch.tensor([[1.0], [3.0]]), [0.5, 1.5])
    mean.update(torch.ones(2, 3), torch.tensor([[1], [0]]))
    assert mean.compute() == 2.3
    with pytest.raises(em.InputError, match=r"\(2,\).*\(2, 3\)"):
        mean.update(torch.ones(2, 3), [1, 2])


def test_the_stored_state_has_a_constant_size():
    mean, sizes = em.MeanMetric(), []
    for updates in (3, 300):
        for _ in range(updates):
            mean.update(torch.ones(100))
        sizes.append(len(pickle.dumps(mean)))
    assert sizes[1] < sizes[0] + 50


@pytest.mark.parametrize("cls", AGGREGATORS)
@pytest.mark.parametrize("strategy", ["warn", "ignore", "disable", -7.5, 7.5])
@pytest.mark.filterwarnings("ignore:Encountered `nan`")
def test_nan_strategies_agree_with_torchmetrics(cls, strategy):
    for batches in [[1.0, math.nan], [math.nan], [3.0, -2.0]], [[math.nan, math.nan]], [[2, 5]]:
        ours, stock = cls(strategy), getattr(torchmetrics, cls.__name__)(strategy)
        for batch in batches:
            ours.update(torch.tensor(batch))
            stock.update(torch.tensor(batch))
        assert_close(ours.compute(), stock.compute(), 1e-6)


@pytest.mark.parametrize(("strategy", "expected"), [("ignore", 2.5), (10.0, 5.0), ("disable", math.nan)])
def test_nan_in_a_value_or_its_weight(strategy, expected):
    value, weight = torch.tensor([1.0, math.nan, 5.0, 3.0]), torch.tensor([1.0, 9.0, math.nan, 3.0])
    assert_close(em.MeanMetric(strategy)(value, weight), expected)
    assert value[1].isnan() and weight[2].isnan()


def test_weights_hold_without_the_nan_check():
    assert em.MeanMetric("disable")([1.0, 4.0], [2, 1]) == 2


@pytest.mark.parametrize("cls", AGGREGATORS)
def test_nan_is_reported(cls):
    with pytest.warns(UserWarning, match="Encountered `nan` values in tensor"):
        cls().update([1.0, math.nan])
    metric = cls("error")
    metric.update(2.0)
    with pytest.raises(em.InputError, match="row 1") as caught:
        metric.update([1.0, math.nan])
    assert isinstance(caught.value, RuntimeError)
    assert metric.compute() == 2
    with pytest.raises(em.InputError, match="Did you mean 'ignore'"):
        cls("ignored")


@pytest.mark.parametrize("cls", AGGREGATORS)
@pytest.mark.parametrize("strategy", ["ignore", "disable", 0.0])
def test_update_need_not_wait_for_the_device(cls, strategy):
    metric = cls(strategy)
    for rows in (5, 40_000):
        metric.update(torch.empty(rows, device="meta"), *[2.0] * (cls is em.MeanMetric))
    assert metric.update_count == 2


@pytest.mark.parametrize("cls", AGGREGATORS)
def test_ordinary_spellings(cls):
    value = torch.tensor([3.0, 0.0, 100.0, 7.0])
    dtypes = [torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int16, torch.uint32]
    for spelt in [value.tolist(), tuple(value), value[:, None], value.numpy()[::-1], *map(value.to, dtypes)]:
        assert bits(cls()(spelt)) == bits(cls()(value))
    for spelt in [3, 3.0, np.float16(3), np.array(3), torch.tensor(3.0, requires_grad=True), [3]]:
        assert bits(cls()(spelt)) == bits(torch.tensor(3, dtype=torch.float64))


def per_batch(cls, rank, weigh):
    """Rank 0 gets the batches [0, 2], [4, 6], [8, 10], [12]; rank 1 ends with one that is all padding."""
    data, metric = torch.arange(13.0), cls()
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank, shuffle=False))
    for batch in em.track(loader, metric):
        metric.update(batch.mean(), *[len(batch)] * weigh)
    return metric.compute().item(), metric.coverage()


@pytest.mark.parametrize(
    ("cls", "weigh", "expected"),
    [(em.MeanMetric, False, 45 / 7), (em.MeanMetric, True, 6), (em.SumMetric, False, 45), (em.MinMetric, False, 1)],
)
def test_one_value_for_a_tracked_batch(cls, weigh, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = em.testing.simulate(2, lambda rank: per_batch(cls, rank, weigh))
    assert results == [(expected, em.Coverage(13, 1, 13, 0))] * 2
    assert [warning.category for warning in caught] == [em.InexactWarning] * 2  # one on each rank
    assert "per-sample" in str(caught[0].message)


def test_one_value_for_a_batch_that_is_partly_padding():
    data = torch.arange(5.0)

    def evaluate(rank):
        mean = em.MeanMetric()
        for batch in em.track(DataLoader(data, 3, sampler=DistributedSampler(data, 2, rank, shuffle=False)), mean):
            assert mean(batch.max()) == batch.max()
        return mean.compute()

    with pytest.warns(em.InexactWarning, match="one value for a batch of 3"):
        assert em.testing.simulate(2, evaluate) == [3.5, 3.5]


def test_a_number_for_a_batch_of_one_is_exact():
    mean = em.MeanMetric()
    for batch in em.track(DataLoader([1.0, 2.0, 6.0]), mean):
        mean.update(batch.item())
    assert mean.compute() == 3


def test_other_row_counts_are_taken_where_there_is_no_padding():
    mean = em.MeanMetric()
    for _ in em.track(DataLoader(range(4), 4), mean):
        mean.update([1.0, 2.0])
    assert mean.compute() == 1.5


@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_wide_rows_of_wild_values_on_several_ranks(way):
    rng = np.random.default_rng(0)
    inputs = {"value": torch.from_numpy(np.ldexp(rng.normal(size=(11, 400)), rng.integers(-900, 900, (11, 400))))}
    results = em.testing.simulate(3, lambda rank: feed(em.SumMetric(), inputs, rank, 3, way, 2).compute())
    assert results == [alone(em.SumMetric(), inputs)] * 3 == [math.fsum(inputs["value"].flatten().tolist())] * 3


@pytest.mark.parametrize("nan_strategy", ["warn", "error", "ignore", "disable", 100.0])
@pytest.mark.parametrize("removed", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("index", [None, range(4)])
@pytest.mark.filterwarnings("error")
def test_a_zero_weight_removes_its_value(nan_strategy, removed, index):
    values = torch.tensor([1, removed, 3, 5])
    for weight in [1, 0, 1, 1], [0.5, -0.0, 0.5, 0.5], [True, False, True, True]:
        assert em.MeanMetric(nan_strategy)(values, weight, index=index) == 3
    mean = em.MeanMetric(nan_strategy)
    mean.update(removed, weight=0)
    mean.update(values.expand(2, 4), weight=[[0, 0, 0, 0], [1, 0, 1, 1]])
    assert mean.compute() == 3
    assert not values[1].isfinite()


def test_a_zero_weight_removes_no_other_value():
    assert em.MeanMetric()([math.inf, math.nan, 1.0], [1, 0, 1]) == math.inf
    with pytest.warns(UserWarning, match="Encountered `nan`"):
        assert em.MeanMetric()([math.nan, math.nan, 1.0], [1, 0, 1]) == 1
