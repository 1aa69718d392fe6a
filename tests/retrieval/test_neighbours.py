"""Every backend against brute force, above the size at which FAISS turns to a matrix product."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.search import DISTANCES, Space, Vectors
from exactmetrics.search.estimates import Estimator
from exactmetrics.search.sketch import principal_axes
from exactmetrics.search.tiles import Tile
from tests.helpers import alone, assert_close, bits
from tests.retrieval import embeddings, naive

BACKENDS = ["torch", "faiss", "kdtree", "auto"]


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("kind", embeddings.KINDS)
def test_backends_agree_with_brute_force(kind, distance):
    x = embeddings.make(kind, 1030, 128)
    results = [em.nearest_neighbors(x, x, 4, distance, backend) for backend in ("torch", "faiss")]
    assert bits(results[0]) == bits(results[1])
    asked = torch.arange(0, 1030, 47)
    asked = asked[x[asked].abs().amax(1) < 1e6] if kind == "spiked" else asked
    assert bits(em.nearest_neighbors(x[asked], x, 4, distance, "kdtree")) == bits([part[asked] for part in results[0]])
    rows = naive.wide(x)
    for query in asked.tolist()[:: 4 if distance == "cosine" else 1]:
        expected = np.argsort(naive.distances(rows[query], rows, distance), kind="stable")[:4]
        assert results[0][1][query].tolist() == expected.tolist()


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("kind", embeddings.KINDS)
def test_estimates_hold_their_bound(kind, distance):
    x, numbers = embeddings.make(kind, 120, 33), np.arange(60)
    sides = Vectors([x[:60] * 3]), Vectors([x[60:]])
    space = Space(
        *sides, DISTANCES[distance]([(*side.extent, side.signs_only) for side in sides]), 2**26, torch.device("cpu")
    )
    full = Estimator(space)
    keys = full.estimated(space.keys(np.repeat(numbers, 60), np.tile(numbers, 60))).reshape(60, 60)
    axes = principal_axes(full)
    for estimator in (full, full.coarse(), full.sketched(axes[:, :4]), full.sketched(axes)):
        for dtype in (estimator.dtype, torch.float64):
            tile = Tile.of(*(estimator.operand(side, numbers, dtype) for side in ("queries", "gallery")))
            low = tile.values.double().numpy()
            assert (low <= keys).all()
            assert (keys <= low + tile.query_slack[:, None] + tile.row_slack).all()


@pytest.mark.parametrize(("precision", "kept_bits"), [("high", 10), ("medium", 7)])
def test_results_survive_products_of_lower_precision(precision, kept_bits, monkeypatch):
    """Stands in for hardware that cuts float32 inputs to TF32 or bfloat16."""
    inputs = {"embeddings": embeddings.make("ordinary", 600, 16), "labels": torch.arange(600) % 150}

    def run():
        x = inputs["embeddings"]
        return bits([alone(em.RetrievalMetrics(["map", "recall@1"]), inputs), em.nearest_neighbors(x, x, 9)])

    def cut(matrix):
        mask = -(1 << 23 - kept_bits)
        return (
            (matrix.contiguous().view(torch.int32) & mask).view(torch.float32) if matrix.element_size() == 4 else matrix
        )

    expected, mm = run(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: mm(cut(a), cut(b), out=out))
    assert run() != expected  # unannounced, the cut does harm
    torch.set_float32_matmul_precision(precision)
    try:
        assert run() == expected
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("backend", BACKENDS)
def test_pairs_far_from_the_origin_find_each_other(backend):
    x = torch.full((1000, 128), 4096.0)
    x[:, 0] += torch.arange(1000) // 2 * 4 + torch.arange(1000) % 2
    assert alone(em.RecallAtK(backend=backend), {"embeddings": x, "labels": torch.arange(1000) // 2}) == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
def test_float64_of_any_magnitude(backend, distance):
    x = torch.randn(80, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = em.nearest_neighbors(x, x, 5, distance)[1]
    for scale in (2.0**-1000, 2.0**-300, 2.0**300, 2.0**1000):
        assert torch.equal(em.nearest_neighbors(x * scale, x * scale, 5, distance, backend)[1], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.bool])
def test_narrow_dtypes_give_the_result_of_their_values(dtype):
    x = (embeddings.make("ordinary", 90, 9).abs() * 3 - 1).clamp(min=0).to(dtype)
    assert bits(em.nearest_neighbors(x, x, 5)) == bits(em.nearest_neighbors(x.double(), x.double(), 5))


def test_values_are_distances_or_similarities():
    queries, gallery = embeddings.make("ordinary", 7, 6).double(), embeddings.make("ordinary", 9, 6, seed=1).double()
    unit = torch.nn.functional.normalize
    for distance, matrix in [
        ("l2", -(queries[:, None] - gallery).norm(dim=2)),
        ("dot", queries @ gallery.T),
        ("cosine", unit(queries) @ unit(gallery).T),
    ]:
        before = queries.clone()
        values, rows = em.nearest_neighbors(queries, gallery, 50, distance)
        best = matrix.sort(descending=True)
        assert_close([values, rows], [best.values * (-1 if distance == "l2" else 1), best.indices])
        assert torch.equal(queries, before)
    assert em.nearest_neighbors(queries[:0], gallery, 3)[1].shape == (0, 3)


@pytest.mark.usefixtures("no_memory_limit")
def test_a_tree_serves_low_dimensions_and_many_panels():
    x, labels = embeddings.make("ordinary", 5000, 2), torch.arange(5000) % 7
    results = [
        bits(alone(em.RecallAtK(3, **options), {"embeddings": x, "labels": labels}))
        for options in [{}, {"backend": "torch"}, {"backend": "kdtree", "max_memory": "1MB"}]
    ]
    assert results == [results[0]] * 3


@pytest.mark.usefixtures("several_threads")
@pytest.mark.parametrize(("dim", "classes"), [(2, 1000), (2, 40), (16, 2)])
def test_threads_change_no_bit(dim, classes):
    inputs = {"embeddings": embeddings.make("ordinary", 2100, dim), "labels": torch.arange(2100) % classes}

    def run():
        tree = alone(em.RecallAtK(3, backend="kdtree"), inputs) if dim == 2 else None
        return bits([alone(em.RetrievalMetrics(["map", "recall@1"]), inputs), tree])

    threaded = run()
    torch.set_num_threads(1)
    assert run() == threaded


def test_without_faiss():
    program = """
import sys
sys.modules["faiss"] = None
import exactmetrics as em
assert em.RecallAtK()([[0.0], [1.0]], [5, 5]) == 1
try:
    em.RecallAtK(backend="faiss")
except em.InputError as error:
    print(error)
"""
    assert (
        "faiss-cpu"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    )
