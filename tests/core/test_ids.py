"""Rows with `index=`, rows without, and `num_samples`. Warnings are errors here unless a test expects one."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import Listing, Total, given, numbers, outcome, sharded, tracked

IDS = {
    "negative": [-(2**63), -7, -1, 0],
    "beyond float64": [2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1],
    "equal in their low bits": [1, 2**32 + 1, 2**33 + 1, 2**62 + 1],
    "strings": ["", "10", "9", "é\ud800"],
    "array of strings": np.array(["a", "aa", "b", "c"]),
    "uint8": torch.tensor([0, 1, 128, 255], dtype=torch.uint8),
    "uint64": np.array([0, 1, 2**53 + 1, 2**63 - 1], np.uint64),
    "a column": torch.arange(4)[:, None],
}


@pytest.mark.parametrize("kind", IDS)
def test_ids_of_every_kind_stay_distinct_and_give_the_order(kind):
    def run(rank):
        rows = [slice(2, 4), slice(1, 3), slice(0, 1)][rank]
        metric = given(Listing(), [0, 1, 2, 3][rows], index=IDS[kind][rows])
        return metric.compute().tolist(), metric.coverage()

    assert simulate(3, run) == [([0, 1, 2, 3], em.Coverage(4, 1, None, 0))] * 3


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([0.0, 1.0], r"integers or strings, got torch.float64 \(\[0.0, 1.0\]\)"),
        ([True, False], "torch.bool"),
        ([0, 1, 2], "2 rows but `index` has 3"),
        ([[0, 1], [2, 3]], r"one id per row.*\(2, 2\)"),
        ([0, "a"], r"\[0, 'a'\]"),
        ([2**63, 2**63 + 1], "as strings"),
        (["a", "b"], "kind of id was integers.*strings"),
    ],
)
def test_bad_ids_are_refused_and_lose_nothing(index, message):
    metric = given(Total(), [5], index=[9])
    with pytest.raises(em.InputError, match=message):
        given(metric, [1, 2], index=index)
    assert metric.compute() == 5


def test_the_first_copy_in_rank_major_order_is_kept():
    def run(rank):
        metric = Listing()
        for step, index in enumerate([[[0, 1, 2]], [[3, 0, 3], [4, 3]], [[5, 4, 6]]][rank]):
            metric.update([100 * rank + 10 * step + row for row in range(len(index))], index, index=index)
        return metric.compute().tolist()

    assert simulate(3, run) == [[0, 1, 2, 100, 110, 200, 202]] * 3


def test_copies_with_other_targets_are_an_error_on_every_rank():
    def run(rank, **options):
        return outcome(given(Total(**options), [1 + rank, 5], index=[0, 1]).compute)

    for kind, text in simulate(3, run):
        assert kind is em.CoverageError
        assert "id 0" in text and 'duplicates="first"' in text
    assert simulate(3, lambda rank: run(rank, duplicates="first")) == [6] * 3


@pytest.mark.parametrize(
    ("copy", "agrees"),
    [([1, 0, -100, -100], True), ([1.0, 0.0], True), ([0, 1, -100], False), ([1, 0, 0], False), ([1, -100], False)],
)
def test_copies_are_compared_by_value_and_without_their_ignored_entries(copy, agrees):
    metric = Total()
    metric.ignore_index = -100
    metric.update([1, 2], [[1, 0, -100], [1, 1, 1]], index=[0, 1])
    metric.update([4], [copy], index=[0])
    result = outcome(metric.compute)
    assert result == 3 if agrees else result[0] is em.CoverageError


def indexed(metric, loader):
    for x, y in loader:
        metric.update(x, y, index=x)
    return metric


@pytest.mark.parametrize(("n", "ranks", "batch_size"), [(1, 5, 1), (10, 1, 10), (10, 3, 2), (10, 3, 64)])
def test_padding_is_silent_and_a_forgotten_reset_warns(n, ranks, batch_size):
    def run(rank):
        loader = sharded(numbers(n), rank, ranks, batch_size)
        assert indexed(Total(), loader).compute() == sum(range(n))
        assert indexed(indexed(Total(duplicates="first"), loader), loader).compute() == sum(range(n))
        with pytest.warns(em.InexactWarning, match=r'reset\(\).*duplicates="first"') as caught:
            assert indexed(indexed(Total(), loader), loader).compute() == sum(range(n))
        return len(caught)

    assert simulate(ranks, run) == [1] * ranks


def test_parts_tell_updates_apart_in_one_order():
    def run(rank):
        metric, parts = Listing(), [(None, 1), (2, 2), (10, 3), ("a", 4), (torch.tensor(-1), 5)]
        for part, value in parts[:: 1 - 2 * rank]:
            given(metric, [value, -value], index=[0, 1 + rank], part=part)
        return metric.compute().tolist()[:5], metric.coverage().samples

    assert simulate(2, run) == [([1, 5, 2, 3, 4], 15)] * 2
    with pytest.raises(em.InputError, match="`part` names a whole update"):
        given(Total(), [1, 2], index=[0, 1], part=[0, 1])


def test_an_indexed_counting_metric_keeps_a_few_integers_a_sample():
    metric = em.Accuracy(task="multiclass", num_classes=100)
    metric.update(torch.rand(2000, 100), torch.randint(100, (2000,)), index=range(2000))
    assert len(metric.snapshot()["state"]) < 2000 * 32


def test_anonymous_rows_all_count_in_arrival_order():
    assert given(given(Listing(), [3, 1]), [3]).compute().tolist() == [3, 1, 3]


@pytest.mark.parametrize(("cls", "options"), [(Total, {}), (Listing, {}), (Listing, {"num_samples": 4})])
def test_anonymous_rows_on_several_ranks_get_one_warning(cls, options):
    def run(rank):
        with pytest.warns(em.InexactWarning, match=r"em\.track.*ExactEvaluation.*index=") as caught:
            given(given(cls(**options), [1]), [2]).compute()
        return [warning.filename for warning in caught]

    assert simulate(2, run) == [[__file__]] * 2


def test_anonymous_rows_do_not_warn_if_num_samples_holds_or_nothing_syncs():
    assert simulate(2, lambda rank: given(Total(num_samples=4), [1, 2]).compute()) == [6, 6]
    assert simulate(2, lambda rank: given(Total(sync_on_compute=False), [rank]).compute()) == [0, 1]


WAYS = {
    "anonymous": lambda metric: given(metric, [0, 1, 2]),
    "indexed": lambda metric: given(metric, [0, 1, 2], index=[0, 1, 2]),
    "tracked": lambda metric: tracked(metric, DataLoader(numbers(3), 2)),
}


@pytest.mark.parametrize(("first", "second"), [(a, b) for a in WAYS for b in WAYS if a != b])
def test_ways_may_be_mixed_only_across_a_reset(first, second):
    metric = WAYS[first](Total())
    with pytest.raises(em.CoverageError, match=f"{first} rows.*{second} rows"):
        WAYS[second](metric)
    assert metric.compute() == 3
    metric.reset()
    assert WAYS[second](metric).compute() == 3
    results = simulate(2, lambda rank: outcome(WAYS[[first, second][rank]](Total()).compute))
    assert [kind for kind, _ in results] == [em.CoverageError] * 2


@pytest.mark.parametrize("way", WAYS)
def test_num_samples(way):
    metric = WAYS[way](Total(num_samples=3))
    metric.compute()
    assert metric.coverage() == em.Coverage(3, 0, 3, 0)
    for wrong in (0, 2, 4):
        with pytest.raises(em.CoverageError, match=f"num_samples is {wrong}, but 3 samples"):
            WAYS[way](Total(num_samples=wrong)).compute()
    with pytest.raises(em.CoverageError, match="but 0 samples"):
        Total(num_samples=3).compute()


def test_num_samples_counts_distinct_samples_over_all_ranks():
    def run(rank, expected):
        return outcome(indexed(Total(num_samples=expected), sharded(numbers(5), rank, 2)).compute)

    assert simulate(2, lambda rank: run(rank, 5)) == [10, 10]
    assert [kind for kind, _ in simulate(2, lambda rank: run(rank, 6))] == [em.CoverageError] * 2


def test_num_samples_holds_for_each_part_or_for_all_but_not_for_a_second_pass():
    def parts(expected, second):
        metric = given(Total(num_samples=expected), [1, 2], index=[0, 1], part=0)
        return given(metric, second, index=range(len(second)), part=1).compute()

    assert parts(2, [3, 4]) == parts(4, [3, 4]) == 10
    with pytest.raises(em.CoverageError, match=r"\[2, 1\] rows"):
        parts(2, [3])
    with pytest.raises(em.CoverageError, match=r"reset\(\)"):
        WAYS["tracked"](WAYS["tracked"](Total(num_samples=3))).compute()


def test_coverage_tells_of_the_last_compute_and_is_not_collective():
    def run(rank):
        metric = given(Total(), [1, 2], index=[2 * rank, 2 * rank + 1])
        with pytest.raises(em.ExactMetricsError, match="call it first"):
            metric.coverage()
        metric.compute()
        metric.reset()
        return metric.coverage() if rank == 0 else None

    assert simulate(2, run) == [em.Coverage(samples=4, duplicates=0, expected=None, skipped=0), None]


def test_many_small_updates_are_packed_without_loss():
    metric, order = Listing(), np.random.default_rng(0).permutation(300).tolist()
    for number in order:
        metric(torch.tensor([number], dtype=[torch.int16, torch.int64][number % 2]), [number], index=[number])
    assert metric.compute().tolist() == list(range(300))
