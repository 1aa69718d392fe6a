"""`validate_args="deferred"`: `update` counts the bad rows, and whatever would give a value raises."""

import math
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import exactmetrics as em
from tests.catalogue.table import TABLE
from tests.devices.helpers import validates
from tests.helpers import alone, bits

SCORES = torch.tensor([[0.1, 0.9, 0.0], [0.8, 0.1, 0.1], [0.2, 0.2, 0.6]])
WITH_NAN, LABELS = SCORES.index_fill(0, torch.tensor([1]), math.nan), torch.tensor([1, 0, 1])
TOO_HIGH = torch.tensor([1, 3, -1])

# A class, its arguments, a batch with bad rows, and the words of the refusal.
BAD_BATCHES = [
    (em.MulticlassAccuracy, [3], (SCORES, TOO_HIGH), "labels from 0 to 2"),
    (em.MulticlassAccuracy, [3, 2], (SCORES, TOO_HIGH), "labels from 0 to 2"),
    (em.MulticlassAccuracy, [3], (WITH_NAN, LABELS), "must not be NaN"),
    (em.MulticlassAccuracy, [3], (SCORES, LABELS + 0.5), "whole numbers"),
    (em.MulticlassConfusionMatrix, [3], (TOO_HIGH, LABELS), "`preds` must hold labels"),
    (em.MulticlassHingeLoss, [3], (SCORES, TOO_HIGH), "labels from 0 to 2"),
    (em.MulticlassCalibrationError, [3], (WITH_NAN, LABELS), "must not be NaN"),
    (em.MulticlassAUROC, [3], (SCORES, TOO_HIGH), "labels from 0 to 2"),
    (em.MulticlassAUROC, [3, "macro", 10], (WITH_NAN, LABELS), "must not be NaN"),
    (em.BinaryF1Score, [], (SCORES[:, 0], TOO_HIGH), "labels from 0 to 1"),
    (em.CramersV, [3], (TOO_HIGH, LABELS), "whole numbers from 0 to 2"),
    (em.Perplexity, [], (SCORES[None], TOO_HIGH[None]), "must lie in 0 to 2"),
    (em.TweedieDevianceScore, [1], (TOO_HIGH, LABELS), "must be above 0"),
    (em.RetrievalMAP, [], (WITH_NAN[:, 0], LABELS, LABELS), "must not be NaN"),
    (em.RecallAtK, [], (WITH_NAN, LABELS), "must be finite"),
    (em.PassAtK, [1], (TOO_HIGH[None],), "must be 0 or 1"),
]
every_bad_batch = pytest.mark.parametrize(("cls", "arguments", "batch", "words"), BAD_BATCHES)


def spoilt():
    metric = em.MulticlassAccuracy(3, validate_args="deferred")
    for labels in LABELS, TOO_HIGH, LABELS, TOO_HIGH:
        metric.update(SCORES, labels)
    return metric


@pytest.mark.parametrize("row", list(filter(validates, TABLE)), ids=str)
def test_valid_rows_give_the_usual_bits(row):
    assert bits(alone(row.make(validate_args="deferred"), row.inputs())) == bits(alone(row.make(), row.inputs()))


@every_bad_batch
def test_compute_raises_what_update_would_have(cls, arguments, batch, words):
    with pytest.raises(em.InputError, match=words):
        cls(*arguments).update(*batch)
    metric = cls(*arguments, validate_args="deferred")
    metric.update(*batch)
    with pytest.raises(em.InputError, match=f"{words}.*of the rows.*validate_args=True"):
        metric.compute()


def test_the_bad_rows_are_counted_until_reset():
    metric = spoilt()
    for call in metric.compute, metric.snapshot:
        with pytest.raises(em.InputError, match="failed in 4 of the rows"):
            call()
    metric.reset()
    metric.update(SCORES, LABELS)
    assert metric.compute() == em.MulticlassAccuracy(3)(SCORES, LABELS)


def test_the_count_goes_wherever_the_state_goes():
    metric, merged, loaded = spoilt(), em.MulticlassAccuracy(3), em.MulticlassAccuracy(3)
    merged.merge_state(metric)
    metric.persistent(True)
    loaded.load_state_dict(metric.state_dict())
    for each in merged, loaded, metric.clone(), pickle.loads(pickle.dumps(metric)):
        with pytest.raises(em.InputError, match="failed in 4 of the rows"):
            each.compute()


def test_every_member_of_a_compute_group_raises():
    metrics = em.MetricCollection(
        [cls(3, validate_args="deferred") for cls in (em.MulticlassAccuracy, em.MulticlassRecall)]
    )
    for labels in LABELS, TOO_HIGH:
        metrics.update(SCORES, labels)
    for metric in metrics.values():
        with pytest.raises(em.InputError, match="failed in 2 of the rows"):
            metric.compute()


def test_forward_gives_no_number_for_a_bad_batch():
    accuracy, matrix = (
        cls(3, validate_args="deferred") for cls in (em.MulticlassAccuracy, em.MulticlassConfusionMatrix)
    )
    assert accuracy(SCORES, TOO_HIGH).isnan()
    assert (matrix(SCORES, TOO_HIGH) == -1).all()
    assert accuracy(SCORES, LABELS) == 0.5


def test_a_function_raises_at_once():
    with pytest.raises(em.InputError, match="labels from 0 to 2"):
        em.functional.classification.multiclass_accuracy(SCORES, TOO_HIGH, 3, validate_args="deferred")


def test_every_rank_raises(pool):
    def run(rank):
        metric, labels = em.MulticlassAccuracy(3, validate_args="deferred"), torch.tensor([0, 7])
        for batch in em.track(DataLoader(range(2), sampler=torch.utils.data.DistributedSampler(range(2))), metric):
            metric.update(SCORES[batch], labels[batch])
        with pytest.raises(em.ExactMetricsError, match="failed in 1 of the rows"):
            metric.compute()

    pool.run(2, run)


def test_a_window_has_no_value_while_it_holds_a_bad_row():
    running = em.wrappers.Running(em.MulticlassAccuracy(3, validate_args="deferred"), window=2)
    for labels in TOO_HIGH, LABELS:
        running.update(SCORES, labels)
        for each in running, pickle.loads(pickle.dumps(running)):
            with pytest.raises(em.InputError, match="failed in 2 of the rows"):
                each.compute()
    running.update(SCORES, LABELS)
    assert running.compute() == 0.5


class OneBehind(em.MulticlassAccuracy):
    held = None

    def update(self, preds, target):
        if self.held is not None:
            self.accumulate(self.held)
        self.held = self.contribute(preds, target)


def test_a_check_that_no_accumulate_follows_is_read():
    with pytest.raises(em.InputError, match="row 1 of this batch holds 3"):
        OneBehind(3, validate_args="deferred").update(SCORES, TOO_HIGH)


def test_forward_gives_no_number_through_the_compute_of_a_subclass():
    class Overlap(em.MulticlassConfusionMatrix):
        def compute(self):
            matrix = super().compute()
            shares = matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())
            return {"each": shares, "mean": shares.mean().item(), "name": "overlap"}

    value = Overlap(3, validate_args="deferred")(SCORES, torch.tensor([1, 0, 7]))
    assert value["each"].isnan().all()
    assert math.isnan(value["mean"])
    assert value["name"] == "overlap"
