"""The promise itself, in real processes: the bits of one process, and scikit-learn's value."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, average_precision_score
from sklearn.neighbors import NearestNeighbors
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import exactmetrics as em
from tests.core.toys import LABELS, SCORES, sharded
from tests.helpers import assert_close, bits

CLASSES = 3


def dataset(n):
    """Coarse probabilities, so that many tie; embeddings; labels."""
    rng = np.random.default_rng(n)
    labels = np.arange(n) % CLASSES if n > 4 else np.array([0, 1, 2, 0])
    scores = rng.integers(1, 6, (n, CLASSES)) + np.eye(CLASSES)[labels] + [0.1, 0.2, 0.3]
    embeddings = rng.normal(size=(n, 6)) + labels[:, None]
    columns = (scores / scores.sum(1, keepdims=True)).astype("f4"), embeddings.astype("f4"), labels
    return TensorDataset(*map(torch.from_numpy, columns))


def reference(n):
    scores, embeddings, labels = (tensor.numpy() for tensor in dataset(n).tensors)
    neighbours = NearestNeighbors(n_neighbors=2).fit(embeddings.astype("f8")).kneighbors(return_distance=False)
    has_positive = np.bincount(labels)[labels] > 1
    return [
        accuracy_score(labels, scores.argmax(1)),
        average_precision_score(np.eye(CLASSES)[labels], scores),
        (labels[neighbours] == labels[:, None]).any(1)[has_positive].mean(),
    ]


def evaluate(n, way, sampler, batch_size, workers=0):
    metrics = accuracy, precision, recall = (
        em.Accuracy(task="multiclass", num_classes=CLASSES),
        em.AveragePrecision(task="multiclass", num_classes=CLASSES),
        em.RecallAtK(2),
    )
    loader = DataLoader(em.Indexed(dataset(n)), batch_size, sampler=sampler, num_workers=workers)
    for index, (scores, embeddings, labels) in em.track(loader, *metrics) if way == "tracked" else loader:
        index = None if way == "tracked" else index
        accuracy.update(scores, labels, index=index)
        precision.update(scores, labels, index=index)
        recall.update(embeddings, labels, index=index)
    values = [metric.compute() for metric in metrics]
    assert [metric.coverage().samples for metric in metrics] == [n] * 3
    return bits(values), values


def every_split(rank, ranks, n):
    results = {}
    for way in ("tracked", "indexed"):
        for shuffle, batch_size in itertools.product([False, True], [1, 8, 200]):
            sampler = DistributedSampler(range(n), ranks, rank, shuffle)
            results[way, shuffle, batch_size] = evaluate(n, way, sampler, batch_size)[0]
        shuffled = np.random.default_rng(0).permutation(n)
        uneven = np.split(shuffled, (n * np.linspace(0, 1, ranks + 1)[1:-1] ** 2).astype(int))
        results[way, "uneven"] = evaluate(n, way, uneven[rank].tolist(), 8)[0]
        results[way, "all on the last"] = evaluate(n, way, shuffled.tolist() if rank == ranks - 1 else [], 8)[0]
    return results


@pytest.mark.parametrize("n", [4, 101])
def test_one_process_agrees_with_scikit_learn(n):
    assert_close(evaluate(n, "tracked", range(n), n)[1], reference(n))


@pytest.mark.parametrize(("ranks", "n"), [(1, 101), (2, 101), (3, 101), (5, 101), (3, 4), (5, 4)])
def test_every_split_gives_the_bits_of_one_process(pool, ranks, n):
    expected = evaluate(n, "tracked", range(n), n)[0]
    for results in pool.run(ranks, every_split, ranks, n):
        assert results == dict.fromkeys(results, expected)


def test_loader_workers(pool):
    def run(rank):
        sampler = DistributedSampler(range(101), 3, rank)
        return [evaluate(101, way, sampler, 8, workers=2)[0] for way in ("tracked", "indexed")]

    assert pool.run(3, run) == [[evaluate(101, "tracked", range(101), 101)[0]] * 2] * 3


def test_a_rank_that_never_updates(pool):
    def run(rank):
        metrics = em.Accuracy(task="binary"), em.AveragePrecision(task="binary")
        for metric in metrics if rank == 0 else ():
            metric.update(SCORES, LABELS, index=range(5))
        return [metric.compute().item() for metric in metrics]

    assert_close(pool.run(2, run), [[0.8, 7 / 12]] * 2)


def test_compute_has_no_cache_for_one_rank_to_return(pool):
    def run(rank):
        metric, rows = em.Accuracy(task="binary"), [2 * rank, 2 * rank + 1]
        metric.update(SCORES[rows], LABELS[rows], index=rows)
        first = metric.compute().item()
        if rank == 0:
            metric.update(SCORES[4:], LABELS[4:], index=[4])
        return first, metric.compute().item()

    assert pool.run(2, run) == [(0.75, 0.8)] * 2


def test_ranks_in_float16_and_bfloat16_keep_their_values(pool):
    def run(rank):
        # The positive is a float16 that lies between the two bfloat16s, and equals one if it is cast to their type.
        scores, labels = [[0.751], [0.75, 0.75390625]][rank], [[1], [0, 0]][rank]
        metric = em.AveragePrecision(task="binary")
        metric.update(
            torch.tensor(scores, dtype=[torch.float16, torch.bfloat16][rank]), labels, index=[[0], [1, 2]][rank]
        )
        return metric.compute().item()

    assert pool.run(2, run) == [0.5, 0.5]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))
        self.accuracy, self.precision = em.Accuracy(task="binary"), em.AveragePrecision(task="binary")

    def forward(self, scores, labels):
        scores = scores * self.scale + self.shift
        self.accuracy(scores, labels)
        self.precision.update(scores, labels)
        return scores.sum()


def test_metrics_inside_a_module_that_ddp_wraps(pool):
    def run(rank):
        model = DistributedDataParallel(Model())  # every forward pass broadcasts rank 0's buffers
        for scores, labels in em.track(sharded(TensorDataset(SCORES, LABELS), rank, 2, batch_size=1), model):
            model(scores, labels).backward()
        return [model.module.accuracy.compute().item(), model.module.precision.compute().item()]

    assert_close(pool.run(2, run), [[0.8, 7 / 12]] * 2)
