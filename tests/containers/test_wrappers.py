"""What is particular to each wrapper."""

import pickle

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.analysis import draws, labels
from tests.helpers import assert_close, bits, feed

pytestmark = pytest.mark.filterwarnings("error")
NAN = torch.nan
PREDS, TARGET = torch.from_numpy(np.random.default_rng(0).random((2, 23, 2)))
PAIRS = {"preds": PREDS[:, 0], "target": TARGET[:, 0]}
GAPS = TARGET.masked_fill(TARGET < 0.3, NAN).index_fill(0, torch.tensor([0]), NAN)


def sharded(size, rank, ranks, batch_size):
    return DataLoader(range(size), batch_size, sampler=DistributedSampler(range(size), ranks, rank, shuffle=False))


def numbers(values):
    return {name: value.item() for name, value in values.items()}


# MinMaxMetric


def test_forward_has_the_stock_values_and_keeps_batches_out_of_the_extremes():
    ours, stock = em.MinMaxMetric(em.MeanMetric()), tm.MinMaxMetric(tm.MeanMetric())
    for value in (1.0, 9.0, 2.0):
        assert numbers(ours(value)) == numbers(stock(value))
    assert numbers(ours.compute()) == {"raw": 4, "max": 4, "min": 4}


def test_as_in_torchmetrics_a_forward_after_compute_needs_no_reset():
    ours, stock = em.MinMaxMetric(em.MeanMetric()), tm.MinMaxMetric(tm.MeanMetric())
    for value in (1.0, 9.0, 2.0):
        assert numbers(ours(value)) == numbers(stock(value))
        assert numbers(ours.compute()) == numbers(stock.compute())


def test_a_compute_within_a_tracked_loop_loses_no_row():
    metric = em.MinMaxMetric(em.SumMetric())
    for batch in em.track(DataLoader(range(5), 2), metric):
        metric(batch)
        values = metric.compute()
    assert numbers(values) == {"raw": 10, "max": 10, "min": 1}


def test_the_extremes_survive_nan_a_write_to_a_result_and_a_checkpoint():
    metric, twin = (em.MinMaxMetric(em.MeanMetric("disable")) for _ in range(2))
    for value in (1.0, NAN, 3.0):
        metric.update(value)
        [each.zero_() for each in metric.compute().values()]
        metric.reset()
    assert not metric.state_dict()
    metric.persistent(True)
    twin.load_state_dict(metric.state_dict())
    twin.update(2.0)
    assert numbers(twin.compute()) == {"raw": 2, "max": 3, "min": 1}


def test_a_value_of_several_numbers_is_refused_with_advice_that_works():
    metric = em.MinMaxMetric(em.MeanSquaredError(num_outputs=2))
    metric.update(PREDS, TARGET)
    with pytest.raises(RuntimeError, match=r"shape \(2,\).*metric\[0\]"):
        metric.compute()
    assert_close(em.MinMaxMetric(em.MeanSquaredError(num_outputs=2)[0])(PREDS, TARGET)["max"], SQUARES[:, 0].mean())


SQUARES = (PREDS - TARGET) ** 2


def test_the_advice_about_exact_around_a_wrapper_works():
    running, best = em.Running(em.Exact(tm.SumMetric()), 2), em.MinMaxMetric(em.Exact(tm.SumMetric()))
    for value in torch.tensor([[5.0], [9.0], [8.0]]):
        running.update(value), best.reset(), best.update(value)
        extremes = best.compute()
    assert running.compute() == 17
    assert numbers(extremes) == {"raw": 8, "max": 9, "min": 5}


# MultioutputWrapper


@pytest.mark.parametrize("metric", [em.MeanSquaredError, em.SpearmanCorrCoef, lambda: em.Exact(tm.MeanSquaredError())])
def test_nans_are_removed_on_any_split(metric):
    expected = [metric()(p[~t.isnan()], t[~t.isnan()]) for p, t in zip(PREDS.T, GAPS.T, strict=True)]
    assert bits(em.MultioutputWrapper(metric(), 2)(PREDS, GAPS)) == bits(torch.stack(expected))
    em.testing.assert_rank_invariant(lambda: em.MultioutputWrapper(metric(), 2), PREDS, GAPS)


