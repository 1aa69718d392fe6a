"""Queries and problems as the units of weights, slices and intervals."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.retrieval.metrics import RankMetric
from tests.analysis.samples import fed
from tests.helpers import assert_close, bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
LABELS = torch.arange(240) // 4
EMBEDDINGS = torch.from_numpy(RNG.normal(size=(60, 6))[LABELS] + 0.8 * RNG.normal(size=(240, 6)))
NAMES = ["recall@1", "map", "median_rank"]


def numbers(estimate):
    return bits([estimate.value, estimate.low, estimate.high, estimate.stderr, estimate.samples])


def test_queries_are_resampled_and_not_the_embeddings(monkeypatch):
    metrics = fed(em.RetrievalMetrics(NAMES[:2]), EMBEDDINGS, LABELS, cluster=LABELS)
    metrics.compute()
    monkeypatch.setattr(RankMetric, "_search", None)  # the search of `compute` serves
    found, queries = em.interval(metrics, replicates=50), metrics.per_query()
    for name in NAMES[:2]:
        assert numbers(found[name]) == numbers(
            em.interval(fed(em.MeanMetric(), queries[name], cluster=LABELS), replicates=50)
        )
        assert bits(em.per_sample(metrics)[name]) == bits(queries[name])


def test_recall_is_a_proportion_of_the_queries_that_are_not_skipped():
    recall = fed(em.RecallAtK(1), EMBEDDINGS[3:], LABELS[3:])  # the first has no positive
    found, hits = em.interval(recall), recall.per_query()["recall@1"][1:]
    assert found.method == "wilson" and found.samples == 236
    assert numbers(found) == numbers(em.interval(fed(em.BinaryAccuracy(keep_samples=True), hits, torch.ones(236))))


@pytest.mark.parametrize("average", ["query", "label"])
def test_slices_and_weights_select_queries_and_keep_the_gallery(average):
    def value(**keywords):
        return fed(em.RetrievalMetrics(NAMES, average=average), EMBEDDINGS, LABELS, **keywords)

    hard = torch.arange(240) % 3 == 0
    expected = value(is_query=hard, is_gallery=True).compute()
    assert bits({name: each[True] for name, each in em.by_slice(value(slices={"hard": hard})).items()}) == bits(
        expected
    )
    assert bits(value(sample_weight=hard).compute()) == bits(expected)


def test_a_weight_repeats_a_query_and_the_gallery_needs_none():
    def evaluated(rows, **keywords):
        metrics = fed(em.RetrievalMetrics(NAMES), EMBEDDINGS[1::2], LABELS[1::2], is_gallery=True)
        return fed(metrics, EMBEDDINGS[::2][rows], LABELS[::2][rows], is_query=True, **keywords)

    weights = torch.arange(120) % 4
    weighted, repeated = (
        evaluated(slice(None), sample_weight=weights, slices={"all": 1}),
        evaluated(torch.arange(120).repeat_interleave(weights)),
    )
    assert (
        bits(weighted.compute())
        == bits(repeated.compute())
        == bits({name: each[1] for name, each in em.by_slice(weighted).items()})
    )
    curves = [each["map"]._last_units.facts["recall_by_k"] for each in (weighted, repeated)]
    assert_close(*curves)


@pytest.mark.parametrize("aggregation", ["mean", "median", torch.mean])
def test_scored_rows_make_up_queries(aggregation):
    preds, target = torch.from_numpy(RNG.random((40, 6))), torch.from_numpy(RNG.random((40, 6)) < 0.3)
    queries, weights = torch.arange(40)[:, None].expand(40, 6), torch.arange(40) % 3

    def metric(rows=slice(None), ids=queries, **keywords):
        return fed(
            em.RetrievalMAP(aggregation=aggregation), preds[rows].ravel(), target[rows].ravel(), ids.ravel(), **keywords
        )

    rows = torch.arange(40).repeat_interleave(weights)
    assert metric(sample_weight=weights[queries].ravel()).compute() == metric(rows, queries[: len(rows)]).compute()
    assert (
        em.by_slice(metric(slices={"late": queries.ravel() > 9}))[True]
        == metric(slice(10, None), queries[10:]).compute()
    )
    found = em.interval(metric(), replicates=30)
    assert found.samples == 40
    assert found == em.interval(fed(em.RetrievalMAP(aggregation=aggregation), preds, target, queries), replicates=30)
    with pytest.raises(em.InputError, match="The rows of 0 differ in `slices"):
        em.by_slice(metric(slices={"first": torch.arange(240) % 6 == 0}))


PASSED = [(RNG.random(n) < RNG.random()).tolist() for n in RNG.integers(3, 8, 31)]


def by_enumeration(k, problems=PASSED):
    return np.array([np.mean([any(chosen) for chosen in itertools.combinations(row, k)]) for row in problems])


@pytest.mark.parametrize("way", ["lists", "owner", "problem"])
def test_pass_at_k_from_problems_or_generations(way):
    flat = [(problem, passed) for problem, row in enumerate(PASSED) for passed in row]

    def evaluate(rank):
        metric, rows = em.PassAtK([1, 3]), range(len(flat if way == "problem" else PASSED))
        for batch in em.track(DataLoader(rows, 4, sampler=DistributedSampler(rows, 3, rank)), metric):
            if way == "problem":
                metric.update([flat[n][1] for n in batch], [flat[n][0] for n in batch])
            elif way == "lists":
                metric.update([PASSED[n] for n in batch])
            else:
                owner = [place for place, n in enumerate(batch) for _ in PASSED[n]]
                metric.update([passed for n in batch for passed in PASSED[n]], owner=owner)
        return metric.compute(), em.per_sample(metric)["pass@3"], em.interval(metric, replicates=20)["pass@3"]

    for values, each, estimate in em.testing.simulate(3, evaluate):
        assert_close(values, {f"pass@{k}": by_enumeration(k).mean() for k in (1, 3)})
        assert_close(each, by_enumeration(3))
        assert numbers(estimate) == numbers(em.interval(fed(em.MeanMetric(keep_samples=True), each), replicates=20))


def test_pass_at_k_weighs_and_slices_problems():
    weights, hard = RNG.random(31), [sum(row) < 2 for row in PASSED]
    metric = fed(em.PassAtK(2), PASSED, sample_weight=weights, slices={"hard": hard})
    assert_close(metric.compute(), np.average(by_enumeration(2), weights=weights))
    assert_close(em.by_slice(metric)[True], np.average(by_enumeration(2), weights=weights * hard))


def test_pass_at_k_is_exact_for_many_generations():
    expected = 1 - math.prod(1 - 100 / n for n in range(10_000 - 2, 10_001))
    assert_close(em.PassAtK(100)(torch.arange(10_000)[None] < 3), expected)


def test_too_few_generations_are_refused_and_can_be_added():
    metric = em.PassAtK(2)
    assert metric([True, False, True], ["a", "a", "b"]) == 1  # a batch need not hold all of a problem
    with pytest.raises(em.InputError, match="problem 'b' has 1"):
        metric.compute()
    assert fed(metric, False, "b").compute() == 1
    with pytest.raises(em.InputError, match="must be 0 or 1"):
        metric.update([0.7], ["c"])


def test_problems_pair_by_their_ids_whatever_the_rows():
    def evaluate(rank, ranks):
        models = []
        for generations in (2, 3):
            rows = [(problem, row[n]) for problem, row in enumerate(PASSED) for n in range(generations)]
            models.append(metric := em.PassAtK())
            for problem, passed in em.track(DataLoader(rows[rank::ranks], 8), metric, presharded=True):
                metric.update(passed, problem)
        return em.compare(*models, replicates=20)

    expected = em.compare(*(fed(em.PassAtK(), [row[:n] for row in PASSED]) for n in (2, 3)), replicates=20)
    assert em.testing.simulate(2, lambda rank: evaluate(rank, 2)) == [expected] * 2


def test_a_reranker_may_give_a_querys_rows_in_another_order():
    preds, target, queries = torch.rand(120), torch.arange(120) % 4 == 0, torch.arange(120) // 4
    order = torch.arange(120).flip(0)
    models = (fed(em.RetrievalMRR(), preds[rows], target[rows], queries[rows]) for rows in (slice(None), order))
    assert em.compare(*models, replicates=5).p_value == 1
    with pytest.raises(em.InputError, match="targets differ"):
        em.compare(*(fed(em.RetrievalMRR(), preds, each, queries) for each in (target, ~target)))


def test_a_label_that_is_drawn_twice_counts_twice():
    found = (
        em.interval(fed(em.RecallAtK(1, average=average), EMBEDDINGS, LABELS, cluster=LABELS), replicates=50)
        for average in ("query", "label")
    )
    assert_close(*((each.low, each.high) for each in found))  # the labels are of one size
