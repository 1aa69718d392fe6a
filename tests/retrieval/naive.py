"""Slow and obvious float64 references, one query at a time."""

import math
import statistics
from fractions import Fraction

import numpy as np

NAMES = [
    *("recall@1", "recall@3", "recall@10%", "ir_recall@4", "precision@4", "r_precision", "map@r", "map", "map@4"),
    *("map_capped@4", "map_found@4", "map_trapezoid", "mrr", "mrr@2", "ndcg@4", "minp", "mean_rank", "median_rank"),
]


def wide(embeddings):
    return np.asarray(embeddings.double() if hasattr(embeddings, "double") else embeddings, np.float64)


def distances(query, gallery, distance):
    """Lower is nearer. Cosines of whole numbers are compared as exact ratios."""
    if distance == "l2":
        return ((gallery - query) ** 2).sum(1)
    products = (gallery * query).sum(1)
    if distance == "dot":
        return -products
    squares = (gallery**2).sum(1) * (query**2).sum()
    if (gallery % 1 == 0).all() and (query % 1 == 0).all() and squares.max() < 2**53:
        return np.array(
            [-float(Fraction(int(p) * abs(int(p)), int(s) or 1)) for p, s in zip(products, squares, strict=True)]
        )
    if not squares.all():
        return -products / np.sqrt(np.where(squares > 0, squares, 1))
    return ((gallery / np.linalg.norm(gallery, axis=1, keepdims=True) - query / np.linalg.norm(query)) ** 2).sum(1)


def value(name, grades, judged, gallery):
    """`grades` down the ranking; `judged` are the grades of all positives, ranked or not."""
    name, _, k = name.partition("@")
    ranks = [rank for rank, grade in enumerate(grades, 1) if grade > 0]
    r = len(judged)
    k = r if k == "r" or name == "r_precision" else k or math.inf
    if isinstance(k, str):
        k = max(1, round(gallery * int(k[:-1]) / 100)) if k.endswith("%") else int(k)
    top = [rank for rank in ranks if rank <= k]
    s = sum(j / rank for j, rank in enumerate(top, 1))
    if name == "ndcg":
        ideal = sum(g / math.log2(i + 2) for i, g in enumerate(sorted(judged, reverse=True)[:k]))
        return sum(grades[rank - 1] / math.log2(rank + 1) for rank in top) / ideal
    if name == "map_trapezoid":
        return sum((j / rank + ((j - 1) / (rank - 1) if rank > 1 else 1)) / 2 for j, rank in enumerate(ranks, 1)) / r
    if name in ("mean_rank", "median_rank"):
        return ranks[0] if ranks else gallery + 1
    return {
        **dict.fromkeys(["recall", "hit_rate", "cmc"], float(bool(top))),
        **dict.fromkeys(["precision", "r_precision"], len(top) / k),
        "ir_recall": len(top) / r,
        "map": s / r,
        "map_capped": s / min(k, r),
        "map_found": s / max(1, len(top)),
        "mrr": 1 / top[0] if top else 0.0,
        "minp": r / ranks[-1] if len(ranks) == r else 0.0,
    }[name]


def evaluate(
    names, queries, gallery, grades, hidden=None, distance="l2", ties="index", empty="skip", absent=None, by=None
):
    """`grades` and `hidden` are (queries, gallery) matrices. `by` gives each query's label, to average within."""
    queries, gallery, grades = wide(queries), wide(gallery), np.asarray(grades, float)
    values = {name: {} for name in names}
    for q, query in enumerate(queries):
        tie = {"index": 0, "pessimistic": 1, "optimistic": -1}[ties] * grades[q]
        order = np.lexsort((np.arange(len(gallery)), tie, distances(query, gallery, distance)))
        ranked = grades[q][order if hidden is None else order[~np.asarray(hidden[q])[order]]].tolist()
        judged = [grade for grade in ranked + (absent[q] if absent else []) if grade > 0]
        for name in names if judged or empty != "skip" else ():
            miss = len(gallery) + 1 if name.endswith("_rank") else 0
            score = value(name, ranked, judged, len(gallery)) if judged else 1 if empty == "pos" else miss
            values[name].setdefault(None if by is None else by[q], []).append(score)
    return {
        name: statistics.fmean(map(statistics.median if name == "median_rank" else statistics.fmean, groups.values()))
        for name, groups in values.items()
    }


def one_set(names, embeddings, labels, **options):
    labels = np.asarray(labels)
    return evaluate(
        names, embeddings, embeddings, labels[:, None] == labels, np.eye(len(labels), dtype=bool), **options
    )


def knn(embeddings, labels, k, temperature=None, ties="index"):
    """Leave-one-out accuracy under l2, over the rows that have another of their label."""
    embeddings, labels, right = wide(embeddings), np.asarray(labels), []
    for q, query in enumerate(embeddings):
        others = np.delete(np.arange(len(labels)), q)
        away, own = np.sqrt(distances(query, embeddings[others], "l2")), labels[others] == labels[q]
        votes = {}
        for row in np.lexsort((others, {"index": 0, "pessimistic": 1, "optimistic": -1}[ties] * own, away))[:k]:
            votes.setdefault(labels[others[row]], []).append(math.exp(-away[row] / temperature) if temperature else 1)
        if own.any():
            right.append(min(votes, key=lambda label: (-math.fsum(votes[label]), label)) == labels[q])
    return statistics.fmean(right)


def verification(names, keys, genuine):
    """From every pair's key, lowest nearest. Of two points that are equally close, `eer` takes TorchMetrics' choice."""
    keys, genuine = np.asarray(keys), np.asarray(genuine)
    levels, sides = np.append(-np.inf, np.unique(keys)), (np.sort(keys[~genuine]), np.sort(keys[genuine]))
    false, true = (side.searchsorted(levels, "right") for side in sides)
    i, g = map(len, sides)
    rounded = (false / i).astype(np.float32) - (1 - (true / g).astype(np.float32))
    closest = np.lexsort((abs(rounded), abs(false * g - (g - true) * i)))[0]
    values = {
        "eer": (false[closest] * g + (g - true[closest]) * i) / (2 * i * g),
        "auc": (np.diff(false) * (true[1:] + true[:-1])).sum() / (2 * i * g),
    }
    for name in set(names) - values.keys():
        values[name] = true[false <= math.floor(Fraction(name[4:]) * i)].max() / g
    return {name: float(values[name]) for name in names}
