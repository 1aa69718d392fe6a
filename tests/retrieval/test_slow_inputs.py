"""Clumps, sparse rows and large classes in a sharded gallery take their own ways, to the answer of brute force."""

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.kernels import extension
from exactmetrics.retrieval._engine import strategies
from exactmetrics.retrieval._engine.strategies import Ranking
from exactmetrics.search import DISTANCES, Space, Vectors, clumps, screen
from exactmetrics.search.matrices import KeyMatrices
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive

pytestmark = pytest.mark.usefixtures("no_memory_limit")
ROWS = 240
NAMES = [["recall@1", "recall@5"], ["precision@4"], ["map", "mrr"]]


def clumped(labels):
    """Three clumps, in which a class may lie together or apart, and some rows that belong to none."""
    x, clump = embeddings.make("ordinary", ROWS, 16), (labels + (torch.arange(ROWS) % 7 == 0)) % 3
    return torch.where(torch.arange(ROWS)[:, None] < 20, x, x[clump] + 1e-6 * (x + x[labels]))


def sparse(labels):
    x = embeddings.make("ordinary", ROWS, 48)
    return x * ((x + x[labels]).abs() > 2.8)


@pytest.fixture(autouse=True)
def rescored(monkeypatch):
    """Looks for clumps in small searches too, and screens them. Lists how many true keys each call computed."""
    monkeypatch.setattr(screen, "_FEWEST_PAIRS", 0)
    monkeypatch.setattr(clumps, "_PAIRS_A_SAMPLE", 1)
    monkeypatch.setattr(clumps, "_MOST_SAMPLES", 40)
    counts, keys = [], Space.keys
    monkeypatch.setattr(Space, "keys", lambda space, *pairs: counts.append(len(pairs[0])) or keys(space, *pairs))
    return counts


@pytest.fixture(params=[None, *extension.LEVELS[-1:]])
def either_way(request):
    with extension.using(request.param):
        yield


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("classes", "ties"), [(60, "index"), (3, "index"), (20, "pessimistic"), (3, "optimistic")])
@pytest.mark.parametrize(
    ("make", "distance"), [(clumped, "l2"), (clumped, "cosine"), (sparse, "cosine"), (sparse, "dot")]
)
def test_many_close_keys_are_put_in_their_true_order(make, distance, classes, ties, monkeypatch):
    labels = torch.arange(ROWS) % classes
    inputs = {"embeddings": make(labels), "labels": labels}
    if make is sparse:  # the reference ties equal cosines only for whole numbers, which must not get their own way here
        inputs["embeddings"].mul_(100).round_()
        monkeypatch.setattr(KeyMatrices, "grid", None)
    for names in NAMES:
        result = alone(em.RetrievalMetrics(names, distance=distance, ties=ties), inputs)
        assert_close(result, naive.one_set(names, *inputs.values(), distance=distance, ties=ties))


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("kind", embeddings.KINDS)
def test_a_matrix_of_keys_has_the_bits_of_its_pairs(kind, distance):
    x = embeddings.make(kind, 40, 19)
    for rows in x, x.double() * 1e-250, x.clamp(-9, 9).bfloat16():
        vectors = Vectors([rows])
        space = Space(vectors, vectors, DISTANCES[distance]([(*vectors.extent, vectors.signs_only)]), 2**24, x.device)
        with extension.using(None):
            expected = space.keys(*np.indices((35, 40)).reshape(2, -1))
        assert KeyMatrices(space).by_formula(np.arange(35), np.arange(40)).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("ties", ["index", "pessimistic", "optimistic"])
@pytest.mark.parametrize(("make", "distance"), [(clumped, "l2"), (clumped, "cosine"), (sparse, "dot")])
def test_sorting_crowded_estimates_rescores_no_single_pairs(make, distance, ties, rescored, monkeypatch):
    labels = torch.arange(ROWS) % 3
    inputs = {"embeddings": make(labels).roll(100, 0), "labels": torch.arange(ROWS) % 4}
    monkeypatch.setattr(Ranking, "__iter__", lambda self: self.by_sorting(self.queries))
    result = alone(em.RetrievalMetrics(["map", "mrr"], distance=distance, ties=ties, max_memory="2MB"), inputs)
    assert not rescored or not extension.level
    assert_close(result, naive.one_set(["map", "mrr"], *inputs.values(), distance=distance, ties=ties))


