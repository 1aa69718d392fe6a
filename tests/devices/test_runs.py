"""`RunMetrics` with scores on a device, and ids there or in lists."""

import pytest
import torch

import exactmetrics as em


@pytest.mark.parametrize("spell", [int, str])
@pytest.mark.parametrize("validate_args", [True, "deferred"])
def test_the_top_k_of_each_query(device, deterministic, tmp_path, spell, validate_args):
    qrels = {spell(query): {query: 1} for query in range(4)}
    top = torch.tensor([[3.0, 2, 1, 0]] * 3, device=device).topk(2)
    queries = torch.arange(3, device=device) if spell is int else ["0", "1", "2"]
    metrics = em.RunMetrics(["mrr"], qrels, validate_args=validate_args).to(device)
    assert metrics(queries, top.indices, top.values, sample_weight=[1, 2, 0])["mrr"].item() == pytest.approx(2 / 3)
    metrics.update(spell(3), [], [])
    assert metrics.compute()["mrr"].item() == 0.5
    em.write_run(tmp_path / "run", queries, top.indices, top.values)
    assert em.read_run(tmp_path / "run")[2].tolist() == [3, 2] * 3
