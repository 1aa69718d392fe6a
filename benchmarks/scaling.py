"""How time, memory and traffic grow: with the data, the ranks, the backend, and on degenerate embeddings.

Each study yields the rows of a table, its header first.
"""

import statistics
import time
from functools import partial

import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from benchmarks import cases, data
from benchmarks.measure import Case, compare, sent_sizes, timed
from exactmetrics.distributed.launch import launch

KINDS = ["ordinary", "untrained", "collapsed", "nearly collapsed", "heavily duplicated", "binary"]
SLOW_KINDS = ["ordinary", "sparse", "clumps", "clumps across classes", "outlying dimensions"]
SEARCHES = {
    "recall@1 and @10, 30,000 x 128": (["recall@1", "recall@10"], 30_000, 5),
    "the same in 10 classes": (["recall@1", "recall@10"], 30_000, 3000),
    "full map, 10,000 x 128": (["map"], 10_000, 5),
    "full map in 10 classes": (["map"], 10_000, 1000),
}


def degenerate_case(key):
    kind, (names, rows, per_class), distance = key
    make = lambda scale: data.degenerate(kind, int(rows * scale), 128, max(2, int(per_class * scale)))  # noqa: E731
    return Case(kind, make, partial(cases.retrieval, names, distance=distance), {})


def degenerate(repeats, kinds=KINDS):
    """Time relative to ordinary embeddings."""
    yield "Search", *kinds
    for title, search in SEARCHES.items():
        for distance in ("l2", "cosine"):
            first, *rest = (compare(degenerate_case, (kind, search, distance), repeats)["ours"] for kind in kinds)
            yield f"{title}, {distance}", f"{first.seconds:.2f} s", *(f"{t.seconds / first.seconds:.1f}x" for t in rest)


def slow_inputs(repeats):
    """Time relative to ordinary embeddings."""
    return degenerate(repeats, SLOW_KINDS)


def indexed_accuracy(preds, target):
    return cases.loop(partial(em.Accuracy, task="multiclass", num_classes=10), 256, preds, target, indexed=True)


def forward_calls(preds, target):
    metric = em.AveragePrecision(task="binary")
    for start in range(0, len(preds), 8):
        metric(preds[start : start + 8], target[start : start + 8])
    return float(metric.compute())


GROWTH = {
    "accuracy with index=, 1 and 10 million samples": (indexed_accuracy, lambda s: data.class_logits(int(1e6 * s), 10)),
    "binary AP, 10,000 and 100,000 calls of forward": (forward_calls, lambda s: data.binary_scores(int(8e4 * s))),
}


def growth_case(title):
    return Case(title, *reversed(GROWTH[title]), {})


def growth(repeats):
    """At ten times the size."""
    yield "Work", "Usual", "Ten times", "Growth in time"
    for title in GROWTH:
        small, large = (compare(growth_case, title, 1, scale)["ours"] for scale in (1, 10))
        yield (
            title,
            *(f"{t.seconds:.2f} s, {t.megabytes:.0f} MB" for t in (small, large)),
            f"{large.seconds / small.seconds:.1f}x",
        )


def few_dimensions(dim):
    return cases.self_search(f"recall@1 and @10, 50,000 x {dim}", 50_000, dim, [1, 10], None)


# A tree in 128 dimensions takes many minutes, so it is left out there.
BACKEND_CASES = [(cases.CASES[name], ["torch", "faiss"]) for name in ("recall10", "gallery", "map_at_r")]
BACKEND_CASES += [(few_dimensions(dim), ["torch", "faiss", "kdtree"]) for dim in (3, 6, 10)]
BACKEND_CASES += [(cases.CASES["radius"], ["torch", "kdtree"])]


def backend_case(number):
    case, names = BACKEND_CASES[number]
    peers = {name: partial(case.ours, backend=name) for name in names}
    return Case(case.title, case.data, case.ours, peers, tolerance=0, uses_faiss=True)


def backends(repeats):
    """`backend="auto"` beside each choice."""
    yield "Work", "auto", "torch", "faiss", "kdtree", "auto / best"
    for number, (case, names) in enumerate(BACKEND_CASES):
        times = {side: timing.seconds for side, timing in compare(backend_case, number, repeats).items()}
        shown = (f"{times[side]:.2f} s" if side in times else "" for side in ("ours", "torch", "faiss", "kdtree"))
        yield case.title, *shown, f"{times['ours'] / min(times[b] for b in names):.2f}"


def shared_search(rank, ranks):
    x, labels = data.embeddings(60_000, 128)
    metrics = em.RetrievalMetrics(["recall@1", "recall@10"], progress=False)
    torch.distributed.barrier()
    start = time.perf_counter()
    for rows in torch.arange(rank, len(x), ranks).split(256):
        metrics.update(x[rows], labels[rows], index=rows)
    values = [float(value) for value in metrics.compute().values()]
    return time.perf_counter() - start, values


