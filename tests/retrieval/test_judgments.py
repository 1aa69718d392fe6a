"""`qrels` and `ignore`: the forms that they come in, trec_eval's values, and ids that do not fit."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
import torch

import exactmetrics as em
from exactmetrics.retrieval._engine.judgments import Judgments
from exactmetrics.retrieval._engine.strategies import Ranking
from tests.helpers import alone, assert_close, bits
from tests.retrieval import embeddings
from tests.retrieval.test_protocols import everywhere, side
from tests.retrieval.test_strategies import STRATEGIES

pytestmark = [pytest.mark.usefixtures("no_memory_limit"), pytest.mark.filterwarnings("error::UserWarning")]
QUERIES, DOCUMENTS = embeddings.make("ordinary", 20, 16), embeddings.make("ordinary", 70, 16, seed=1)
ASKED, SHOWN = [f"q{q}" for q in range(20)], [f"d{d}" for d in range(70)]
QRELS = {f"q{q}": {f"d{q}": 2, f"d{q + 20}": 1} for q in range(20)}


def searched(names=("ndcg@10",), queries=QUERIES, asked=ASKED, documents=DOCUMENTS, shown=SHOWN, **options):
    metrics = em.RetrievalMetrics(names, **options)
    metrics.update(queries, index=asked, is_query=True)
    metrics.update(documents, index=shown, is_gallery=True)
    return metrics


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize(
    "names",
    [
        ["ndcg", "bpref", "map", "P_10", "recall_5", "Rprec", "recip_rank", "success_1"],
        ["ndcg_cut_10", "map_cut_5"],
        ["recip_rank"],
        ["Rprec"],
    ],
)
def test_trec_eval_s_values_with_ties_grades_and_negative_judgments(names, level, monkeypatch):
    rng = np.random.default_rng(0)
    queries, documents = (x[:, :4].round() for x in (QUERIES, DOCUMENTS))
    qrels = {q: {f"d{d}": int(rng.integers(-1, 4)) for d in rng.choice(80, rng.integers(1, 20))} for q in ASKED}
    run = {
        q: dict(zip(SHOWN, row, strict=True)) for q, row in zip(ASKED, (queries @ documents.T).tolist(), strict=True)
    }
    judged = pytrec_eval.RelevanceEvaluator(qrels, set(names), relevance_level=level).evaluate(run)
    expected = {name: np.mean([values[name] for values in judged.values()]) for name in names}
    options = {
        "qrels": qrels,
        "distance": "dot",
        "ties": "trec",
        "empty_target_action": "neg",
        "relevance_level": level,
    }
    loaders = [side(queries, True, index=ASKED), side(documents, False, index=SHOWN)]
    assert_close(everywhere(lambda **more: em.RetrievalMetrics(names, **options, **more), *loaders), expected)
    for strategy in ("shortlist", "counting"):
        monkeypatch.setattr(Ranking, "__iter__", STRATEGIES[strategy])
        assert_close(searched(names, queries, documents=documents, **options).compute(), expected)


def test_the_judged_share_of_what_is_ranked():
    qrels = {0: {0: 0, 1: 1, 3: -1}}
    metrics = em.RetrievalMetrics(["judged@1", "judged@3", "judged@9"], qrels=qrels, ignore={0: [4]})
    metrics.update([[0.0], [9.0]], index=[0, 1], is_query=True)
    metrics.update(torch.arange(1.0, 6)[:, None], index=range(5), is_gallery=True)
    assert_close(metrics.compute(), {"judged@1": 1, "judged@3": 2 / 3, "judged@9": 3 / 4})
    assert metrics.coverage().skipped == 1


@pytest.mark.parametrize(
    "form",
    [list, set, iter, np.array, torch.tensor, pd.Index, pd.Series, lambda ids: [*np.array(ids)], lambda ids: ids * 2],
)
def test_any_collection_of_ids(form):
    assert Judgments({7: form([30, 12]), 3: form([5, 30])}, "qrels") == {3: {5: 1, 30: 1}, 7: {12: 1, 30: 1}}


@pytest.mark.parametrize("qrels", [QRELS, {0: {4: 0.5, 9: 2.0}}])
def test_a_series_of_grades(qrels):
    assert Judgments({query: pd.Series(grades) for query, grades in qrels.items()}, "qrels") == qrels


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (dict(enumerate(np.eye(5, dtype=int))), "rows of a matrix"),
        (dict(enumerate(torch.eye(5).long() * 3)), "rows of a matrix"),
        ({0: pd.Series({40: 2, 41: 1})}, r"could be grades.*to_dict"),
        ({0: pd.Series({40: 100, 41: 1}).rename_axis("item")}, "could be grades"),
    ],
)
@pytest.mark.parametrize("name", ["qrels", "ignore"])
def test_grades_that_could_pass_for_ids(lists, message, name):
    with pytest.warns(UserWarning, match=message) as caught:
        em.RetrievalMetrics(["map", "mrr"], **{name: lists})
    assert len(caught) == 1


@pytest.mark.parametrize("rows", [np.eye(5, dtype=bool), np.eye(5), torch.eye(5), torch.eye(5).bool()])
def test_rows_of_flags_are_refused(rows):
    with pytest.raises(em.InputError, match=r"rows of a matrix.*flatnonzero"):
        em.RetrievalMetrics(["map"], qrels=dict(enumerate(rows)))


def test_the_names_share_one_copy_also_in_a_clone_and_read_alike_from_a_pickle():
    metrics = searched(["map", "mrr"], qrels=QRELS, ignore={"q0": ["d5"]})
    clone, unpickled = copy.deepcopy(metrics), pickle.loads(pickle.dumps(metrics))
    assert metrics["map"].qrels is metrics["mrr"].qrels is clone["mrr"].qrels
    assert b"Judgments" not in pickle.dumps(metrics)
    assert bits(unpickled.compute()) == bits(clone.compute()) == bits(metrics.compute())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"asked": [ASKED[0], *(f"{q}\n" for q in ASKED[1:])]}, r"19 of the 20 query ids.*'q1' nearly matches 'q1\\n'"),
        ({"asked": ["\ufeffq0", *ASKED[1:]]}, "1 of the 20 query ids.*byte order mark"),
        ({"shown": ["\ufeffd0", *SHOWN[1:]]}, "1 of the 40 gallery ids.*byte order mark"),
        ({"queries": QUERIES[:1], "asked": ASKED[:1]}, "19 of the 20 query ids.*leaves those queries out"),
        ({"shown": [*SHOWN[:9], *(d.upper() for d in SHOWN[9:])]}, "31 of the 40 gallery ids.*were not found"),
        ({"ignore": {"q0": ["d1", "D2", "D3"]}}, "2 of the 3 gallery ids in `ignore`"),
    ],
)
def test_ids_that_match_nothing(change, message):
    with pytest.warns(UserWarning, match=message):
        searched(qrels=QRELS, **change).compute()


def test_unjudged_queries_and_some_lost_documents_are_ordinary():
    qrels = {"q0": {"d1": 1, "lost": 1}, "q1": {"d2": 1}}
    assert searched(["ir_recall@70"], qrels=qrels, ignore={"q0": ["d9"], "other": ["d3"]}).compute() == {
        "ir_recall@70": 0.75
    }


def test_a_snapshot_goes_on_under_other_names_and_corrected_qrels():
    corrected = {query: {**grades, "d69": 3} for query, grades in QRELS.items()}
    old = searched(["ndcg@10", "map"], qrels=QRELS)
    expected = bits(searched(["P.5", "bpref"], qrels=corrected, relevance_level=2).compute())
    restored, loaded = (em.RetrievalMetrics(["P.5", "bpref"], qrels=corrected, relevance_level=2) for _ in range(2))
    restored.restore(old.snapshot())
    old.persistent()
    loaded.load_state_dict(old.state_dict())
    assert bits(restored.compute()) == bits(loaded.compute()) == expected


def test_a_snapshot_serves_another_class_if_it_holds_what_that_needs():
    inputs = {"embeddings": DOCUMENTS, "labels": torch.arange(70) % 5}
    recall, votes = em.RecallAtK(3), em.KNNAccuracy(4)
    recall.update(**inputs)
    votes.restore(recall.snapshot())
    assert votes.compute() == alone(em.KNNAccuracy(4), inputs)
    with pytest.raises(em.InputError, match="stored without index="):
        em.RetrievalMetrics(["map"], qrels={0: [1]}).restore(recall.snapshot())
    with pytest.raises(em.InputError, match="KNNAccuracy needs `labels`"):
        votes.restore(searched(qrels=QRELS).snapshot())
    with pytest.raises(em.InputError, match="distance='l2'"):
        em.RecallAtK(distance="cosine").restore(recall.snapshot())
    assert votes.compute() == alone(em.KNNAccuracy(4), inputs)


@pytest.mark.parametrize("longest", [0, 9, 20, 90])
def test_string_ids_are_in_pythons_order(longest):
    ids = ["", "a\0"[: 1 + longest // 90], "\ud800", "\uffff", "😀"]
    ids += ["x" * length + end for length in range(longest + 1) for end in ("b", "B", "é")]
    qrels = {"q": dict(zip(ids, range(len(ids)), strict=True)), "p": dict.fromkeys(ids[::-2], 1)}
    judgments = Judgments(qrels, "qrels")
    assert judgments.documents == sorted(ids)
    assert {query: dict(grades) for query, grades in judgments.items()} == qrels
