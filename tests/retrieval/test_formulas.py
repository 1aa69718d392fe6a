"""The formulas on judgments, and the names that other tools give them."""

import numpy as np
import pytest
import pytrec_eval

import exactmetrics as em
from exactmetrics.retrieval._engine.formulas import Hits, Measure

TREC_NAMES = ["map", "map_cut_5", "P_5", "recall_5", "success_5", "Rprec", "recip_rank", "ndcg", "ndcg_cut_5", "bpref"]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_hits_from_judgments_give_the_values_of_trec_eval(level):
    """Documents 0 to 11 are ranked in that order, and the others are not found."""
    rng = np.random.default_rng(level)
    grades, is_judged = rng.integers(-1, 4, (200, 16)), rng.random((200, 16)) < rng.random((200, 1))
    grades[:, 15], is_judged[:, 15] = 0, True
    query, document = np.nonzero(is_judged)
    grade, ranked = grades[is_judged].astype(float), document < 12
    found = query[ranked], document[ranked] + 1, grade[ranked]
    hits = Hits.from_judgments(found, (query[::-1], grade[::-1]), 200, 12, level)

    qrels = {str(q): {str(d): int(grades[q, d]) for d in np.flatnonzero(is_judged[q])} for q in range(200)}
    run = {q: {str(d): -float(d) for d in range(12)} for q in qrels}
    expected = pytrec_eval.RelevanceEvaluator(qrels, TREC_NAMES, relevance_level=level).evaluate(run)
    for name in TREC_NAMES:
        measure = Measure.named(name)
        values = np.where(measure.empty(hits), 0.0, measure(hits))
        assert values.tolist() == pytest.approx([expected[q][name] for q in qrels], abs=1e-12), name
    assert Measure.named("judged@5")(hits).tolist() == is_judged[:, :5].mean(1).tolist()
    assert Measure.named("judged@20")(hits).tolist() == is_judged[:, :12].mean(1).tolist()


@pytest.mark.parametrize(
    "names",
    [
        "precision@10 P_10 P.10 P@10",
        "ir_recall@100 recall_100 recall.100 R@100 Recall@100 recall_at_100",
        "hit_rate@3 success_3 success@3 Success@3",
        "ndcg@10 ndcg_cut_10 ndcg_cut.10 nDCG@10 NDCG@10 ndcg_at_10",
        "map@10 map_cut_10 AP@10 MAP@10",
        "mrr recip_rank RR",
        "r_precision Rprec",
    ],
)
def test_spellings_of_one_measure(names):
    assert len({Measure.named(name)[:2] for name in names.split()}) == 1


def test_a_spelling_with_two_meanings_needs_qrels():
    needed = [Measure.named(name).needs_qrels for name in ("R@1", "bpref", "judged@5", "ir_recall@1", "P@1")]
    assert needed == [True, True, True, False, False]


@pytest.mark.parametrize("name", ["P_k", "P", "ndcg_cut", "map_10", "bpref@10", "P_0", "P@10%", 10])
def test_near_misses_are_refused(name):
    with pytest.raises(em.InputError):
        Measure.named(name)
