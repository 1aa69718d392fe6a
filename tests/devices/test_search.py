"""Nearest-neighbour search on a device."""

import pytest
import torch

import exactmetrics as em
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
