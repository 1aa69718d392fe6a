"""A metric without samples is never the best."""

import math
import pickle

import pytest
import torch
import torchmetrics

import exactmetrics as em

pytestmark = pytest.mark.filterwarnings("ignore:.*no sample has arrived", "ignore:.*was called before")


def tracker_of(package, make, steps):
    tracker = package.MetricTracker(make(package.classification))
    for right in steps:
        tracker.increment()
        if right is not None:
            tracker.update((torch.arange(4) < right).long(), torch.ones(4).long())
    return tracker


@pytest.mark.parametrize("steps", [(1, 3, 2, None), (None, 1, None, 3)])
@pytest.mark.parametrize(
    "make",
    [
        lambda domain: domain.BinaryAccuracy(),
        lambda domain: domain.BinaryHammingDistance(),
        lambda domain: torchmetrics.MetricCollection([domain.BinaryAccuracy(), domain.BinaryHammingDistance()]),
    ],
)
def test_a_tracker_passes_over_empty_steps(make, steps):
    ours, stock = (tracker_of(package, make, steps) for package in (em, torchmetrics))
    assert ours.best_metric(return_step=True) == stock.best_metric(return_step=True)
    assert pickle.loads(pickle.dumps(ours)).best_metric() == stock.best_metric()


def test_a_tracker_with_only_empty_steps_has_no_best_value():
    assert math.isnan(tracker_of(em, lambda domain: domain.BinaryAccuracy(), [None, None]).best_metric())
