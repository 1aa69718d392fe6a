"""Us beside each peer: the same data, the same threads, defaults on both sides, `update` and `compute` together."""

from functools import partial

import numpy as np
import torch

import exactmetrics as em
from benchmarks import (
    clinical,
    curves,
    data,
    detection,
    generative,
    images,
    recommender,
    resampling,
    runs,
    segmentation,
    sums,
    text,
    verification,
)
from benchmarks.loops import loop, versus
from benchmarks.measure import Case


def retrieval(names, x, labels, **options):
    metrics = em.RetrievalMetrics(names, progress=False, **options)
    for batch in data.batches(256, x, labels):
        metrics.update(*batch)
    return [float(value) for value in metrics.compute().values()]


def two_sets(names, queries, query_labels, gallery, gallery_labels, **options):
    metrics = em.RetrievalMetrics(names, progress=False, **options)
    for is_query, rows in [(True, (queries, query_labels)), (False, (gallery, gallery_labels))]:
        for batch in data.batches(256, *rows):
            metrics.update(*batch, is_query=is_query)
    return [float(value) for value in metrics.compute().values()]


def faiss_search(queries, gallery, k):
    import faiss

    index = faiss.IndexFlatL2(gallery.shape[1])
    index.add(gallery.numpy())
    return index.search(queries.numpy(), k)[1]


