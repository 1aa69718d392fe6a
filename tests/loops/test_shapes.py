"""Updates that do not have one row for each sample of their batch. Warnings are errors here."""

import math
import pickle

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import Listing, sharded
from tests.helpers import bits

N = 11
RNG = torch.Generator().manual_seed(0)
SIZES = [2 + i * 5 % 4 for i in range(N)]
LOGITS = [torch.randn(size, 3, generator=RNG) for size in SIZES]  # of each graph's nodes
LABELS = [torch.randint(3, (size,), generator=RNG) for size in SIZES]
MASKS = [torch.randint(3, (size, size + 1), generator=RNG) for size in SIZES]
MASK_LOGITS = [torch.randn(3, *mask.shape, generator=RNG) for mask in MASKS]


def everywhere(make, step, indexed=False, **options):
    """The value and the coverage, which must have the same bits on 1, 2 and 4 ranks."""

    def run(rank, ranks, batch_size):
        metric, loader = make(), sharded(range(N), rank, ranks, batch_size, shuffle=ranks > 2)
        for batch in loader if indexed else em.track(loader, metric, **options):
            step(metric, batch.tolist(), **{"index": batch} if indexed else {})
        return metric.compute(), metric.coverage().samples

    expected = run(0, 1, 4)
    for split in [(2, 1), (2, 3), (4, 2)]:
        assert bits(simulate(split[0], lambda rank: run(rank, *split))) == bits([expected] * split[0])  # noqa: B023
    return expected


def nodes(batch):
    owner = torch.repeat_interleave(torch.tensor([SIZES[i] for i in batch]))
    return torch.cat([LOGITS[i] for i in batch]), torch.cat([LABELS[i] for i in batch]), owner


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("scrambled", [False, True])
def test_graph_nodes_with_their_owner(indexed, scrambled):
    def step(metric, batch, **rows):
        logits, labels, owner = nodes(batch)
        order = (
            torch.argsort(torch.arange(len(owner)) - torch.searchsorted(owner, owner), stable=True)
            if scrambled
            else ...
        )
        if isinstance(metric, em.Collect):
            metric.update(labels=labels[order], owner=owner[order], **rows)
        else:
            metric.update(logits[order], labels[order], owner=owner[order], **rows)

    logits, labels, _ = nodes(range(N))
    accuracy, samples = everywhere(lambda: em.MulticlassAccuracy(3, average="micro", num_samples=N), step, indexed)
    assert (accuracy, samples) == (sk.accuracy_score(labels, logits.argmax(1)), N)
    auroc = everywhere(lambda: em.MulticlassAUROC(3), step, indexed)[0]
    assert auroc.item() == pytest.approx(sk.roc_auc_score(labels, logits.softmax(1), multi_class="ovr"))
    assert everywhere(em.Collect, step, indexed)[0]["labels"].tolist() == labels.tolist()
    assert everywhere(em.RecallAtK, step, indexed)[0] == em.RecallAtK()(logits, labels)


def test_copies_of_a_sample_may_have_different_numbers_of_rows():
    def run(rank):
        lengths = em.SumMetric()
        lengths.update([1] * (2 + rank) + [10], index=["shared", f"own {rank}"], owner=[0] * (2 + rank) + [1])
        return lengths.compute()

    assert simulate(2, run) == [22, 22]


@pytest.mark.parametrize("indexed", [False, True])
def test_a_list_of_masks_of_different_sizes_is_a_batch(indexed):
    def step(metric, batch, **rows):
        metric.update([MASK_LOGITS[i] for i in batch], [MASKS[i] for i in batch], **rows)

    flat = [torch.cat([each.flatten() for each in side]) for side in (MASKS, [x.argmax(0) for x in MASK_LOGITS])]
    iou, samples = everywhere(lambda: em.MulticlassJaccardIndex(3), step, indexed)
    assert (iou.item(), samples) == (pytest.approx(sk.jaccard_score(*flat, average="macro")), N)
    each = everywhere(lambda: em.MulticlassAccuracy(3, average="micro", multidim_average="samplewise"), step, indexed)
    assert each[0].tolist() == [
        (x.argmax(0) == y).double().mean().item() for x, y in zip(MASK_LOGITS, MASKS, strict=True)
    ]


