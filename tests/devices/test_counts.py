"""How much work stays on the device, by the stand-in's counts. Every result must keep the CPU's bits."""

import pytest
import torch

import exactmetrics as em
from tests.devices.helpers import every_row, on, validates
from tests.helpers import bits

pytestmark = pytest.mark.standin


@pytest.fixture
def counted():
    from tests.devices.standin import counted

    return counted


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def updated(metric, *batch):
    metric.update(*batch)
    return metric


@pytest.mark.parametrize("classes", [2, 10, 30, 100])
@pytest.mark.parametrize("kind", ["floats", "codes", "repeats"])
def test_full_map_sends_little_to_the_host(cuda, counted, kind, classes):
    x, labels = randn(1500, 24), torch.arange(1500) % classes
    x = {"floats": x, "codes": x.sign(), "repeats": x[torch.arange(1500) % 401]}[kind]
    metrics = updated(em.RetrievalMetrics(["map"]).to(cuda), *on(cuda, (x, labels)))
    with counted() as counts:
        value = metrics.compute()
    assert counts.to_host <= 0.5 * 1500**2, str(counts)
    assert bits(value) == bits(updated(em.RetrievalMetrics(["map"]), x, labels).compute())


@pytest.mark.parametrize("cls", [em.MulticlassAUROC, em.MulticlassAveragePrecision])
@pytest.mark.parametrize("logits", [False, True])
def test_areas_sort_on_the_device(cuda, counted, cls, logits):
    scores, labels = randn(2000, 200) if logits else randn(2000, 200).softmax(1), torch.arange(2000) % 200
    metric = updated(cls(200).to(cuda), *on(cuda, (scores, labels)))
    with counted() as counts:
        value = metric.compute()
    assert counts.to_host <= scores.nbytes / 5, str(counts)
    assert bits(value) == bits(updated(cls(200), scores, labels).compute())


@pytest.mark.parametrize("cls", [em.MulticlassAUROC, em.MulticlassAveragePrecision])
def test_weighted_areas_are_counted_on_the_device(cuda, counted, cls):
    scores, labels, weights = randn(2000, 200), torch.arange(2000) % 200, randn(2000, seed=1).abs()
    metric, expected = cls(200).to(cuda), cls(200)
    metric.update(*on(cuda, (scores, labels)), sample_weight=weights)
    expected.update(scores, labels, sample_weight=weights)
    with counted() as counts:
        value = metric.compute()
    assert counts.to_host <= scores.nbytes / 5, str(counts)
    assert bits(value) == bits(expected.compute())


def test_the_area_of_a_small_batch_is_found_on_the_host(cuda, counted):
    metric, batch = em.MulticlassAUROC(10).to(cuda), on(cuda, (randn(64, 10), torch.arange(64) % 10))
    with counted() as counts:
        metric(*batch)
    assert counts.waits <= 3, str(counts)


