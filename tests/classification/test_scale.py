"""What is kept and what is moved, and the code that only large inputs reach."""

import tracemalloc

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.classification._shared import counting, kept_scores, samplewise, threshold_counts
from exactmetrics.distributed import Peers, codec
from exactmetrics.kernels import sorted_counts, threads
from tests.classification import reference
from tests.classification.samples import draw
from tests.helpers import alone, assert_close, bits, feed


def stored_bytes(metric):
    return metric.snapshot()["state"].nbytes


@pytest.mark.parametrize("classes", [19, 150])
def test_a_thousand_indexed_images_keep_a_few_megabytes(classes):
    preds, target = torch.randint(classes, (2, 4, 512, 512), generator=torch.Generator().manual_seed(0))
    metric, sizes = em.MulticlassJaccardIndex(classes), []
    for step in range(2):
        metric.update(preds, target, index=torch.arange(4) + 4 * step)
        sizes.append(stored_bytes(metric))
    assert (sizes[1] - sizes[0]) / 4 * 1000 < 3e6


def test_large_batches_leave_few_small_arrays_on_the_heap():
    """Each one that stayed would pin megabytes of freed temporaries."""
    masks = torch.randint(150, (2, 128, 128), generator=torch.Generator().manual_seed(0))
    metric, whole = em.MulticlassJaccardIndex(150), em.MulticlassJaccardIndex(150)
    for step in range(20):
        metric.update(masks, masks.roll(step % 2, 0), index=[2 * step, 2 * step + 1])
        whole.update(masks, masks.roll(step % 2, 0))
        assert sum(len(stream.chunks) for stream in metric._state.streams) <= 2
    assert bits(metric.compute()) == bits(whole.compute())


@pytest.mark.parametrize(("average", "bytes_per_sentence"), [("micro", 50), ("macro", 600)])
def test_samplewise_state_does_not_grow_with_the_vocabulary(average, bytes_per_sentence):
    tokens = torch.randint(32_000, (200, 64), generator=torch.Generator().manual_seed(0))
    metric = em.MulticlassAccuracy(32_000, average=average, multidim_average="samplewise")
    metric.update(tokens, tokens)
    assert stored_bytes(metric) < 200 * bytes_per_sentence
    tracemalloc.start()
    values, (_, peak) = metric.compute(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert values.tolist() == [1] * 200
    assert peak < 10e6


@pytest.mark.parametrize("family", ["Accuracy", "Specificity", "StatScores"])
@pytest.mark.parametrize("average", ["micro", "macro", "weighted", None])
def test_every_form_of_samplewise_rows_gives_the_same_bits(family, average, monkeypatch):
    options = {"num_classes": 40, "average": average, "multidim_average": "samplewise", "ignore_index": -1, "top_k": 2}
    make, rng = getattr(em, f"Multiclass{family}"), np.random.default_rng(0)
    batches = [draw(rng, 4, "multiclass", options, "logits", shape) for shape in [(9,), (9,), (3, 4), (60,), (20,)]]
    with monkeypatch.context() as patch:
        patch.setattr(counting, "_FEW_CLASSES", 100)  # every sample keeps counts by class, as in version 0.1.0
        by_class = make(**options)
        snapshots = []
        for number, batch in enumerate(batches):
            by_class.update(**batch, index=torch.arange(4) * 5 + number)
            snapshots.append(by_class.snapshot())
    monkeypatch.setattr(samplewise, "_BLOCK", 100)

    def evaluate(rank):
        metric = make(**options)
        if rank == 0:
            metric.restore(snapshots[0])
        for number in range(1 + rank, 5, 2):
            metric.update(**batches[number], index=torch.arange(4) * 5 + number)
        return bits(metric.compute())

    assert em.testing.simulate(2, evaluate) == [bits(by_class.compute())] * 2


@pytest.mark.parametrize("classes", [19, 300])
def test_miou_of_padded_ranks(classes):
    options = {"num_classes": classes, "ignore_index": -1}
    inputs = draw(np.random.default_rng(0), 5, "multiclass", options, "logits", (24, 24))

    def evaluate(rank):
        return feed(em.MulticlassJaccardIndex(**options), inputs, rank, 2, "indexed", batch_size=2).compute()

    for result in em.testing.simulate(2, evaluate):
        assert_close(result, reference.value("MulticlassJaccardIndex", options, **inputs))


@pytest.mark.parametrize(
    "metric",
    [em.MulticlassF1Score(4), em.MulticlassAUROC(4, thresholds=20), em.MulticlassCalibrationError(4)],
    ids=str,
)
def test_a_tracked_state_has_constant_size(metric):
    sizes = []
    for samples in 100, 3000:
        metric.reset()
        feed(metric, draw(np.random.default_rng(0), samples, "multiclass", {}), batch_size=100)
        sizes.append(stored_bytes(metric))
    assert sizes[1] <= sizes[0] + 16


@pytest.mark.parametrize("scores", ["probabilities", "logits"])
def test_exact_areas_move_a_few_numbers_per_sample_whatever_the_classes(scores, monkeypatch):
    inputs, moved = draw(np.random.default_rng(0), 2000, "multiclass", {"num_classes": 100}, scores), []
    for name, size in ("gather", lambda value: len(codec.encode(value))), ("reduce", lambda values: values.nbytes):

        def counted(peers, value, *args, size=size, original=getattr(Peers, name), **kwargs):  # noqa: B008
            moved.append(size(value) if peers.rank == 0 else 0)
            return original(peers, value, *args, **kwargs)

        monkeypatch.setattr(Peers, name, counted)
    em.testing.simulate(2, lambda rank: feed(em.MulticlassAUROC(100), inputs, rank, 2, batch_size=500).compute())
    assert 0 < sum(moved) < 24 * 2000


@pytest.mark.parametrize(
    ("name", "options", "samples"),
    [
        ("BinaryAveragePrecision", {}, 3000),
        ("BinaryAUROC", {"max_fpr": 0.5}, 3000),
        ("BinaryROC", {}, 3000),
        ("MulticlassAveragePrecision", {"num_classes": 7}, 400),
        ("MultilabelAUROC", {"num_labels": 7, "ignore_index": -1}, 400),
    ],
)
@pytest.mark.parametrize("scores", ["tied", "logits"])
def test_blocks_and_threads_change_no_bit(name, options, samples, scores, monkeypatch):
    inputs = draw(np.random.default_rng(0), samples, reference.split_name(name)[0], options, scores)
    plain = alone(getattr(em, name)(**options), inputs)
    assert_close(plain, reference.value(name, options, **inputs))
    for module, constant, value in (
        (threshold_counts, "_BLOCK", 1200),
        (sorted_counts, "_RUN", 7),
        (sorted_counts, "_IN_CACHE", 100),
        (sorted_counts, "_WORTH_PARTITIONING", 1),
        (sorted_counts, "_WORTH_A_THREAD", 100),
        (kept_scores, "_TILE", 64),
    ):
        monkeypatch.setattr(module, constant, value)
    monkeypatch.setattr(sorted_counts, "_FEW", 2)
    monkeypatch.setattr(threads, "_WORTH_SPLITTING", 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert bits(alone(getattr(em, name)(**options), inputs)) == bits(plain)