@pytest.mark.parametrize("way", ["owner", "flattened"])
def test_nans_among_several_rows_of_a_sample(way):
    weights = torch.arange(11) % 3 + 1

    def evaluate(rank):
        metric = em.MultioutputWrapper(em.MeanSquaredError(), 2)
        for samples in em.track(sharded(11, rank, 2, 4), metric, trim=way == "flattened"):
            rows, owner = torch.cat([samples, samples + 11]), torch.arange(len(samples)).repeat(2)
            if way == "owner":
                metric.update(PREDS[rows], GAPS[rows], owner=owner, sample_weight=weights[samples])
            else:
                metric.update(PREDS[rows], GAPS[rows], sample_weight=weights[rows % 11].tolist())
        return metric.compute()

    kept = weights.repeat(2)[:, None] * ~GAPS[:22].isnan()
    assert_close(em.testing.simulate(2, evaluate), [(SQUARES[:22] * kept).sum(0) / kept.sum(0)] * 2)


def test_a_weight_for_each_output():
    metric = em.MultioutputWrapper(em.MeanSquaredError(), 2)
    assert_close(metric(PREDS, TARGET, sample_weight=PREDS), (SQUARES * PREDS).sum(0) / PREDS.sum(0))


@pytest.mark.parametrize("options", [{"output_dim": 1}, {"output_dim": 0}, {"squeeze_outputs": False}])
@pytest.mark.parametrize("remove_nans", [False, True])
def test_axes_as_in_torchmetrics(options, remove_nans):
    preds, target = torch.rand(2, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    ours, stock = (p.MultioutputWrapper(p.MeanSquaredError(), 2, remove_nans=remove_nans, **options) for p in (em, tm))
    assert_close(ours(preds, target=target), stock(preds, target=target.contiguous()), 1e-6)


def test_a_refused_batch_changes_no_output():
    metric = em.MultioutputWrapper(em.BinaryAccuracy(), 2)
    metric.update([[1, 1]], [[1, 0]], index=[0])
    for inputs, index in ([[[0, 0]], [[1, 7]]], [1]), ([[0], [1]], [1]), ([[[0, NAN]], [[1, 1]]], [1, 2]):
        with pytest.raises(em.InputError):
            metric.update(*inputs, index=index)
    assert metric.compute().tolist() == [1, 0]


# Running


@pytest.mark.parametrize("name", ["RunningMean", "RunningSum"])
@pytest.mark.parametrize("window", [1, 3])
def test_the_window_moves_as_in_torchmetrics(name, window):
    ours, stock = getattr(em, name)(window), getattr(tm, name)(window)
    for step, batch in enumerate(PREDS[:, 0].split(3)):
        assert_close(ours(batch), stock(batch), 1e-6)
        assert_close(ours.compute(), stock.compute(), 1e-6)
        ours = pickle.loads(pickle.dumps(ours)) if step % 2 else ours


def test_a_training_loss_on_several_ranks_gets_no_warning():
    def train(rank):
        loss = em.RunningMean(2)
        for step in range(5):
            loss(torch.tensor(10.0 * step + rank))
        return loss.compute()

    assert em.testing.simulate(2, train) == [35.5] * 2


def test_a_tracked_window_spans_epochs_and_takes_a_number_for_a_batch():
    loss, loader = em.RunningSum(3), DataLoader(range(4), 2)
    for epoch in range(2):
        for batch in em.track(loader, loss):
            loss.update(batch.sum() + 10 * epoch)
    assert loss.compute() == 5 + 11 + 15


@pytest.mark.parametrize("trim", [False, True])
def test_a_window_that_has_moved_on_several_ranks_has_no_padding_and_warns(trim):
    def evaluate(rank):
        total = em.RunningSum(2)
        for batch in em.track(sharded(7, rank, 3, 1), total, trim=trim):
            total.update(batch + 100)
        return total.compute()

    with pytest.warns(em.InexactWarning, match="holds the last 2 updates of each rank"):
        assert em.testing.simulate(3, evaluate) == [103 + 104 + 105 + 106] * 3


def test_replicas_count_once_in_a_window():
    results = em.testing.simulate(2, lambda rank: feed(em.RunningSum(9), {"value": torch.arange(9)}).compute())
    assert results == [36] * 2


def test_equal_updates_in_a_checkpoint_all_count_and_then_leave():
    total = em.RunningSum(3)
    for expected in (1, 2, 3, 3, 3):
        total.update(1)
        total.persistent(True)
        stored, total = total.state_dict(), em.RunningSum(3)
        total.load_state_dict(stored)
        assert total.compute() == expected


def test_rows_that_cannot_join_the_window_are_refused_at_once():
    total = em.RunningSum(3)
    total.update([1.0], index=[0])
    with pytest.raises(em.CoverageError, match="both indexed rows"):
        total.update([2.0])
    assert total.compute() == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.wrappers.Running(1),
        lambda p: p.wrappers.Running(p.SumMetric(), -1),
        lambda p: p.wrappers.Running(p.PearsonCorrCoef()),
        lambda p: p.wrappers.Running(p.RunningSum()),
        lambda p: p.RunningMean(nan_strategy="drop"),
        lambda p: p.CatMetric(nan_strategy="drop"),
        lambda p: p.MinMaxMetric([]),
        lambda p: p.BootStrapper(p.SumMetric(), sampling_strategy="jackknife"),
        lambda p: p.MultitaskWrapper({"a": p.R2Score()}).update({"b": PREDS}, {"b": TARGET}),
    ],
)
def test_we_refuse_what_torchmetrics_refuses(build):
    for package in (tm, em):
        with pytest.raises(ValueError):
            build(package)


