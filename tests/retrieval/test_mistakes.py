"""Searches that are set up wrongly, yet would give a plausible number; and their correct relatives."""

import pytest
import scipy.sparse
import torch

import exactmetrics as em
from tests.helpers import feed
from tests.retrieval import embeddings
from tests.retrieval.test_judgments import ASKED, DOCUMENTS, QRELS, QUERIES, SHOWN, searched
from tests.retrieval.test_ties import caught

pytestmark = [pytest.mark.usefixtures("no_memory_limit"), pytest.mark.filterwarnings("error::UserWarning")]
LABELS = torch.arange(70) % 5


@pytest.mark.parametrize("role", ["is_query", "is_gallery"])
def test_a_role_on_one_side_only(role):
    metrics = em.MetricCollection([em.RecallAtK(), em.KNNAccuracy()])
    metrics.update(QUERIES, LABELS[:20], **{role: True})
    metrics.update(DOCUMENTS, LABELS)
    with pytest.warns(UserWarning, match="Give every update its role") as warnings:
        metrics.compute()
    assert len(warnings) == 2
    metrics.reset()
    metrics.update(QUERIES, LABELS[:20], **{role: True})
    metrics.update(DOCUMENTS, LABELS, is_query=True, is_gallery=True)
    metrics.compute()


@pytest.mark.parametrize("memory", [None, 6000], ids=["whole", "sharded"])
@pytest.mark.parametrize("queries", [slice(None), slice(40, 60)])
def test_one_set_fed_in_each_role(queries, memory):
    def evaluate(rank):
        recall = em.RecallAtK(max_memory=memory)
        for role, rows in [(True, queries), (False, slice(None))]:
            inputs = {"embeddings": DOCUMENTS[rows], "labels": LABELS[rows]}
            feed(recall, {**inputs, "is_query": torch.full_like(inputs["labels"], role)}, rank, 2)
        return recall.compute()

    assert ["exact copy in the gallery" in each for each in caught(lambda: em.testing.simulate(2, evaluate))] == [
        True
    ] * 2


def test_copies_that_are_meant_to_be_found_or_are_left_out():
    for options, inputs in [
        ({}, {"labels": torch.arange(70)}),
        ({}, {"index": torch.arange(70)}),
        ({"exclude": "same_group"}, {"labels": LABELS, "group": torch.arange(70)}),
    ]:
        recall = em.RecallAtK(**options)
        for role in (True, False):
            recall.update(DOCUMENTS, is_query=role, **inputs)
        assert (recall.compute() == 1) == (not options)


@pytest.mark.parametrize("bits", [3, 6, 7, 9])
def test_short_codes_have_copies_by_chance(bits):
    recall = em.RecallAtK(ties="index")
    for role in (True, False):
        recall.update(embeddings.make("binary", 70, bits, seed=role), LABELS, is_query=role)
    assert recall.compute() < 0.5


@pytest.mark.parametrize(("noise", "count"), [(0, 20), (0, 1), (0.1, 20), (0.1, 6)])
def test_a_query_in_the_corpus_under_its_own_id(noise, count):
    corpus = {"documents": torch.cat([DOCUMENTS, QUERIES[:count] + noise]), "shown": SHOWN + ASKED[:count]}
    with pytest.warns(UserWarning, match=r"such as 'q0' are also in the gallery.*ignore="):
        searched(qrels=QRELS, **corpus).compute()
    assert searched(qrels=QRELS, ignore={q: [q] for q in ASKED[:count]}, **corpus).compute()


def test_queries_and_documents_may_be_numbered_alike():
    assert searched(qrels={q: [q + 1] for q in range(20)}, asked=range(20), shown=range(70)).compute()


@pytest.mark.parametrize("rows", [torch.zeros(2, 3, 4), torch.eye(2).to_sparse(), scipy.sparse.eye(2, format="csr")])
def test_tokens_and_sparse_rows_are_sent_to_run_metrics(rows):
    with pytest.raises(em.InputError, match="RunMetrics") as error:
        em.RecallAtK().update(rows, [0, 0])
    assert "flatten" not in str(error.value)
