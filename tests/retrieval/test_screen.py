"""The first pass in int8 keeps its bound, and neither it nor the other compiled loops change a bit."""

import sys

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.kernels import extension, neighbors
from exactmetrics.retrieval._engine.strategies import Ranking
from exactmetrics.search import DISTANCES, Space, Vectors, screen
from exactmetrics.search.codes import Coder
from exactmetrics.search.estimates import Estimator
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive

pytestmark = [pytest.mark.extension, pytest.mark.usefixtures("no_memory_limit", "forced")]
EVERY_DISTANCE = pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])


@pytest.fixture
def forced(monkeypatch):
    """Screens the smallest search, on any processor."""
    monkeypatch.setattr(screen, "_FEWEST_PAIRS", 0)
    monkeypatch.setitem(neighbors.LARGEST_CODE, "portable", 127)


@pytest.fixture
def given_up(monkeypatch):
    """For each screen, the fraction of the queries that it gave up."""
    fractions, iterate = [], screen.Screen.__iter__

    def watched(self):
        yield from iterate(self)
        fractions.append(np.isnan(self.bounds).mean())

    monkeypatch.setattr(screen.Screen, "__iter__", watched)
    return fractions


def awkward(dim):
    x, rng = embeddings.make("ordinary", 40, dim), torch.Generator().manual_seed(0)
    yield from (embeddings.make(kind, 40, dim) for kind in embeddings.KINDS)
    yield x * torch.tensor([300.0] + [1] * (dim - 1))  # an outlying dimension
    yield x * 10.0 ** torch.randint(-20, 20, (40, 1), generator=rng)
    yield from (x.double() * 2.0**power for power in (-1000, 0, 1000))
    yield from (x.half(), (x * 9).to(torch.int8))
    # Every element but the first is rounded the same way, and as far as can be, so the bound is nearly reached.
    yield torch.tensor([1, -1, 0, 0] * 10)[:, None] * torch.tensor([127] + [100.499] * (dim - 1))


@EVERY_DISTANCE
@pytest.mark.parametrize("dim", [1, 3, 33, 700])
def test_estimates_in_int8_keep_their_bound(dim, distance):
    for x in awkward(dim):
        sides = Vectors([x[:20]]), Vectors([x[20:27], x[27:]])
        metric = DISTANCES[distance]([(*side.extent, side.signs_only) for side in sides])
        space = Space(*sides, metric, 2**26, x.device)
        coder = Coder(estimator := Estimator(space))
        left, right = (coder.blocks(side, 0, 20, 20)[0] for side in ("queries", "gallery"))
        limits = neighbors.Limits(np.full(20, np.inf, np.float32), np.empty((20, 0), np.float32), np.full(20, 20))
        pairs, estimates = neighbors.screen_tile(left, right, limits, None, coder.top, 400)
        true = space.keys(*pairs.T.astype(np.int64))
        with extension.using(None):
            assert true.tobytes() == space.keys(*pairs.T.astype(np.int64)).tobytes()
        keys = estimator.estimated(true)
        assert len(keys) == 400 and (estimates[:, 0] <= keys).all() and (keys <= estimates[:, 1]).all()


@EVERY_DISTANCE
@pytest.mark.parametrize("kind", embeddings.KINDS)
def test_a_screened_search_is_brute_force(kind, distance, monkeypatch, given_up):
    x, labels = embeddings.make(kind, 200, 12), np.arange(200) % 50
    x = 2 * x[labels] + x
    if kind == "spiked" and distance == "l2":  # float64 itself cannot order the distances from a spike
        labels[x.abs().amax(1) > 1e6] = 100 + np.arange(int((x.abs().amax(1) > 1e6).sum()))
    inputs = {"embeddings": x, "labels": labels}
    for strategy, names, ties in [
        (Ranking.by_counting, ["recall@1", "recall@3"], "index"),
        (Ranking.by_counting, ["map@r"], "pessimistic"),
        (Ranking.by_counting, ["mrr"], "optimistic"),
        (Ranking.by_shortlist, ["precision@4"], "index"),
    ]:
        monkeypatch.setattr(Ranking, "__iter__", lambda self, strategy=strategy: strategy(self, self.queries))

        def evaluate(names=names, ties=ties):
            metrics = em.RetrievalMetrics(names, distance=distance, ties=ties, max_memory="450KB")
            return alone(metrics, inputs), metrics.per_query()

        with extension.using(None):
            expected = evaluate()
        assert bits(evaluate()) == bits(expected)
        assert_close(expected[0], naive.one_set(names, x, labels, distance=distance, ties=ties))
    assert given_up


