"""Rows with `index=`, rows without, and `num_samples`. Warnings are errors here unless a test expects one."""

import collections
import re
import uuid

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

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
        (torch.zeros(2, 2, 2, dtype=torch.int64), r"one id per row.*\(2, 2, 2\)"),
        ([[0, 1], [2, 3]], "kind of id was integers.*tuples"),
        ([(0, 0.5), (1, 0.5)], "a UUID or a tuple of them, got 0.5"),
        ([None, None], "got None"),
        ([b"a", "a"], "different kinds"),
        ([0, "a"], r"\[0, 'a'\]"),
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
    def run(rank):
        metric = Total()
        metric.ignore_index = -100
        if rank == 0:
            metric.update([1, 2], [[1, 0, -100], [1, 1, 1]], index=[0, 1])
        else:
            metric.update([4], [copy], index=[0])
        return outcome(metric.compute)

    for result in simulate(2, run):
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


def as_uuid(number):
    return uuid.UUID(int=number << 100)


# Eight ids each, in their order.
OTHER_IDS = {
    "bytes": [b"", b"\0", b"\0\0", b"0", b"a", b"a\0", b"b", b"\xff"],
    "uuids": [as_uuid(n) for n in range(8)],
    "both signs, up to 2**64": [-(2**63), -1, 0, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1, 2**64],
    "uint64 array": np.array([0, 1, 2, 3, 4, 2**63, 2**64 - 2, 2**64 - 1], np.uint64),
    "uint64 tensor": torch.tensor([0, 1, 2, 3, 4, 2**63, 2**64 - 2, 2**64 - 1], dtype=torch.uint64),
    "uint64 scalars": [np.uint64(n) for n in [0, 1, 2, 3, 4, 2**63, 2**64 - 2, 2**64 - 1]],
    "tuples of integers": [(-1, 5), (0, 0), (0, 1), (1, 0), (1, 12), (2, 2), (11, 2), (2**64 - 1, 0)],
    "tuples of anything": [(1, 2), (1, "2"), (1, (2, 3)), (2, b"1"), ("1", 2), ("a", 9), ("a", 10), ("a,", 0)],
}


@pytest.mark.parametrize("kind", OTHER_IDS)
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_other_ids_stay_distinct_whichever_batch_they_come_in(kind, batch_size):
    def run(rank):
        metric, rows = Listing(), [range(5), range(4, 8), range(1, 2)][rank]
        for start in range(rows.start, rows.stop, batch_size):
            batch = slice(start, min(start + batch_size, rows.stop))
            given(metric, list(range(8))[batch], index=OTHER_IDS[kind][batch])
        restored = Listing()
        restored.restore(metric.snapshot())
        return metric.compute().tolist(), restored.compute().tolist(), metric.coverage().duplicates

    assert simulate(3, run) == [(list(range(8)), list(range(8)), 2)] * 3


@pytest.mark.parametrize("kind", OTHER_IDS)
def test_other_ids_serve_as_labels_and_query_ids(kind):
    generator = torch.Generator().manual_seed(0)
    ids, points = OTHER_IDS[kind], torch.rand(3, 8, 2, generator=generator)

    def values(ids):
        recall, mrr = em.RecallAtK(2), em.RetrievalMRR()
        for view in range(3):
            for batch in slice(view + 1), slice(view + 1, 8):
                index = torch.arange(8)[batch] + 8 * view
                recall.update(points[view, batch], ids[batch], index=index)
                mrr.update(points[view, batch, 0], index >= 16, ids[batch], index=index)
        return recall.compute(), mrr.compute()

    assert values(ids) == values(torch.arange(8))


def test_a_label_is_the_same_beside_a_large_one():
    def run(rank):
        metric = em.RecallAtK(1)
        metric.update([[0.0], [1.0 + 9 * rank]], [7, [7, 2**64 - 1][rank]], index=[0, 1 + rank])
        return metric.compute()

    assert simulate(2, run) == [1, 1]


