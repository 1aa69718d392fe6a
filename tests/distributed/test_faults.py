"""Faults in real processes: every survivor learns the cause, keeps its state and, if it can, goes on."""

import logging
import os
import pickle
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import exactmetrics as em
from exactmetrics.distributed.groups import own_timeout, store_of
from tests.core.toys import Listing, Total, given, outcome
from tests.pool import DIED, tcp_store

both_stores = pytest.mark.parametrize("store", ["file", "tcp"])


def fed(rank, cls=Total, **options):
    """Rank r holds the value 10**r, so a total shows who took part."""
    return given(cls(**options), [10**rank], index=[rank])


def own_value(metric):
    twin = metric.clone()
    twin.sync_on_compute = False
    return twin.compute().item()


def stored(metric):
    metric.persistent(True)
    return metric.state_dict()["exact_state"].tolist()


def assert_raised(result, kind, *phrases):
    assert isinstance(result, tuple) and result[0] is kind, result
    assert all(phrase in result[1] for phrase in phrases), result[1]


class Columns(Total):
    def contribute(self, preds, target):
        return {"total": em.Sum(preds, per_column=True)}


def recall(rank):
    metric = em.RecallAtK()
    metric.update(torch.rand(2, 3 + (rank == 1)), [0, 0], index=[2 * rank, 2 * rank + 1])
    return metric


DISAGREEMENTS = {
    "metric": (lambda rank: fed(rank, Listing if rank == 1 else Total), ["in Total(", "rank 1 is in Listing("]),
    "configuration": (lambda rank: fed(rank, scale=1 + (rank == 2)), ["scale=1", "rank 2 is in Total(scale=2"]),
    "kind of id": (
        lambda rank: given(Total(), [1], index=["a" if rank == 1 else rank]),
        ["kind of id is integers on rank 0 but strings on rank 1"],
    ),
    "columns": (lambda rank: given(Columns(), [[1] * (2 + rank)], index=[rank]), ["'total'", "columns=2", "columns=3"]),
    "dimensions": (recall, ["3 on rank 0", "4 on rank 1"]),
}


@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_ranks_that_disagree(pool, what):
    make, phrases = DISAGREEMENTS[what]

    def run(rank):
        metric = make(rank)
        before = stored(metric)
        assert_raised(outcome(metric.compute), em.SyncError, *phrases)
        assert stored(metric) == before
        return fed(rank).compute()

    assert pool.run(3, run, timeout=30) == [111] * 3


def test_two_metrics_computed_in_opposite_order(pool):
    def run(rank):
        metrics = [em.Accuracy(task="binary", threshold=threshold) for threshold in (0.3, 0.7)]
        for metric in metrics:
            metric.update([0.5], [1], index=[rank])
        for metric in metrics[:: 1 - 2 * rank]:
            assert_raised(outcome(metric.compute), em.SyncError, "threshold=0.3", "threshold=0.7", "same order")
        return [metric.compute().item() for metric in metrics]

    assert pool.run(2, run, timeout=30) == [[1, 0]] * 2


def test_compute_against_snapshot(pool):
    def run(rank):
        metric = fed(rank)
        assert_raised(outcome([metric.compute, metric.snapshot][rank]), em.SyncError, ".compute()", ".snapshot()")
        return metric.compute()

    assert pool.run(2, run, timeout=30) == [11] * 2


class Troubled(Listing):
    """Calls `trouble`, once, before or after the collectives of its finish."""

    trouble, when = None, "before"

    def finish(self, data):
        self.strike("before")
        total = super().finish(data).sum()
        self.strike("after")
        return total

    def strike(self, moment):
        if self.trouble is not None and moment == self.when:
            trouble, self.trouble = self.trouble, None
            trouble()