# BootStrapper


def replicates(values, count):
    """The means of the values under the bootstrap's counts, by NumPy."""
    counts = draws.counts(labels.hashed(torch.arange(len(values))), 0, range(count))
    return counts.T @ values.numpy() / counts.sum(0).reshape(-1, *[1] * (values.ndim - 1))


@pytest.mark.parametrize("strategy", ["poisson", "multinomial"])
@pytest.mark.parametrize(
    ("metric", "values"),
    [
        (em.MeanSquaredError, SQUARES.mean(1)),
        (lambda: em.MultioutputWrapper(em.MeanSquaredError(), 2), SQUARES),
        (lambda: em.MeanSquaredError() - em.MeanAbsoluteError(), (SQUARES - SQUARES.sqrt()).mean(1)),
    ],
)
def test_the_results_are_those_of_the_replicates(strategy, metric, values):
    shares, raw = torch.tensor([0.25, 0.5]), replicates(values, 12)
    expected = {"mean": raw.mean(0), "std": raw.std(0, ddof=1), "quantile": np.quantile(raw, shares), "raw": raw}
    booted = em.BootStrapper(metric(), 12, quantile=shares, raw=True, sampling_strategy=strategy)
    assert_close(booted(PREDS, TARGET), expected)
    assert_close(booted.compute(), expected)


def test_the_standard_deviation_is_that_of_interval_with_clusters_too():
    booted = em.BootStrapper(em.R2Score(), 200, mean=False)
    booted.update(**PAIRS, cluster=torch.arange(23) % 21)
    assert booted.compute() == {"std": em.interval(booted, replicates=200).stderr}


def test_undefined_replicates_are_left_out_and_reported():
    booted = em.BootStrapper(em.MeanMetric(), 50, raw=True)
    booted([2.0])
    with pytest.warns(UserWarning, match="undefined in .* of 50 replicates"):
        results = booted.compute()
    assert results["mean"] == 2 and results["raw"].isnan().any()


@pytest.mark.parametrize("way", ["anonymous", "presharded"])
def test_rows_without_ids_on_several_ranks_get_a_value_and_a_warning(way):
    def evaluate(rank):
        booted, batches = em.BootStrapper(em.MeanMetric()), [PREDS[:, rank]]
        for batch in em.track(batches, booted, presharded=True) if way == "presharded" else batches:
            booted.update(batch)
        return booted.compute()["mean"]

    with pytest.warns(em.InexactWarning, match="pass index="):
        assert_close(em.testing.simulate(2, evaluate), [PREDS.mean()] * 2, 0.1)


def test_a_subclass_may_feed_the_copies_itself():
    class Halves(em.BootStrapper):
        def update(self, value):
            for metric, half in zip(self.metrics, value.chunk(2), strict=True):
                metric.update(half)

    booted = Halves(em.SumMetric(), 2, quantile=torch.tensor([0.25, 0.5]), raw=True)
    booted.update(torch.arange(4))
    assert booted.compute()["raw"].tolist() == [1, 5]
    assert booted.compute()["quantile"].tolist() == [2, 3]
    booted.reset()
    assert [metric.update_count for metric in booted.metrics] == [0, 0]


def test_around_a_stock_metric_the_draws_are_torchmetrics():
    results = []
    for package in (em, tm):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            booted = package.BootStrapper(tm.MeanSquaredError(), raw=True)
            booted.update(**PAIRS)
            results.append(bits(booted.compute()))
    assert results[0] == results[1]


