from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed, with_copies

simulate = em.testing.simulate
RNG = np.random.default_rng(0)
SCORES, LABELS, GUESSES = RNG.random(17), RNG.integers(0, 2, 17), RNG.integers(0, 2, 17)
NAMES = np.array(["cat", "dog"])


@pytest.mark.parametrize(
    ("fn", "preds", "target"),
    [
        (metrics.roc_auc_score, SCORES, LABELS),
        (metrics.precision_recall_curve, SCORES, LABELS),
        (metrics.homogeneity_score, GUESSES, np.arange(17) % 3),
        (metrics.confusion_matrix, NAMES[GUESSES].tolist(), NAMES[LABELS].tolist()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_scikit_learn_function_gets_the_target_first(fn, preds, target):
    assert_close(em.EpochMetric(fn)(preds, target), fn(target, preds))
    assert_close(em.EpochMetric(lambda preds, target: fn(target, preds))(preds, target), fn(target, preds))
    em.testing.assert_rank_invariant(lambda: em.EpochMetric(fn), preds, target)


@with_copies
def test_the_function_sees_the_rows_in_id_order_and_may_change_them():
    metric = em.EpochMetric(lambda preds, target: {"preds": preds.numpy().copy(), "target": target.mul_(2)})
    metric.update(torch.tensor([3.0, 1.0], dtype=torch.bfloat16), [30, 10], index=[2**60, -4])
    metric.update(torch.tensor([2.0, 9.0], dtype=torch.bfloat16), [20, 10], index=[0, -4])
    for _ in range(2):
        assert {name: x.tolist() for name, x in metric.compute().items()} == {
            "preds": [1, 2, 3],
            "target": [20, 40, 60],
        }


def test_rows_of_unequal_length():
    def matches(preds, target):
        return sum(len(row) == len(words) for row, words in zip(preds, target, strict=True))

    preds, target = [[1] * (n % 3 + 1) for n in range(9)], [["word"] * (n % 2 + 1) for n in range(9)]
    assert em.EpochMetric(matches)(preds, target) == 4
    assert em.EpochMetric(lambda preds, target: preds.shape)([[1, 2], [3, 4], [5, 6]], [0, 0, 0]) == (3, 2)
    em.testing.assert_rank_invariant(lambda: em.EpochMetric(matches), [torch.tensor(row) for row in preds], preds)


def arrivals(preds, target, **options):
    """What the function gets, which is the same from one batch, from padded batches and from overlapping ones."""

    def evaluate(rank, ranks, size, tracked):
        got = []
        metric = em.EpochMetric(lambda *columns: got.append(columns) or 0, **options)
        ids = range(len(preds))
        loader = DataLoader(ids, size, sampler=DistributedSampler(ids, ranks, rank, shuffle=False))
        for rows in em.track(loader, metric) if tracked else loader:
            metric.update([preds[n] for n in rows], [target[n] for n in rows], index=None if tracked else rows)
        metric.compute()
        metric.restore(metric.snapshot())
        metric.compute()
        assert repr(got[0]) == repr(got[1])
        return got[0]

    splits = [(1, len(preds), True), (1, 1, False), (2, 2, True), (2, 2, False), (3, 1, True)]
    found = [each for split in splits for each in simulate(split[0], lambda rank, on=split: evaluate(rank, *on))]
    assert len(set(map(repr, found))) == 1
    return found[0]


SPANS = [[(0, 2), (3, 5)], [(1, 2)], []]


@pytest.mark.parametrize(
    "column",
    [
        SPANS,
        [[(0, 2)], [(1, 2)], [(4, 5)]],
        [[("PER", 0, 2)], [], []],
        [["O"], [], ["B", "I"]],
        [("O",), (), ("B", "I")],
        [[["a"]], [[]], []],
        ["42", None, "7"],
        [None, None, None],
        [1, None, 3],
        [0.5, 2.5, None],
        ["42", 7, {"answer": [1]}],
    ],
    ids=repr,
)
def test_what_is_not_a_list_of_numbers_arrives_as_it_went_in(column):
    assert repr(arrivals(column, column[::-1])) == repr((column, column[::-1]))


def test_recall_of_spans():
    def recall(preds, target):
        return sum(len(set(p) & set(t)) for p, t in zip(preds, target, strict=True)) / sum(map(len, target))

    assert em.EpochMetric(recall)(SPANS, SPANS) == 1
    assert em.EpochMetric(recall)(np.array(SPANS, dtype=object), SPANS) == 1
    assert em.EpochMetric(recall, as_lists=True)(torch.tensor([[1, 2], [3, 4]]), [[2], [4, 5, 6]]) == 0.5
    assert repr(arrivals([[], [], []], SPANS)) == repr(([[], [], []], SPANS))


@pytest.mark.parametrize(
    ("column", "tensors"),
    [
        ([1, 2.5, 3], torch.tensor([1, 2.5, 3], dtype=torch.float64)),
        ([(1, 2), (3, 4), (5, 6)], torch.tensor([[1, 2], [3, 4], [5, 6]])),
        ([[], [], []], torch.empty(3, 0, dtype=torch.float64)),
        ([[1], [], [2, 3]], [torch.tensor([1]), torch.empty(0, dtype=torch.float64), torch.tensor([2, 3])]),
        ([[1], None, [2, 3]], [torch.tensor([1]), None, torch.tensor([2, 3])]),
        ([1, 2.5, None], [1.0, 2.5, None]),
    ],
    ids=repr,
)
def test_lists_of_numbers_become_tensors_unless_asked(column, tensors):
    assert repr(arrivals(column, column)) == repr((tensors, tensors))
    assert repr(arrivals(column, column, as_lists=True)) == repr((column, column))


def test_a_collection_keeps_lists_and_tensors_apart():
    def is_tuple(preds, target):
        return isinstance(preds[0], tuple)

    both = em.MetricCollection({"a": em.EpochMetric(is_tuple), "b": em.EpochMetric(is_tuple, as_lists=True)})
    both.update([(1, 2)], [0])
    assert both.compute() == {"a": False, "b": True}


def test_copies_with_different_targets_are_found_among_numbers_and_none():
    metric = em.EpochMetric(lambda preds, target: len(preds))
    metric.update([1, 2], [1, None], index=[0, 1])
    metric.update([1], [2], index=[0])
    with pytest.raises(em.CoverageError, match="different targets"):
        metric.compute()


def test_every_rank_returns_the_first_ranks_result():
    def evaluate(rank):
        return alone(em.EpochMetric(lambda preds, target: rank + 5), {"preds": [1], "target": [1], "index": [rank]})

    assert simulate(3, evaluate) == [5, 5, 5]


def fails_once(rank, failing):
    attempts = []

    def count(preds, target):
        attempts.append(None)
        if rank == failing and len(attempts) == 1:
            raise ZeroDivisionError("no luck")
        return len(preds)

    metric = feed(em.EpochMetric(count), {"preds": torch.ones(5), "target": torch.ones(5)}, rank, 3)
    with pytest.raises(ZeroDivisionError if rank == failing else em.SyncError, match="no luck"):
        metric.compute()
    return metric.compute().item()


@pytest.mark.parametrize("failing", [0, 2])
def test_an_exception_on_one_rank_is_raised_on_all(pool, failing):
    assert pool.run(3, fails_once, failing) == [5, 5, 5]


def test_what_is_no_function_of_the_data_is_refused():
    with pytest.raises(em.InputError, match="Exact"):
        em.EpochMetric(em.MeanMetric())
    with pytest.raises(em.InputError, match="True or False"):
        em.EpochMetric(max, as_lists="no")
    with pytest.raises(em.InputError, match="holds a set"):
        em.EpochMetric(max).update([{1}, None], [0, 1])
    with pytest.raises(em.InputError, match="returned None"):
        em.EpochMetric(lambda preds, target: None)([1], [1])


FILES = [f"{name}.png" for name in "edcba"]


def collect_files(rank, way):
    collect, data = em.Collect(), em.Indexed(FILES)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank))
    for index, file in em.track(loader, collect) if way == "tracked" else loader:
        collect.update(index=index if way == "indexed" else None, file=file, ones=[torch.ones(n) for n in index])
    return bits(collect.compute())


@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_file_names_and_ragged_tensors_from_two_processes(pool, way):
    assert pool.run(2, collect_files, way) == [bits({"file": FILES, "ones": [torch.ones(n) for n in range(5)]})] * 2


def test_columns_come_back_as_they_came():
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.uint16, torch.float16, torch.bfloat16, torch.complex64]
    columns = {str(dtype): torch.arange(10).reshape(5, 2).to(dtype) for dtype in dtypes}
    columns |= {"tokens": [[1] * n for n in range(5)], "notes": [{"text": "é", "size": (n, None)} for n in range(5)]}

    def evaluate(rank):
        collect = em.Collect()
        for row in [[], [4, 0, 2], [3, 1, 0]][rank]:
            collect.update(index=[row], **{name: column[row : row + 1] for name, column in columns.items()})
        return bits(collect.compute())

    assert simulate(3, evaluate) == [bits(columns)] * 3