def fail():
    raise ZeroDivisionError("a long story " * 100)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_exception_on_one_rank(pool, when):
    def run(rank):
        metric = fed(rank, Troubled)
        metric.trouble, metric.when = fail if rank == 1 else None, when
        return outcome(metric.compute), metric.compute()

    for rank, (result, again) in enumerate(pool.run(3, run, timeout=30)):
        assert_raised(result, ZeroDivisionError if rank == 1 else em.SyncError, "a long story")
        assert rank == 1 or "Rank 1 failed with ZeroDivisionError" in result[1]
        assert again == 111


def test_an_exception_in_one_rank_s_epoch_function(pool):
    def run(rank):
        failures = [fail] if rank == 0 else []
        metric = em.EpochMetric(lambda preds, target: failures.pop()() if failures else preds.sum())
        given(metric, [10**rank], index=[rank])
        return outcome(metric.compute), metric.compute()

    (first, first_again), (second, second_again) = pool.run(2, run, timeout=30)
    assert_raised(first, ZeroDivisionError, "a long story")
    assert_raised(second, em.SyncError, "Rank 0", "a long story")
    assert first_again == second_again == 11


OTHER_WORK = {"barrier": dist.barrier, "all_reduce": lambda: dist.all_reduce(torch.ones(128))}


@both_stores
@pytest.mark.parametrize("work", OTHER_WORK)
def test_compute_on_rank_zero_alone(pool, store, work):
    def run(rank):
        metric, values = fed(rank), []
        for _ in range(2):
            if rank == 0:
                metric.timeout = 0.2
                assert_raised(outcome(metric.compute), em.SyncError, "1 of 3", "0.2 s", "sync_on_compute=False")
                metric.timeout = None
            OTHER_WORK[work]()
            values.append(metric.compute())
        return values

    assert pool.run(3, run, timeout=30, store=store) == [[111, 111]] * 3


@both_stores
def test_several_ranks_give_up_at_once_and_the_count_stays_right(pool, store):
    def run(rank):
        for _ in range(5):
            if rank < 4:
                assert_raised(outcome(fed(rank, timeout=0.02).compute), em.SyncError, "of 5 ranks")
            dist.barrier()
        return fed(rank).compute()

    assert pool.run(5, run, timeout=60, store=store) == [11111] * 5


def test_an_interrupted_wait_leaves_the_group_usable(pool):
    def run(rank):
        if rank == 0:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(time, "sleep", lambda seconds: (_ for _ in ()).throw(KeyboardInterrupt))
                fed(rank).compute()
        dist.barrier()
        return fed(rank).compute()

    assert pool.run(2, run, timeout=30) == [11] * 2


def test_a_count_that_a_killed_job_left_in_the_store_holds_nobody_up(pool):
    def run(rank):
        if rank == 0:
            store_of(dist.group.WORLD).add("exactmetrics/roll call 0", 1)
        dist.barrier()
        return [fed(rank).compute() for _ in range(3)]

    assert pool.run(3, run, timeout=30, store="tcp") == [[111] * 3] * 3


def test_a_slow_rank_is_not_taken_for_a_dead_one(pool):
    def run(rank):
        metric = fed(rank, Troubled)
        if rank == 1:
            time.sleep(1.3)
            metric.trouble = lambda: time.sleep(1.3)
        return metric.compute(), fed(rank).compute()

    assert pool.run(3, run, timeout=30) == [(111, 111)] * 3


def test_a_rank_that_stalls_within_compute(pool):
    def run(rank):
        metric = fed(rank, Troubled)
        dist.barrier()
        metric.timeout, metric.when = 1, "after"
        metric.trouble = (lambda: time.sleep(3)) if rank == 1 else None
        return outcome(metric.compute), own_value(metric)

    (result, state), _ = pool.run(2, run, timeout=30)
    assert_raised(result, em.SyncError, "timeout=", "sync_on_compute=False")
    assert state == 1


