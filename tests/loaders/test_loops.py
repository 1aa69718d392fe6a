"""What may happen in and around a tracked loop."""

import gc
import weakref

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

import exactmetrics as em
from tests.loaders.support import Seen, feed, numbers, seen

ALL = list(range(11))


def shard(rank, size=11, batch_size=2):
    return numbers(size, batch_size, sampler=DistributedSampler(range(size), 2, rank, shuffle=False))


def on_two_ranks(run):
    first, second = em.testing.simulate(2, run)
    assert first == second
    return first


def test_it_has_the_loaders_length_and_attributes():
    loader = numbers(11)
    tracked = em.track(loader, Seen())
    assert (len(tracked), tracked.batch_size, tracked.dataset) == (3, 4, loader.dataset)


def test_it_takes_metrics_collections_and_modules():
    def run(rank):
        lone, collection = Seen(), torchmetrics.MetricCollection({"a": Seen(), "b": Seen()})
        module = torch.nn.Sequential(torch.nn.ModuleDict({"deep": Seen(), "again": lone}))
        for rows in tqdm(em.track(shard(rank), lone, collection, module), disable=True):
            for metric in (lone, collection, module[0]["deep"]):
                metric.update(rows, rows)
        return [seen(lone), seen(module[0]["deep"]), *(value.tolist() for value in collection.compute().values())]

    assert on_two_ranks(run) == [ALL] * 4


@pytest.mark.parametrize("holders", [(), ([Seen()],), (torchmetrics.MeanMetric(),), (torch.nn.Linear(1, 1),)])
def test_it_needs_an_exact_metric(holders):
    with pytest.raises(em.InputError, match="takes exact metrics"):
        em.track(numbers(3), *holders)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ALL)


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader(Stream()), "iterable"),
        (numbers(11, num_workers=1, in_order=False), "in_order=False"),
        ([torch.arange(3)], "a list, not a DataLoader"),
        (tqdm(numbers(11), disable=True), "a tqdm, not a DataLoader"),
    ],
)
def test_loaders_whose_rows_cannot_be_placed_are_refused(loader, cause):
    with pytest.raises(em.InputError, match=f"{cause}.*index="):
        em.track(loader, Seen())


def test_a_loader_that_passes_over_its_sampler_is_refused():
    class Cached(DataLoader):
        def __iter__(self):
            return iter([torch.tensor([3, 2]), torch.tensor([1, 0])])

    with pytest.raises(em.InputError, match="does not take its batches from its sampler"):
        feed(Cached(range(4), 2))


def test_tracking_twice_is_refused():
    with pytest.raises(em.InputError, match="already tracked"):
        em.track(em.track(numbers(3), Seen()), Seen())


def test_one_value_for_a_whole_batch_is_accepted_with_one_warning():
    metric = em.MeanMetric()
    with pytest.warns(em.InexactWarning, match="per.sample") as caught:
        for rows in em.track(numbers(12), metric):
            metric.update(rows.double().mean())
        assert metric.compute() == 5.5
    assert len(caught) == 1


def test_ready_made_batches_count_row_by_row():
    assert seen(feed(DataLoader([torch.arange(3), torch.arange(3, 6)], batch_size=None))) == ALL[:6]


def test_an_early_break_is_no_fault_and_ends_the_tracking():
    def run(rank):
        metric = Seen()
        for step, rows in enumerate(em.track(shard(rank), metric)):
            metric.update(rows, rows)
            if step == 1:
                break
        with pytest.raises(em.CoverageError, match="anonymous"):
            metric.update(rows, rows)
        return seen(metric), metric.coverage()

    assert on_two_ranks(run) == (ALL[:8], (8, 0, 11, 0))


def test_an_exception_ends_the_tracking():
    metric = Seen()
    with pytest.raises(KeyError):
        for _ in em.track(numbers(11), metric):
            raise KeyError
    metric.update([5], [5])
    assert seen(metric) == [5]


def test_a_running_value_within_the_loop():
    def run(rank):
        metric, running = Seen(), []
        for rows in em.track(shard(rank), metric):
            metric.update(rows, rows)
            running.append(seen(metric))
        return running

    assert on_two_ranks(run) == [ALL[:4], ALL[:8], ALL]


def test_a_loop_that_never_asks_beyond_its_last_batch_is_finished():
    metric = Seen()
    batches = iter(em.track(numbers(11, drop_last=True), metric))
    for _ in range(2):
        rows = next(batches)
        metric.update(rows, rows)
    with pytest.warns(em.InexactWarning, match="8 of the sampler's 11"):
        metric.compute()


def test_a_metric_may_skip_batches():
    metric = Seen()
    for step, rows in enumerate(em.track(numbers(11), metric)):
        if step != 1:
            metric.update(rows, rows)
    assert seen(metric) == [0, 1, 2, 3, 8, 9, 10]


def test_a_second_pass_warns_until_reset():
    loader = numbers(11)
    metric = feed(loader, feed(loader))
    with pytest.warns(em.InexactWarning, match=r"second pass.*reset\(\)"):
        metric.compute()
    metric.reset()
    assert seen(feed(loader, metric)) == ALL


def test_two_loaders_feed_one_metric():
    def run(rank):
        metric = feed(shard(rank, 5), feed(shard(rank)))
        return sorted(seen(metric)), metric.coverage()

    assert on_two_ranks(run) == (sorted(ALL + ALL[:5]), (16, 2, 16, 0))


