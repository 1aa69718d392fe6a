"""Each common protocol against an independent reference, on 1 and 3 padded ranks and on every backend."""

import numpy as np
import pytest
import pytrec_eval
import torch
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import exactmetrics as em
from tests.helpers import assert_close, bits, feed
from tests.retrieval import naive

pytestmark = pytest.mark.usefixtures("no_memory_limit")
SHALLOW = ["hit_rate@1", "hit_rate@5", "precision@3", "map@r", "ndcg@4"]
DEEP = [name.replace("recall@", "hit_rate@") if name.startswith("recall") else name for name in naive.NAMES]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def clustered(rng, labels, noise=0.8):
    centres = np.random.default_rng(1).normal(size=(max(labels) + 1, 8))
    return torch.tensor(centres[labels] + noise * rng.normal(size=(len(labels), 8))).float()


def everywhere(make, *loaders):
    """The one result of every backend, of 3 padded ranks, and of a gallery too large to gather."""

    def run(rank, ranks, **options):
        metric = make(**options)
        for inputs in loaders:
            feed(metric, inputs, rank, ranks, "indexed" if "index" in inputs else "tracked", batch_size=16)
        return metric.compute()

    result = run(0, 1)
    for options in [{"backend": "kdtree"}, {"backend": "faiss"}, {"backend": "torch"}, {"max_memory": 6000}]:
        assert bits(run(0, 1, **options)) == bits(result), options
        assert bits(em.testing.simulate(3, lambda rank: run(rank, 3, **options))) == [bits(result)] * 3, options  # noqa: B023
    return result


def check(loaders, reference, **options):
    for names in (SHALLOW, DEEP, ["hit_rate@2"]):
        result = everywhere(lambda **more: em.RetrievalMetrics(names, **options, **more), *loaders)  # noqa: B023
        assert_close(result, reference(names))


def side(embeddings, is_query, **columns):
    columns = {name: c if isinstance(c, list) else torch.as_tensor(c) for name, c in columns.items()}
    return {"embeddings": embeddings, "is_query": torch.full((len(embeddings),), is_query), **columns}


def test_metric_learning(rng):
    labels = rng.integers(30, size=100)
    x = clustered(rng, labels)
    inputs = {"embeddings": x, "labels": torch.tensor(labels)}
    check([inputs], lambda names: naive.one_set(names, x, labels))
    by_label = lambda names: naive.one_set(names, x, labels, by=labels, empty="neg")  # noqa: E731
    check([inputs], by_label, average="label", empty_target_action="neg")

    theirs = {
        "recall@1": "precision_at_1",
        "r_precision": "r_precision",
        "map@r": "mean_average_precision_at_r",
        "map": "mean_average_precision",
        "mrr": "mean_reciprocal_rank",
    }
    for average in ("query", "label"):
        search = CustomKNN(LpDistance(normalize_embeddings=False))
        calculator = AccuracyCalculator(list(theirs.values()), avg_of_avgs=average == "label", knn_func=search)
        expected = calculator.get_accuracy(x.double(), inputs["labels"])
        result = feed(em.RetrievalMetrics(list(theirs), average=average), inputs).compute()
        assert_close(result, {name: expected[other] for name, other in theirs.items()}, 1e-6)


def test_visual_place_recognition(rng):
    origin = np.array([585_000.0, 4_477_000.0])
    gallery_at, query_at = origin + rng.uniform(0, 300, (91, 2)), origin + rng.uniform(0, 400, (31, 2))
    gallery_at[0], query_at[0] = origin - 1000, origin - 1000 + [15, 20]  # exactly 25 m apart
    queries, gallery = (torch.tensor(at - origin + 20 * rng.normal(size=at.shape)) for at in (query_at, gallery_at))
    near = np.linalg.norm(query_at[:, None] - gallery_at, axis=2) <= 25
    assert near[0, 0] and not near.any(1).all()
    loaders = [side(queries, True, positions=query_at), side(gallery, False, positions=gallery_at)]
    reference = lambda names: naive.evaluate(names, queries, gallery, near, empty="neg")  # noqa: E731
    check(loaders, reference, radius=25.0, empty_target_action="neg")


def test_lidar_loop_closure(rng):
    time = np.arange(110.0)
    at = 15 * np.stack([np.cos(time / 7), np.sin(time / 7)], 1) + rng.normal(size=(110, 2))
    x = torch.tensor(at + 2 * rng.normal(size=at.shape)).float()
    near, too_recent = np.linalg.norm(at[:, None] - at, axis=2) <= 3, time[:, None] - time < 30
    loaders = [{"embeddings": x, "positions": torch.tensor(at), "time": torch.tensor(time + 1.7e9)}]
    reference = lambda names: naive.evaluate(names, x, x, near, too_recent)  # noqa: E731
    check(loaders, reference, radius=3.0, min_time_gap=30, empty_target_action="skip")


@pytest.mark.parametrize("exclude", ["same_label_and_group", "same_group"])
def test_re_identification(rng, exclude):
    people, cameras = rng.integers(20, size=101), rng.integers(3, size=101)
    x, q, g = clustered(rng, people), slice(25), slice(25, None)
    same = people[q, None] == people[g]
    hidden = (cameras[q, None] == cameras[g]) & (same | (exclude == "same_group"))
    named = [f"c{camera}" for camera in cameras]
    loaders = [side(x[rows], rows is q, labels=people[rows], group=named[rows]) for rows in (q, g)]
    check(loaders, lambda names: naive.evaluate(names, x[q], x[g], same, hidden), exclude=exclude)


