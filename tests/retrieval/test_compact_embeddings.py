"""Packed bits, and truncations of one stored embedding."""

import pickle

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.retrieval._engine.strategies import Ranking
from tests.helpers import alone, assert_close, bits, feed
from tests.retrieval import embeddings, naive
from tests.retrieval.test_strategies import STRATEGIES

pytestmark = pytest.mark.usefixtures("no_memory_limit")
BITS, LABELS = embeddings.make("binary", 120, 256).bool().numpy(), torch.arange(120) % 11
BITS[100:] = BITS[:20]
PACKED = np.packbits(BITS, axis=1)
FORMS = {
    "uint8": PACKED,
    "int8 with an offset": (PACKED.astype(int) - 128).astype(np.int8),
    "uint64": PACKED.view(np.uint64),
    "int32": torch.from_numpy(PACKED.view(np.int32)),
    "bools": BITS,
    "lists": PACKED.tolist(),
}


def on_any_split(make, inputs):
    result = alone(make(), inputs)
    gathered = em.testing.simulate(2, lambda rank: feed(make(backend="faiss"), inputs, rank, 2).compute())
    assert bits(gathered) == [bits(result)] * 2
    return result


@pytest.mark.parametrize("codes", FORMS.values(), ids=FORMS)
def test_hamming_distances(codes):
    differing = (BITS[:, None] != BITS).sum(2)
    distances, rows = em.nearest_neighbors(codes, codes, 5, "hamming")
    assert rows.tolist() == np.argsort(differing, kind="stable")[:, :5].tolist()
    assert distances.tolist() == np.sort(differing)[:, :5].tolist()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_hamming_rankings_on_any_split(strategy, monkeypatch):
    monkeypatch.setattr(Ranking, "__iter__", STRATEGIES[strategy])
    inputs = {"embeddings": torch.from_numpy(PACKED), "labels": LABELS}
    result = on_any_split(
        lambda **more: em.RetrievalMetrics(naive.NAMES, distance="hamming", ties="index", **more), inputs
    )
    assert_close(result, naive.one_set(naive.NAMES, BITS, LABELS))


def test_a_sharded_gallery_of_truncated_bits():
    inputs = {"embeddings": torch.from_numpy(PACKED[:40]), "labels": LABELS[:40]}

    def evaluate(rank):
        metrics = em.RetrievalMetrics(["map"], distance="hamming", dims=128, ties="index", max_memory=1200)
        return feed(metrics, inputs, rank, 2).compute()

    assert_close(em.testing.simulate(2, evaluate), [naive.one_set(["map"], BITS[:40, :128], LABELS[:40])] * 2)


def test_bits_stay_packed_and_in_one_form():
    recall = em.RecallAtK(distance="hamming")
    recall.update(np.tile(BITS[:, :253], 8), LABELS)
    assert len(pickle.dumps(recall)) < 1.2 * PACKED.size * 8
    with pytest.raises(em.InputError, match="dtype of the bits"):
        recall.update(np.zeros((1, 253), np.int8), [0])
    with pytest.raises(em.InputError, match="pass embeddings > 0"):
        recall.update(torch.randn(1, 253), [0])


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot", "hamming"])
def test_truncations_equal_embeddings_that_were_cut_first(distance):
    x = torch.from_numpy(BITS) if distance == "hamming" else embeddings.make("ordinary", 120, 64)
    names, options = ["recall@1", "map"], {"distance": distance, "ties": "index"}
    expected = {
        f"{name}/dim{dim}": value
        for dim in (64, 8)
        for name, value in alone(
            em.RetrievalMetrics(names, **options), {"embeddings": x[:, :dim], "labels": LABELS}
        ).items()
    }
    inputs = {"embeddings": x, "labels": LABELS}
    result = on_any_split(lambda **more: em.RetrievalMetrics(names, dims=[8, 64], **options, **more), inputs)
    assert bits(result) == bits(expected)
    assert alone(em.RecallAtK(dims=8, **options), inputs) == expected["recall@1/dim8"]


def test_truncations_share_one_store():
    inputs = {"embeddings": embeddings.make("ordinary", 120, 64), "labels": LABELS}
    metrics = feed(em.RetrievalMetrics(["mrr"], dims=[16, 32, 64]), inputs)
    result = metrics.compute()
    assert len({id(member._state) for member in metrics.values()}) == 1
    assert_close({key: values.mean() for key, values in metrics.per_query().items() if key != "index"}, result)
    with pytest.raises(em.InputError, match="`dims` is 65, but the embeddings have only 64"):
        em.RetrievalMetrics(["mrr"], dims=[16, 65]).update(**inputs)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("unpacked", [BITS.astype(np.uint8), BITS.astype(np.int64), BITS.astype(np.int8) * 2 - 1])
def test_dims_of_an_integer_for_each_bit_warn(unpacked):
    def recall(codes, **options):
        metric = em.RecallAtK(distance="hamming", ties="index", **options)
        metric.update(codes, LABELS)
        return metric.compute()

    with pytest.warns(UserWarning, match="integers are read as packed bits"):
        recall(unpacked, dims=64)
    assert recall(unpacked) == recall(BITS)
    assert recall(PACKED, dims=64) == recall(BITS, dims=64)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("wide", [np.ndarray.tolist, lambda codes: codes.astype(np.int16)], ids=["lists", "int16"])
def test_bytes_in_wider_integers_warn_where_that_changes_the_value(wide):
    def recall(codes, **options):
        return alone(em.RecallAtK(distance="hamming", ties="index", **options), {"embeddings": codes, "labels": LABELS})

    with pytest.warns(UserWarning, match="all its bits are read, so dims=64 keeps far fewer"):
        recall(wide(PACKED), dims=64)
    with pytest.warns(UserWarning, match="all its bits are read, so a byte's sign"):
        recall(signed := wide(PACKED.view(np.int8)))
    assert recall(wide(PACKED)) == recall(torch.as_tensor(signed).to(torch.uint8)) == recall(PACKED)
    assert recall(PACKED.view(np.int64), dims=64) == recall(PACKED, dims=64)


def test_verification_takes_several_dims_and_nests_with_dots_in_its_names():
    options = {"distance": "hamming", "dims": [64, 256]}
    faces = em.VerificationMetrics(["tar@0.01"], prefix="faces/", **options)
    nested = em.MetricCollection([faces, em.RetrievalMetrics(["P.10"], ties="index", **options)])
    nested.update(PACKED, LABELS)
    found = pickle.loads(pickle.dumps(nested.clone(prefix="val/"))).compute()
    assert len(found) == 4
    for dims in (64, 256):
        tar = em.VerificationMetrics(["tar@1e-2"], distance="hamming")(BITS[:, :dims], LABELS)
        precision = em.RetrievalMetrics(["P_10"], distance="hamming", ties="index")(BITS[:, :dims], LABELS)
        assert found[f"val/faces/tar@0.01/dim{dims}"] == tar["tar@1e-2"]
        assert found[f"val/P.10/dim{dims}"] == precision["P_10"]
    nested.persistent(True)
    loaded = nested.clone(prefix="val/")
    loaded.reset()
    loaded.load_state_dict(nested.state_dict())
    assert loaded.compute() == found
    nested.compute()
    assert faces.details().keys() == {"faces/tar@0.01/dim64", "faces/tar@0.01/dim256"}