@pytest.mark.parametrize("parts", [(None, None), ("left", "right")])
def test_two_views_of_each_batch(parts):
    def run(rank, ranks):
        metric = Seen()
        for rows in em.track(shard(rank) if ranks == 2 else numbers(11), metric):
            metric.update(rows, rows, part=parts[0])
            metric.update(rows + 100, rows, part=parts[1])
        return seen(metric)

    rows = on_two_ranks(lambda rank: run(rank, 2))
    assert rows == run(0, 1)
    assert sorted(rows) == ALL + [row + 100 for row in ALL]


def test_a_reset_within_the_loop_keeps_the_rows_after_it():
    def run(rank):
        metric = Seen()
        for step, rows in enumerate(em.track(shard(rank), metric)):
            if step == 1:
                metric.reset()
            metric.update(rows, rows)
        return seen(metric)

    assert on_two_ranks(run) == ALL[4:]


@pytest.mark.parametrize("reset_at", [None, 1])
def test_an_evaluation_within_a_tracked_training_loop(reset_at):
    def run(rank):
        model, results = torch.nn.ModuleDict({"train_rows": Seen(), "val_rows": Seen()}), []
        for step, rows in enumerate(em.track(shard(rank), model)):
            model.train_rows.update(rows, rows)
            if step == reset_at:
                model.train_rows.reset()
            model.val_rows.reset()
            for others in em.track(shard(rank, 5), model):
                model.val_rows.update(others, others)
            results.append(seen(model.val_rows))
        return results, seen(model.train_rows)

    assert on_two_ranks(run) == ([ALL[:5]] * 3, ALL if reset_at is None else ALL[8:])


def zipped_sums(first, second, together=True):
    model = torch.nn.ModuleDict({"a": em.SumMetric(), "b": em.SumMetric()})
    a, b = (model, model) if together else model.values()
    for rows, others in zip(em.track(first, a), em.track(second, b), strict=True):
        model.a.update(rows)
        model.b.update(others)
    return [metric.compute().item() for metric in model.values()]


def test_loops_in_turns_may_share_a_module_if_neither_has_padding():
    assert zipped_sums(numbers(11, shuffle=True), numbers(5, 2)) == [55, 10]
    assert on_two_ranks(lambda rank: zipped_sums(shard(rank, 12), shard(rank, 18, 3))) == [66, 153]


def test_loops_in_turns_may_share_a_module_if_they_have_the_same_indices():
    assert on_two_ranks(lambda rank: zipped_sums(shard(rank), shard(rank))) == [55, 55]


def test_other_loops_in_turns_must_each_be_given_their_own_metrics():
    with pytest.raises(em.InputError, match=r"in turns.*only the metrics"):
        on_two_ranks(lambda rank: zipped_sums(shard(rank), shard(rank, 12)))
    assert on_two_ranks(lambda rank: zipped_sums(shard(rank), shard(rank, 12), together=False)) == [55, 66]


def test_loops_in_turns_cannot_share_a_metric_that_orders_its_rows():
    metric = Seen()
    with pytest.raises(em.InputError, match="in turns"):
        for rows, _ in zip(em.track(numbers(11), metric), em.track(numbers(12), metric), strict=True):
            metric.update(rows, rows)


@pytest.mark.parametrize("every", [1, 2, 100])
def test_an_auxiliary_loader_that_is_stepped_within_the_loop(every):
    def run(rank):
        model = torch.nn.ModuleDict({"main": em.SumMetric(), "auxiliary": em.SumMetric()})
        auxiliary = iter(em.track(shard(rank, 60, 3), model))
        for step, rows in enumerate(em.track(shard(rank, 20), model)):
            if step % every == 0:
                model.auxiliary.update(next(auxiliary))
            model.main.update(rows)
        return [metric.compute().item() for metric in model.values()]

    assert on_two_ranks(run) == [190, sum(range(6 * len(range(0, 5, every))))]


def test_loops_in_turns_over_one_loader_may_feed_different_metrics():
    loader, a, b = numbers(11, shuffle=True), Seen(), Seen()
    for first, second in zip(em.track(loader, a), em.track(loader, b), strict=True):
        a.update(first, first)
        b.update(second, second)
    assert seen(a) == seen(b) == ALL


def test_an_abandoned_loop_does_not_come_back():
    metric = Seen()
    abandoned = iter(em.track(numbers(11), metric))
    next(abandoned)
    for _ in em.track(numbers(11), metric):
        abandoned.close()
    metric.update([5], [5])
    assert seen(metric) == [5]


def test_a_clone_made_within_the_loop_is_not_tracked():
    metric = Seen()
    for _ in em.track(numbers(4), metric):
        twin = metric.clone()
    twin.update([5], [5])
    assert seen(twin) == [5]


def test_neither_batches_nor_the_loader_are_kept_alive():
    loader, metric = numbers(11), Seen()
    held = [weakref.ref(loader)]
    for rows in em.track(loader, metric):
        assert all(batch() is None for batch in held[1:])
        metric.update(rows, rows)
        held.append(weakref.ref(rows))
    del loader, rows
    gc.collect()
    assert [each() for each in held] == [None] * 4
