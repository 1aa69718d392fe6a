"""A metric that is fed the merged rows within another's `compute` does not sync them again."""

import pytest
import torch
import torchmetrics
from torchmetrics.utilities import dim_zero_cat

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.custom.subclasses import PREDS, SIZE, TARGET, Counts, fed, loader, on, ours, pair, with_warnings
from tests.helpers import bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COUNTS = torchmetrics.functional.stat_scores(PREDS, TARGET, "binary").tolist()


def value_of(metric, preds, target):
    metric.reset()
    for half in zip(preds.tensor_split(2), target.tensor_split(2), strict=True):
        metric.update(*half)
    return metric.compute()


def counts(preds, target):
    return value_of(em.BinaryStatScores(), preds, target)


class Rows:
    def __init__(self, score=None, inner=None):
        super().__init__()
        self.add_state("preds", [], dist_reduce_fx="cat")
        self.add_state("target", [], dist_reduce_fx="cat")
        self.score, self.inner = score, inner

    def update(self, preds, target):
        self.preds.append(preds)
        self.target.append(target)

    def compute(self):
        rows = dim_zero_cat(self.preds), dim_zero_cat(self.target)
        return value_of(self.inner, *rows) if self.score is None else self.score(*rows)


class Finishing(em.ExactMetric):
    def contribute(self, preds, target):
        return {"preds": preds, "target": target}

    def finish(self, data):
        rows = data.ordered("preds", "target")
        return counts(rows["preds"], rows["target"])


class Collecting(em.Collect):
    def update(self, preds, target):
        super().update(preds=preds, target=target)

    def compute(self):
        return counts(**super().compute())


OUTER = {
    "made in compute": lambda: ours(Rows, score=counts),
    "a child": lambda: ours(Rows, inner=em.BinaryStatScores()),
    "EpochMetric": lambda: em.EpochMetric(counts),
    "finish": Finishing,
    "a subclass of a built-in class": Collecting,
    "Exact": lambda: em.Exact(on(torchmetrics.Metric, Rows)(counts)),
}


def epochs(make, rank, ranks):
    metric, values = make(), []
    for call in ("update", "forward"):
        values += [fed(metric, loader(rank, ranks), call=call).compute().tolist(), metric.compute().tolist()]
        metric.reset()
    return values


@pytest.mark.parametrize("name", OUTER)
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_rows_count_once(name, ranks):
    assert simulate(ranks, lambda rank: epochs(OUTER[name], rank, ranks)) == [[COUNTS] * 4] * ranks


def test_real_ranks(pool):
    def run(rank):
        return [fed(make(), loader(rank, 2)).compute().tolist() for make in OUTER.values()]

    assert pool.run(2, run) == [[COUNTS] * len(OUTER)] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours(Counts),
        lambda: em.MetricCollection([em.BinaryStatScores(), em.BinaryRecall(), em.BinaryAUROC()]),
        lambda: em.Exact(torchmetrics.classification.BinaryStatScores()),
        lambda: em.BootStrapper(em.BinaryAccuracy()),
    ],
)
def test_any_kind_of_inner_metric(make):
    values = simulate(2, lambda rank: bits(fed(ours(Rows, inner=make()), loader(rank, 2)).compute()))
    assert values == [bits(value_of(make(), PREDS, TARGET))] * 2


@pytest.mark.parametrize("name", OUTER)
def test_forward_stays_on_its_rank(name):
    values = simulate(2, lambda rank: OUTER[name]()(PREDS, TARGET).tolist() if rank else None)
    assert values == [None, COUNTS]


def test_a_child_with_each_ranks_rows_still_syncs_even_from_an_empty_rank():
    class Both(Rows):
        def update(self, preds, target):
            super().update(preds, target)
            self.inner.update(preds, target)

        def compute(self):
            return super().compute().tolist(), self.inner.compute().tolist()

    def run(rank):
        return fed(ours(Both, score=counts, inner=em.BinaryStatScores()), loader(rank, 3, 2)).compute()

    assert simulate(3, run) == [(counts(*pair([0, 1])).tolist(),) * 2] * 3


def test_compute_within_the_loop():
    def run(rank):
        metric = ours(Rows, inner=em.BinaryStatScores())
        for rows in em.track(loader(rank, 2), metric):
            metric.update(*pair(rows))
            value = metric.compute()
        return value.tolist()

    assert simulate(2, run) == [COUNTS] * 2


class Summing(em.MeanMetric):
    def __init__(self):
        super().__init__()
        self.results = em.SumMetric()

    def compute(self):
        self.results.update(value := super().compute())
        return value


def test_a_child_keeps_the_results_of_several_epochs():
    def run(rank):
        metric = Summing()
        for _ in range(2):
            value = fed(metric, loader(rank, 2), lambda rows: [PREDS[rows]]).compute()
            em.MeanMetric.reset(metric)
        return metric.results.compute() / value

    assert simulate(2, run) == [2, 2]


def test_the_values_of_batches_are_each_ranks_own():
    def run(rank):
        (metric := Summing())(rank + 1.0)
        return with_warnings(metric.results)[0]

    assert simulate(2, run) == [3, 3]


def test_rows_that_come_before_the_merge_are_each_ranks_own():
    class Late(em.SumMetric):
        def compute(self):
            self.update(torch.ones(3))
            (inner := em.SumMetric()).update(torch.ones(2))
            return super().compute().item(), inner.compute().item()

    assert [value for value, _ in simulate(2, lambda rank: with_warnings(Late()))] == [(6, 4)] * 2


def test_a_tracked_loop_within_compute_syncs():
    def run(rank):
        metric = ours(Rows, score=lambda *_: fed(em.BinaryStatScores(), loader(rank, 2)).compute())
        return fed(metric, loader(rank, 2, SIZE)).compute().tolist()

    assert simulate(2, run) == [COUNTS] * 2
