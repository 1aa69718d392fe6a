"""Shortlists, counting and sorting give one answer, whole or sharded, and it is brute force's."""

import functools

import numpy as np
import pytest
import torch

import exactmetrics as em
from benchmarks import data
from exactmetrics.retrieval.strategies import Ranking
from exactmetrics.search import counting, sketch
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive

DISTANCES = ["l2", "cosine", "dot"]
STRATEGIES = {
    "shortlist": lambda self: self.by_shortlist(int(self.depths(self.protocol.judged(self.queries)).max())),
    "counting": Ranking.by_counting,
    "sorting": Ranking.by_sorting,
}
SHALLOW = ["recall@1", "precision@4", "map@r"]


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", embeddings.KINDS)
def test_every_strategy_agrees_with_brute_force(kind, distance, monkeypatch):
    x, labels = embeddings.make(kind, 150, 12), np.random.default_rng(1).integers(25, size=150)
    if kind == "spiked" and distance == "l2":  # float64 itself cannot order the distances from a spike
        labels[x.abs().amax(1) > 1e6] = [100, 101]
    for ties, memory in [("index", None), ("index", 500_000), ("pessimistic", 500_000), ("optimistic", None)]:
        expected = naive.one_set(naive.NAMES, x, labels, distance=distance, ties=ties)
        for names in (naive.NAMES, SHALLOW, ["recall@3"]):
            results = []
            for name, strategy in STRATEGIES.items():
                if name != "shortlist" or ties == "index":
                    monkeypatch.setattr(Ranking, "__iter__", strategy)
                    metrics = em.RetrievalMetrics(names, distance=distance, ties=ties, max_memory=memory)
                    results.append(alone(metrics, {"embeddings": x, "labels": labels}))
                    assert_close(results[-1], {key: expected[key] for key in names})
            assert all(bits(result) == bits(results[0]) for result in results)


@pytest.mark.parametrize("strategy", ["shortlist", "counting"])
@pytest.mark.parametrize("kind", ["ordinary", "duplicated", "binary", "clumped"])
@pytest.mark.parametrize("memory", [None, 40_000], ids=["whole", "sharded"])
def test_ranks_share_a_search(strategy, kind, memory, monkeypatch):
    inputs = {"embeddings": embeddings.make(kind, 140, 40), "labels": torch.arange(140) % 31}
    make = functools.partial(em.RetrievalMetrics, SHALLOW if strategy == "shortlist" else naive.NAMES)
    expected = bits(alone(make(), inputs))
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES[strategy])
    shards = [[], list(range(0, 140, 3)), [row for row in range(140) if row % 3]]

    def evaluate(rank):
        return bits(feed(make(max_memory=memory), inputs, way="indexed", shard=shards[rank]).compute())

    assert em.testing.simulate(3, evaluate) == [expected] * 3


@pytest.mark.parametrize("classes", [2, 40, 700])
@pytest.mark.parametrize("kind", ["ordinary", "twice", "signs"])
def test_strategies_agree_across_many_tiles(kind, classes, monkeypatch):
    x, labels = embeddings.make(kind, 700 if classes == 2 else 2100, 24), torch.arange(2100) % classes
    labels = labels[: len(x)]
    x += 2 * (labels[:, None] % 24 == torch.arange(24)) * (kind != "twice")
    results = []
    for name in ("counting", "sorting"):
        monkeypatch.setattr(Ranking, "__iter__", STRATEGIES[name])
        for names in (["map", "recall@5"], ["recall@5"]):
            metrics = em.RetrievalMetrics(names, max_memory="24MB")
            alone(metrics, {"embeddings": x, "labels": labels})
            results.append(bits(metrics.per_query()))
    assert results[:2] == results[2:]


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", ["ordinary", "twice", "some zero"])
def test_a_sketch_changes_no_bit(kind, distance, monkeypatch):
    x, labels = embeddings.make(kind, 600, 32), torch.arange(600) % 150
    inputs = {"embeddings": (x[labels] + 0.3 * x) * 0.8 ** torch.arange(32), "labels": labels}
    monkeypatch.setattr(Ranking, "__iter__", Ranking.by_counting)

    def evaluate(rank=0, ranks=1):
        metrics = em.RetrievalMetrics(["precision@3", "mrr@5"], distance=distance, max_memory="4MB")
        feed(metrics, inputs, rank, ranks, batch_size=500).compute()
        return bits(metrics.per_query())

    expected, rng = evaluate(), np.random.default_rng(0)

    def any_plan(full, queries, *_):  # and another on each rank
        return full.sketched(sketch.principal_axes(full)[:, : rng.integers(8, 20)]), rng.random(len(queries)) < 0.7

    monkeypatch.setattr(counting, "plan_sketch", any_plan)
    assert em.testing.simulate(2, lambda rank: evaluate(rank, 2)) == [expected] * 2


def test_a_sketch_is_taken_only_where_it_pays(monkeypatch):
    plans, plan = [], counting.plan_sketch
    monkeypatch.setattr(counting, "plan_sketch", lambda *args: plans.append(plan(*args)) or plans[-1])
    monkeypatch.setattr(counting, "sweep", lambda *args: None)
    for make in (data.trained, data.embeddings):
        alone(em.RecallAtK(), dict(zip(["embeddings", "labels"], make(20_000, 256), strict=True)))
    (sketched, easy), (_, none) = plans
    assert sketched.width < 100 and easy.mean() > 0.9
    assert not none.any()


def sharded_fashion(rank, ranks):
    x, labels = data.fashion_mnist(700)
    return [
        bits(feed(make(max_memory="2MB"), {"embeddings": x, "labels": labels}, rank, ranks, batch_size=64).compute())
        for make in (functools.partial(em.RetrievalMetrics, ["map", "recall@1"]), em.KNNAccuracy)
    ]


def test_a_sharded_gallery_of_real_images_in_real_processes(pool):
    inputs = dict(zip(["embeddings", "labels"], data.fashion_mnist(700), strict=True))
    expected = [alone(em.RetrievalMetrics(["map", "recall@1"]), inputs), alone(em.KNNAccuracy(), inputs)]
    assert_close(expected[0], naive.one_set(["map", "recall@1"], *inputs.values()))
    assert pool.run(3, sharded_fashion, 3) == [bits(expected)] * 3
