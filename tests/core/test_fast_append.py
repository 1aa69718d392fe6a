"""The fast path of an update must give the state that the general one gives."""

import pytest
import torch
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.core import metric as base
from exactmetrics.testing import simulate
from tests.core.toys import given, numbers, sharded


class Mixed(em.ExactMetric):
    def contribute(self, preds, target):
        return {
            "few": em.Count(preds % 7, 7, where=target != 3),
            "many": em.Count(preds, 5000),
            "columns": em.Count(torch.stack([preds, target], 1) % 2, 2, per_column=True),
            "sum": em.Sum(preds / 3),
        }

    def finish(self, data):
        return data["few"]


def stored_states(rank):
    metrics = anonymous, once, twice, replicated = [Mixed() for _ in range(4)]
    for step, batch in enumerate(em.track(sharded(numbers(161), rank, 3), once, twice)):
        for metric in (anonymous, once, twice, twice):
            (metric if step == 2 else metric.update)(*batch)
    for batch in em.track(DataLoader(numbers(9), 2), replicated):
        replicated.update(*batch)
    return [metric.snapshot()["state"].tolist() for metric in metrics]


def test_both_ways_give_one_state(monkeypatch):
    taken, continued = [], base.continued
    monkeypatch.setattr(base, "continued", lambda *args: taken.append(continued(*args)) or taken[-1])
    short = simulate(3, stored_states)
    assert sum(state is not None for state in taken) > 20
    monkeypatch.setattr(base, "continued", lambda *args: None)
    assert simulate(3, stored_states) == short


def indexed_states():
    metrics = Mixed(), em.MeanSquaredError(), em.R2Score(), em.MeanMetric()
    for step in range(70):
        ids = torch.arange(step % 4) + 3 * step
        preds, target = ids * 7 % 11, ids % 5
        for metric in metrics:
            metric.update(preds, *([] if metric is metrics[-1] else [target]), index=ids if step % 9 else ids.tolist())
        ids.zero_(), preds.zero_(), target.zero_()
    return [metric.snapshot()["state"].tolist() for metric in metrics]


def test_both_ways_give_one_state_with_ids(monkeypatch):
    taken, continued = [], base.continued_with_ids
    monkeypatch.setattr(base, "continued_with_ids", lambda *args: taken.append(continued(*args)) or taken[-1])
    short = indexed_states()
    assert sum(state is not None for state in taken) > 150
    monkeypatch.setattr(base, "continued_with_ids", lambda *args: None)
    assert indexed_states() == short


@pytest.mark.parametrize("bad", [-1, 4, 2**62])
def test_a_bin_out_of_range_is_refused_in_a_later_batch_too(bad):
    class Histogram(Mixed):
        def contribute(self, preds, target):
            return {"few": em.Count(preds, 3)}

    metric = given(given(Histogram(), [0]), [2])
    with pytest.raises(em.InputError, match="Bins must lie"):
        given(metric, [1, bad])
    assert metric.compute().tolist() == [1, 0, 1]


def test_a_clone_does_not_see_later_counts():
    metric = given(given(Mixed(), [0]), [1])
    twin = metric.clone()
    given(metric, [2]).merge_state(twin)
    assert (twin.compute()[:3].tolist(), metric.compute()[:3].tolist()) == ([1, 1, 0], [2, 2, 1])
