import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.core.state import storage
from exactmetrics.testing import simulate
from tests.core.toys import Listing, Total, given, numbers, sharded, tracked
from tests.helpers import bits

N = 50
RNG = np.random.default_rng(0)
SCORES, LABELS = torch.from_numpy(RNG.dirichlet(np.ones(3), N)), torch.from_numpy(RNG.integers(0, 3, N))


def job(rank, ranks, steps=None, saved=None):
    """Some steps of an evaluation, from the start of the epoch. Returns the metrics."""
    metrics = [
        em.Accuracy(task="multiclass", num_classes=3, average="macro", num_samples=N),
        em.AveragePrecision(task="multiclass", num_classes=3),
        em.RecallAtK(2),
        Total(),
    ]
    if saved is not None:
        for metric, snapshot in zip(metrics, torch.load(io.BytesIO(saved), weights_only=True), strict=True):
            metric.restore(snapshot)
    loader = DataLoader(range(N), 4, sampler=DistributedSampler(range(N), ranks, rank, seed=ranks))
    for rows, metric in itertools.product(itertools.islice(loader, steps), metrics):
        metric.update(SCORES[rows], LABELS[rows], index=rows)
    return metrics


def save(metrics):
    file = io.BytesIO()
    torch.save([metric.snapshot() for metric in metrics], file)
    return file.getvalue()


def values(metrics):
    return bits([metric.compute() for metric in metrics])


def test_stopped_on_three_ranks_and_resumed_on_two(pool):
    saved = pool.run(3, lambda rank: save(job(rank, 3, steps=2)))
    assert len({str(bits(torch.load(io.BytesIO(file), weights_only=True))) for file in saved}) == 1
    assert pool.run(2, lambda rank: values(job(rank, 2, saved=saved[0]))) == [values(job(0, 1))] * 2


def test_stopped_again_and_again():
    saved = None
    for ranks, steps in [(3, 1), (5, 2), (2, None), (4, 0)]:
        saved = simulate(ranks, lambda rank: save(job(rank, ranks, steps, saved)))[-1]  # noqa: B023
    assert simulate(3, lambda rank: values(job(rank, 3, 0, saved))) == [values(job(0, 1))] * 3


def restored(snapshot, metric):
    metric.restore(snapshot)
    return metric


def test_a_snapshot_is_not_changed_by_later_updates_nor_the_metric_by_the_snapshot():
    metric = given(Listing(), [1, 2], index=[0, 1])
    snapshot = metric.snapshot()
    twin = restored(snapshot, given(Listing(), [9], index=[9]))
    assert given(metric, [3], index=[2]).compute().tolist() == [1, 2, 3]
    snapshot["state"].zero_()
    assert twin.compute().tolist() == [1, 2]


def test_an_empty_snapshot_empties_a_metric():
    metric = restored(simulate(2, lambda rank: Total().snapshot())[0], given(Total(), [5]))
    assert given(metric, [1], index=[0]).compute() == 1


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_tracked_rows_keep_their_coverage(ranks):
    snapshot = simulate(3, lambda rank: tracked(Listing(), sharded(numbers(7), rank, 3)).snapshot())[0]

    def run(rank):
        metric = restored(snapshot, Listing())
        return metric.compute().tolist(), metric.coverage()

    assert simulate(ranks, run) == [(list(range(7)), em.Coverage(7, 2, 7, 0))] * ranks


def test_a_tracked_loop_replayed_after_a_resume_warns():
    metric = restored(tracked(Total(), DataLoader(numbers(4), 2)).snapshot(), Total())
    with pytest.warns(em.InexactWarning, match="To resume.*index="):
        tracked(metric, DataLoader(numbers(4), 2)).compute()


def test_a_snapshot_does_not_launder_a_warning():
    spread = simulate(2, lambda rank: given(Total(), [1]).snapshot())[0]
    with pytest.warns(em.InexactWarning, match="several ranks"):
        assert restored(spread, Total()).compute() == 2
    with pytest.warns(em.InexactWarning, match="repeat an id"):
        given(given(Total(), [1], index=[0]), [1], index=[0]).snapshot()
    lone = given(Total(), [1]).snapshot()
    assert simulate(3, lambda rank: restored(lone, Total()).compute()) == [1] * 3


