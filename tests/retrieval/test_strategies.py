"""Shortlists, counting and sorting give one answer, whole or sharded, and it is brute force's."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import exactmetrics as em
from benchmarks import data
from exactmetrics import search
from exactmetrics.retrieval._engine import placement
from exactmetrics.retrieval._engine.strategies import Ranking
from exactmetrics.search import rows_ahead, sketch
from exactmetrics.search.estimates import Estimator
from exactmetrics.search.tiles import Tile
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive

pytestmark = pytest.mark.usefixtures("no_memory_limit")
DISTANCES = ["l2", "cosine", "dot"]
STRATEGIES = {
    "shortlist": lambda self: self.by_shortlist(self.queries),
    "counting": lambda self: self.by_counting(self.queries),
    "sorting": lambda self: self.by_sorting(self.queries),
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
            for strategy in STRATEGIES.values():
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


@pytest.fixture
def no_screen(monkeypatch):
    """A first pass in int8 would leave a sketch no query."""
    monkeypatch.setattr(rows_ahead, "can_screen", lambda space: False)


@pytest.mark.usefixtures("no_screen")
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", ["ordinary", "twice", "some zero"])
def test_a_sketch_changes_no_bit(kind, distance, monkeypatch):
    x, labels = embeddings.make(kind, 600, 32), torch.arange(600) % 150
    inputs = {"embeddings": (x[labels] + 0.3 * x) * 0.8 ** torch.arange(32), "labels": labels}
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES["counting"])

    def evaluate(rank=0, ranks=1):
        metrics = em.RetrievalMetrics(["precision@3", "mrr@5"], distance=distance, max_memory="250KB")
        feed(metrics, inputs, rank, ranks, batch_size=500).compute()
        return bits(metrics.per_query())

    expected, rng = evaluate(), np.random.default_rng(0)

    def any_plan(full, queries, *_):  # and another on each rank
        return full.sketched(sketch.principal_axes(full)[:, : rng.integers(8, 20)]), rng.random(len(queries)) < 0.7

    monkeypatch.setattr(rows_ahead, "plan_sketch", any_plan)
    assert em.testing.simulate(2, lambda rank: evaluate(rank, 2)) == [expected] * 2


@pytest.mark.usefixtures("no_screen")
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", embeddings.KINDS)
def test_a_first_pass_in_bfloat16_changes_no_bit(kind, distance, monkeypatch):
    x, labels = embeddings.make(kind, 512, 32), torch.arange(512) % 128
    inputs = {"embeddings": x[labels] + 0.5 * x, "labels": labels}
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES["counting"])

    def evaluate():
        metrics = [em.RetrievalMetrics(names, distance=distance, max_memory="8MB") for names in (["mrr"], ["map"])]
        return [bits([alone(each, inputs), each.per_query()]) for each in metrics]

    expected = evaluate()
    monkeypatch.setattr(rows_ahead, "plan_sketch", lambda full, queries, *_: (full.coarse(), queries >= 0))
    assert evaluate() == expected


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("dim", [1, 3, 33, 700])
def test_estimates_in_bfloat16_keep_their_bound(dim, distance):
    # Just short of halfway between two bfloat16 values every entry is rounded the same way, and as far as can be.
    worst = torch.tensor([1, -1, 0] * 11)[:, None] * torch.full((dim,), 1 + 2.0**-8 - 2.0**-20)
    for x in (worst, *(embeddings.make(kind, 33, dim) for kind in embeddings.KINDS)):
        rows = search.Vectors([x])
        space = search.Space(rows, rows, search.DISTANCES[distance]([(*rows.extent, rows.signs_only)]), 2**28, x.device)
        coarse = Estimator(space).coarse()
        for queries, gallery in [(np.arange(33),) * 2, (np.arange(1), np.arange(33)), (np.arange(5), np.arange(1))]:
            left, right = (coarse.operand(*side, coarse.dtype) for side in [("queries", queries), ("gallery", gallery)])
            keys = space.keys(np.repeat(queries, len(gallery)), np.tile(gallery, len(queries)))
            short = coarse.estimated(keys).reshape(len(queries), -1) - Tile.of(left, right).values.double().numpy()
            assert (short >= 0).all() and (short <= left.slack[:, None] + right.slack).all()


@pytest.mark.usefixtures("no_screen")
@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_sketch_is_taken_only_where_it_pays(bfloat16, monkeypatch):
    plans, plan = [], rows_ahead.plan_sketch
    monkeypatch.setattr(sketch, "multiplies_bfloat16", lambda: bfloat16)
    monkeypatch.setattr(rows_ahead, "plan_sketch", lambda *args: plans.append(plan(*args)) or plans[-1])
    monkeypatch.setattr(rows_ahead, "sweep", lambda *args: None)
    for make in (data.trained, data.embeddings):
        alone(em.RecallAtK(), dict(zip(["embeddings", "labels"], make(20_000, 256), strict=True)))
    (sketched, easy), (coarse, chosen) = plans
    assert sketched.width < 100 and easy.mean() > 0.9
    assert (coarse.dtype == torch.bfloat16 and chosen.mean() > 0.9) if bfloat16 else not chosen.any()


def digits():
    pixels, labels = load_digits(return_X_y=True)
    noise = embeddings.make("ordinary", 700, 768)
    return torch.tensor(pixels[:700]).float().repeat(1, 12) + noise, torch.tensor(labels[:700])


@mock.patch("exactmetrics.core.memory.LEAST_MEMORY", 0)  # fixtures do not reach other processes
def sharded_digits(rank, ranks):
    x, labels = digits()
    return [
        bits(feed(make(max_memory="2MB"), {"embeddings": x, "labels": labels}, rank, ranks, batch_size=64).compute())
        for make in (functools.partial(em.RetrievalMetrics, ["map", "recall@1"]), em.KNNAccuracy)
    ]


def test_a_sharded_gallery_of_real_images_in_real_processes(pool):
    inputs = dict(zip(["embeddings", "labels"], digits(), strict=True))
    expected = [alone(em.RetrievalMetrics(["map", "recall@1"]), inputs), alone(em.KNNAccuracy(), inputs)]
    assert_close(expected[0], naive.one_set(["map", "recall@1"], *inputs.values()))
    assert pool.run(3, sharded_digits, 3) == [bits(expected)] * 3


@pytest.mark.parametrize("names", [["map"], ["map@r"], ["recall@2"]])
def test_a_large_class_among_small_ones_takes_its_own_way(names, monkeypatch):
    x, labels = embeddings.make("ordinary", 900, 8), torch.arange(900) // 3 * (torch.arange(900) >= 300)
    labels[-30:] = 1000 + torch.arange(30)
    taken = []
    for name in STRATEGIES:
        way = getattr(Ranking, f"by_{name}")
        monkeypatch.setattr(
            Ranking, f"by_{name}", lambda self, some, way=way: taken.append(len(some)) or way(self, some)
        )
    inputs = {"embeddings": x, "labels": labels}
    result = alone(em.RetrievalMetrics(names), inputs)
    assert sorted(taken) == [300, 600]
    assert_close(result, naive.one_set(names, x, labels))
    evaluate = lambda rank: bits(feed(em.RetrievalMetrics(names), inputs, rank, 2, batch_size=99).compute())  # noqa: E731
    assert em.testing.simulate(2, evaluate) == [bits(result)] * 2


def test_by_default_a_gallery_is_gathered_where_that_saves_much(monkeypatch):
    monkeypatch.setattr(placement, "default_memory", lambda device: 100_000)
    gathered, close = [], placement.GalleryPlacement.close
    monkeypatch.setattr(placement.GalleryPlacement, "close", lambda self: gathered.append(self.whole) or close(self))
    inputs = {"embeddings": embeddings.make("ordinary", 400, 64), "is_query": torch.arange(400) < 20}
    for classes, memory, whole in [(2, None, True), (2, 100_000, False), (200, None, False)]:
        inputs["labels"] = torch.arange(400) % classes
        make = functools.partial(em.RetrievalMetrics, ["map"], max_memory=memory)
        results = em.testing.simulate(2, lambda rank: bits(feed(make(), inputs, rank, 2, batch_size=99).compute()))  # noqa: B023
        assert gathered[-2:] == [whole] * 2
        assert results == [bits(alone(make(), inputs))] * 2


@pytest.mark.parametrize("distance", DISTANCES)
def test_normalised_binary_codes_tie_as_their_signs_do(distance):
    signs, labels = embeddings.make("signs", 200, 200), torch.arange(200) % 4
    expected = naive.one_set(["map", "precision@9"], signs, labels, distance=distance)
    for dtype in (torch.float32, torch.float64):
        codes = {"embeddings": torch.nn.functional.normalize(signs.to(dtype)), "labels": labels}
        assert_close(alone(em.RetrievalMetrics(list(expected), distance=distance), codes), expected)
    values = em.nearest_neighbors(codes["embeddings"], codes["embeddings"], 1, distance)[0]
    assert_close(values, torch.full((200, 1), float(distance != "l2")))


@pytest.mark.parametrize("kind", ["collapsed", "duplicated", "some zero"])
@pytest.mark.parametrize("ties", ["index", "optimistic"])
def test_shortlists_of_equal_rows_with_much_left_out(kind, ties, monkeypatch):
    x, labels, time = embeddings.make(kind, 200, 6), torch.arange(200) % 3, torch.arange(200).flip(0)
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES["shortlist"])
    expected = naive.evaluate(["precision@2"], x, x, labels[:, None] == labels, time[:, None] - time < 9, ties=ties)

    def evaluate(rank):
        metrics = em.RetrievalMetrics(["precision@2"], min_time_gap=9, ties=ties)
        return feed(metrics, {"embeddings": x, "labels": labels, "time": time}, rank, 3, batch_size=99).compute()

    assert_close(em.testing.simulate(3, evaluate), [expected] * 3)