@pytest.mark.parametrize("names", [["recall@1", "recall@10"], ["map@r"], ["map"]], ids=str)
@pytest.mark.parametrize("max_memory", ["12MB", None])
def test_a_store_of_many_batches_waits_as_one_piece_does(cuda, counted, monkeypatch, names, max_memory):
    from exactmetrics.search.tiles import Tile

    tiles, make = [], Tile.of
    monkeypatch.setattr(Tile, "of", lambda *operands: tiles.append(1) or make(*operands))
    x, labels = on(cuda, (randn(1600, 512), torch.arange(1600) // 4))  # in 12 MB, there is no room to join the batches
    waits, values = [], []
    for pieces in 1, 80:
        metrics = em.RetrievalMetrics(names, max_memory=max_memory).to(cuda)
        for batch in zip(x.chunk(pieces), labels.chunk(pieces), strict=True):
            metrics.update(*batch)
        tiles.clear()
        with counted() as counts:
            values.append(bits(metrics.compute()))
        waits.append(counts.waits)
    assert values[0] == values[1]
    assert waits[1] <= waits[0]
    assert waits[1] <= 20 + 6 * len(tiles), str(counts)


@pytest.mark.parametrize("updates", [1, 30])
def test_squared_errors_are_totalled_in_few_passes(cuda, counted, updates):
    batch = randn(197_000), randn(197_000, seed=1)
    metric, moved = em.MeanSquaredError().to(cuda), on(cuda, batch)
    with counted() as counts:
        for _ in range(updates):
            metric.update(*moved)
        assert not counts.waits
        value = metric.compute()
    assert counts.written <= 25 * updates * 2 * batch[0].nbytes, str(counts)
    assert counts.contention <= 2**13, str(counts)
    assert bits(value) == bits(updated(em.MeanSquaredError(), *batch).compute())


def test_moments_are_totalled_in_few_operators(cuda, counted):
    batch = randn(100_000), randn(100_000, seed=1)
    metric, moved = em.R2Score().to(cuda), on(cuda, batch)
    with counted() as counts:
        value = updated(metric, *moved).compute()
    assert counts.operators <= 100, str(counts)
    assert counts.written <= 50e6, str(counts)
    assert bits(value) == bits(updated(em.R2Score(), *batch).compute())


def test_pending_batches_are_totalled_in_bounded_memory(cuda, counted):
    metric, batch = em.R2Score().to(cuda), on(cuda, (randn(2**20), randn(2**20, seed=1)))
    with counted() as counts:
        for _ in range(4):
            metric.update(*batch)
    assert 2**26 < counts.peak <= 320e6, str(counts)


def batch_for(task, classes):
    target = torch.randint(classes, (64,), generator=torch.Generator().manual_seed(0))
    if task == "multiclass":
        return randn(64, classes), target
    return (
        (randn(64), target % 2) if task == "binary" else (randn(64, classes).sigmoid(), randn(64, classes, seed=1) > 0)
    )


every_task = pytest.mark.parametrize(
    ("task", "classes"), [("binary", 2), ("multiclass", 10), ("multiclass", 1000), ("multilabel", 5)]
)
every_validation = pytest.mark.parametrize(("validate_args", "waits"), [(True, 1), ("deferred", 0), (False, 0)])


@every_task
@every_validation
@pytest.mark.parametrize("cls", [em.Accuracy, em.AUROC])
@pytest.mark.parametrize("ignore_index", [None, -1])
def test_an_update_waits_once_at_most(cuda, counted, cls, task, classes, validate_args, waits, ignore_index):
    sizes = {"num_classes": classes, "num_labels": classes}
    metric = cls(task=task, **sizes, ignore_index=ignore_index, validate_args=validate_args).to(cuda)
    batch = on(cuda, batch_for(task, classes))
    with counted() as counts:
        for _ in range(3):
            metric.update(*batch)
    assert (counts.waits, counts.to_host) == (3 * waits, 0), str(counts)


@every_task
@every_validation
@pytest.mark.parametrize("average", ["micro", "macro", "weighted", None])
@pytest.mark.parametrize("cls", [em.Accuracy, em.F1Score])
def test_forward_waits_no_more_than_update(cuda, counted, cls, task, classes, validate_args, waits, average):
    def make():
        return cls(task=task, num_classes=classes, num_labels=classes, average=average, validate_args=validate_args)

    metric, batch = make().to(cuda), batch_for(task, classes)
    moved = on(cuda, batch)
    with counted() as counts:
        value = metric(*moved)
    assert (counts.waits, counts.to_host) == (waits, 0), str(counts)
    assert bits(value) == bits(make()(*batch))


@every_row
def test_no_update_in_the_catalogue_waits_twice(cuda, counted, row):
    inputs = on(cuda, row.inputs())
    for options, waits in [({}, 1), ({"validate_args": "deferred"}, 0)][: 1 + validates(row)]:
        metric = row.make(**options).to(cuda)
        metric.update(**inputs)
        with counted() as counts:
            metric.update(**inputs)
        assert counts.waits <= waits, str(counts)


@pytest.mark.parametrize("weighted", [False, True])
def test_statistics_bring_a_few_numbers_of_each_sample_to_the_host(cuda, counted, weighted):
    scores, ids = on(cuda, (randn(2000, 200), torch.arange(2000)))
    metric = em.MulticlassF1Score(200, validate_args="deferred").to(cuda)
    weights = 1 + ids % 3 if weighted else None
    with counted() as counts:
        metric.update(scores, ids % 200, index=ids, slices={"odd": ids % 2}, cluster=ids // 4, sample_weight=weights)
    assert counts.waits == weighted, str(counts)
    with counted() as counts:
        em.by_slice(metric)
    assert counts.to_host <= scores.nbytes / 10, str(counts)
