"""Where a metric keeps its state and puts its result."""

import torch

import exactmetrics as em


def test_compute_on_cpu_keeps_rows_off_the_gpu(cuda):
    scores, labels = torch.rand(10**6, device=cuda), torch.randint(2, (10**6,), device=cuda)
    metric, before = em.AveragePrecision(task="binary", compute_on_cpu=True).to(cuda), torch.cuda.memory_allocated()
    metric.update(scores, labels)
    assert torch.cuda.memory_allocated() - before < 2**16
    assert metric.compute().is_cuda
