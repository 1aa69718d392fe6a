"""The hooks of a user's metric: `derive`, a pure `finish`, and the row keywords."""

import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import Listing, Total, given


class WorstOfPatient(em.ExactMetric):
    """The `summary` over patients of each patient's largest prediction."""

    def __init__(self, summary="mean", calls=None, **kwargs):
        super().__init__(**kwargs)
        self.summary, self._calls = summary, [] if calls is None else calls

    def contribute(self, preds, target):
        return {"score": preds, "patient": target}

    def update_key(self):
        return ("scores by patient",)

    def derive_key(self):
        return ()

    def derive(self, job):
        self._calls.append([metric.summary for metric in job.metrics])
        rows = job.ordered("score", "patient")
        patients, patient = rows["patient"].unique(return_inverse=True)
        worst = torch.full((len(patients),), -torch.inf).scatter_reduce(0, patient, rows["score"].float(), "amax")
        return em.Units({"sum": em.Sum(worst), "worst": worst}, ids=patients, facts={"patients": len(patients)})

    def finish(self, data):
        if data.facts["patients"] < 2:
            data.warn("one patient")
        return data.mean("sum") if self.summary == "mean" else data.ordered("worst")["worst"].min()


SCORES, PATIENTS = torch.tensor([1.0, 5.0, 2.0, 3.0, 1.0]), torch.tensor([7, 7, 8, 8, 9])


def both(calls, **options):
    return MetricCollection({name: WorstOfPatient(name, calls, **options) for name in ("mean", "min")})


def values(collection):
    return {name: value.item() for name, value in collection.compute().items()}


def test_units_other_than_samples():
    assert WorstOfPatient()(SCORES, PATIENTS) == 3
    em.testing.assert_rank_invariant(lambda: both([]), SCORES, PATIENTS)


def test_a_collection_derives_once_for_each_state():
    calls = []
    collection = both(calls)
    collection.update(SCORES, PATIENTS)
    assert values(collection) == values(collection) == {"mean": 3, "min": 1}
    assert calls == [["mean", "min"]]
    collection.update([11.0], [9])
    assert values(collection) == {"mean": 19 / 3, "min": 3}
    assert calls == [["mean", "min"]] * 2


def test_without_the_cache_every_compute_derives():
    calls = []
    collection = both(calls, compute_with_cache=False)
    collection.update(SCORES, PATIENTS)
    assert values(collection) == values(collection)
    assert calls == [["mean"], ["min"]] * 2


def test_an_update_on_one_rank_has_every_rank_derive_again():
    def run(rank):
        collection = both([])
        if rank < 2:  # the last rank forms no compute group
            collection.update(SCORES[rank::2], PATIENTS[rank::2], index=range(5)[rank::2])
        before = values(collection)
        if rank == 1:
            collection.update([11.0], [9], index=[5])
        return before, values(collection)

    assert simulate(3, run) == [({"mean": 3, "min": 1}, {"mean": 19 / 3, "min": 3})] * 3


def test_finish_warns_through_data_in_compute_only(recwarn):
    metric = WorstOfPatient()
    assert metric([1.0], [0]) == 1
    assert not recwarn
    with pytest.warns(UserWarning, match="one patient"):
        metric.compute()


def test_derive_must_return_units():
    class Forgetful(Total):
        def derive(self, job):
            return {"total": 1}

    with pytest.raises(em.InputError, match=r"returned a dict.*em\.Units"):
        Forgetful()([1], [1])


def test_a_helper_that_happens_to_be_called_derive_is_left_alone():
    class Scaled(Listing):
        def derive(self, values, factor):
            return values * factor

        def finish(self, data):
            return self.derive(super().finish(data), 2)

    assert Scaled()([1, 2], [0, 0]).tolist() == given(Scaled(), [1, 2]).compute().tolist() == [2, 4]


def test_a_subclass_can_read_rows_that_its_base_does_not_derive():
    class WithLargestScore(em.RetrievalMRR):
        def finish(self, data):
            return super().finish(data), data.ordered("preds")["preds"].max()

    def run(rank):
        metric = WithLargestScore()
        metric.update([4.0 - rank], [rank], indexes=[0], index=[rank])
        return [value.item() for value in metric.compute()]

    assert simulate(2, run) == [[0.5, 4]] * 2


class OwnUpdate(Total):
    def update(self, values):
        self.accumulate({"total": em.Sum(torch.as_tensor(values))})


class AroundUpdate(Total):
    def update(self, values):
        super().update(values, values)


@pytest.mark.parametrize("cls", [OwnUpdate, AroundUpdate])
def test_an_update_takes_row_keywords_that_it_does_not_name(cls):
    def run(rank):
        collection = MetricCollection([cls()])
        collection.update([1, 2 + rank], index=[0, 1 + rank], part="a")
        return collection.compute()[cls.__name__], collection[cls.__name__].update_count

    assert simulate(2, run) == [(6, 1)] * 2
    assert list(inspect.signature(cls().update).parameters)[:3] == ["values", "index", "part"]


def test_updates_from_threads_all_count():
    metrics = [em.SumMetric(), MetricCollection([em.SumMetric(), em.MeanMetric()])]
    for metric in metrics:
        metric.update(torch.zeros(0))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [metric.update(torch.ones(32)) for metric in metrics], range(2000)))
        list(pool.map(lambda _: metrics[0](torch.ones(32)), range(200)))
    assert (metrics[0].compute(), metrics[0].update_count) == (70_400, 2201)
    assert metrics[1].compute()["SumMetric"] == 64_000


@pytest.mark.parametrize(
    "make", [Listing, em.BinaryAUROC, lambda: both([]), lambda: em.RetrievalMetrics(["recall@1", "mrr"])]
)
def test_a_dropped_metric_is_freed_without_a_garbage_collection(make):
    gc.collect()
    gc.disable()
    try:
        metric = make()
        for _ in range(2):
            metric.update(np.array([[0.1], [0.9]]) if isinstance(metric, em.RetrievalMetrics) else [0.1, 0.9], [0, 1])
        metric.compute()
        held = [weakref.ref(module) for module in metric.modules()]
        del metric
        assert all(reference() is None for reference in held)
    finally:
        gc.enable()


def test_ranks_do_not_merge_metrics_of_different_names():
    def run(rank):
        return given(Total(name=["day", "night"][rank]), [1], index=[rank]).compute()

    with pytest.raises(em.SyncError, match=r"name='day'.*name='night'"):
        simulate(2, run)
    assert em.RecallAtK(name="day").name == "day"


def test_a_subclass_keeps_its_own_attributes():
    class Guarded(Total):
        def __init__(self, process):
            super().__init__()
            self._lock, self._keep, self.undefined_value, self.name = threading.Lock(), True, 0, f"rank {process}"

        def update(self, *args, **kwargs):
            with self._lock:
                super().update(*args, **kwargs)

    assert simulate(2, lambda rank: given(Guarded(rank), [1], index=[rank]).compute()) == [2, 2]
