"""Nearest-neighbour search on a device."""

import math

import pytest
import torch

import exactmetrics as em
from exactmetrics.kernels.powers import square_roots
from tests.helpers import bits


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
def test_tf32_and_autocast_do_not_change_retrieval(cuda, distance):
    def evaluate(device):
        generator = torch.Generator().manual_seed(0)
        embeddings = (100 + torch.randn(3000, 128, generator=generator)).to(device)
        metrics = em.RetrievalMetrics(["recall@1", "recall@10", "map"], distance=distance, backend="torch").to(device)
        metrics.update(embeddings, torch.arange(3000, device=device) % 300)
        return bits([metrics.compute(), em.nearest_neighbors(embeddings[:500], embeddings, 5, distance, "torch")])

    expected, precision = evaluate("cpu"), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            assert evaluate(cuda) == expected
    finally:
        torch.set_float32_matmul_precision(precision)


def searched(device, distance, embeddings, **options):
    """The results of all three strategies. The neighbours come with their distances."""
    embeddings, found = embeddings.to(device), []
    for names, classes in (["recall@1", "recall@10"], 200), (["map@r"], 20), (["map"], 3), (["map"], 200):
        metrics = em.RetrievalMetrics(names, distance=distance, **options).to(device)
        for batch in zip(embeddings.chunk(20), (torch.arange(600, device=device) % classes).chunk(20), strict=True):
            metrics.update(*batch)
        found.append(metrics.compute())
    return bits([found, em.nearest_neighbors(embeddings[:100], embeddings, 5, distance, "torch")])


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("kind", ["floats", "codes", "nearly equal"])
def test_a_deterministic_search_has_the_bits_of_the_cpu(cuda, deterministic, distance, kind):
    x = torch.randn(600, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x = {"floats": x.float(), "codes": x.mul(2).round(), "nearly equal": x[:50].repeat(12, 1) + 1e-15 * x}[kind]
    options = {"max_memory": "8MB", "ties": "pessimistic" if kind == "codes" else "index"}
    assert searched(cuda, distance, x, **options) == searched("cpu", distance, x, **options)


@pytest.mark.parametrize(("distance", "kind"), [("cosine", "floats"), ("l2", "codes"), ("dot", "nearly equal")])
def test_verification_has_the_bits_of_the_cpu(cuda, deterministic, distance, kind):
    x = torch.randn(400, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x = {"floats": x.float(), "codes": x.mul(2).round(), "nearly equal": x[:50].repeat(8, 1) + 1e-15 * x}[kind]

    def evaluate(device, names):
        metrics = em.VerificationMetrics(names, distance=distance, max_memory="4MB").to(device)
        metrics.update(x.to(device), torch.arange(400, device=device) % 40)
        return bits(metrics.compute()), metrics.details()

    for names in ["tar@1e-3"], ["eer", "auc"]:
        assert evaluate(cuda, names) == evaluate("cpu", names)


def test_roots_are_correctly_rounded(cuda):
    values = torch.rand(10_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = list(map(math.sqrt, values.tolist()))
    assert [square_roots(values.to(device, copy=True)).tolist() for device in ("cpu", cuda)] == [expected] * 2
