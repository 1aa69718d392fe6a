"""Known values, the shared store, and bad input."""

import pickle

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.retrieval._engine import placement
from exactmetrics.retrieval._engine.strategies import Ranking
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive

LINE = {"embeddings": torch.tensor([[0.0], [1], [3], [7], [12]]), "labels": torch.tensor([0, 1, 0, 1, 0])}
SET = {"embeddings": embeddings.make("ordinary", 60, 4), "labels": torch.arange(60) % 9}


@pytest.fixture
def searches(monkeypatch):
    calls, search = [], Ranking.__iter__
    monkeypatch.setattr(Ranking, "__iter__", lambda self: calls.append(self) or search(self))
    return calls


def test_every_name_on_one_ranking():
    expected = {
        "recall@4": 1,
        "hit_rate@4": 1,
        "cmc@4": 1,
        "recall@1%": 0,
        "ir_recall@4": 0.33333,
        "precision@4": 0.5,
        "r_precision": 0.5,
        "map@r": 0.29444,
        "map": 0.56128,
        "map@4": 0.19444,
        "map_capped@4": 0.29167,
        "map_found@4": 0.58333,
        "map_trapezoid": 0.48302,
        "mrr": 0.5,
        "mrr@1": 0,
        "ndcg@4": 0.44149,
        "minp": 0.54545,
        "mean_rank": 2,
        "median_rank": 2,
        "precision@24": 0.25,
        "recall@99": 1,
    }
    for names in [list(expected), *([name] for name in expected)]:
        metrics = em.RetrievalMetrics(names)
        metrics.update([[0.0]], [1], is_query=True)
        metrics.update(torch.arange(1.0, 13)[:, None], [0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1, 0], is_gallery=True)
        result = metrics.compute()
        assert list(result) == names
        assert_close(result, {name: expected[name] for name in names}, 5e-6)


@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_padded_copies_do_not_find_each_other(way):
    results = em.testing.simulate(4, lambda rank: feed(em.RecallAtK(), LINE, rank, 4, way, shuffle=False).compute())
    assert results == [0] * 4


def test_a_sampler_s_repeats_count_but_do_not_find_each_other():
    recall = feed(em.RecallAtK(), LINE, shard=[0, 0, 1, 2, 3, 4])
    assert recall.compute() == 0
    assert recall.coverage().samples == 6


def test_large_labels_stay_distinct():
    assert em.RecallAtK()([[0.0], [1], [10], [11]], [2**53, 2**53 + 1, 2**53 + 1, 2**53]) == 0


def test_ties_go_by_id_in_any_order():
    for order in ([0, 1, 2], [2, 1, 0], [1, 2, 0]):
        recall = em.RecallAtK(ties="index")
        recall.update([[0.0]], ["a"], index=[0], is_query=True)
        recall.update(
            [[1.0]] * 3, ["aba"[row] for row in order], index=[[5, -2, 9][row] for row in order], is_query=False
        )
        assert recall.compute() == 0


@pytest.mark.parametrize(("action", "value", "skipped"), [("skip", 0.75, 1), ("neg", 0.6, 0), ("pos", 0.8, 0)])
def test_queries_without_a_positive(action, value, skipped):
    recall = em.RecallAtK(empty_target_action=action)
    recall.update(LINE["embeddings"].flip(0), list("ebbaa"), index=list("VWXYZ")[::-1])
    assert recall.compute() == value
    assert recall.coverage() == em.Coverage(5, 0, None, skipped)
    found = recall.per_query()
    assert found["index"] == list("VWXYZ")
    assert_close(found["recall@1"], [1, 1, 0, 1, {"skip": torch.nan, "neg": 0, "pos": 1}[action]])


def test_masks_for_roles():
    asks, shown = torch.arange(60) % 2 == 0, torch.arange(60) % 3 != 0
    result = alone(em.RetrievalMetrics(naive.NAMES), {**SET, "is_query": asks, "is_gallery": shown.int().numpy()})
    x, labels = SET.values()
    same, itself = (labels[:, None] == labels)[asks][:, shown], torch.eye(60, dtype=torch.bool)[asks][:, shown]
    assert_close(result, naive.evaluate(naive.NAMES, x[asks], x[shown], same, itself))


def test_names_share_one_store_and_one_search(searches):
    metrics = feed(em.RetrievalMetrics(["recall@1", "map", "ndcg@5"], prefix="val/"), SET)
    together = metrics.compute()
    assert bits({name: member.compute() for name, member in metrics.items()}) == bits(together)
    assert len(searches) == 1
    assert metrics.coverage().samples == 60
    metrics["map"].reset()
    metrics.update(**LINE)
    assert metrics.compute()["val/recall@1"] == 0
    assert metrics.coverage().samples == 5