def test_a_list_counts_as_one_update_and_is_refused_whole():
    metric = em.MulticlassAccuracy(3, average="micro")
    value = metric(MASK_LOGITS[:3], MASKS[:3])
    assert (value, metric.update_count) == (metric.compute(), 1)
    with pytest.raises(em.InputError, match="entry 1 of a list"):
        metric.update(MASK_LOGITS[:2], [MASKS[0], MASKS[1] + 3])
    with pytest.raises(em.InputError, match="list of 2 samples, but argument 2 has 3"):
        metric.update(MASK_LOGITS[:2], MASKS[:3])
    with pytest.raises(em.InputError, match=r"torch\.cat and pass owner="):
        metric.update(LOGITS[:2], LABELS[:2])
    assert metric.compute() == value


SHAPES = {
    "each image": lambda metric, batch: [metric.update(LOGITS[i], LABELS[i]) for i in batch],
    "flattened": lambda metric, batch: metric.update(*nodes(batch)[:2]),
    "split": lambda metric, batch: [metric(x, y) for x, y in zip(*(t.split(2) for t in nodes(batch)[:2]), strict=True)],
    "reversed": lambda metric, batch: metric.update(*(t.flip(0) for t in nodes(batch)[:2])),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("make", [em.MulticlassF1Score, em.MulticlassAveragePrecision, em.MulticlassCalibrationError])
def test_any_shape_counts_with_trim(make, shape):
    assert everywhere(lambda: make(3), SHAPES[shape], trim=True)[0] == make(3)(*nodes(range(N))[:2])


def test_the_advice_for_a_padded_pass_works():
    with pytest.raises(em.InputError, match=r"trim=True.*owner="):
        everywhere(lambda: em.MulticlassF1Score(3), SHAPES["flattened"])


def test_one_metric_for_each_site():
    def run(rank):
        sites = torch.nn.ModuleDict({site: em.SumMetric() for site in ("common", "rare")})
        for batch in em.track(sharded(range(N), rank, 3, 2), sites, trim=True):
            for site, rows in (("common", batch[batch != 4]), ("rare", batch[batch == 4])):
                if len(rows):
                    sites[site].update(rows)
        return [metric.compute() for metric in sites.values()]

    assert simulate(3, run) == [[51, 4]] * 3


def scalars(rank, step, values=(10.0, 0.0, 0.0, 0.0, 0.0), batch_size=3, **options):
    mean = em.MeanMetric()
    for batch in em.track(sharded(values, rank, 2, batch_size), mean, **options):
        step(mean, batch)
    return mean.compute()


def test_one_number_for_each_sample():
    def each(mean, batch):
        for value in batch.tolist():
            mean.update(value)

    with pytest.warns(em.InexactWarning, match="partly padding.*trim=True"):
        simulate(2, lambda rank: scalars(rank, each))
    assert simulate(2, lambda rank: scalars(rank, each, trim=True)) == [2, 2]

    def some(mean, batch):
        each(mean, batch[batch % 5 > 0])

    assert simulate(2, lambda rank: scalars(rank, some, range(21), trim=True)) == [10, 10]


@pytest.mark.parametrize(
    "step",
    [
        lambda mean, batch: mean.update(batch.double().mean()),
        lambda mean, batch: mean.update(batch.double().mean()[None]),
        lambda mean, batch: [mean.update(part.double().mean()) for part in batch.split(2)],
    ],
)
def test_one_number_for_several_samples_warns_with_trim_too(step):
    with pytest.warns(em.InexactWarning, match='for a batch of 4 samples.*reduction="none"'):
        simulate(2, lambda rank: scalars(rank, step, range(21), 4, trim=True))
    assert simulate(2, lambda rank: scalars(rank, lambda mean, batch: mean.update(batch), range(21), 4)) == [10, 10]


@pytest.mark.parametrize("make", [em.Collect, lambda: em.BinaryAccuracy(multidim_average="samplewise")])
def test_a_result_with_an_entry_for_each_sample_asks_for_owner(make):
    def step(metric, batch, **rows):
        for place, i in enumerate(batch):
            owner = {name: [place] for name in rows}
            metric.update(preds=torch.tensor([[1, i % 2]]), target=torch.ones(1, 2, dtype=torch.int64), **owner)

    with pytest.raises(em.InputError, match=r"id order.*owner=.*index="):
        everywhere(make, step, trim=True)
    value = everywhere(make, lambda metric, batch: step(metric, batch, owner=True))[0]
    assert (value["preds"].double().mean(1) if make is em.Collect else value).tolist() == ([0.5, 1] * 6)[:N]


def test_sorted_rows_are_not_listed_under_the_wrong_samples():
    values = torch.rand(N, generator=RNG)

    def evaluate(with_owner):
        outputs = em.Collect()
        for batch in em.track(DataLoader(values, 6), outputs):
            order = batch.argsort()
            outputs.update(value=batch[order], owner=order if with_owner else None)
        return outputs.compute()["value"]

    with pytest.warns(em.InexactWarning, match="wrong samples.*owner="):
        evaluate(False)
    assert torch.equal(evaluate(True), values)


@pytest.mark.parametrize("owners", [list("abcde"), [1, 0, 0, 1, 0]])
def test_a_column_may_still_be_called_owner(owners):
    outputs = em.Collect()
    for batch in em.track(DataLoader(range(5), 3), outputs):
        outputs.update(id=batch, owner=[owners[i] for i in batch])
    assert list(outputs.compute()["owner"]) == owners


@pytest.mark.parametrize("make", [Listing, lambda: em.Exact(torchmetrics.KendallRankCorrCoef())])
def test_a_value_that_may_depend_on_order_warns_without_ids(make):
    def step(metric, batch, with_owner=False):
        logits, labels, owner = nodes(batch)
        metric.update(logits[:, 0], labels.float(), owner=owner if with_owner else None)

    with pytest.warns(em.InexactWarning, match="order of its rows.*owner="):
        simulate(2, lambda rank: feed_nodes(make(), step, rank))
    everywhere(make, lambda metric, batch: step(metric, batch, True))


def feed_nodes(metric, step, rank):
    for batch in em.track(sharded(range(N), rank, 2, 2), metric, trim=True):
        step(metric, batch.tolist())
    return metric.compute()


@pytest.mark.parametrize("make", [em.RecallAtK, em.KNNAccuracy, em.RetrievalMRR])
def test_retrieval_needs_ids_only_for_ties(make):
    def step(metric, batch, tied=False, with_owner=False):
        logits, labels, owner = nodes(batch)
        logits, rows = logits.sign() if tied else logits, {"owner": owner if with_owner else None}
        if make is em.RetrievalMRR:
            metric.update(logits[:, 0], labels == 0, torch.tensor(batch)[owner] % 3, **rows)
        else:
            metric.update(logits, labels, **rows)

    assert not math.isnan(everywhere(make, step, trim=True)[0])
    with pytest.warns(em.InexactWarning, match="tied.*owner="):
        simulate(2, lambda rank: feed_nodes(make(), lambda metric, batch: step(metric, batch, True), rank))
    everywhere(make, lambda metric, batch: step(metric, batch, True, True))


@pytest.mark.parametrize("with_owner", [False, True])
def test_such_rows_can_be_stored_and_merged(with_owner):
    def run(rank):
        metric = em.MulticlassAUROC(3)
        for batch in em.track(sharded(range(N), rank, 3, 2), metric, trim=True):
            logits, labels, owner = nodes(batch.tolist())
            metric.update(logits, labels, owner=owner if with_owner else None)
        return metric.snapshot(), pickle.loads(pickle.dumps(metric))

    results, restored = simulate(3, run), em.MulticlassAUROC(3)
    restored.restore(results[0][0])
    merged = results[0][1]
    for _, other in results[1:]:
        merged.merge_state(other)
    assert restored.compute() == merged.compute() == em.MulticlassAUROC(3)(*nodes(range(N))[:2])


@pytest.mark.parametrize(
    ("owner", "message"),
    [
        ([0, 1, 7], "holds 7, but the tracked batch has 2"),
        ([0, -1, 1], "from 0 up"),
        ([0.0, 1.0, 1.0], "one integer for each row"),
        ([True, False, True], r"mask\.nonzero"),
        ([0, 1], "`owner` has 2"),
    ],
)
def test_a_bad_owner_is_refused(owner, message):
    total = em.SumMetric()
    for _ in em.track(DataLoader(range(2), 2), total):
        with pytest.raises(em.InputError, match=message):
            total.update([1, 2, 3], owner=owner)
        total.update([1, 2, 3], owner=[0, 1, 1])
    assert total.compute() == 6