def torch_search(queries, gallery, k):
    """A product and a `topk` for each block of queries."""
    squares, out = gallery.square().sum(1), torch.empty(min(512, max(128, 2**23 // len(gallery))), len(gallery))
    blocks = (torch.addmm(squares, rows, gallery.T, alpha=-2, out=out[: len(rows)]) for rows in queries.split(len(out)))
    return torch.cat([block.topk(k, largest=False).indices for block in blocks]).numpy()


def recalls(search, ks, queries, query_labels, gallery=None, gallery_labels=None):
    itself = gallery is None
    gallery, gallery_labels = (queries, query_labels) if itself else (gallery, gallery_labels)
    rows = search(queries, gallery, min(max(ks) + itself, len(gallery)))[:, int(itself) :]
    hits = gallery_labels.numpy()[rows] == query_labels.numpy()[:, None]
    first = np.where(hits.any(1), hits.argmax(1), max(ks))
    return [(first < k).mean() for k in ks]


def flat_searches(ks):
    return {"FAISS": partial(recalls, faiss_search, ks), "torch topk": partial(recalls, torch_search, ks)}


def metric_learning(names, k, x, labels, in_torch=False):
    """It searches with FAISS by default."""
    from pytorch_metric_learning.distances import LpDistance
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN

    search = CustomKNN(LpDistance(normalize_embeddings=False), batch_size=256) if in_torch else None
    calculator = AccuracyCalculator(include=names, k=k, device=torch.device("cpu"), knn_func=search)
    found = calculator.get_accuracy(x, labels)
    return [found[name] for name in names]


def product(queries, _, gallery=None, __=None):
    """Every query with every gallery row in float32, in tiles that stay in the cache."""
    gallery = queries if gallery is None else gallery
    out = torch.empty(1536 * 1536)
    for left in queries.split(1536):
        for right in gallery.split(1536):
            torch.mm(left, right.T, out=out[: len(left) * len(right)].view(len(left), -1))


def query_and_gallery(queries, rows, dim, scale):
    x, labels = data.embeddings(int((queries + rows) * scale), dim)
    cut = int(queries * scale)
    return x[:cut], labels[:cut], x[cut:], labels[cut:]


def route(scale):
    """Places on a map, each embedded in three dimensions with an error of about the radius."""
    rng, rows = data.generator(), int(200_000 * scale)
    positions = torch.rand(rows, 3, generator=rng, dtype=torch.float64) * 2000 * scale ** (1 / 3)
    return (positions + 25 * torch.randn(rows, 3, generator=rng)).float(), positions


def within_radius(x, positions, **options):
    recall = em.RecallAtK(k=5, radius=25.0, empty_target_action="neg", progress=False, **options)
    for embeddings, places in data.batches(256, x, positions):
        recall.update(embeddings, positions=places)
    return float(recall.compute())


def kdtree_script(x, positions):
    from sklearn.neighbors import KDTree

    rows = KDTree(x.numpy()).query(x.numpy(), k=6, return_distance=False)[:, 1:]
    return (np.linalg.norm(positions.numpy()[rows] - positions.numpy()[:, None], axis=2) <= 25).any(1).mean()


def scored_queries(scale):
    preds, target = data.binary_scores(int(10_000 * scale) * 100)
    return preds, target, torch.arange(len(preds)) // 100


def torcheval_accuracy():
    from torcheval.metrics import MulticlassAccuracy

    return MulticlassAccuracy(num_classes=10)


def self_search(title, rows, dim, ks, target, make=data.embeddings):
    return Case(
        title,
        lambda scale: make(int(rows * scale), dim),
        partial(retrieval, [f"recall@{k}" for k in ks]),
        flat_searches(ks),
        target,
        tolerance=1e-4,
        floor=product,
        uses_faiss=True,
    )


def against_metric_learning(title, make_data, names, k, target):
    ours, peer = partial(retrieval, list(names)), partial(metric_learning, list(names.values()), k)
    peers = {"pytorch-metric-learning": peer, "pytorch-metric-learning in torch": partial(peer, in_torch=True)}
    return Case(title, make_data, ours, peers, target, tolerance=1e-4, floor=product, uses_faiss=True)


MACRO_F1 = "F1Score", {"task": "multiclass", "num_classes": 1000, "average": "macro"}, 256

CASES = {
    "recall1": self_search("recall@1, 30,000 x 128", 30_000, 128, [1], 1.5),
    "recall10": self_search("recall@1 and @10, 30,000 x 128", 30_000, 128, [1, 10], 4),
    "recall768": self_search("recall@1 and @10, 20,000 x 768", 20_000, 768, [1, 10], 4),
    "recall1000": self_search("recall@1 to @1000, 30,000 x 128", 30_000, 128, [1, 10, 100, 1000], 3),
    "wide": self_search("recall@1 and @10, 60,502 x 512", 60_502, 512, [1, 10], 1.5),
    "separated": self_search(
        "recall@1 and @10, 30,000 x 128, recall near 1", 30_000, 128, [1, 10], None, partial(data.embeddings, noise=0.4)
    ),
    "decaying": self_search(
        "recall@1 and @10, 30,000 x 512, falling spectrum", 30_000, 512, [1, 10], None, data.trained
    ),
    "gallery": Case(
        "recall@10, 5,000 queries, 200,000 x 128",
        partial(query_and_gallery, 5000, 200_000, 128),
        partial(two_sets, ["recall@10"], empty_target_action="neg"),
        flat_searches([10]),
        2.5,
        tolerance=1e-3,
        floor=product,
        uses_faiss=True,
    ),
    "map_at_r": against_metric_learning(
        "recall@1 and map@r, 30,000 x 128",
        lambda scale: data.embeddings(int(30_000 * scale), 128),
        {"recall@1": "precision_at_1", "map@r": "mean_average_precision_at_r"},
        "max_bin_count",
        6,
    ),
    "map": against_metric_learning(
        "full map, 10,000 x 128",
        lambda scale: data.embeddings(int(10_000 * scale), 128),
        {"map": "mean_average_precision"},
        None,
        15,
    ),
    "fashion": against_metric_learning(
        "full map, Fashion-MNIST's test pixels",
        lambda scale: data.fashion_mnist(int(10_000 * scale)),
        {"map": "mean_average_precision"},
        None,
        6,
    ),
    "radius": Case("recall@5 within a radius, 200,000 x 3", route, within_radius, {"scikit-learn": kdtree_script}, 1),
    "scores": versus("RetrievalMAP, 10,000 queries x 100", scored_queries, "RetrievalMAP", {}, 10_000, 10),
    "f1": versus(
        "macro F1, 1,000 classes, batches of 256",
        lambda scale: data.class_logits(int(100_000 * scale), 1000),
        *MACRO_F1,
        3,
    ),
    "f1_indexed": versus(
        "macro F1, the same with index=",
        lambda scale: data.class_logits(int(100_000 * scale), 1000),
        *MACRO_F1,
        2,
        indexed=True,
    ),
    "accuracy": versus(
        "accuracy, 10 classes, batches of 64",
        lambda scale: data.class_logits(int(640_000 * scale), 10),
        "Accuracy",
        {"task": "multiclass", "num_classes": 10},
        64,
        1,
        torcheval=partial(loop, torcheval_accuracy, 64),
    ),
    **recommender.CASES,
    **sums.CASES,
    **curves.CASES,
    **images.CASES,
    **generative.CASES,
    **resampling.CASES,
    **runs.CASES,
    **text.CASES,
    **detection.CASES,
    **segmentation.CASES,
    **clinical.CASES,
    **verification.CASES,
}


def find(name):
    return CASES[name]