def test_an_update_on_one_rank_ends_the_shared_search():
    def evaluate(rank):
        metrics = em.RetrievalMetrics(["recall@1", "mrr"])
        if rank == 0:
            metrics.update([[0.0], [1.0]], [0, 0], index=[0, 1])
        first = metrics["recall@1"].compute()
        if rank == 1:
            metrics.update([[0.6]], [1], index=[2])
        return first, metrics["mrr"].compute()

    assert em.testing.simulate(2, evaluate) == [(1, 0.5)] * 2


def test_within_a_stock_collection(searches):
    outer = torchmetrics.MetricCollection([em.RetrievalMetrics(["recall@1", "map"]), em.KNNAccuracy(3)])
    result = feed(outer, SET).compute()
    assert len(searches) == 1
    assert_close(
        result, {**naive.one_set(["recall@1", "map"], *SET.values()), "KNNAccuracy": naive.knn(*SET.values(), 3)}
    )


def test_a_pickled_collection_still_searches_once(searches):
    pickle.loads(pickle.dumps(feed(em.RetrievalMetrics(["recall@1", "map"]), SET))).compute()
    assert len(searches) == 1


def test_forward_is_nan_where_a_batch_has_no_answer():
    recall = em.RecallAtK(empty_target_action="error")
    assert recall([[0.0]], [1], is_query=True).isnan()
    assert recall([[1.0], [2.0]], [1, 2], is_query=False).isnan()
    assert recall.compute() == 1


def test_embeddings_are_stored_in_their_dtype():
    sizes = [
        len(pickle.dumps(feed(em.RecallAtK(), {**SET, "embeddings": torch.ones(60, 1000, dtype=dtype)})))
        for dtype in (torch.bfloat16, torch.float32)
    ]
    assert 120_000 < sizes[0] < 130_000 < 240_000 < sizes[1]


def test_plots():
    metrics = feed(em.RetrievalMetrics(["recall@1", "recall@8"]), SET)
    result = metrics.compute()
    ks, recalls = metrics.plot_recall()[1].lines[0].get_data()
    assert ks.tolist() == list(range(1, 9))
    assert_close([recalls[0], recalls[-1]], list(result.values()))
    assert len(metrics.plot()) == 2