@pytest.mark.parametrize(("when", "store"), [("early", "file"), ("early", "tcp"), ("before", "file")])
def test_a_rank_that_dies_is_noticed_without_a_timeout(pool, when, store):
    def run(rank):
        metric = fed(rank, Troubled)
        dist.barrier()
        if rank == 3:
            metric.trouble = lambda: os._exit(1)
            if when == "early":
                time.sleep(0.2)
                os._exit(1)
        start = time.monotonic()
        return outcome(metric.compute), own_value(metric), time.monotonic() - start

    *survivors, dead = pool.run(4, run, timeout=60, may_die=[3], store=store)
    pool.close()  # a collective that lost a member may never end
    assert dead == DIED
    for rank, (result, state, seconds) in enumerate(survivors):
        assert_raised(result, em.SyncError, "died", "sync_on_compute=False")
        assert state == 10**rank
        assert seconds < 30


def test_the_rank_that_serves_the_store_dies(pool):
    def run(rank):
        served = tcp_store() if rank == 0 else None
        port = int(em.all_gather(torch.tensor([served.port] if rank == 0 else [])))
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), world_size=3, rank=rank)
        metric = fed(rank)
        assert metric.compute() == 111
        if rank == 0:
            time.sleep(0.3)
            os._exit(1)
        return outcome(metric.compute), own_value(metric)

    for rank, (result, state) in enumerate(pool.run(3, run, timeout=60, may_die=[0])[1:], 1):
        assert_raised(result, em.SyncError, "died", "sync_on_compute=False")
        assert state == 10**rank


def test_a_group_can_be_destroyed_straight_after_compute(pool):
    def run(rank):
        totals = []
        for _ in range(20):
            metric = fed(rank, process_group=dist.new_group())
            totals.append(metric.compute().item())
            dist.destroy_process_group(metric.process_group)
            metric.process_group = None
        return totals

    assert pool.run(3, run, timeout=60) == [[111] * 20] * 3


def test_the_default_timeout_is_the_group_s_own(pool):
    def run(rank):
        return own_timeout(dist.new_group(timeout=timedelta(hours=2)))

    assert pool.run(2, run) == [7200] * 2


def test_subgroups_and_copies_of_metrics_that_hold_one(pool):
    def run(rank):
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3], [4])]
        own, other = groups[2 if rank == 4 else rank % 2], groups[0 if rank == 4 else 2]
        assert_raised(outcome(fed(rank, process_group=other).compute), em.SyncError, "not a member")
        metric, restored = fed(rank, process_group=own), Total(process_group=own)
        restored.restore(metric.snapshot())
        copies = [metric, metric.clone(), pickle.loads(pickle.dumps(metric)), restored]
        whole_world = pickle.loads(pickle.dumps(fed(rank, process_group=dist.group.WORLD)))
        return {copy.compute().item() for copy in copies}, whole_world.compute(), pickle.dumps(metric)

    results = pool.run(5, run, timeout=60)
    assert [result[:2] for result in results] == [({total}, 11111) for total in (101, 1010, 101, 1010, 10000)]
    assert pickle.loads(results[1][2]).compute() == 10  # outside any job, a pickle is of its own rank's rows

    def elsewhere(rank):
        metric = pickle.loads(results[1 - rank][2])
        assert_raised(outcome(metric.compute), em.SyncError, "Set metric.process_group again")
        metric.process_group = None
        return metric.compute()

    assert pool.run(2, elsewhere, timeout=30) == [11] * 2


def test_a_long_wait_is_explained_once_and_goes_on(pool):
    def run(rank):
        metric = fed(rank)
        dist.barrier()
        time.sleep(rank)
        log = logging.getLogger("exactmetrics")
        with mock.patch("exactmetrics.distributed.liveness._PATIENCE", 0.3), mock.patch.object(log, "handle") as seen:
            return metric.compute().item(), [call.args[0].getMessage() for call in seen.call_args_list]

    (early, (notice,)), late = pool.run(2, run, timeout=30)
    assert (early, late) == (11, (11, []))
    assert "Rank 0 is still waiting for 1 of 2 ranks" in notice and "sync_on_compute=False" in notice