@pytest.mark.parametrize("kind", OTHER_IDS)
def test_ids_come_back_as_they_went_in(kind):
    ids = OTHER_IDS[kind]
    plain = [str(each) if kind == "uuids" else each.item() if hasattr(each, "item") else each for each in ids]
    metric = em.RetrievalMetrics(["mrr"], qrels={ids[7]: [ids[5]], ids[0]: [ids[1]]})
    for batch in slice(3), slice(3, 8):
        metric.update(torch.arange(8.0)[batch, None] ** 2, index=ids[batch])
    assert list(metric.compute().values()) == [0.75]
    assert next(iter(metric.values())).per_query()["index"] == plain
    with pytest.raises(em.CoverageError, match=re.escape(f"id {plain[7]!r} arrived")):
        given(given(Total(), [1], index=ids[7:]), [2], index=ids[7:]).compute()


def test_judged_ids_beyond_int64_need_not_arrive():
    metric = em.RetrievalMetrics(["map"], qrels={0: [1, 2**64 - 1]})
    metric.update([[0.0], [1.0], [5.0]], index=[0, 1, -1])
    assert list(metric.compute().values()) == [0.5]


Frame = collections.namedtuple("Frame", "video number")


@pytest.mark.parametrize(
    "make", [lambda n: (n // 3, n % 3), lambda n: (f"v{n // 3}", n % 3), lambda n: Frame(f"v{n // 3}", f"f{n % 3}")]
)
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_collated_tuples_are_the_tuples(make, batch_size):
    def run(rank):
        metric = Listing()
        for values, ids in sharded([(n, make(n)) for n in range(7)], rank, 2, batch_size):
            given(metric, values, index=ids)
        return given(metric, [7 + rank], index=[make(7 + rank)]).compute().tolist()

    assert simulate(2, run) == [list(range(9))] * 2


def test_a_table_of_integers_holds_tuples():
    metric = given(Listing(), [2, 1], index=torch.tensor([[1, 0], [0, 1]]))
    given(metric, [0, 3], index=np.array([[0, 0], [1, 1]], np.uint8))
    assert given(metric, [4], index=[(2, 0)]).compute().tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(em.InputError, match="one value per row"):  # labels like these are one-hot by mistake
        em.RecallAtK(1).update(torch.rand(2, 3), [[0, 1], [1, 0]])


def test_arrays_as_rows_or_as_fields_and_single_tuples():
    table, metric = np.array([[0, 1], [0, 2], [1, 0], [2, 0], [2, 1], [3, 0]]), Listing()
    given(metric, [0, 1, 2], index=list(table[:3]))
    given(metric, [3, 4, 5], index=tuple(table[3:].T))
    given(metric, [], index=np.array([], str))
    with pytest.raises(em.InputError, match="a sequence for each field"):
        given(metric, [0, 1], index=list(table[:2]))
    with pytest.raises(em.InputError, match=r"\[tuple\(index\)\]"):
        given(metric, [6], index=[4, "a"])
    assert given(metric, [6], index=[(4, "a")]).compute().tolist() == list(range(7))


def test_tuples_of_strings_are_refused_only_where_they_read_both_ways():
    ids, metric = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y"), ("c", "x"), ("c", "y"), ("d", "x")], Listing()
    given(metric, [0, 1, 2], index=default_collate(ids[:3]))
    for index in ids[3:5], default_collate(ids[5:]):
        with pytest.raises(em.InputError, match=r"np.array\(index, dtype=object\)"):
            given(metric, [0, 0], index=index)
    given(metric, [3, 4], index=np.array(ids[3:5], dtype=object))
    given(metric, [5, 6], index=np.array(default_collate(ids[5:]), dtype=object).T)
    assert metric.compute().tolist() == given(Listing(), list(range(7)), index=ids).compute().tolist() == list(range(7))


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_collated_tuples_with_owner_and_with_lists_of_tensors(samples):
    ids = [("v", n) for n in range(samples)]
    by_owner, by_entry = em.SumMetric(duplicates="first"), em.SumMetric(duplicates="first")
    for index in ids, default_collate(ids):
        by_owner.update(torch.ones(2 * samples), index=index, owner=torch.arange(samples).repeat(2))
        by_entry.update([torch.ones(n + 1) for n in range(samples)], index=index)
    assert (by_owner.compute(), by_entry.compute()) == (2 * samples, sum(range(samples + 1)))