def flipped(snapshot, place):
    state = snapshot["state"].clone()
    state[place] ^= 1
    return {**snapshot, "state": state}


def of_a_later_release(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", storage.VERSION + 1)
        return given(Total(), [1], index=[0]).snapshot()


SPOILT = {
    "first bit": (lambda good, later: flipped(good, 0), "damaged"),
    "a bit of the description": (lambda good, later: flipped(good, 60), "damaged"),
    "last bit": (lambda good, later: flipped(good, -1), "damaged"),
    "cut short": (lambda good, later: {**good, "state": good["state"][:-16]}, "damaged"),
    "emptied": (lambda good, later: {**good, "state": good["state"][:0]}, "damaged"),
    "cast": (lambda good, later: {**good, "state": good["state"].half()}, "damaged"),
    "no state": (lambda good, later: {"format": good["format"], "version": 1}, "damaged"),
    "no version": (lambda good, later: {**good, "version": None}, "damaged"),
    "newer": (lambda good, later: later, "newer.*Upgrade"),
    "newer inside": (lambda good, later: {**later, "version": good["version"]}, "newer.*Upgrade"),
    "another metric": (lambda good, later: given(Listing(), [1]).snapshot(), "a Listing, not of a Total"),
    "other arguments": (lambda good, later: given(Total(scale=2), [1]).snapshot(), "scale=2.*scale=1"),
    "a state dict": (lambda good, later: {"exact_state": good["state"]}, "the dict that snapshot"),
    "a path": (lambda good, later: "metric.pt", "the dict that snapshot"),
}


@pytest.mark.parametrize("how", SPOILT)
def test_a_snapshot_that_does_not_fit_is_refused_and_changes_nothing(how, monkeypatch):
    spoil, message = SPOILT[how]
    metric = given(Total(), [5], index=[1])
    with pytest.raises(em.InputError, match=message):
        metric.restore(spoil(given(Total(), [1], index=[0]).snapshot(), of_a_later_release(monkeypatch)))
    assert (metric.compute(), metric.update_count) == (5, 1)


def test_options_that_change_no_state_need_not_agree():
    old = em.Accuracy(task="binary", validate_args=False, timeout=5, num_samples=7, duplicates="first")
    old.update([0.9, 0.1], [1, 1], index=[0, 1])
    assert restored(old.snapshot(), em.Accuracy(task="binary")).compute() == 0.5


def state_dict(metric):
    metric.persistent(True)
    return metric.state_dict()


def loaded(stored, **options):
    metric = Total(**options)
    metric.load_state_dict(stored)
    return metric


def test_a_state_dict_is_one_rank_s_rows_and_counts_once():
    own = simulate(2, lambda rank: state_dict(given(Total(), [1, 2])))  # equal, and yet two ranks' rows
    assert simulate(2, lambda rank: loaded(own[rank], num_samples=4).compute()) == [6, 6]
    assert simulate(3, lambda rank: loaded(own[0]).compute()) == [3, 3, 3]


def test_rank_zero_s_state_dict_of_a_tracked_loop_is_seen_to_be_incomplete():
    own = simulate(2, lambda rank: state_dict(tracked(Total(), sharded(numbers(6), rank, 2))))
    with pytest.warns(em.InexactWarning, match="3 of the sampler's 6"):
        loaded(own[0]).compute()


def test_a_state_dict_or_pickle_that_does_not_fit_is_refused():
    stored = state_dict(given(Total(), [1]))
    with pytest.raises(em.InputError, match=r"scale=1.*scale=2"):
        loaded(stored, scale=2)
    with pytest.raises(em.InputError, match="damaged"):
        loaded({"exact_state": stored["exact_state"] ^ 1})
    with pytest.raises(em.InputError, match="damaged"):
        pickle.loads(pickle.dumps(given(Total(), [1])).replace(b"anonymous", b"Anonymous"))


def test_a_pickle_taken_within_a_tracked_loop_leaves_the_loop_behind():
    metric = Total()
    for batch in em.track(DataLoader(numbers(4), 2), metric):
        metric.update(*batch)
        twin = pickle.loads(pickle.dumps(metric))
        assert twin.compute() == metric.compute()