def test_ranks_with_and_without_the_extension_take_one_way(monkeypatch):
    inputs = {"embeddings": sparse(labels := torch.arange(ROWS) % 3), "labels": labels}
    monkeypatch.setattr(Ranking, "__iter__", lambda self: self.by_sorting(self.queries))

    def evaluate(rank=0, ranks=1):
        return bits(feed(em.RetrievalMetrics(["map"], distance="dot", ties="index"), inputs, rank, ranks).compute())

    expected = evaluate()
    monkeypatch.setattr(strategies, "suits_sorting", lambda space: space.part[0] == 0)
    assert em.testing.simulate(2, lambda rank: evaluate(rank, 2)) == [expected] * 2


@pytest.mark.parametrize(("make", "distance"), [(clumped, "l2"), (sparse, "dot")])
def test_many_close_keys_need_few_true_ones(make, distance, rescored, monkeypatch):
    monkeypatch.setattr(screen, "_FEWEST_PAIRS", ROWS**3)  # the pairs that a screen lets pass would be most of so few
    labels = torch.arange(ROWS) % 60
    for names in NAMES:
        rescored.clear()
        alone(
            em.RetrievalMetrics(names, distance=distance, ties="index"), {"embeddings": make(labels), "labels": labels}
        )
        assert sum(rescored) < ROWS**2 / 10


@pytest.mark.parametrize("memory", [None, "2MB"], ids=["whole", "sharded"])
@pytest.mark.parametrize(("make", "distance"), [(clumped, "l2"), (sparse, "dot")])
def test_ranks_share_many_close_keys(make, distance, memory):
    labels = torch.arange(ROWS) % 60
    wide = torch.nn.functional.pad(make(labels).double(), (0, 520))  # too large to gather in 2 MB
    inputs = {"embeddings": wide, "labels": labels, "is_query": torch.arange(ROWS) % 7 < 2}

    def evaluate(rank=0, ranks=1):
        metrics = [
            em.RetrievalMetrics(["map"], distance=distance, ties="index", max_memory=memory),
            em.KNNAccuracy(3, distance=distance, ties="index", max_memory=memory),
        ]
        return bits([feed(metric, inputs, rank, ranks, batch_size=200).compute() for metric in metrics])

    assert em.testing.simulate(2, lambda rank: evaluate(rank, 2)) == [evaluate()] * 2


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("kind", "distance"),
    [
        ("ordinary", "l2"),
        ("ordinary", "cosine"),
        ("offset", "dot"),
        ("twice", "l2"),
        ("binary", "dot"),
        ("one copy", "l2"),
    ],
)
def test_large_classes_in_a_sharded_gallery(kind, distance, monkeypatch):
    x, labels = embeddings.make("ordinary" if kind == "one copy" else kind, 200, 300), torch.arange(200) % 4
    x[0] = x[1] if kind == "one copy" else x[0]
    inputs = {"embeddings": x, "labels": labels, "is_query": torch.arange(200) % 9 == 4}
    shards = [np.flatnonzero(inputs["is_query"])[:3].tolist()]  # a rank without gallery rows
    shards += [
        [row for row in range(200) if row not in shards[0] and (row % 3 == 0) == first] for first in (True, False)
    ]
    counted, by_counting = [], Ranking.by_counting
    monkeypatch.setattr(Ranking, "by_counting", lambda self, some: counted.append(len(some)) or by_counting(self, some))
    monkeypatch.setattr(Ranking, "__iter__", lambda self: self.by_sorting(self.queries))

    def evaluate(rank):
        metrics = em.RetrievalMetrics(["map", "minp"], distance=distance, ties="index", max_memory="450KB")
        return feed(metrics, inputs, way="indexed", shard=shards[rank]).compute()

    results, query = em.testing.simulate(3, evaluate), inputs["is_query"]
    assert bool(counted) == (kind in ("twice", "binary", "one copy"))
    expected = naive.evaluate(
        ["map", "minp"], x[query], x[~query], labels[query, None] == labels[~query], distance=distance
    )
    assert_close(results, [expected] * 3)
    assert (
        bits(results)
        == [bits(alone(em.RetrievalMetrics(["map", "minp"], distance=distance, ties="index"), inputs))] * 3
    )
