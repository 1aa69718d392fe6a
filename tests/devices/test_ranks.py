"""Several processes with CUDA tensors, under gloo and NCCL. On the stand-in, gloo is passed off as NCCL."""

import gc
import time
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import exactmetrics as em
from exactmetrics.distributed import transport
from tests.catalogue.table import TABLE
from tests.devices.helpers import WAYS, on
from tests.helpers import bits, feed

BACKENDS = ["nccl", "cpu:gloo,cuda:nccl", "gloo"]


@pytest.fixture(params=BACKENDS)
def backend(request, cuda):
    if "nccl" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    return request.param


def own_gpu():
    """On the stand-in, "cuda" without an index is always the first GPU."""
    return f"cuda:{torch.cuda.current_device()}"


def evaluate_rows(rank, ranks, numbers, options):
    device = own_gpu()

    def evaluate(row, way):
        return bits(feed(row.make(**options).to(device), on(device, row.inputs()), rank, ranks, way, 14).compute())

    return {str(TABLE[number]): evaluate(TABLE[number], WAYS[1 + number % 2]) for number in numbers}


@pytest.mark.parametrize("compute_on_cpu", [False, True], ids=["on the device", "compute_on_cpu"])
def test_the_catalogue_under_each_backend(pool, backend, compute_on_cpu, pytestconfig):
    numbers, options = range(len(TABLE)), {"compute_on_cpu": compute_on_cpu}
    if pytestconfig.getoption("standin"):  # it is slow, so the six runs take every seventh row each
        numbers = numbers[BACKENDS.index(backend) + 3 * compute_on_cpu :: 7]
    expected = pool.run(1, evaluate_rows, 1, numbers, options, backend=backend, timeout=300)
    assert pool.run(2, evaluate_rows, 2, numbers, options, backend=backend, timeout=300) == expected * 2


@pytest.mark.hardware
def test_all_gather_and_its_gradient(pool, backend):
    def run(rank):
        x = torch.full((2 * rank, 3), 1.0, device="cuda", requires_grad=True)
        mixed = torch.tensor([rank], device=["cpu", "cuda"][rank])
        gathered, numbers, names = em.all_gather((x, mixed, [str(rank)]))
        (gathered.sum() * (rank + 1)).backward()
        assert (gathered.device, numbers.device) == (x.device, mixed.device)
        return gathered.tolist(), numbers.tolist(), names, x.grad.tolist()

    common = [[1.0] * 3] * 2, [0, 1], ["0", "1"]
    assert pool.run(2, run, backend=backend) == [(*common, []), (*common, [[3.0] * 3] * 2)]


@pytest.mark.parametrize("backend", ["nccl"], indirect=True)
@pytest.mark.parametrize("second", ["device", "host", "no rows"])
def test_a_weighted_area_wherever_the_other_rank_has_its_rows(pool, backend, second):
    def evaluate(rank, ranks):
        generator, ids = torch.Generator().manual_seed(0), torch.arange(60)
        scores = torch.randint(9, (60, 3), generator=generator) / 8
        weights = torch.where(ids < 30, 2.0, torch.rand(60, generator=generator) * 1e-9)  # the ranks' places differ
        metric = em.MulticlassAUROC(3, compute_on_cpu=rank == 1 and second == "host").to(own_gpu())
        rows = ids.chunk(ranks)[rank] if second != "no rows" else ids[: 60 * (rank == 0)]
        if len(rows):
            metric.update(*on(own_gpu(), (scores[rows], rows % 3)), index=rows, sample_weight=weights[rows])
        return bits(metric.compute())

    assert pool.run(2, evaluate, 2, backend=backend) == pool.run(1, evaluate, 1, backend=backend) * 2


def retrieval_inputs(n=600):
    generator = torch.Generator().manual_seed(0)
    return {"embeddings": torch.randn(n, 512, generator=generator), "labels": torch.arange(n) % 50}


@pytest.mark.parametrize("backend", ["nccl"], indirect=True)
def test_compute_on_cpu_passes_through_the_gpu_in_slices(pool, backend):
    def evaluate(rank, ranks):
        inputs, peaks, results = retrieval_inputs(), [], []
        metrics = [
            (em.RecallAtK(k=1, compute_on_cpu=True), inputs),
            (em.Collect(compute_on_cpu=True), inputs),
            (em.MeanSquaredError(compute_on_cpu=True), dict.fromkeys(["preds", "target"], torch.arange(20_000.0))),
            (
                em.ConfusionMatrix(task="multiclass", num_classes=300, compute_on_cpu=True),
                dict.fromkeys(["preds", "target"], inputs["labels"]),
            ),
        ]
        for metric, data in metrics:
            feed(metric, on(own_gpu(), data), rank, ranks, "indexed", 5000)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with mock.patch.object(transport, "STAGED_BYTES", 2**16):
                results.append(bits(metric.compute()))
            peaks.append(torch.cuda.max_memory_allocated() - before)
        return results, max(peaks)

    ((expected, _),) = pool.run(1, evaluate, 1, backend=backend)
    for results, peak in pool.run(2, evaluate, 2, backend=backend):
        assert results == expected
        assert peak < 3 * 2**16  # of more than 2**20 bytes


@pytest.mark.parametrize("backend", ["nccl"], indirect=True)
@pytest.mark.parametrize("holders", [(0, 1), (0,)], ids=["all have rows", "one has none"])
def test_a_metric_that_was_never_moved_needs_no_set_device(pool, backend, holders):
    def evaluate(rank):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_device(0)  # as it is at the start of a process
        _checkpoint = torch.ones(1, device="cuda:0") if rank in holders else None  # loaded without map_location
        batch = torch.tensor([rank, 1], device=f"cuda:{rank}")
        metrics = em.MetricCollection([em.Accuracy(task="binary"), em.Recall(task="binary")])
        for step in range(2 * (rank in holders)):  # the second goes to only one metric of the group
            metrics.update(batch, torch.ones_like(batch), index=batch.new_tensor([0, 1]) + 2 * rank + 4 * step)
        return {name: value.item() for name, value in metrics.compute().items()}

    value = 0.75 if 1 in holders else 0.5
    assert pool.run(2, evaluate, backend=backend) == [{"BinaryAccuracy": value, "BinaryRecall": value}] * 2


class Stalling(em.MeanMetric):
    def finish(self, data):
        time.sleep(2.5 * dist.get_rank())
        return super().finish(data)


@pytest.mark.parametrize("backend", ["nccl"], indirect=True)
@pytest.mark.parametrize("timeout", [None, 1, 60])
def test_a_rank_that_stalls_gives_an_error_before_the_watchdog_strikes(pool, backend, timeout):
    def run(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        metric = Stalling(process_group=group, timeout=timeout).to(own_gpu())
        metric.update(torch.ones(1, device=own_gpu()), index=[rank])
        with pytest.raises(em.SyncError) if rank == 0 else suppress(em.SyncError) as caught:
            metric.compute()
        return caught and str(caught.value)

    message = pool.run(2, run, backend=backend, may_die=[1])[0]  # NCCL may report the late rank's connection broken
    assert ("Raise `timeout=`" if timeout == 1 else "Raise the timeout of the process group") in message