@pytest.mark.usefixtures("several_threads")
@pytest.mark.parametrize("itself", [True, False])
def test_queries_that_are_given_up_are_searched_again(itself, given_up):
    x, labels = embeddings.make("ordinary", 900, 64), torch.arange(900) % 300
    x = x[labels] + 1.3 * x
    x[labels % 3 == 0] *= 1e-3
    x[labels % 3 == 0] += 3  # int8 cannot tell these rows apart
    inputs = {"embeddings": x, "labels": labels, **({} if itself else {"is_query": torch.arange(900) < 300})}

    def evaluate(rank=0, ranks=1):
        metrics = [em.RetrievalMetrics(["recall@1", "map@r"], max_memory="8MB"), em.KNNAccuracy(1, max_memory="8MB")]
        return bits([feed(metric, inputs, rank, ranks, batch_size=200).compute() for metric in metrics])

    with extension.using(None):
        expected = evaluate()
    for level in extension.LEVELS:
        with extension.using(level):
            assert evaluate() == expected
    assert em.testing.simulate(2, lambda rank: evaluate(rank, 2)) == [expected] * 2
    assert 0 < np.median(given_up) < 0.5


def test_ranks_with_and_without_the_screen_share_a_search(monkeypatch):
    x, labels = embeddings.make("ordinary", 600, 16), torch.arange(600) % 150
    inputs = {"embeddings": x[labels] + x, "labels": labels}

    def evaluate(rank=0, ranks=1):
        metrics = [em.RecallAtK(3, max_memory="1MB"), em.KNNAccuracy(3, max_memory="1MB")]
        return bits([feed(metric, inputs, rank, ranks, batch_size=200).compute() for metric in metrics])

    expected = evaluate()
    for module in "rows_ahead", "nearest":
        monkeypatch.setattr(
            sys.modules[f"exactmetrics.search.{module}"], "can_screen", lambda space, *_: space.part[0] == 1
        )
    assert em.testing.simulate(3, lambda rank: evaluate(rank, 3)) == [expected] * 3


def test_ordinary_queries_are_not_given_up(given_up):
    x = embeddings.make("ordinary", 3000, 96)
    outlying = 1000 + x * torch.tensor([30.0, 100] + [1] * 94)
    em.nearest_neighbors(outlying, outlying, 10)
    lengths = torch.logspace(-3, 0, 3000)[:, None]
    em.nearest_neighbors(x, x * lengths, 10, "dot")
    assert max(given_up) < 0.01


@EVERY_DISTANCE
def test_rows_that_the_extension_cannot_read_in_place(distance):
    x = embeddings.make("ordinary", 100, 16).float()
    unaligned = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1).view(x.shape)
    expected = bits(em.nearest_neighbors(x, x, 3, distance, "torch"))
    for rows in unaligned, torch._neg_view(-x):
        assert bits(em.nearest_neighbors(rows, rows, 3, distance, "torch")) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("level", [None, *extension.LEVELS[-1:]])
def test_a_zero_row_has_cosine_0_while_subnormals_are_flushed(dtype, level):
    x = embeddings.make("ordinary", 100, 4).to(dtype)
    x[::5] = 0
    expected = bits(em.nearest_neighbors(x, x, 60, "cosine", "torch"))
    torch.set_flush_denormal(True)
    try:
        with extension.using(level):
            assert bits(em.nearest_neighbors(x, x, 60, "cosine", "torch")) == expected
    finally:
        torch.set_flush_denormal(False)
