from functools import partial

import numpy as np
import torch
from sklearn.metrics import ndcg_score

import exactmetrics as em
from tests.catalogue.row import Row
from tests.retrieval import naive


def labelled(rng, n):
    """Small whole numbers, so that ties abound. The first two rows share a label."""
    labels = rng.integers(6, size=n)
    labels[:2] = 0
    return {"embeddings": torch.tensor(rng.integers(3, size=(n, 5))).float(), "labels": torch.tensor(labels)}


def with_nan(inputs):
    inputs["embeddings"] = inputs["embeddings"].clone().index_fill(0, torch.tensor([3]), torch.nan)
    return inputs


def scored(rng, n, grades=2):
    return {
        "preds": torch.tensor(rng.uniform(0.1, 1, n)).float(),
        "target": torch.tensor(rng.integers(grades, size=n) * (rng.random(n) < 0.5)),
        "indexes": torch.tensor(rng.integers(9, size=n) * 3),
    }


def tied_grades(rng, n):
    inputs = scored(rng, n, grades=4)
    return {**inputs, "preds": (inputs["preds"] * 4).ceil()}


def over_queries(name, preds, target, indexes):
    values = []
    for query in np.unique(indexes):
        grades = target[indexes == query][np.argsort(-preds[indexes == query], kind="stable")].tolist()
        values.append(naive.value(name, grades, [g for g in grades if g], len(grades)) if any(grades) else 0)
    return np.mean(values)


def shared_ndcg(preds, target, indexes):
    # A last row without gain spares scikit-learn the queries of one row, which it refuses.
    rows = [indexes == query for query in np.unique(indexes)]
    return np.mean([ndcg_score([[*target[own], 0]], [[*preds[own], -1]], k=3) for own in rows])


def recall(embeddings, labels):
    return naive.one_set(["recall@2"], embeddings, labels)["recall@2"]


QRELS = {query: {doc: (query + doc) % 5 - 1 for doc in range(query % 3, 120, 2)} for query in range(0, 27, 3)}
RUN_NAMES = ["map", "ndcg_cut_3", "bpref"]


def run(rng, n):
    """Distinct pairs with many ties. Two draws differ only in their scores, as two rerankers of one list do."""
    return {
        "scores": torch.tensor(rng.integers(1000, size=n) // 100).float(),
        "query_ids": torch.arange(n) ** 2 // 7 % 9 * 3,
        "doc_ids": torch.arange(n),
    }


def trec_eval(scores, query_ids, doc_ids):
    from tests.retrieval.trec import means

    return means(RUN_NAMES, QRELS, query_ids.tolist(), doc_ids.tolist(), scores.tolist())


def with_both_kinds_of_pair(rng, n):
    return {**labelled(rng, n), "labels": torch.arange(n) // 2 % 4}


def over_pairs(embeddings, labels):
    keys = np.stack([naive.distances(row, naive.wide(embeddings), "l2") for row in naive.wide(embeddings)])
    i, j = np.triu_indices(len(labels), 1)
    return naive.verification(PAIR_NAMES, keys[i, j], labels[i] == labels[j])


PAIR_NAMES = ["auc", "eer", "tar@0.2"]
NAMES = ["map", "ndcg@3", "recall@1"]
ROWS = [
    Row(em.RecallAtK, {"k": 2}, labelled, recall, stock=False, spoil=with_nan),
    Row(
        em.RetrievalMetrics,
        {"names": NAMES, "distance": "cosine"},
        labelled,
        partial(naive.one_set, NAMES, distance="cosine"),
        stock=False,
    ),
    Row(em.RunMetrics, {"names": RUN_NAMES, "qrels": QRELS, "complete": False}, run, trec_eval, stock=False),
    Row(em.VerificationMetrics, {"names": PAIR_NAMES}, with_both_kinds_of_pair, over_pairs, stock=False),
    Row(em.KNNAccuracy, {"k": 4, "temperature": 2.0}, labelled, partial(naive.knn, k=4, temperature=2.0), stock=False),
    Row(em.RetrievalMAP, {"top_k": 4}, scored, partial(over_queries, "map_found@4")),
    Row(em.RetrievalMRR, {}, scored, partial(over_queries, "mrr")),
    Row(em.RetrievalNormalizedDCG, {"top_k": 3}, tied_grades, shared_ndcg),
    Row(em.RetrievalRecall, {"top_k": 2}, scored, partial(over_queries, "ir_recall@2")),
    Row(em.RetrievalPrecision, {"top_k": 7}, scored, partial(over_queries, "precision@7")),
    Row(em.RetrievalRPrecision, {}, scored, partial(over_queries, "r_precision")),
    Row(em.RetrievalHitRate, {"top_k": 1}, scored, partial(over_queries, "hit_rate@1")),
]
