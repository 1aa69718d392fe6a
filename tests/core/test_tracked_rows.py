"""What the core makes of tracked rows. Warnings are errors here, so correct use is shown to have none."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset, TensorDataset

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import Listing, Total, given, numbers, outcome, sharded, tracked


def on_every_rank(ranks, feed):
    """The value and the coverage, which all ranks must agree in."""

    def run(rank):
        metric = feed(rank)
        return metric.compute().tolist(), tuple(metric.coverage())

    first, *rest = simulate(ranks, run)
    assert all(result == first for result in rest)
    return first


@pytest.mark.parametrize(("n", "ranks", "padding"), [(10, 1, 0), (10, 4, 2), (2, 7, 5)])
def test_padding_is_dropped_and_reported(n, ranks, padding):
    result = on_every_rank(ranks, lambda rank: tracked(Listing(), sharded(numbers(n), rank, ranks, shuffle=True)))
    assert result == (list(range(n)), (n, padding, n, 0))


def test_padding_is_dropped_in_update_but_forward_shows_it():
    metric = Total()
    batch_values = [metric(*batch).item() for batch in em.track(sharded(numbers(4), 2, 3), metric)]
    metric.sync_on_compute = False
    assert batch_values == [2 + 1]
    assert metric.compute() == 2


def test_a_counting_metric_holds_a_state_of_constant_size():
    sizes = [len(tracked(Total(), DataLoader(numbers(n), 10)).snapshot()["state"]) for n in (10, 3000)]
    assert sizes[1] <= sizes[0] + 32


def test_a_sampler_that_repeats_on_purpose_keeps_its_repeats():
    assert tracked(Listing(), DataLoader(numbers(5), 2, sampler=[3, 1, 3, 3])).compute().tolist() == [1, 3, 3, 3]


def test_two_views_and_two_loaders_count_as_two_parts_do():
    def views(rank):
        metric = Listing()
        for x, y in em.track(sharded(numbers(3), rank, 2), metric):
            metric.update(x, y)
            metric.update(x + 10, y)
        return metric

    def loaders(rank):
        shifted = TensorDataset(torch.arange(3) + 10, torch.arange(3))
        return tracked(tracked(Listing(), sharded(numbers(3), rank, 2)), sharded(shifted, rank, 2))

    parts = given(given(Listing(), [10, 11, 12], index=range(3), part=1), [0, 1, 2], index=range(3), part=0)
    assert parts.compute().tolist() == [0, 10, 1, 11, 2, 12]
    assert on_every_rank(2, views) == on_every_rank(2, loaders) == ([0, 10, 1, 11, 2, 12], (6, 2, 6, 0))


def test_a_second_pass_without_reset_warns():
    metric, loader = Total(), DataLoader(numbers(5), 2)
    tracked(metric, loader).reset()
    assert tracked(metric, loader).compute() == 10
    with pytest.warns(em.InexactWarning, match=r"second pass.*reset\(\)"):
        assert tracked(metric, loader).compute() == 20


def test_merging_a_second_pass_warns_too():
    loader = DataLoader(numbers(5), 2)
    metric = tracked(Total(), loader)
    metric.merge_state(tracked(Total(), loader))
    with pytest.warns(em.InexactWarning, match="second pass"):
        metric.compute()


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_with_an_unsharded_loader_count_once(shuffle):
    result = on_every_rank(3, lambda rank: tracked(Listing(), DataLoader(numbers(7), 2 + rank, shuffle)))
    assert result == (list(range(7)), (7, 14, 7, 0))


def test_tensor_parallel_replicas_count_once():
    assert on_every_rank(4, lambda rank: tracked(Total(), sharded(numbers(7), rank // 2, 2))) == (21, (7, 9, 7, 0))


def test_ranks_with_the_same_indices_but_other_targets_are_refused():
    def run(rank, **options):
        own = TensorDataset(torch.arange(4), torch.arange(4) + rank)
        return tracked(Total(**options), DataLoader(own, 2)).compute().item()

    with pytest.raises(em.CoverageError, match=r'different targets.*index=.*duplicates="first"'):
        simulate(2, run)
    assert simulate(2, lambda rank: run(rank, duplicates="first")) == [6, 6]


LOADERS_THAT_OVERLAP = {
    "a seed for each rank": lambda rank: DataLoader(
        numbers(20), 4, sampler=DistributedSampler(range(20), 2, rank, seed=rank)
    ),
    "random draws": lambda rank: DataLoader(
        numbers(20), 4, sampler=RandomSampler(range(20), num_samples=10, generator=torch.Generator().manual_seed(rank))
    ),
    "by hand": lambda rank: DataLoader(numbers(20), 4, sampler=range(8 * rank, 12 + 8 * rank)),
}


@pytest.mark.parametrize("how", LOADERS_THAT_OVERLAP)
def test_overlapping_shards_are_an_error_on_every_rank(how):
    for kind, text in simulate(2, lambda rank: outcome(tracked(Total(), LOADERS_THAT_OVERLAP[how](rank)).compute)):
        assert kind is em.CoverageError
        assert "overlap" in text and "index=" in text


def test_ranks_with_datasets_of_their_own_are_refused():
    with pytest.raises(em.CoverageError, match="different datasets"):
        simulate(2, lambda rank: tracked(Total(), DataLoader(numbers(4 + rank), 2)).compute())


def test_a_subset_that_all_ranks_share_is_a_dataset_like_any_other():
    subset = Subset(numbers(10), [1, 4, 7])
    assert on_every_rank(2, lambda rank: tracked(Total(), sharded(subset, rank, 2))) == (12, (3, 1, 3, 0))


LOADERS_THAT_LOSE_ROWS = {
    "drop_last in the loader": lambda rank: sharded(numbers(10), rank, 2, drop_last=True),
    "drop_last in the sampler": lambda rank: DataLoader(
        numbers(9), 3, sampler=DistributedSampler(range(9), 2, rank, drop_last=True)
    ),
    "sharded for more ranks": lambda rank: sharded(numbers(10), rank, 4),
}


@pytest.mark.parametrize("how", LOADERS_THAT_LOSE_ROWS)
def test_a_finished_loop_that_lost_rows_warns(how):
    with pytest.warns(em.InexactWarning, match=r"finished with \d of the sampler's (9|10) samples.*drop_last"):
        simulate(2, lambda rank: tracked(Total(), LOADERS_THAT_LOSE_ROWS[how](rank)).compute())


def test_compute_and_reset_within_the_loop_are_fine():
    def run(rank):
        running, window, values = Total(), Total(), []
        for batch in em.track(sharded(numbers(5), rank, 2, batch_size=1), running, window):
            running.update(*batch)
            window.update(*batch)
            values.append((running.compute().item(), window.compute().item()))
            window.reset()
        return values

    assert simulate(2, run) == [[(1, 1), (6, 5), (10, 4)]] * 2


def test_a_reset_within_the_loop_excuses_every_view():
    metric = Total()
    for step, batch in enumerate(em.track(DataLoader(numbers(4), 2), metric)):
        metric.update(*batch)
        metric.update(*batch)
        if step == 0:
            metric.reset()
    assert metric.compute() == 10


def test_a_loop_that_was_left_early_does_not_warn():
    metric = Total()
    for batch in itertools.islice(em.track(DataLoader(numbers(10), 3), metric), 2):
        metric.update(*batch)
    assert metric.compute() == 15
    assert metric.coverage() == em.Coverage(samples=6, duplicates=0, expected=10, skipped=0)


def test_an_update_must_line_up_with_its_batch_where_the_pass_has_padding():
    def run(rank):
        metric = Total()
        for x, y in em.track(sharded(numbers(7), rank, 2, batch_size=4), metric):
            with pytest.raises(em.InputError, match=r"8 rows.*has 4.*Do not gather.*trim=True.*owner="):
                metric.update(x.repeat(2), y.repeat(2))
            with pytest.raises(em.InputError, match=r"1 rows.*has 4.*trim=True"):
                metric.update(x[:1], y[:1])
            metric.update(x, y)
        return metric.compute()

    assert simulate(2, run) == [21, 21]


def test_rows_that_bring_an_index_are_left_alone():
    metric = Total()
    for x, y in em.track(DataLoader(numbers(4), 4), metric):
        metric.update(x[2:], y[2:], index=["a", "b"])
    assert metric.compute() == 5


def test_a_padded_batch_keeps_no_graph_and_no_buffer():
    class Raw(Listing):
        def update(self, rows):
            self.accumulate({"preds": rows})

    metric = Raw(sync_on_compute=False)
    for x, _ in em.track(sharded(numbers(5), 1, 2), metric):
        metric.update(x.double().requires_grad_())
    assert not metric.compute().requires_grad
