"""`exactmetrics.testing`, and the costs of a compute as the simulation counts them."""

import warnings

import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.testing import assert_rank_invariant, simulate
from tests.core.toys import LABELS, SCORES, Listing, Total, given, outcome
from tests.helpers import bits


def test_ranks_take_turns_in_order():
    log = []

    def run(rank):
        for _ in range(2):
            log.append(rank)
            em.all_gather([])
        return rank

    assert simulate(np.int64(3), run) == [0, 1, 2]
    assert log == [0, 1, 2] * 2
    assert em.all_gather(["alone"]) == ["alone"]


@pytest.mark.parametrize("size", [0, 1.5, None])
def test_a_bad_world_size(size):
    with pytest.raises(em.InputError, match="world_size"):
        simulate(size, print)


def test_the_cause_is_raised_rather_than_its_echo_on_other_ranks():
    with pytest.raises(ZeroDivisionError):
        simulate(3, lambda rank: given(Total(), [1 / (rank - 1)], index=[rank]).compute())


@pytest.mark.parametrize("caller", [0, 2])
def test_a_lone_compute_is_an_error_and_not_a_hang(caller):
    kind, text = simulate(3, lambda rank: outcome(Total().compute) if rank == caller else None)[caller]
    assert kind is em.SyncError and "sync_on_compute=False" in text


def test_each_rank_has_its_own_warning_filters():
    def run(rank):
        if rank == 1:
            return outcome(given(Total(), [1]).compute)[0]  # this suite makes the warning an error
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            given(Total(), [1]).compute()
        return len(caught)

    before = list(warnings.filters)
    assert simulate(3, run) == [1, em.InexactWarning, 1]
    assert warnings.filters == before


def test_exact_metrics_and_collections_pass():
    assert_rank_invariant(lambda: torchmetrics.MetricCollection([Total(), Listing()]), SCORES.numpy(), LABELS.tolist())
    assert_rank_invariant(Listing, SCORES, target=LABELS, index=list("edcba"), part="only")


def test_stock_accuracy_fails_under_padding():
    with pytest.raises(AssertionError, match=r"2 ranks, padded shards.*0\.6667.*0\.8000"):
        assert_rank_invariant(lambda: torchmetrics.Accuracy(task="binary"), SCORES, LABELS)


def test_float_drift_is_caught():
    class Drifting(Total):
        def contribute(self, preds, target):  # right but for rounding, which depends on the batch
            return {"total": em.Sum(preds.cumsum(0).diff(prepend=preds.new_zeros(1)))}

    values = torch.from_numpy(np.random.default_rng(0).normal(1, 1, 40)).float()
    with pytest.raises(AssertionError, match="last bits"):
        assert_rank_invariant(Drifting, values, values)


def test_a_metric_that_raises_on_some_split_names_it():
    class NeedsPairs(Total):
        def contribute(self, preds, target):
            return super().contribute(preds + 0 * preds[1], target)

    with pytest.raises(AssertionError, match=r"batches of 1.*IndexError"):
        assert_rank_invariant(NeedsPairs, SCORES, LABELS)


@pytest.mark.parametrize("data", [(), ([], []), ([1, 2], [1])])
def test_data_must_have_rows(data):
    with pytest.raises(em.InputError):
        assert_rank_invariant(Total, *data)


def evaluate(rank, ranks, n, classes, way):
    labels, metric = torch.arange(n) % classes, em.Accuracy(task="multiclass", num_classes=classes, average="macro")
    loader = DataLoader(range(n), 500, sampler=DistributedSampler(range(n), ranks, rank))
    for rows in em.track(loader, metric) if way == "tracked" else loader:
        metric.update(rows * rows % classes, labels[rows], index=rows if way == "indexed" else None)
    return metric


def traffic(rank, *job):
    """How many collectives a compute takes in a real process, and how many bytes this rank puts in."""
    metric, sent = evaluate(rank, *job), []

    def counting(collective, place):
        return lambda *args, **kwargs: sent.append(args[place].nbytes) or collective(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name, place in {"all_gather": 1, "all_reduce": 0, "all_to_all_single": 1, "broadcast": 0}.items():
            patch.setattr(torch.distributed, name, counting(getattr(torch.distributed, name), place))
        metric.compute()
    assert sent
    return len(sent), sum(sent)


@pytest.mark.parametrize("classes", [10, 1000])
def test_a_tracked_count_takes_three_collectives_and_bytes_in_proportion_to_its_classes(pool, classes):
    small, large = (pool.run(3, traffic, 3, n, classes, "tracked") for n in (1000, 20_000))
    assert small == large
    assert all(collectives <= 3 and size <= 2048 + 32 * classes for collectives, size in large)


def test_ids_take_at_most_24_bytes_a_sample(pool):
    assert sum(size for _, size in pool.run(3, traffic, 3, 20_000, 10, "indexed")) <= 24 * 20_000


def test_hundreds_of_ranks():
    expected = bits(evaluate(0, 1, 300, 7, "tracked").compute())
    for way in ("tracked", "indexed"):
        assert simulate(257, lambda rank: bits(evaluate(rank, 257, 300, 7, way).compute())) == [expected] * 257  # noqa: B023
