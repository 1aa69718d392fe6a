"""The base class as the author of a metric, and its user, meet it."""

import pickle
from datetime import timedelta

import matplotlib.pyplot as plt
import pytest
import torch
import torchmetrics
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import Listing, Total, given, numbers, sharded, tracked


def test_the_errors_and_the_warning_have_their_bases():
    assert all(issubclass(kind, em.ExactMetricsError) for kind in (em.InputError, em.CoverageError, em.SyncError))
    assert issubclass(em.InputError, ValueError)
    assert issubclass(em.InexactWarning, UserWarning)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scael": 2}, "`scael`.*Did you mean 'scale'"),
        ({"duplicates": "frist"}, "Did you mean 'first'"),
        ({"num_samples": 2.5}, "whole number"),
        ({"timeout": 0}, "above 0"),
        ({"dist_sync_on_step": True}, "only in compute"),
        ({"sync_on_compute": "no"}, "sync_on_compute"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(em.InputError, match=message):
        Total(**options)


def test_stock_options_are_taken():
    metric = Total(timeout=timedelta(minutes=1), compute_with_cache=True, compute_on_cpu=True, dist_sync_on_step=False)
    assert metric.timeout == 60
    assert simulate(2, lambda rank: given(Total(distributed_available_fn=lambda: False), [rank]).compute()) == [0, 1]


def test_mistakes_in_a_new_metric_are_named():
    class Reduced(Total):
        def contribute(self, preds, target):
            return {"total": float(preds.sum())}

    class Filtered(Total):
        def contribute(self, preds, target):
            return {"total": em.Sum(preds[preds > 1])}

    with pytest.raises(em.InputError, match="'total' is a float"):
        given(Reduced(), [1, 2])
    with pytest.raises(em.InputError, match="2 rows but `the batch's total` has 1"):
        given(Filtered(), [1, 2])
    with pytest.raises(em.InputError, match=r"em\.Metric"):
        Total().add_state("seen", torch.tensor(0))


def test_a_call_that_fails_half_way_leaves_the_state_as_it_was():
    class Twice(Total):
        def update(self, first, second):
            super().update(first, first)
            super().update(second, second)

        def finish(self, data):
            return 1 / (int(data["total"]) - 7)

    metric = Twice()
    assert metric([1], [2]) == -1 / 4
    with pytest.raises(em.InputError):
        metric.update([1], [None])
    with pytest.raises(ZeroDivisionError):
        metric([3], [4])
    assert (metric.compute(), metric.update_count) == (-1 / 4, 1)


def test_results_are_wide_and_do_not_alias_the_state():
    class Many(Listing):
        def finish(self, data):
            return {"kept": super().finish(data), "pair": (data.samples, 0.5), "unit": "m"}

    metric = given(Many(), torch.tensor([1.0, 2.0], dtype=torch.float64))
    metric.compute()["kept"].zero_()
    result = metric.compute()
    assert result["kept"].tolist() == [1, 2]
    assert [value.dtype for value in result["pair"]] == [torch.int64, torch.float64]
    assert result["unit"] == "m"


def test_rows_in_a_list_are_copied_too():
    class Ragged(Listing):
        def update(self, rows):
            self.accumulate({"preds": rows})

    metric, rows = Ragged(), [torch.ones(2), torch.ones(3)]
    metric.update(rows)
    rows[0].zero_()
    assert [row.tolist() for row in metric.compute()] == [[1, 1], [1, 1, 1]]


def test_forward_of_an_empty_batch_is_nan_and_silent():
    metric = given(Total(), [1])
    assert metric([], []).isnan()
    assert metric.compute() == 1


def test_the_default_device_changes_nothing():
    values, loader = torch.arange(5), sharded(numbers(5), 0, 1)
    batches, indexed, metric = em.track(loader, follower := Listing()), Total(), Listing()
    for x, y in batches:
        with torch.device("meta"):
            follower.update(x, y)
    with torch.device("meta"):
        assert given(indexed, values, index=values).compute() == 10
        metric.restore(follower.snapshot())
        assert metric.compute().tolist() == [0, 1, 2, 3, 4]


FORMS = {
    "metric": lambda metric: metric,
    "metric_state": lambda metric: metric.metric_state,
    "pickled metric_state": lambda metric: pickle.loads(pickle.dumps(metric.metric_state)),
}


@pytest.mark.parametrize("form", FORMS)
def test_merge_state_takes_rows_as_from_another_rank(form):
    metric, other = given(Listing(), [0, 1], index=[0, 1]), Listing()
    other.update([10, 2], [0, 2], index=[0, 2])
    assert metric.compute().tolist() == [0, 1]
    metric.merge_state(FORMS[form](other))
    assert metric.compute().tolist() == [0, 1, 2]
    assert other.compute().tolist() == [10, 2]


@pytest.mark.parametrize("form", FORMS)
def test_merge_state_refuses_what_does_not_fit_and_changes_nothing(form):
    metric = given(Total(), [1], index=[0])
    for other, kind, message in [
        (given(Total(scale=2), [1], index=[1]), em.InputError, "scale=2"),
        (given(Listing(), [1], index=[1]), em.InputError, "Listing"),
        (torchmetrics.SumMetric(), em.InputError, "can merge only"),
        (given(Total(), [1], index=["a"]), em.InputError, "kind of id"),
        (given(Total(), [1]), em.CoverageError, "anonymous"),
    ]:
        with pytest.raises(kind, match=message):
            metric.merge_state(FORMS[form](other))
    assert metric.compute() == 1


def test_merging_the_passes_of_two_loaders_counts_both():
    metric = tracked(Total(), DataLoader(numbers(4), 3))
    metric.merge_state(tracked(Total(), DataLoader(numbers(5), 3)))
    assert metric.compute() == 16
    assert metric.coverage() == em.Coverage(9, 0, 9, 0)


def test_plot_reuses_the_last_result_and_is_never_collective():
    def run(rank):
        metric = given(Total(), [1 + rank], index=[rank])
        with pytest.raises(em.ExactMetricsError, match="on every rank first"):
            metric.plot()
        metric.compute()
        return given(metric, [5], index=[5]).plot()[1] if rank == 0 else None

    assert simulate(2, run)[0].lines[0].get_ydata().tolist() == [3]
    lone = Total()
    for epoch in range(2):
        assert given(lone, [epoch]).plot()[1].lines[0].get_ydata().tolist() == [epoch]
        lone.reset()
        assert lone.plot()[1].lines[0].get_ydata().tolist() == [epoch]
    plt.close("all")


def test_a_compiled_module_is_traced_once_and_gives_the_same_bits():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.listing = Total(), Listing()

        def forward(self, x, y):
            x = em.all_gather(x * 2)
            self.total.update(x, y)
            return self.listing(x + 1, y), self.total.compute()

    model, counter = Model(), CompileCounter()
    compiled = torch.compile(model, backend=counter)
    for step, (x, y) in enumerate(em.track(DataLoader(numbers(200), 2), compiled)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            batch, so_far = compiled(x, y)
        assert (batch.tolist(), so_far) == ((2 * x + 1).tolist(), 2 * sum(range(2 * step + 2)))
    assert counter.op_count == 2  # the model's own arithmetic, and nothing of the metrics'
    assert model.listing.compute().tolist() == list(range(1, 400, 2))