def two_ranks(repeats):
    """Processes of one thread each."""
    runs = [[max(launch(ranks, shared_search, ranks)) for ranks in (1, 2)] for _ in range(repeats)]
    assert all(values == runs[0][0][1] for run in runs for _, values in run)
    one, two = (statistics.median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    yield "Work", "One rank", "Two ranks", "Speed-up"
    yield "recall@1 and @10, 60,000 x 128", f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}x"


def sharded_search(rank, memory):
    def updated(gallery):
        metrics = em.RetrievalMetrics(["recall@10", "map"], max_memory=memory, progress=False)
        centres = torch.randn(2000, 128, generator=data.generator())
        rng = data.generator(1 + rank)
        for is_query, size in [(True, 2000), (False, gallery)]:
            for rows in torch.arange(rank, size, 4).split(1024):
                # The first 10,000 gallery rows are five for each query; the rest are distractors.
                labels = torch.where(rows < 10_000, rows % 2000, -1)
                x = torch.randn(len(rows), 128, generator=rng) + centres[labels] * (labels[:, None] >= 0)
                metrics.update(x, labels, index=rows, is_query=is_query)
        return metrics

    updated(12_000).compute()  # loads the libraries
    updating = timed(lambda: updated(1_000_000))
    computing = timed(lambda: {name: float(value) for name, value in updating.value.compute().items()})
    return updating.megabytes, computing


def sharded(repeats):
    """The fullest of 4 ranks, with 2,000 queries and a gallery of 1 million x 128, whose quarter is 128 MB."""
    yield "max_memory", "Peak of the updates", "Added by compute", "Its time on two cores"
    for memory in ("256MB", "64MB"):
        stored, ranks = zip(*launch(4, sharded_search, memory), strict=True)
        assert all(rank.value == ranks[0].value for rank in ranks)
        peak = max(rank.megabytes for rank in ranks)
        yield memory, f"{max(stored):.0f} MB", f"{peak:.0f} MB", f"{max(rank.seconds for rank in ranks):.1f} s"


def large_classes(rank, memory):
    def evaluate(x, labels):
        metrics = em.RetrievalMetrics(["map"], max_memory=memory, progress=False)
        for rows in torch.arange(rank, len(x), 2).split(256):
            metrics.update(x[rows], labels[rows], index=rows)
        return float(metrics.compute()["map"])

    x, labels = data.embeddings(10_000, 512, per_class=1000)
    evaluate(x[:500], labels[:500])  # loads the libraries
    return timed(lambda: evaluate(x, labels))


def sharded_map(repeats):
    """Full map of 10,000 x 512 in 10 classes, on 2 ranks. In 32 MB its 20 MB of embeddings stay sharded."""
    yield "Gathered", "Sharded", "Ratio"
    runs = [[launch(2, large_classes, memory)[0] for memory in (None, "32MB")] for _ in range(repeats)]
    assert len({timing.value for run in runs for timing in run}) == 1
    whole, apart = (statistics.median(timing.seconds for timing in side) for side in zip(*runs, strict=True))
    yield f"{whole:.2f} s", f"{apart:.2f} s", f"{apart / whole:.1f}x"


def traffic(way, ranks, logits, labels, rank):
    """A simulated rank's value, and the collectives and bytes that it puts into one `compute`."""
    metric = em.Accuracy(task="multiclass", num_classes=logits.shape[1], average="macro")
    loader = DataLoader(range(len(labels)), 64, sampler=DistributedSampler(labels, ranks, rank, shuffle=False))
    for rows in em.track(loader, metric) if way == "track" else loader:
        metric.update(logits[rows], labels[rows], index=rows if way == "index=" else None)
    sent = sent_sizes()
    return float(metric.compute()), len(sent), sum(sent)


def stock_collectives(rank):
    metric, calls = torchmetrics.Accuracy(task="multiclass", num_classes=100, average="macro"), []
    metric.update(*data.class_logits(64, 100))
    for name in ("all_gather", "barrier"):
        collective = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *a, call=collective, **k: calls.append(call) or call(*a, **k))
    metric.compute()
    return len(calls)


def many_ranks(repeats):
    """Macro accuracy of 1,000,003 samples in 100 classes, on simulated ranks."""
    inputs = data.class_logits(1_000_003, 100)
    expected = cases.loop(partial(em.Accuracy, task="multiclass", num_classes=100, average="macro"), 2**16, *inputs)
    yield "Ranks", "Rows by", "Same bits as one process", "Collectives", "Bytes sent by a rank", "Bytes per sample"
    for ranks in (8, 1024):
        for way in ("track", "index="):
            results = em.testing.simulate(ranks, partial(traffic, way, ranks, *inputs))
            values, calls, sizes = zip(*results, strict=True)
            assert set(values) == {expected}
            per_sample = f"{sum(sizes) / len(inputs[1]):.1f}" if way == "index=" else ""
            yield f"{ranks:,}", f"`{way}`", "yes", max(calls), f"{max(sizes):,}", per_sample
    yield 2, "TorchMetrics", "", launch(2, stock_collectives)[0], "", ""


STUDIES = {
    study.__name__: study
    for study in (degenerate, slow_inputs, growth, backends, two_ranks, sharded, sharded_map, many_ranks)
}
