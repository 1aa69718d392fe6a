"""`Exact(reduce=True)` around users' classes, and what the generated classes gain from being reduced."""

import pickle

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torchmetrics.segmentation import MeanIoU
from torchmetrics.utilities import dim_zero_cat

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed, take
from tests.wrappers.stock import answers, masks, pictures, sentences, signals

simulate = em.testing.simulate
ERRORS = {"error": torch.from_numpy(np.random.default_rng(0).normal(size=(23, 2))).float()}


class Summary(tm.Metric):
    """One state of each kind that can be reduced."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(2), "sum")
        self.add_state("count", torch.tensor(1), "sum")  # a prior, which counts once
        self.add_state("largest", torch.tensor(-torch.inf), "max")
        self.add_state("smallest", torch.tensor(torch.inf), "min")
        self.add_state("positive", [], "cat")

    def update(self, error):
        self.total += error.sum(0)
        self.count += len(error)
        self.largest, self.smallest = max(self.largest, error.max()), min(self.smallest, error.min())
        self.positive.append(error[error > 0])

    def compute(self):
        return [self.total / self.count, self.largest, self.smallest, dim_zero_cat(self.positive)]


def test_sums_extremes_and_lists_of_a_users_class():
    assert_close(alone(em.Exact(Summary(), reduce=True), ERRORS), alone(Summary(), ERRORS), 1e-6)
    em.testing.assert_rank_invariant(lambda: em.Exact(Summary(), reduce=True), **ERRORS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tm.MetricCollection([MeanIoU(3, input_format="index")], prefix="val_"),
        lambda: tm.ClasswiseWrapper(tm.classification.MulticlassJaccardIndex(3, average=None)),
    ],
)
def test_a_container_may_be_reduced(make):
    inputs = masks(np.random.default_rng(0))
    assert_close(alone(em.Exact(make(), reduce=True), inputs), alone(make(), inputs), 1e-6)
    em.testing.assert_rank_invariant(lambda: em.Exact(make(), reduce=True), **inputs)


def with_state(default, reduction, update):
    class Own(tm.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("state", default, reduction)
            self.seen, self.history = 0, []

        def update(self, error):
            update(self, error)

        def compute(self):
            return self.state

    return Own()


@pytest.mark.parametrize(
    ("default", "reduction", "update", "message"),
    [
        (torch.zeros(()), "mean", lambda self, error: self.state.add_(error.sum()), "`state` is no list"),
        (torch.zeros(()), "sum", lambda self, error: self.history.append(error), "keeps `history` outside"),
        (torch.zeros(()), "sum", lambda self, error: setattr(self, "seen", self.seen + 1), "keeps `seen` outside"),
        (torch.zeros(()), "sum", lambda self, error: setattr(self, "state", [error]), "changes the type"),
        (torch.zeros(300, 300), "sum", lambda self, error: None, "90,000 elements"),
    ],
)
def test_what_cannot_be_reduced_is_refused_and_can_be_replayed(default, reduction, update, message):
    metric = em.Exact(with_state(default, reduction, update), reduce=True)
    with pytest.raises(em.InputError, match=f"{message}.*Leave out reduce=True"):
        metric.update(**ERRORS)
    assert not metric.update_called
    alone(em.Exact(with_state(default, reduction, update)), ERRORS)


def test_a_state_does_not_pass_between_the_two_ways():
    for reduce in False, True:
        metric = em.Exact(Summary(), reduce=reduce)
        metric.update(**ERRORS)
        with pytest.raises(em.InputError, match="reduce"):
            em.Exact(Summary(), reduce=not reduce).restore(metric.snapshot())


def test_the_state_does_not_grow_with_the_samples():
    def size(samples):
        images = {name: torch.rand(samples, 1, 12, 12) for name in ("preds", "target")}
        return len(pickle.dumps(feed(em.StructuralSimilarityIndexMeasure(data_range=1.0), images, batch_size=16)))

    assert size(160) < size(16) + 200


@pytest.mark.filterwarnings("ignore:Metric `")
def test_a_network_runs_on_every_rank_and_only_in_update():
    def evaluate(rank):
        network, calls = torch.nn.Flatten(), []
        network.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
        metric = feed(em.InceptionScore(network, splits=3), {"imgs": torch.rand(9, 1, 2, 2)}, rank, 3)
        before = sum(calls)
        metric.compute()
        return before, sum(calls)

    assert simulate(3, evaluate) == [(3, 3)] * 3


def test_real_weights_and_an_interval():
    inputs, weights = pictures(np.random.default_rng(0)), torch.linspace(0.1, 2, 7).double()
    each = tm.functional.image.structural_similarity_index_measure(**inputs, data_range=1.0, reduction="none").double()
    metric = em.StructuralSimilarityIndexMeasure(data_range=1.0, keep_samples=True)
    assert_close(alone(metric, {**inputs, "sample_weight": weights}), each @ weights / weights.sum(), 1e-6)
    assert_close(em.per_sample(metric)["value"], each, 1e-6)
    mean = em.MeanMetric(keep_samples=True)
    mean.update(each, sample_weight=weights)
    ours, expected = (em.interval(it, replicates=200) for it in (metric, mean))
    assert_close([ours.low, ours.high], [expected.low, expected.high], 1e-6)


def test_a_refused_batch_loses_nothing_and_raises_as_the_stock_class_does():
    inputs = pictures(np.random.default_rng(0))
    for arguments in {"data_range": 1.0}, {}:  # reduced, and replayed
        metric = em.StructuralSimilarityIndexMeasure(**arguments)
        expected = bits(alone(metric, inputs))
        with pytest.raises(RuntimeError, match="same shape"):
            metric.update(inputs["preds"], inputs["target"][..., :15])
        assert bits(metric.compute()) == expected


def test_a_lone_waveform_is_one_sample():
    inputs, metric = signals(64)(np.random.default_rng(0)), em.SignalNoiseRatio()
    for number, (preds, target) in enumerate(zip(*inputs.values(), strict=True)):
        metric.update(preds, target, index=[number])
    assert bits(metric.compute()) == bits(alone(em.SignalNoiseRatio(), inputs))


@pytest.mark.filterwarnings("ignore:Unanswered question")
def test_squad_pairs_answers_by_their_id():
    inputs = answers(np.random.default_rng(0))
    inputs["preds"] = inputs["preds"][:0:-1]
    assert_close(alone(em.SQuAD(), inputs), alone(tm.text.SQuAD(), inputs), 1e-6)


def test_forward_gives_the_batchs_value():
    inputs, metric = sentences(np.random.default_rng(0)), em.WordErrorRate()
    for rows in range(3), range(3, 7):
        assert_close(metric(**take(inputs, rows)), tm.text.WordErrorRate()(**take(inputs, rows)), 1e-6)
    assert bits(metric.compute()) == bits(alone(em.WordErrorRate(), inputs))


class MovingAverage(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("average", torch.zeros(()), "sum")

    def update(self, error):
        self.average = 0.9 * self.average + 0.1 * error.mean()

    def compute(self):
        return self.average


def test_a_state_that_is_no_sum_is_noticed_in_batches_of_one():
    with pytest.warns(em.InexactWarning, match="depends on the batch as a whole"):
        em.Exact(MovingAverage(), reduce=True).update(ERRORS["error"][:1])


def test_random_numbers_in_update_belong_to_the_sample():
    class Noisy(tm.CatMetric):
        def update(self, error):
            super().update(1 + error.double() * 1e-9 + 1e-6 * torch.rand_like(error))

    values = [feed(em.Exact(Noisy(), reduce=True), ERRORS, batch_size=size).compute() for size in (1, 5)]
    assert bits(values[0]) == bits(values[1]) and values[0].std(0).min() > 1e-7


@pytest.mark.parametrize("reduced", [True, False])
def test_a_row_of_weight_0_may_hold_anything(reduced):
    inputs, weights = masks(np.random.default_rng(0)), torch.tensor([0, 1, 0, 1, 1, 1, 1])

    def make():
        return em.GeneralizedDiceScore(3, input_format="index", weight_type="linear" if reduced else "simple")

    expected = alone(make(), take(inputs, weights.nonzero()[:, 0]))
    inputs["target"][weights == 0] = 255
    for size in 1, 7:
        assert feed(make(), {**inputs, "sample_weight": weights}, batch_size=size).compute() == expected


def test_minus_one_for_an_absent_class_is_no_score_in_slices_and_intervals():
    target = torch.zeros(30, 4, 4, dtype=torch.long)
    target[:2, 0] = 1
    options = {"num_classes": 2, "per_class": True, "input_format": "index"}
    for metric in em.MeanIoU(**options), em.Exact(MeanIoU(**options)):
        metric.update(target, target, slices={"half": torch.arange(30) // 15})
        halves = em.by_slice(metric)
        assert halves[1].tolist() == [1, -1] and halves.macro.tolist() == [1, 1]
        with pytest.warns(UserWarning, match="undefined in"):
            assert em.interval(metric, replicates=40).low.tolist() == [1, 1]


def test_a_network_in_half_precision_gets_its_inputs_as_they_are():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3)).bfloat16()
    network.num_features = 3
    metric, images = em.FrechetInceptionDistance(network), torch.rand(9, 3, 2, 2).bfloat16()
    for real in True, False:
        metric.update(images, real=real)
    assert abs(metric.compute()) < 1e-6