def test_the_bar_shows_on_rank_0_of_a_long_search(monkeypatch, capsys):
    em.testing.simulate(2, lambda rank: feed(em.RecallAtK(), SET, rank, 2).compute())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(placement, "_LONG", 0)
    feed(em.RecallAtK(progress=False), SET).compute()
    em.testing.simulate(2, lambda rank: feed(em.RecallAtK(), SET, rank, 2).compute())
    assert capsys.readouterr().err.count("Searching:   0%") == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: em.RecallAtK(0), "`k` must be a whole number from 1"),
        (lambda: em.RetrievalMetrics(["recall@0"]), "at least 1"),
        (lambda: em.RetrievalMetrics(["recal@5"]), "Did you mean 'recall@5'"),
        (lambda: em.RetrievalMetrics(["mAP@R"]), "Did you mean 'map@r'"),
        (lambda: em.RetrievalMetrics(["ndgc@10"]), "Did you mean 'ndcg@10'"),
        (lambda: em.RetrievalMetrics(["map@1%"]), "percentage"),
        (lambda: em.RetrievalMetrics([]), "at least one name"),
        (lambda: em.RetrievalMetrics(["recall@5"], qrels={0: {1: 1}}), "'ir_recall@5'.*'hit_rate@5'"),
        (lambda: em.RecallAtK([1, 5]), r"RetrievalMetrics\(\['recall@1', 'recall@5'\]\)"),
        (lambda: em.RecallAtK(distance="euclidean"), "l2"),
        (lambda: em.RecallAtK(radius=25), "empty_target_action"),
        (lambda: em.RecallAtK(distance="cosin"), "Did you mean 'cosine'"),
        (lambda: em.RecallAtK(max_memory="lots"), "512MB"),
        (lambda: em.RetrievalMetrics(["map"], qrels={"q": {3: 1}}), "mixes strings"),
        (lambda: em.KNNAccuracy(temperature=0), "above 0"),
        (lambda: em.KNNAccuracy(radius=1), "no `radius`"),
        (lambda: em.nearest_neighbors([[0.0]], [], 1), "gallery is empty"),
        (lambda: em.nearest_neighbors([[0.0]], [[0.0, 1.0]], 1), "1 dimensions but `gallery` has 2"),
        (lambda: em.nearest_neighbors([[0.0]], [[0.0], [torch.nan]], 1), "`gallery` must be finite.*row 1"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(em.InputError, match=message):
        build()


PLACES = {"radius": 25, "empty_target_action": "neg"}
TWO = [[0.0], [1.0]]


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, {"embeddings": [[0.0], [torch.nan]], "labels": [0, 0]}, "row 1 of this batch holds nan"),
        ({}, {"embeddings": [[-torch.inf], [0.0]], "labels": [0, 0]}, "row 0 of this batch holds -inf"),
        ({}, {"embeddings": [0.0, 1.0], "labels": [0, 0]}, r"shape \(N, D\)"),
        ({}, {"labels": [0, 0, 0]}, "2 rows but `labels` has 3"),
        ({}, {"labels": [0.5, 1]}, "whole numbers"),
        ({}, {"labels": [0, 0], "is_query": [0, 7]}, "bool or a mask"),
        ({}, {}, "Nothing says which rows are positives"),
        (PLACES, {"labels": [0, 0]}, "`radius` needs `positions=`"),
        (PLACES, {"positions": torch.full((2, 2), 4.5e6)}, "float32, too coarse.*0.5 apart.*float64"),
        ({"min_time_gap": 30}, {"labels": [0, 0], "time": torch.full((2,), 1.7e9)}, "`time` is torch.float32"),
        ({"exclude": "same_group"}, {"labels": [0, 0]}, "`exclude` needs `group=`"),
        ({"average": "label"}, {"index": [0, 1]}, "needs `labels`"),
        ({"qrels": {0: {1: 1}}}, {}, "explicit index="),
        ({"qrels": {"0": {"1": 1}}}, {"index": [0, 1]}, "are strings.*index= holds integers"),
    ],
)
def test_bad_batches(options, inputs, message):
    with pytest.raises(em.InputError, match=message):
        em.RetrievalMetrics(["map"], **options).update(**{"embeddings": TWO, **inputs})


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, {"labels": [0, 0], "is_query": True}, "gallery is empty.*on_validation_epoch_end"),
        ({}, {"labels": [0, 0], "is_gallery": True}, "queries is empty"),
        ({}, {"labels": [0, 1]}, "None of the 2 queries has a positive"),
        (PLACES, {"positions": [0, 100]}, "None of the 2 queries has a positive"),
        ({}, {"index": [0, 1]}, "No `labels` came"),
        ({"ignore": {0: [7]}}, {"labels": [0, 0], "index": [0, 1]}, "No gallery id in `ignore`"),
        ({**PLACES, "validate_args": False}, {"positions": [0, torch.nan]}, "`positions` are NaN"),
        ({"qrels": {5: {1: 1}}}, {"index": [0, 1]}, r"No query id in `qrels` \(such as 5\)"),
        ({"qrels": {0: {5: 1}}}, {"index": [0, 1]}, r"No gallery id in `qrels` \(such as 5\)"),
        ({"empty_target_action": "error"}, {"embeddings": [*TWO, [2.0]], "labels": [0, 0, 1]}, "Query 2 has no"),
        ({"validate_args": False}, {"embeddings": [[0.0], [torch.nan]], "labels": [0, 0]}, "NaN or infinite"),
    ],
)
def test_evaluations_without_an_answer(options, inputs, message):
    for names in (["map"], ["hit_rate@1"]):
        for backend in ("torch", "kdtree"):
            metrics = em.RetrievalMetrics(names, backend=backend, **options)
            metrics.update(**{"embeddings": TWO, **inputs})
            with pytest.raises(em.InputError, match=message):
                metrics.compute()


def test_dimensions_must_not_change():
    recall = em.RecallAtK()
    recall.update(TWO, [0, 0])
    with pytest.raises(em.InputError, match=r"embedding size was 1.*is 2 now"):
        recall.update([[0.0, 0.0]], [0])
    assert recall.compute() == 1


def test_two_loaders_may_both_count_from_zero():
    def evaluate(rank):
        recall = em.RecallAtK()
        for is_query, labels in [(True, [0, 1, 1]), (False, [1, 1, 0])]:
            data = em.Indexed(list(zip(torch.arange(3.0)[:, None], labels, strict=True)))
            for index, (x, y) in DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data, 2, rank)):
                recall.update(x, y, index=index, is_query=is_query)
        return recall.compute().item(), recall.coverage()

    assert em.testing.simulate(2, evaluate) == [(1 / 3, em.Coverage(6, 2, None, 0))] * 2


def test_an_input_that_no_option_uses_gets_one_warning():
    recall = em.RecallAtK()
    with pytest.warns(UserWarning, match="`group=` has no effect.*`exclude`") as caught:
        for _ in range(2):
            recall.update(TWO, [0, 0], group=[1, 1])
    assert len(caught) == 1


def test_a_warning_names_the_class_that_the_user_built():
    for metric in (em.RecallAtK(), em.RetrievalMetrics(["recall@1", "map"])):
        with pytest.warns(em.InexactWarning, match=f"^{type(metric).__name__}: no sample"):
            metric.compute()
