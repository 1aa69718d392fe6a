"""What a newcomer gets wrong, and what a newcomer does right."""

import warnings

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

import exactmetrics as em
from tests.helpers import needs_torchscript

SCORES, LABELS = torch.tensor([0.9, 0.8, 0.3, 0.7, 0.2]), torch.tensor([0, 1, 0, 1, 0])


def evaluate(metric, dataset, **options):
    for batch in em.track(DataLoader(dataset, 2, **options), metric):
        metric.update(*batch)


@pytest.mark.parametrize("call", ["update", "forward"])
def test_a_misspelt_keyword_of_update_gets_the_right_one(call):
    metric = em.BinaryAccuracy()
    with pytest.raises(em.InputError, match=r"BinaryAccuracy\.update has no argument `indx`.*'index'") as caught:
        getattr(metric, call)(SCORES, LABELS, indx=range(5))
    assert isinstance(caught.value, TypeError)
    assert metric.update_count == 0


def test_other_spellings_of_recall_at_k_get_the_right_one():
    with pytest.raises(em.InputError, match="Did you mean 'k'"):
        em.RecallAtK(top_k=5)
    for name in "R@5", "Recall@5":
        with pytest.raises(em.InputError, match="'recall@5' in lower case"):
            em.RetrievalMetrics([name])


def test_other_type_errors_of_update_stay_as_they_are():
    with pytest.raises(TypeError, match="target") as caught:
        em.BinaryAccuracy().update(SCORES, index=range(5))
    assert not isinstance(caught.value, em.InputError)


def test_a_task_wrapper_names_the_misspelling_of_what_it_needs():
    with pytest.raises(em.InputError, match=r"no argument `num_class`.*'num_classes'"):
        em.Accuracy(task="multiclass", num_class=3)
    with pytest.raises(em.InputError, match="needs `num_classes`"):
        em.Accuracy(task="multiclass", num_samples=3)
    with pytest.raises(em.InputError, match="needs `num_labels`"):
        em.Accuracy(task="multilabel", num_classes=3)


@pytest.mark.parametrize(
    ("preds", "target", "fix"),
    [((5,), (5, 3), "comes first"), ((5, 4), (5,), "If there are 4 classes"), ((5, 7, 3), (5, 7), "transpose")],
)
def test_each_wrong_multiclass_shape_gets_its_own_fix(preds, target, fix):
    with pytest.raises(em.InputError, match=fix):
        em.MulticlassAccuracy(3).update(torch.zeros(preds), torch.zeros(target))


def test_a_batch_mean_with_ids_is_told_to_come_per_sample():
    with pytest.raises(em.InputError, match=r'one value for the 5 ids.*reduction="none"'):
        em.MeanMetric().update(SCORES.mean(), index=range(5))


@pytest.mark.parametrize(
    ("holder", "fix"),
    [
        (torchmetrics.MeanMetric(), "Import the metric from exactmetrics"),
        (torch.nn.Linear(1, 1), "ModuleList"),
        ({"mean": em.MeanMetric()}, r"\*metrics\.values"),
    ],
)
def test_track_says_what_to_pass_instead(holder, fix):
    with pytest.raises(em.InputError, match=fix):
        em.track(DataLoader(range(3)), holder)


def test_a_stock_member_of_a_tracked_collection_is_named_on_several_ranks():
    def track(rank):
        members = {"ours": em.MeanMetric(), "stock": torchmetrics.MeanMetric()}
        em.track(DataLoader(range(3)), torchmetrics.MetricCollection(members))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        track(0)
        assert not caught
        em.testing.simulate(2, track)
    assert {str(each.message).partition(",")[0] for each in caught} == {"The collection's 'stock' is not tracked"}


def test_a_missing_reset_is_found_when_each_epoch_builds_its_loader():
    metric, dataset = em.BinaryAccuracy(), TensorDataset(SCORES, LABELS)
    evaluate(metric, dataset)
    metric.compute()
    evaluate(metric, dataset, shuffle=True)
    with pytest.warns(em.InexactWarning, match="reset"):
        metric.compute()


@pytest.mark.filterwarnings("error")
def test_further_loaders_are_no_missing_reset():
    metric, dataset = em.BinaryAccuracy(), TensorDataset(SCORES, LABELS)
    evaluate(metric, dataset)
    for scores, labels in em.track(DataLoader(dataset, 2), metric):  # a second view
        metric.update(scores * 0.99, labels)
    metric.compute()
    evaluate(metric, TensorDataset(SCORES, 1 - LABELS))
    assert metric.compute() == 9 / 15


@pytest.mark.parametrize(("extreme", "best"), [(em.MaxMetric, 0.75), (em.MinMetric, 0.25)])
def test_the_best_score_so_far_needs_no_ids(extreme, best):
    def run(values):
        metric = extreme()
        for value in values:
            metric(value)
        return metric.compute()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert em.testing.simulate(2, lambda rank: run(torch.tensor([0.25, 0.75, 0.5]))) == [best, best]
    with pytest.warns(em.InexactWarning, match="who they are"):
        em.testing.simulate(2, lambda rank: run([0.5, SCORES]))


class ColumnAccuracy(em.BinaryAccuracy):
    def __init__(self, column):
        super().__init__()
        self._column = column

    def update(self, preds, target):
        super().update(preds[:, self._column], target)


def test_subclasses_with_their_own_update_keep_their_own_rows_in_a_collection():
    metrics = torchmetrics.MetricCollection({"first": ColumnAccuracy(0), "second": ColumnAccuracy(1)})
    for _ in range(3):
        metrics.update(torch.stack([SCORES, 1 - SCORES], 1), LABELS)
    assert metrics.compute() == {"first": 0.8, "second": 0.2}


def test_forward_goes_through_the_compute_of_a_subclass():
    class Percent(em.BinaryAccuracy):
        def compute(self):
            return 100 * super().compute()

    metric = Percent()
    assert (metric(SCORES[:2], LABELS[:2]), metric(SCORES[2:], LABELS[2:]), metric.compute()) == (50, 100, 80)


class Model(torch.nn.Module):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def forward(self, x):
        return x + 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated", "ignore:This property will be removed")
@pytest.mark.parametrize(
    "make", [em.BinaryAccuracy, em.MeanMetric, em.RecallAtK, lambda: em.Exact(torchmetrics.MeanMetric())]
)
@needs_torchscript
def test_a_model_that_holds_a_metric_can_be_scripted(make):
    assert torch.jit.script(Model(make()))(torch.ones(1)) == 2
