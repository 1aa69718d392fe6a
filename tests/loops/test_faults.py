"""Loops that are wrong get a message with the true cause, and its advice works. Those that are right get none."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import Total, numbers, sharded

RNG = torch.Generator().manual_seed(0)
POINTS, CLASSES = torch.randn(40, 4, generator=RNG), torch.arange(40) % 5


def fed(metric, loader, **options):
    for batch in em.track(loader, metric, **options):
        metric.update(*batch)
    return metric


# Ranks with data of their own.


def test_equal_targets_do_not_make_replicas():
    samples = [((i // 12 + i % 2) % 2, i // 12) for i in range(24)]  # sorted by class; every other one is right

    def run(rank, **options):
        return fed(em.BinaryAccuracy(), DataLoader(samples[rank::2], 4), **options).compute()

    with pytest.warns(em.InexactWarning, match="different values.*presharded=True"):
        simulate(2, run)
    assert simulate(2, lambda rank: run(rank, presharded=True)) == [0.5, 0.5]


def test_replicas_may_differ_in_their_last_bits():
    def run(rank):
        data = TensorDataset(POINTS * (1 + 2e-7 * rank), CLASSES % 4)
        return fed(em.MulticlassAccuracy(4), DataLoader(data, 3 + rank, shuffle=True)).compute()

    assert simulate(2, run) == [em.MulticlassAccuracy(4)(POINTS, CLASSES % 4)] * 2


def test_the_advice_for_ids_of_a_split_dataset():
    def own(rank):
        return TensorDataset(torch.arange(4) + 4 * rank, torch.arange(4) + 4 * rank)

    def with_indexed(rank):
        metric = Total()
        for index, batch in DataLoader(em.Indexed(own(rank)), 2):
            metric.update(*batch, index=index)
        return metric.compute()

    with pytest.raises(em.CoverageError, match=r"already split.*presharded=True"):
        simulate(2, with_indexed)
    with pytest.raises(em.CoverageError, match="presharded=True") as caught:
        simulate(2, lambda rank: fed(Total(), DataLoader(own(rank), 2)).compute())
    assert "Indexed" not in str(caught.value)
    assert simulate(2, lambda rank: fed(Total(), DataLoader(own(rank), 2), presharded=True).compute()) == [28, 28]


def test_presharded_ranks_with_the_same_data():
    def run(rank):
        return fed(
            em.RecallAtK(ties="pessimistic"), DataLoader(TensorDataset(POINTS, CLASSES), 2), presharded=True
        ).compute()

    with pytest.warns(em.InexactWarning, match="same rows"):
        simulate(2, run)


@pytest.mark.parametrize("values", [POINTS[:, 0], CLASSES])
def test_rows_that_were_gathered_first(values):
    def run(rank, gather):
        total = em.SumMetric()
        for batch in em.track(sharded(values, rank, 2, 4), total):
            total.update(gather(batch))
        return total.compute()

    with pytest.warns(em.InexactWarning, match="without gathering"):
        simulate(2, lambda rank: run(rank, em.all_gather))
    assert simulate(2, lambda rank: run(rank, lambda batch: batch)) == [em.SumMetric()(values)] * 2


# A second pass.


def points(batch_size=8, **options):
    return DataLoader(list(zip(POINTS, CLASSES, strict=True)), batch_size, **options)


def aborted(metric):
    for batch in itertools.islice(em.track(points(16), metric), 1):
        metric.update(*batch)


def in_halves(metric, loader):
    for x, y in em.track(loader, metric):
        for part in zip(x.split(3), y.split(3), strict=True):
            metric.update(*part)


SECOND_PASSES = {
    "the dataset rebuilt": lambda metric: fed(fed(metric, points()), points()),
    "reshuffled": lambda metric: fed(fed(metric, points(shuffle=True)), points(5, shuffle=True)),
    "a retry with smaller batches": lambda metric: (aborted(metric), fed(metric, points(4))),
    "reshuffled and split": lambda metric: [in_halves(metric, points(shuffle=True)) for _ in range(2)],
    "the next epoch's model": lambda metric: (
        fed(metric, points()).compute(),
        fed(metric, DataLoader(TensorDataset(POINTS + 1, CLASSES), 8)),
    ),
}


@pytest.mark.parametrize("how", SECOND_PASSES)
def test_a_second_pass_is_noticed_and_a_snapshot_remembers(how):
    torch.manual_seed(0)
    metric, restored = em.RecallAtK(), em.RecallAtK()
    SECOND_PASSES[how](metric)
    restored.restore(metric.snapshot())
    for each in (metric, restored):
        with pytest.warns(em.InexactWarning, match=r"second pass.*reset\(\).*part="):
            each.compute()
    metric.reset()
    assert fed(metric, points()).compute() == em.RecallAtK()(POINTS, CLASSES)


def test_two_passes_as_two_parts_or_roles():
    total, recall, loader = em.SumMetric(), em.RecallAtK(), points()
    for part in range(2):
        for x, y in em.track(loader, total, recall):
            total.update(y, part=part)
            recall.update(x + part, y, is_query=bool(part))
    assert (total.compute(), recall.compute() < 1) == (2 * CLASSES.sum(), True)


def test_other_data_of_the_same_size_is_no_second_pass():
    prompt = POINTS.flatten()[:20]
    datasets = [torch.cat([prompt.expand(6, -1), torch.randn(6, 9 + n, generator=RNG)], 1) for n in range(2)]
    tokens = em.SumMetric()
    for data in datasets:
        for batch in em.track(DataLoader(data, 2), tokens):
            tokens.update(batch.flatten())
    assert tokens.compute() == em.SumMetric()(torch.cat([data.flatten() for data in datasets]))


# Ranks that do different things.


def test_only_one_rank_peeks():
    def run(rank):
        total = em.SumMetric()
        loader = em.track(DataLoader(torch.ones(24), 5), total)
        if rank == 0:
            next(iter(loader))
        for batch in loader:
            total.update(batch)
        return total.compute()

    assert simulate(2, run) == [24, 24]


@pytest.mark.parametrize("ranks_per_shard", [1, 2])
@pytest.mark.parametrize("stop", [0, 1, 2])
def test_one_rank_breaks_out(stop, ranks_per_shard):
    def run(rank):
        metric = Total()
        loader = sharded(numbers(12 // ranks_per_shard), rank // ranks_per_shard, 2 // ranks_per_shard, 2)
        for step, batch in enumerate(em.track(loader, metric)):
            if (rank, step) == (1, stop):
                break
            metric.update(*batch)
        return metric.compute()

    with pytest.warns(em.InexactWarning, match="Rank 1 left the loop early.*rank 0 finished"):
        simulate(2, run)


def test_a_short_ranks_last_compute_meets_a_long_ranks_running_one():
    def run(rank):
        metric = Total()
        for batch in em.track(DataLoader(numbers(8), 2, sampler=[range(2), range(2, 8)][rank]), metric):
            metric.update(*batch)
            metric.compute()
        return metric.compute()

    with warnings.catch_warnings(record=True) as caught, pytest.raises(em.SyncError):
        warnings.simplefilter("always")
        simulate(2, run)
    assert "Rank 1 is still in the loop" in str(caught[0].message)


def test_ranks_may_share_out_the_batches_of_one_loader():
    def run(rank):
        metric = Total()
        for step, batch in enumerate(em.track(DataLoader(numbers(11), 2), metric)):
            if step % 3 == rank:
                metric.update(*batch)
        return metric.compute()

    assert simulate(3, run) == [55] * 3


def test_metrics_with_different_paths_are_not_merged():
    def run(rank, order):
        domains = torch.nn.ModuleDict({"day": Total(), "night": Total()})
        for x, y in em.track(sharded(numbers(4), rank, 2), domains):
            domains["day"].update(x, y)
            domains["night"].update(-x, y)
        return [domains[name].compute() for name in order(["day", "night"][:: 1 - 2 * rank])]

    with pytest.raises(em.SyncError, match=r"'night'.*'day'.*sorted by name"):
        simulate(2, lambda rank: run(rank, list))
    assert simulate(2, lambda rank: run(rank, sorted)) == [[6, -6]] * 2


@pytest.mark.parametrize("with_targets", [False, True])
def test_a_loop_that_sorts_a_padded_batch(with_targets):
    def run(rank, **options):
        total = Total() if with_targets else em.SumMetric()
        for x, y in em.track(sharded(numbers(45), rank, 4, 5), total, **options):
            total.update(*[x.flip(0), y.flip(0)][: 1 + with_targets])
        return total.compute()

    with pytest.warns(em.InexactWarning, match="not in the order of their batch.*trim=True"):
        simulate(4, run)
    assert simulate(4, lambda rank: run(rank, trim=True)) == [990] * 4


def test_padding_that_differs_by_chance_is_no_reordering():
    def run(rank):
        noisy = em.MeanSquaredError()
        for x, y in em.track(sharded(numbers(45), rank, 4, 5), noisy):
            noisy.update(x + torch.rand(len(x)), y)
        noisy.compute()
        return noisy.coverage()

    assert simulate(4, run) == [(45, 3, 45, 0)] * 4


# Ids.


def test_ids_that_collide_in_one_process():
    patients, scores = [7, 7, 7, 8], [1.0, 2.0, 4.0, 8.0]
    total = em.SumMetric()
    total.update(scores, index=patients)
    with pytest.warns(em.InexactWarning, match="2 of 4 rows.*one process has no padding.*owner="):
        total.compute()
    total.reset()
    total.update(scores, index=[7, 8], owner=[0, 0, 0, 1])
    assert total.compute() == 15


def test_the_advice_for_graph_nodes_that_share_an_id():
    metric = Total()
    metric.update([1, 2, 4], [0, 1, 0], index=[5, 5, 6])
    with pytest.raises(em.CoverageError, match="owner=") as caught:
        metric.compute()
    assert "duplicates" not in str(caught.value)
    with pytest.raises(em.InputError, match=r"3 rows but `index` has 2.*owner="):
        metric.update([1, 2, 4], [0, 1, 0], index=[5, 6])
    metric.reset()
    metric.update([1, 2, 4], [0, 1, 0], index=[5, 6], owner=[0, 0, 1])
    assert metric.compute() == 7


@pytest.mark.parametrize("shards", [1, 2])
def test_replicas_of_a_mesh_with_ids(shards):
    def run(rank):
        metric = em.MulticlassAUROC(4)
        for index in sharded(range(39), rank % shards, shards, 2, shuffle=True):
            metric.update(POINTS[index], CLASSES[index] % 4, index=index)
        return metric.compute()

    assert simulate(4, run) == [em.MulticlassAUROC(4)(POINTS[:39], CLASSES[:39] % 4)] * 4


@pytest.mark.parametrize("values", [lambda rank: torch.ones(2), lambda rank: POINTS[rank, :2]])
def test_a_counter_on_each_rank_is_no_replica(values):
    def run(rank):
        total = em.SumMetric()
        for start in range(0, 12, 2):
            total.update(values(rank), index=[start, start + 1])
        return total.compute()

    with pytest.warns(em.InexactWarning, match="more than any sampler pads"):
        simulate(2, run)


def compute_too_late(rank):
    metric = Total()
    metric.update([1 + rank], [0], index=[rank])
    in_time = metric.compute()
    dist.destroy_process_group()
    with pytest.warns(em.InexactWarning, match=r"before destroy_process_group"):
        return in_time, metric.compute()


def test_compute_after_the_process_group_is_gone(pool):
    assert pool.run(2, compute_too_late) == [(3, 1), (3, 2)]


# Stock wrappers.


@pytest.mark.parametrize("wrapper", [torchmetrics.wrappers.Running, torchmetrics.wrappers.MinMaxMetric])
def test_no_advice_leads_to_replaying_a_wrapper_that_follows_the_batches(wrapper):
    with pytest.raises(em.InputError, match="cannot hold an exact metric") as caught:
        wrapper(em.SumMetric())
    assert "em.Exact" not in str(caught.value)
    with pytest.warns(em.InexactWarning, match=rf"replays all samples.*em\.{wrapper.__name__}\(em.Exact"):
        em.Exact(wrapper(torchmetrics.SumMetric()))


# Updates that are not meant for the batch in hand.


def test_a_loop_that_buffers_its_batches():
    def run(rank, every):
        total, buffer, loader = em.SumMetric(), [], sharded(range(9), rank, 2, 2)
        for step, batch in enumerate(em.track(loader, total, trim=True), 1):
            buffer.append(batch)
            if step % every == 0:
                total.update(torch.cat(buffer))
                buffer = []
        return total.compute()

    with pytest.warns(em.InexactWarning, match="rows of earlier batches"):
        simulate(2, lambda rank: run(rank, 3))
    assert simulate(2, lambda rank: run(rank, 1)) == [36, 36]


def test_a_validation_loop_inside_a_tracked_training_loop():
    def run(rank, inner):
        model = torch.nn.ModuleDict({"train_loss": em.SumMetric(), "val_loss": em.SumMetric()})
        for step, batch in enumerate(em.track(sharded(range(24), rank, 2), model)):
            model.train_loss.update(batch)
            if step == 1:
                for rows in inner(DataLoader(range(12), 3), model):
                    model.val_loss.update(rows)
                return model.val_loss.compute()
        return None

    with pytest.warns(em.InexactWarning, match="inside a training loop"):
        simulate(2, lambda rank: run(rank, lambda loader, model: loader))
    assert simulate(2, lambda rank: run(rank, em.track)) == [66, 66]


@pytest.mark.parametrize("window", [1, 3])
def test_a_running_window_of_two_views_over_several_epochs(window):
    def run(rank):
        total, loader, values, steps = em.SumMetric(), sharded(range(16), rank, 2, 2), [], itertools.count(1)
        for _ in range(3):
            for batch in em.track(loader, total):
                total.update(batch * 0 + 1)
                total.update(batch * 0 + 2)
                if next(steps) % window == 0:
                    values.append(total.compute().item())
                    total.reset()
        return values

    assert simulate(2, run) == [[12 * window] * (12 // window)] * 2


def test_one_rank_breaks_out_between_two_metrics_of_its_last_batch():
    def run(rank):
        first, second = Total(), Total()
        for step, batch in enumerate(em.track(sharded(numbers(12), rank, 2), first, second)):
            first.update(*batch)
            if (rank, step) == (1, 1):
                break
            second.update(*batch)
        assert first.compute() == 66
        with pytest.warns(em.InexactWarning, match="Rank 1 left the loop early"):
            second.compute()

    simulate(2, run)


def test_a_presharded_pass_that_starts_over_after_a_restore():
    metric, restored = Total(), Total()
    for batch in itertools.islice(em.track(DataLoader(numbers(6), 2), metric, presharded=True), 2):
        metric.update(*batch)
    restored.restore(metric.snapshot())
    with pytest.warns(em.InexactWarning, match="second pass"):
        fed(restored, DataLoader(numbers(6), 2), presharded=True).compute()


def test_clones_of_a_collection_are_told_apart_by_their_prefixes():
    def run(rank):
        clones = [torchmetrics.MetricCollection([Total()], prefix=prefix) for prefix in ("a/", "b/")]
        for batch in em.track(sharded(numbers(4), rank, 2), *clones):
            for clone in clones:
                clone.update(*batch)
        return clones[rank].compute()

    with pytest.raises(em.SyncError, match=r"a/Total.*b/Total"):
        simulate(2, run)


def test_rows_of_one_update_that_share_an_id_on_several_ranks():
    def run(rank):
        total = em.SumMetric()
        total.update([1.0, 2.0, 4.0, 8.0], index=[0, 7, 7, 1] if rank else [2, 3, 4, 5])
        return total.compute()

    with pytest.warns(em.InexactWarning, match="follow each other.*owner="):
        simulate(2, run)


def test_a_few_distinct_scores_do_not_make_ranks_alike():
    scores, labels = torch.tensor([1.0, -1.0]).sigmoid(), torch.tensor([1, 1, 0, 0, 1, 0])

    def run(rank, **options):
        own = TensorDataset(scores[torch.tensor([[0, 1, 0, 1, 0, 0], [0, 0, 1, 0, 1, 0]][rank])], labels)
        return fed(em.BinaryStatScores(), DataLoader(own, 2), **options).compute().tolist()

    with pytest.warns(em.InexactWarning, match="presharded=True"):
        simulate(2, run)
    assert simulate(2, lambda rank: run(rank, presharded=True)) == [[4, 4, 2, 2, 6]] * 2


def test_replicas_that_shuffle_differently_and_sort_hard_predictions():
    def run(rank):
        metric, data = em.BinaryAccuracy(), TensorDataset(CLASSES % 2, CLASSES // 3)
        loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(rank))
        for preds, target in em.track(loader, metric, trim=True):
            metric.update(preds[preds.argsort()], target[preds.argsort()])
        return metric.compute()

    assert simulate(2, run) == [0.6, 0.6]


def test_a_result_of_one_metric_is_no_new_epoch_for_another():
    overall, each = em.MeanSquaredError(), em.MeanSquaredError()
    for shift in (1, 3):  # the same samples, clean and corrupted
        for x, y in em.track(DataLoader(numbers(6), 2), overall, each):
            overall.update(x + shift, y)
            each.update(x + shift, y)
        assert each.compute() == shift**2
        each.reset()
    assert overall.compute() == 5
