"""A recommender of the size of MovieLens-1M, from the dicts of seen and held-out items to the values."""

import itertools

import numpy as np
import torch

import exactmetrics as em
from benchmarks.measure import Case

NAMES = [f"{name}@{k}" for name in ("ir_recall", "ndcg", "precision", "hit_rate") for k in (20, 10)]


def ratings(scale):
    """Users rate the items that they score high, give or take. A fifth of each user's ratings is held out."""
    rng = np.random.default_rng(0)
    users, items = (torch.from_numpy(rng.standard_normal((n, 64), np.float32)) for n in (int(6000 * scale), 3700))
    liked = users @ items.T + 8 * torch.from_numpy(rng.standard_normal((len(users), len(items)), np.float32))
    counts = np.minimum(20 + rng.lognormal(4.4, 1.1, len(users)).astype(int), 2300)
    rated = [
        rng.permutation(row.topk(count).indices.numpy()).tolist() for row, count in zip(liked, counts, strict=True)
    ]
    seen = {user: own[len(own) // 5 :] for user, own in enumerate(rated)}
    return users, items, seen, {user: own[: len(own) // 5] for user, own in enumerate(rated)}


def ours(users, items, seen, held_out):
    metrics = em.RetrievalMetrics(NAMES, distance="dot", qrels=held_out, ignore=seen, progress=False)
    metrics.update(users, index=torch.arange(len(users)), is_query=True)
    metrics.update(items, index=torch.arange(len(items)), is_gallery=True)
    return float(metrics.compute()[NAMES[0]])


def by_hand(users, items, seen, held_out):
    """Recall at 20 alone."""
    rows = np.repeat(list(seen), [len(own) for own in seen.values()])
    columns = np.fromiter(itertools.chain.from_iterable(seen.values()), np.int64)
    scores = users @ items.T
    scores[torch.from_numpy(rows), torch.from_numpy(columns)] = -torch.inf
    best = scores.topk(20).indices.tolist()
    return np.mean([len(set(best[user]).intersection(own)) / len(own) for user, own in held_out.items()])


CASES = {
    "recommender": Case("8 names, 6,000 users, 3,700 items", ratings, ours, {"torch topk for 1 name": by_hand}, 1 / 3)
}