def test_revisited_oxford(rng):
    landmarks = rng.integers(6, size=90)
    queries, gallery = clustered(rng, np.arange(7)), clustered(rng, landmarks)
    shown = np.arange(7)[:, None] == landmarks
    junk = rng.random((7, 90)) < np.where(shown, 0.3, 0.05)
    qrels = {q: np.flatnonzero(shown[q]) for q in range(7)}
    ignore = {q: np.flatnonzero(junk[q]) for q in range(7)}
    loaders = [side(queries, True, index=np.arange(7)), side(gallery, False, index=np.arange(90))]
    reference = lambda names: naive.evaluate(names, queries, gallery, shown, junk, "cosine")  # noqa: E731
    check(loaders, reference, qrels=qrels, ignore=ignore, distance="cosine")


@pytest.mark.parametrize("text_asks", [True, False])
def test_image_and_text(rng, text_asks):
    of = np.arange(100) // 5
    images, captions = clustered(rng, np.arange(20), 0.3), clustered(rng, of)
    loaders = [side(captions, text_asks, labels=of), side(images, not text_asks, labels=np.arange(20))]
    matches = of[:, None] == np.arange(20)
    sets = (captions, images, matches) if text_asks else (images, captions, matches.T)
    check(loaders, lambda names: naive.evaluate(names, *sets, distance="cosine"), distance="cosine")


def test_pairs_of_image_and_text_need_no_labels(rng):
    images, texts = clustered(rng, np.arange(50)), clustered(rng, np.arange(50))
    reference = lambda names: naive.evaluate(names, texts, images, np.eye(50), distance="dot")  # noqa: E731
    check([side(texts, True), side(images, False)], reference, distance="dot")


def test_text_search(rng):
    topics = rng.integers(12, size=80)
    queries, documents = clustered(rng, np.arange(14)), clustered(rng, topics)
    asked, names = [f"q{q:02}" for q in range(14)], [f"d{d:02}" for d in range(80)]
    qrels = {asked[q]: {names[d]: int(rng.integers(4)) for d in np.flatnonzero(topics == q)} for q in range(12)}
    for q in range(12):
        qrels[asked[q]][f"lost{q % 3}"] = 1 + q % 2
    scores = queries.double() @ documents.double().T
    run = {
        q: dict(zip(names, row.argsort().argsort().double().tolist(), strict=True))
        for q, row in zip(asked, scores, strict=True)
    }
    theirs = {
        "ndcg@10": "ndcg_cut_10",
        "map": "map",
        "map@10": "map_cut_10",
        "ir_recall@5": "recall_5",
        "precision@100": "P_100",
        "r_precision": "Rprec",
        "mrr": "recip_rank",
        "hit_rate@1": "success_1",
    }
    judged = pytrec_eval.RelevanceEvaluator(qrels, set(theirs.values())).evaluate(run)
    expected = {name: np.mean([values[other] for values in judged.values()]) for name, other in theirs.items()}
    loaders = [side(queries, True, index=asked), side(documents, False, index=names)]
    for wanted in (list(theirs), ["ndcg@10", "r_precision"]):
        result = everywhere(lambda **more: em.RetrievalMetrics(wanted, qrels=qrels, distance="dot", **more), *loaders)  # noqa: B023
        assert_close(result, {name: expected[name] for name in wanted})


def test_two_augmented_views(rng):
    views = [clustered(rng, np.arange(41), 0.6) for _ in range(2)]
    expected = naive.one_set(naive.NAMES, torch.cat(views), np.arange(82) % 41, distance="cosine")
    result = everywhere(
        lambda **more: em.RetrievalMetrics(naive.NAMES, distance="cosine", **more), *({"embeddings": v} for v in views)
    )
    assert_close(result, expected)

    def in_one_loop(rank, indexed):
        metrics = em.RetrievalMetrics(naive.NAMES, distance="cosine")
        sampler = torch.utils.data.DistributedSampler(range(41), 3, rank)
        for rows in em.track(torch.utils.data.DataLoader(range(41), 8, sampler=sampler), metrics):
            for part, view in enumerate(views):
                metrics.update(view[rows], **{"index": rows, "part": part} if indexed else {})
        return bits(metrics.compute())

    for indexed in (False, True):
        assert em.testing.simulate(3, lambda rank: in_one_loop(rank, indexed)) == [bits(result)] * 3  # noqa: B023


@pytest.mark.parametrize(("distance", "temperature"), [("l2", None), ("l2", 5.0), ("cosine", 0.07)])
def test_knn_classification(rng, distance, temperature):
    digits = load_digits()
    x, y = torch.tensor(digits.data[:140] + 4 * rng.normal(size=(140, 64))), digits.target[:140]
    weights = "uniform" if temperature is None else lambda away: np.exp(-away / temperature)
    theirs = KNeighborsClassifier(12, weights=weights, metric=distance, algorithm="brute").fit(x[40:], y[40:])
    loaders = [side(x[:40], True, labels=y[:40]), side(x[40:], False, labels=y[40:])]
    result = everywhere(lambda **more: em.KNNAccuracy(12, temperature, distance=distance, **more), *loaders)
    assert_close(result, theirs.score(x[:40], y[:40]))


@pytest.mark.parametrize("ties", ["index", "pessimistic", "optimistic"])
def test_knn_on_one_set_with_ties(rng, ties):
    x, labels = torch.tensor(rng.integers(2, size=(70, 4))), rng.choice(["b", "a", "c"], 70).tolist()
    result = everywhere(lambda **more: em.KNNAccuracy(4, ties=ties, **more), {"embeddings": x, "labels": labels})
    assert_close(result, naive.knn(x, labels, 4, ties=ties))
