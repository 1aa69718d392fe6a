"""CUDA and NCCL over the whole table, and what the meta device can show of that on any machine."""

import pytest
import torch
import torch.distributed as dist

import exactmetrics as em
from exactmetrics._nested import leaves
from exactmetrics.core.state import config
from exactmetrics.distributed import transport
from tests.catalogue.table import TABLE
from tests.catalogue.test_statistics import by_unit, has_no_interval, random_weights, takes_real_weights
from tests.helpers import alone, assert_close, bits, feed
from tests.kernels.test_versions import CASES, check_versions_agree
from tests.wrappers import stock

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
every_row = pytest.mark.parametrize("row", TABLE, ids=str)
WAYS = ["anonymous", "indexed", "tracked"]


def validates(row):
    return "validate_args" in config.parameters(type(row.make())) and "validate_args" not in row.kwargs


unvalidated_rows = pytest.mark.parametrize("row", list(filter(validates, TABLE)), ids=str)


def on(device, inputs):
    return {name: column.to(device) if torch.is_tensor(column) else column for name, column in inputs.items()}


def update_in_every_way(row, device, watch=lambda call: call()):
    """Two full batches and a padded one, as the second of two ranks."""
    for way in WAYS:
        metric = row.make(validate_args=False).to(device)
        update = metric.update
        metric.update = lambda update=update, **batch: watch(lambda: update(**batch))
        feed(metric, on(device, row.inputs(n=21)), rank=1, ranks=2, way=way, batch_size=4)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_references_bits_on_a_gpu(name):
    check_versions_agree(name, "cuda")


@unvalidated_rows
def test_update_reads_no_value_without_validation(row):
    update_in_every_way(row, "meta")  # a meta tensor has no values, so whatever would wait for one raises


def test_the_meta_device_shows_a_wait():
    with pytest.raises((RuntimeError, NotImplementedError), match=r"[Mm]eta"):
        em.Accuracy(task="binary").update(torch.rand(3, device="meta"), torch.ones(3, device="meta"))


@pytest.mark.parametrize(
    ("backends", "header", "payload"),
    [
        ("cpu:gloo,meta:nccl", "cpu", "meta"),
        ("cpu:gloo,meta:gloo", "cpu", "cpu"),
        ("cpu:gloo", "cpu", "cpu"),
        ("meta:nccl", "meta", "meta"),
    ],
)
def test_where_bytes_are_staged(pool, backends, header, payload):
    def run(rank):
        with pytest.MonkeyPatch.context() as patch:  # the meta device stands in for a GPU
            patch.setattr(dist, "get_backend_config", lambda group: backends)
            link = transport.connect(device=torch.device("meta"))
        return link.device.type, link.near(torch.device("meta")).device.type

    assert pool.run(2, run) == [(header, payload)] * 2


@needs_gpu
@unvalidated_rows
def test_update_does_not_wait_for_the_gpu(row):
    def watch(call):
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    update_in_every_way(row, "cuda", watch)


@needs_gpu
@every_row
def test_the_gpu_agrees_with_the_cpu_and_with_itself(row):
    inputs = on("cuda", row.inputs())
    expected = alone(row.make().cuda(), inputs)
    assert_close(expected, alone(row.make(), row.inputs()))  # exp and log may differ in their last bits
    for way in WAYS[1:]:
        assert bits(feed(row.make().cuda(), inputs, way=way).compute()) == bits(expected)


@needs_gpu
@pytest.mark.parametrize("row", [row for row in TABLE if row.cls is not em.Collect], ids=str)
@pytest.mark.filterwarnings("ignore:.*(hold no|undefined in|clusters)")
def test_statistics_on_the_gpu_agree_with_the_cpu(row):
    def evaluate(device):
        inputs = row.inputs()
        keys = by_unit(inputs, torch.arange(99))
        weights = random_weights(inputs, whole=not takes_real_weights(row)).float()
        metric, annotations = row.make().to(device), on(device, {"sample_weight": weights, "cluster": keys})
        metric.update(**on(device, inputs), **annotations, slices={"odd": (keys % 2).to(device)})
        found = [metric.compute(), em.by_slice(metric)]
        if not has_no_interval(row):
            found += [
                each.low
                for _, each in leaves([em.interval(metric, replicates=3), em.compare(metric, metric, replicates=3)])
            ]
        return found

    assert_close(evaluate("cuda"), evaluate("cpu"))


@needs_gpu
@pytest.mark.parametrize("case", stock.REDUCED + stock.REPLAYED, ids=lambda case: case[0])
@pytest.mark.filterwarnings("ignore:Metric `", "ignore:Sparse invariant")
def test_the_generated_classes_on_the_gpu(case):
    make, _, inputs = stock.made(case)
    expected = alone(make(), inputs)
    found = [feed(make().cuda(), on("cuda", inputs), way=way, batch_size=3).compute() for way in WAYS[1:]]
    assert bits(found[0]) == bits(found[1])
    assert_close(found[0], expected, 1e-3)  # convolutions may run in TF32


@needs_gpu
def test_compute_on_cpu_keeps_rows_off_the_gpu():
    scores, labels = torch.rand(10**6, device="cuda"), torch.randint(2, (10**6,), device="cuda")
    metric, before = em.AveragePrecision(task="binary", compute_on_cpu=True).cuda(), torch.cuda.memory_allocated()
    metric.update(scores, labels)
    assert torch.cuda.memory_allocated() - before < 2**16
    assert metric.compute().is_cuda


@needs_gpu
@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
def test_tf32_and_autocast_do_not_change_retrieval(distance):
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
            assert evaluate("cuda") == expected
    finally:
        torch.set_float32_matmul_precision(precision)


def whole_table(rank, ranks, options):
    return [
        bits(feed(row.make(**options).cuda(), on("cuda", row.inputs()), rank, ranks, WAYS[1 + number % 2]).compute())
        for number, row in enumerate(TABLE)
    ]


@needs_gpu
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "gloo"])
@pytest.mark.parametrize("options", [{}, {"compute_on_cpu": True}], ids=["on the device", "compute_on_cpu"])
def test_the_table_under_each_backend(pool, backend, options):
    ranks = 2 if backend == "gloo" else min(torch.cuda.device_count(), 4)
    expected = pool.run(1, whole_table, 1, options, backend=backend, timeout=300)
    assert pool.run(ranks, whole_table, ranks, options, backend=backend, timeout=300) == expected * ranks


@needs_gpu
@pytest.mark.parametrize(
    "backend", ["gloo", *(pytest.param(name, marks=needs_two_gpus) for name in ("nccl", "cpu:gloo,cuda:nccl"))]
)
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