# CatMetric


@pytest.mark.parametrize("strategy", ["ignore", "disable", 7.0])
@pytest.mark.parametrize("values", [PREDS, GAPS, GAPS[:, 0], torch.arange(5), 2.5], ids=range(5))
def test_cat_metric_has_torchmetrics_values(strategy, values):
    ours, stock = em.CatMetric(strategy), tm.CatMetric(strategy)
    for metric in (ours, stock, ours, stock):
        metric.update(values.clone() if torch.is_tensor(values) else values)
    assert_close(ours.compute(), stock.compute(), 1e-6)


def test_cat_metric_warns_of_nan_or_refuses_it_but_not_of_a_mask():
    with pytest.warns(UserWarning, match="Encountered `nan`"):
        assert em.CatMetric()([1.0, NAN, 2.0]).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="Encountered `nan`"):
        em.CatMetric("error").update([NAN])
    assert em.CatMetric("error")(np.ma.masked_invalid([1.0, NAN, 2.0])).tolist() == [1, 2]


def test_cat_metric_takes_filtered_rows_in_one_process_and_asks_for_their_owners_on_several():
    def evaluate(rank, ranks, owners):
        metric = em.CatMetric()
        for batch in em.track(sharded(9, rank, ranks, 2), metric):
            kept = (batch % 3 > 0).nonzero()[:, 0]
            metric.update(batch[kept], owner=kept if owners else None)
        return metric.compute().tolist()

    assert (
        [evaluate(0, 1, False)] * 2
        == em.testing.simulate(2, lambda r: evaluate(r, 2, True))
        == [[1, 2, 4, 5, 7, 8]] * 2
    )
    with pytest.raises(em.InputError, match="pass owner="):
        em.testing.simulate(2, lambda rank: evaluate(rank, 2, False))


# Statistics of what a wrapper holds.

SITES = {"slices": {"site": torch.arange(23) % 2}}


def analyses(metric, other):
    estimates = em.interval(metric, replicates=50), em.compare(metric, other, replicates=50)
    return em.by_slice(metric), *estimates


def fed(wrap, preds, target=TARGET[:, 0]):
    (metric := wrap(em.MeanSquaredError())).update(preds, target, **SITES)
    return metric


def tracker(metric):
    (tracked := em.MetricTracker(metric)).increment()
    return tracked


@pytest.mark.parametrize("wrap", [em.MinMaxMetric, em.Running, em.BootStrapper, em.MetricInputTransformer, tracker])
def test_statistics_see_through_a_wrapper_of_one_metric(wrap):
    expected = analyses(*(fed(lambda metric: metric, preds) for preds in PREDS.T))
    assert repr(analyses(*(fed(wrap, preds) for preds in PREDS.T))) == repr(expected)


def test_statistics_of_outputs_and_tasks_are_by_name():
    def outputs(metric):
        return em.MetricCollection({"mse": em.MultioutputWrapper(metric, 2)}, prefix="val/")

    found = analyses(fed(outputs, PREDS, TARGET), fed(outputs, TARGET, TARGET))
    expected = analyses(*(fed(lambda metric: metric, each[:, 1], TARGET[:, 1]) for each in (PREDS, TARGET)))
    assert [list(each) for each in found] == [["val/mse_0", "val/mse_1"]] * 3
    assert found[0]["val/mse_1"] == expected[0]
    assert repr([each["val/mse_1"] for each in found[1:]]) == repr(list(expected[1:]))
    tasks = em.MultitaskWrapper({"age": em.MetricCollection({"mse": em.MeanSquaredError()})}, prefix="val/")
    tasks.update({"age": PREDS[:, 1]}, {"age": TARGET[:, 1]}, **SITES)
    assert em.by_slice(tasks) == {"val/age_mse": expected[0]}


def test_statistics_refuse_arithmetic_and_lists_of_values():
    with pytest.raises(em.InputError, match="Pass one that it holds"):
        em.interval(fed(lambda metric: metric + 1, PREDS[:, 0]))
    with pytest.raises(em.InputError, match="not of a window"):
        em.Statistic(em.RunningMean(), bound="low")
    (values := em.CatMetric()).update([1.0, 2.0], index=[0, 1])
    with pytest.raises(em.InputError, match="a value for each sample"):
        em.interval(values)
