"""TorchMetrics' retrieval classes."""

import itertools

import pytest
import torch
import torchmetrics

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, take

CLASSES = ["MAP", "MRR", "NormalizedDCG", "Recall", "Precision", "RPrecision", "HitRate"]


def rows(shape=(120,), grades=2):
    rng = torch.Generator().manual_seed(0)
    return {
        "preds": torch.rand(shape, generator=rng) + 0.1,
        "target": torch.randint(grades, shape, generator=rng) * (torch.rand(shape, generator=rng) < 0.4),
        "indexes": torch.randint(20, shape, generator=rng),
    }


@pytest.mark.parametrize("name", CLASSES)
def test_options_agree_with_torchmetrics(name):
    inputs = rows((40, 3), grades=4 if name == "NormalizedDCG" else 2)
    inputs["target"][::7, 1] = -100
    depths = [{}] if name == "RPrecision" else [{}, {"top_k": 2}, {"top_k": 9}]
    depths += [{"top_k": 6, "adaptive_k": True}] * (name == "Precision")
    aggregations = ["mean", "median", "min", "max", lambda values, dim: values.square().sum()]
    for depth, action, aggregation in itertools.product(depths, ["neg", "pos", "skip"], aggregations):
        options = {"empty_target_action": action, "ignore_index": -100, "aggregation": aggregation, **depth}
        ours, theirs = (getattr(package, f"Retrieval{name}")(**options) for package in (em, torchmetrics.retrieval))
        assert_close(alone(ours, inputs), alone(theirs, inputs), 1e-6)


@pytest.mark.parametrize("make", [em.RetrievalMAP, em.RetrievalRecall, em.RetrievalMRR])
def test_scores_below_zero_rank_as_any_other(make):
    assert make()([-0.5, -2, -3], [1, 0, 0], [0, 0, 0]) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_ties_go_by_id_in_any_order(dtype):
    inputs = {"preds": torch.tensor([0.0, -0.0, 0.0], dtype=dtype), "target": torch.tensor([0, 1, 0])}
    inputs |= {"indexes": torch.zeros(3, dtype=torch.int64), "index": torch.arange(3)}
    assert {float(alone(em.RetrievalMRR(), take(inputs, order))) for order in itertools.permutations(range(3))} == {0.5}


def test_infinite_scores():
    assert em.RetrievalMRR()(torch.tensor([-torch.inf, torch.inf, 0, -torch.inf]), [1, 0, 0, 1], [0, 0, 0, 1]) == 2 / 3


def test_rows_of_candidates_that_differ_in_length_and_string_queries():
    inputs = rows()
    expected = bits(alone(em.RetrievalMAP(), inputs))
    metric = em.RetrievalMAP()
    metric.update(**{name: x[:60].view(20, 3) for name, x in inputs.items()})
    assert bits(alone(metric, {name: x[60:].view(15, 4) for name, x in inputs.items()})) == expected
    assert bits(alone(em.RetrievalMAP(), {**inputs, "indexes": [f"q{q}" for q in inputs["indexes"]]})) == expected


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"indexes": None}, "`indexes` is missing.*which query.*own id"),
        ({"index": [4, 4]}, "`index` holds the query ids"),
        ({"preds": [0.5, torch.nan]}, "row 1 of this batch holds nan"),
        ({"target": [0, 2]}, "0 or 1.*holds 2"),
        ({"indexes": [4]}, r"one shape.*\(2,\).*\(1,\)"),
    ],
)
def test_bad_input(inputs, message):
    with pytest.raises(em.InputError, match=message):
        em.RetrievalMAP().update(**{"preds": [0.5, 0.2], "target": [0, 1], "indexes": [4, 4], **inputs})


def test_a_query_without_a_positive_can_be_an_error():
    metric = em.RetrievalMAP(empty_target_action="error")
    metric.update([0.5, 0.2], [1, 0], [3, 8])
    with pytest.raises(em.InputError, match="Query 8 has no positive"):
        metric.compute()


def test_index_in_place_of_indexes():
    with pytest.raises(em.InputError, match="`indexes` says which query"):
        em.RetrievalMAP().update([0.5, 0.2], [0, 1], index=[4, 4])
