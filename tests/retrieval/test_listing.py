"""The neighbours themselves, as lists and as pictures."""

import numpy as np
import pytest
import torch
from PIL import Image

import exactmetrics as em
from exactmetrics.retrieval import queries
from tests.helpers import assert_close, bits, feed
from tests.retrieval import embeddings, naive

pytestmark = pytest.mark.usefixtures("no_memory_limit")
X, LABELS = embeddings.make("twice", 50, 6), torch.arange(50) % 4


@pytest.mark.parametrize(("distance", "k"), [("l2", 3), ("dot", 99)])
def test_neighbors_after_exclusions_on_any_split(distance, k):
    inputs = {"embeddings": X, "labels": LABELS, "group": torch.arange(50) % 7}

    def evaluate(rank=0, ranks=1, memory=None):
        metrics = em.RetrievalMetrics(["map"], distance=distance, exclude="same_group", max_memory=memory)
        return feed(metrics, inputs, rank, ranks).neighbors(k)

    expected = []
    for query in range(50):
        away = naive.distances(naive.wide(X[query]), naive.wide(X), distance)
        rows = [row for row in np.argsort(away, kind="stable") if (row - query) % 7][:k]
        expected += [(query, row, -np.sqrt(away[row]) if distance == "l2" else -away[row]) for row in rows]
    assert_close(torch.stack(found := evaluate(), 1), np.array(expected))
    for memory in (None, 2000):
        assert bits(em.testing.simulate(3, lambda rank: evaluate(rank, 3, memory))) == [bits(found)] * 3  # noqa: B023


@pytest.mark.parametrize(("ties", "first"), [(None, "d10"), ("trec", "d9")])
def test_neighbors_by_their_ids_need_no_positives(ties, first):
    metrics = em.RetrievalMetrics(["map"], ties=ties)
    metrics.update([[0.0], [5.0]], index=["b", "a"], is_query=True)
    metrics.update([[1.0], [1.0], [7.0]], index=["d9", "d10", "d1"], is_gallery=True)
    asked, shown, scores = metrics.neighbors(1)
    assert (asked, shown, scores.tolist()) == (["a", "b"], ["d1", first], [-2, -1])


def test_neighbors_that_cannot_be_listed(monkeypatch):
    recall = em.RecallAtK()
    with pytest.raises(em.ExactMetricsError, match="before reset"):
        recall.neighbors(1)
    recall.update(X, LABELS)
    monkeypatch.setattr(queries, "MOST_NEIGHBORS", 200)
    with pytest.raises(em.InputError, match="k of at most 4"):
        recall.neighbors(5)


IMAGES = {
    "grey": torch.rand(8, 9),
    "normalised": torch.randn(3, 8, 9).bfloat16(),
    "channels last": np.zeros((8, 9, 3), np.uint8),
    "palette": Image.new("P", (9, 8)),
}


@pytest.mark.parametrize("image", IMAGES.values(), ids=IMAGES)
def test_the_worst_queries_beside_their_neighbours(image):
    metrics = em.RetrievalMetrics(["recall@1", "mean_rank"])
    metrics.update([[0.0], [1.0], [3.0], [7.0], [30.0]], [0, 0, 1, 1, 2], index=["a", "b", r"$\x$", "d", "e"])
    figure, axes = metrics.plot_worst(lambda name: image, queries=9, k=2, by="mean_rank")
    figure.canvas.draw()
    assert axes.shape == (4, 3)
    assert [ax.get_title() for ax in axes[0]] == ["$\\x$\nmean_rank = 3", "b\nnegative", "a\nnegative"]
    assert [ax.get_title() for ax in axes[1]] == ["a\nmean_rank = 1", "b\npositive", "$\\x$\nnegative"]
    assert axes[0, 0].images[0].get_array().shape[:2] == (8, 9)


def test_queries_may_have_their_own_images():
    recall, asked = em.RecallAtK(), []
    recall.update([[0.0], [9.0]], [0, 0], index=[0, 1], is_query=True)
    recall.update([[1.0], [8.0]], [0, 1], index=[0, 1], is_gallery=True)
    recall.plot_worst(lambda row: IMAGES["grey"], 1, query_image=lambda row: asked.append(row) or IMAGES["grey"])
    assert asked == [1]
    with pytest.raises(em.InputError, match="image of id 1 must be a PIL image"):
        recall.plot_worst(lambda row: f"{row}.png")


@pytest.mark.parametrize("by", ["mrr/dim1", "val/mrr/dim1"])
def test_the_worst_by_a_key_with_or_without_its_prefix(by):
    metrics = em.RetrievalMetrics(["mrr"], dims=[1, 2], prefix="val/")
    metrics.update([[0.0, 0.0], [1.0, 0.0], [3.0, 9.0], [7.0, 9.0]], [0, 0, 1, 1])
    _, axes = metrics.plot_worst(lambda row: IMAGES["grey"], queries=1, k=1, by=by)
    assert axes[0, 0].get_title() == "2\nmrr/dim1 = 0.333"
