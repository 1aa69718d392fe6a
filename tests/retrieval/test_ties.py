"""The orders of equal scores and distances, and the warning when they decide much."""

import warnings

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.retrieval._engine.strategies import Ranking
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive
from tests.retrieval.test_strategies import STRATEGIES

pytestmark = [pytest.mark.usefixtures("no_memory_limit"), pytest.mark.filterwarnings("error::UserWarning")]
COLLAPSED = {"embeddings": torch.ones(60, 4), "labels": torch.arange(60) // 6}
FROM_SCORES = {
    "MAP": "map",
    "MRR": "mrr",
    "NormalizedDCG": "ndcg@4",
    "Recall": "ir_recall@4",
    "Precision": "precision@4",
    "RPrecision": "r_precision",
    "HitRate": "hit_rate@4",
}


def caught(action):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in found]


@pytest.mark.parametrize(
    "make", [em.RecallAtK, lambda **o: em.KNNAccuracy(3, **o), lambda **o: em.RetrievalMetrics(["mrr", "map"], **o)]
)
def test_a_collapsed_model_gets_one_warning_unless_ties_are_chosen(make):
    (message,) = caught(lambda: alone(make(), COLLAPSED))
    assert "ties decide the values of about 100%" in message
    with pytest.warns(UserWarning, match="ties decide"):
        assert bits(alone(make(), COLLAPSED)) == bits(alone(make(ties="index"), COLLAPSED))
    make()(**COLLAPSED)  # the value of one batch is only a glimpse


def with_twins(queries, twins):
    """Each query has one positive, its nearest row. For the first few, a negative lies at the very same point."""
    asked = embeddings.make("ordinary", queries, 6) * 10
    near = asked + 0.01 * embeddings.make("ordinary", queries, 6, seed=1)
    labels = torch.arange(queries)
    return {
        "embeddings": torch.cat([asked, near, near[:twins]]),
        "labels": torch.cat([labels, labels, -1 - labels[:twins]]),
        "is_query": torch.arange(2 * queries + twins) < queries,
    }


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("queries", "twins"), [(100, 5), (100, 6), (600, 30), (600, 31), (600, 300)])
def test_the_warning_begins_above_one_query_in_twenty(strategy, queries, twins, monkeypatch):
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES[strategy])
    assert len(caught(lambda: alone(em.RecallAtK(), with_twins(queries, twins)))) == (20 * twins > queries)


@pytest.mark.parametrize("strategy", ["shortlist", "counting"])
def test_a_tie_between_two_shards_is_noticed(strategy, monkeypatch):
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES[strategy])
    inputs, shards = with_twins(100, 9), [range(200), range(200, 209)]

    def evaluate(rank):
        return feed(em.RecallAtK(max_memory=8000), inputs, way="indexed", shard=list(shards[rank])).compute()

    assert ["about 9%" in each for each in caught(lambda: em.testing.simulate(2, evaluate))] == [True, True]


def test_ties_that_barely_move_a_value_get_no_warning():
    rng = torch.Generator().manual_seed(0)
    inputs = {"embeddings": torch.randint(256, (600, 8), generator=rng), "labels": torch.arange(600) % 3}
    worst, best = (alone(em.RetrievalMetrics(["map"], ties=t), inputs)["map"] for t in ("pessimistic", "optimistic"))
    assert worst < alone(em.RetrievalMetrics(["map"]), inputs)["map"] < best


@pytest.mark.parametrize("ids", [list(range(90)), [f"d{row}" for row in range(90)]])
def test_trec_s_order_of_distances(ids):
    x, labels = embeddings.make("binary", 90, 4), np.arange(90) % 7
    order = sorted(range(90), key=lambda row: str(ids[row]), reverse=True)
    expected = naive.one_set(naive.NAMES, x[order], labels[order])
    inputs = {"embeddings": x, "labels": labels, "index": ids}
    assert_close(alone(em.RetrievalMetrics(naive.NAMES, ties="trec"), inputs), expected)


@pytest.mark.parametrize("ties", ["index", "trec", "pessimistic", "optimistic"])
@pytest.mark.parametrize(("kind", "name"), FROM_SCORES.items())
def test_orders_of_equal_scores(kind, name, ties):
    rng = np.random.default_rng(0)
    preds, indexes = rng.integers(3, size=150), rng.integers(12, size=150)
    target = rng.integers(4 if kind == "NormalizedDCG" else 2, size=150) * (rng.random(150) < 0.6)
    by_text = np.argsort(sorted(range(150), key=str, reverse=True))
    tie = {"index": np.arange(150), "trec": by_text, "pessimistic": target, "optimistic": -target}[ties]
    ranked = np.lexsort((tie, -preds))
    lists = [target[ranked][indexes[ranked] == query].tolist() for query in range(12)]
    expected = np.mean([naive.value(name, own, [g for g in own if g], 0) if any(own) else 0 for own in lists])
    inputs = {"preds": torch.tensor(preds).float(), "target": torch.tensor(target), "indexes": torch.tensor(indexes)}

    def make():
        return getattr(em, f"Retrieval{kind}")(ties=ties, **{"top_k": 4} if "@" in name else {})

    assert_close(result := alone(make(), inputs), expected)
    assert em.testing.simulate(3, lambda rank: feed(make(), inputs, rank, 3).compute()) == [result] * 3


def test_equal_scores_with_the_positive_first():
    inputs = {"preds": torch.ones(500), "target": torch.arange(500) % 50 == 0, "indexes": torch.arange(500) // 50}
    metric, honest = em.RetrievalMRR(), em.RetrievalMRR(ties="pessimistic")
    with pytest.warns(UserWarning, match="RetrievalMRR: ties decide"):
        assert alone(metric, inputs) == 1
    honest.restore(metric.snapshot())
    assert honest.compute() == 1 / 50
    assert alone(em.RetrievalHitRate(), inputs) == 1  # in any order