def test_ordinary_spellings():
    collect = em.Collect()
    collect.update(file=Path("a.png"), out={"score": [0.5]}, digit=np.array([3], np.int8))
    collect.update(digit=torch.tensor([4], dtype=torch.int8), file=np.array(["b.png"]), out={"score": np.ones(1)})
    scores, digits = torch.tensor([0.5, 1], dtype=torch.float64), torch.tensor([3, 4], dtype=torch.int8)
    assert bits(collect.compute()) == bits({"digit": digits, "file": ["a.png", "b.png"], "out": {"score": scores}})


def test_only_a_whole_column_of_numbers_becomes_a_tensor():
    columns = {"gaps": [0.5, None, 2.0], "hashes": [1, 2**64 - 1, -1], "numbers": [1, 2.5, 3]}
    expected = {**columns, "numbers": torch.tensor([1, 2.5, 3], dtype=torch.float64)}
    assert bits(feed(em.Collect(), columns, batch_size=1).compute()) == bits(expected)


def test_one_sample_is_not_squeezed():
    assert em.Collect()(score=torch.ones(1, 1))["score"].shape == (1, 1)


def test_batches_padded_to_their_own_lengths_become_rows():
    collect = em.Collect()
    collect.update(tokens=torch.ones(2, 3), index=[2, 0])
    collect.update(tokens=torch.ones(1, 5), index=[1])
    assert [len(row) for row in collect.compute()["tokens"]] == [3, 5, 3]


def test_the_result_is_the_callers_own():
    collect = em.Collect()
    collect.update(whole=torch.ones(1), ragged=[{"x": torch.ones(1)}])
    expected, result = bits(collect.compute()), collect.compute()
    result["whole"].zero_()
    result["ragged"][0].pop("x").zero_()
    assert bits(collect.compute()) == expected


def test_bad_columns():
    collect = em.Collect()
    collect.update(labels=[1, 2], index=[0, 1])
    with pytest.raises(em.InputError, match="by name"):
        collect.update([1])
    with pytest.raises(em.InputError, match="`epoch` must have a row per sample"):
        collect.update(labels=[1], epoch=3, index=[2])
    with pytest.raises(em.InputError, match=r"score.*missing"):
        collect.update(labels=[1], score=[0.5], index=[2])
    collect.update(labels=[5], index=[1])
    with pytest.raises(em.CoverageError, match="id 1"):
        collect.compute()
