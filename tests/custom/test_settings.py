"""A setting among the arguments of `update` stays whole, rows are cut, and what cannot be told asks for `trim=True`."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.custom.subclasses import PREDS, SIZE, TARGET, fed, loader, with_warnings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LEVELS = [0.2, 0.7]
EXPECTED = sum(int((level < PREDS).sum()) for level in LEVELS)
FORMS = [list, np.array, torch.tensor, lambda levels: list(map(torch.tensor, levels))]


class Count(em.Metric):
    def __init__(self, count, **kwargs):
        super().__init__(**kwargs)
        self.count = count
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds, other):
        self.total += self.count(preds, other)

    def compute(self):
        return self.total


def above(preds, levels):
    return sum((preds > level).sum() for level in levels)


def results(count, other, batch_size, size=SIZE, trim=False, **options):
    def run(rank):
        batches = loader(rank, 2, size, batch_size)
        return with_warnings(fed(Count(count, **options), batches, lambda rows: (PREDS[rows], other(rows)), trim=trim))

    return simulate(2, run)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch_size", [5, 4, 9], ids=["as long as the last batch", "shorter", "two batches"])
def test_a_setting_is_known_by_the_sizes_of_the_batches(form, batch_size):
    assert results(above, lambda rows: form(LEVELS), batch_size) == [(EXPECTED, [])] * 2


@pytest.mark.parametrize("form", FORMS)
def test_a_setting_is_known_by_being_one_object(form):
    levels = form(LEVELS)
    assert results(above, lambda rows: levels, 2) == [(EXPECTED, [])] * 2


def test_a_setting_as_long_as_all_batches_but_the_last():
    classes = [7, 8, 9, 1, 5]

    def run(rank):
        metric = Count(lambda target, classes: torch.isin(target, classes).sum())
        return fed(metric, loader(rank, 2), lambda rows: (TARGET[rows], torch.tensor(classes))).compute()

    assert simulate(2, run) == [TARGET.sum()] * 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [SIZE, 3])
def test_what_may_be_a_setting_warns(form, size):
    for _, (message,) in results(above, lambda rows: form(LEVELS), 2, size):
        assert "`other` had the same value in every batch" in message
        assert "trim=True" in message
    expected = above(PREDS[:size], LEVELS)
    assert results(above, lambda rows: form(LEVELS), 2, size, trim=True) == [(expected, [])] * 2


def test_a_rank_that_does_not_sync_warns_by_itself():
    (_, without_padding), (_, (message,)) = results(above, lambda rows: [*LEVELS], 2, sync_on_compute=False)
    assert not without_padding and "`other` had the same value" in message


def test_an_update_that_fails_on_a_cut_setting_asks_for_trim():
    def weighted(preds, weights):
        return ((preds[:, None] > torch.linspace(0, 1, 4)) * weights).sum()

    with pytest.raises(em.InputError, match=r"cut the padding from `other`, which may be a setting.*trim=True"):
        results(weighted, lambda rows: torch.arange(4), 4)
    assert results(weighted, lambda rows: torch.arange(4), 4, trim=True) == [(weighted(PREDS, torch.arange(4)), [])] * 2


@pytest.mark.parametrize(
    ("other", "size"),
    [(lambda rows: torch.ones(3 * len(rows)), SIZE), (lambda rows: torch.ones(3, len(rows)), SIZE), (lambda _: [1], 7)],
    ids=["flattened", "time first", "only one batch"],
)
def test_another_length_alone_does_not_make_a_setting(other, size):
    with pytest.raises(em.InputError, match=r"rows where the other arguments have 4.*trim=True"):
        results(above, other, 4, size)


def rows_of(preds, labels):
    return len(labels)


ZEROS = torch.zeros(4)


@pytest.mark.parametrize("labels", [lambda rows: torch.zeros(4), lambda rows: ZEROS, lambda rows: [0, 1, 0, 1]])
def test_labels_that_never_change_are_still_cut(labels):
    for value, (message,) in results(rows_of, labels, 4):
        assert value == SIZE and "trim=True" in message


@pytest.mark.parametrize(
    ("labels", "batch_size", "size"),
    [
        (lambda rows: torch.zeros(len(rows)), 5, SIZE),
        (lambda rows: (rows == 6).long(), 4, SIZE),
        (lambda rows: [{row} for row in rows.tolist()], 4, SIZE),
        (lambda rows: rows, 4, 7),
    ],
    ids=["follow the batch size", "vary on the other rank", "sets", "only one batch"],
)
def test_labels_that_show_themselves_get_no_warning(labels, batch_size, size):
    assert results(rows_of, labels, batch_size, size) == [(size, [])] * 2


def test_a_buffer_that_is_filled_anew_holds_rows():
    def run(rank):
        buffer = torch.empty(4)
        return fed(Count(rows_of), loader(rank, 2, SIZE, 4), lambda rows: (rows, buffer.copy_(rows))).compute()

    assert simulate(2, run) == [SIZE] * 2


def test_without_padding_nothing_is_in_doubt():
    assert fed(Count(above), DataLoader(range(SIZE), 2), lambda rows: (PREDS[rows], [*LEVELS])).compute() == EXPECTED


def test_a_copy_does_not_hold_the_arguments():
    def run(rank):
        metric = fed(Count(rows_of), loader(rank, 2, 7, 4), lambda rows: (PREDS[rows].requires_grad_() * 2, rows))
        return copy.deepcopy(metric).total

    assert simulate(2, run) == [4, 3]
