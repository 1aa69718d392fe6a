"""A stored state keeps its layout, whatever the constant that chose the layout is today."""

import pickle

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

import exactmetrics as em
from exactmetrics.classification._shared import counting
from tests.classification.samples import draw
from tests.helpers import alone, bits, feed, take

INPUTS = draw(np.random.default_rng(0), 40, "multiclass", {"num_classes": 5})
FIRST, SECOND = take(INPUTS, range(20)), take(INPUTS, range(20, 40))
every_metric = pytest.mark.parametrize(
    "make", [em.MulticlassF1Score, em.MulticlassCohenKappa, em.MulticlassMatthewsCorrCoef]
)


@pytest.fixture(params=[(32, 2), (2, 32)], ids=["stored as a matrix", "stored as margins"])
def retune(request, monkeypatch):
    """Sets the constant for storing. Calling the result changes it."""
    monkeypatch.setattr(counting, "_FEW_CLASSES", request.param[0])
    return lambda: monkeypatch.setattr(counting, "_FEW_CLASSES", request.param[1])


@every_metric
@pytest.mark.parametrize("indexed", [False, True])
def test_a_stored_state_computes_continues_and_merges(make, indexed, retune):
    stored, ids = make(5), torch.arange(40).view(2, 20) if indexed else [None, None]
    stored.update(**FIRST, index=ids[0])
    snapshot, pickled = stored.snapshot(), pickle.dumps(stored)
    retune()
    restored, merged = make(5), make(5)
    restored.restore(snapshot)
    merged.merge_state(pickle.loads(pickled))
    for metric in restored, merged, pickle.loads(pickled):
        assert bits(metric.compute()) == bits(alone(make(5), FIRST))
        assert bits(metric(**SECOND, index=ids[1])) == bits(alone(make(5), SECOND))
        assert bits(metric.compute()) == bits(alone(make(5), INPUTS))


@every_metric
def test_restored_ranks_sync_with_a_rank_that_has_no_rows(make, retune):
    snapshot = feed(make(5), INPUTS, way="indexed", shard=range(20)).snapshot()
    retune()

    def evaluate(rank):
        metric = make(5)
        if rank < 2:
            metric.restore(snapshot)
            feed(metric, INPUTS, way="indexed", shard=range(20 + rank, 40, 2))
        return bits(metric.compute())

    assert em.testing.simulate(3, evaluate) == [bits(alone(make(5), INPUTS))] * 3


def test_rows_in_two_layouts_are_refused_and_kept(retune):
    stored = feed(em.MulticlassF1Score(5), FIRST, way="indexed")
    retune()
    fresh = feed(em.MulticlassF1Score(5), INPUTS, way="indexed", shard=range(20, 40))
    with pytest.raises(em.InputError, match="form of the total"):
        fresh.merge_state(stored)
    assert bits(fresh.compute()) == bits(alone(em.MulticlassF1Score(5), SECOND))


def test_a_restored_collection_shares_only_states_that_fit(retune):
    def members():
        return {"f1": em.MulticlassF1Score(5), "matrix": em.MulticlassConfusionMatrix(5)}

    snapshots = {name: feed(metric, FIRST, way="indexed").snapshot() for name, metric in members().items()}
    retune()
    metrics = MetricCollection(members())
    for name, snapshot in snapshots.items():
        metrics[name].restore(snapshot)
    expected = bits({name: alone(metric, INPUTS) for name, metric in members().items()})
    assert bits(feed(metrics, INPUTS, way="indexed", shard=range(20, 40)).compute()) == expected
    metrics.reset()
    assert bits(feed(metrics, INPUTS).compute()) == expected
