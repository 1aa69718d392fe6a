"""Stored states of generated classes, opened by small native classes of the same names."""

import pickle

import pytest
import torch
import torchmetrics.segmentation
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.wrappers._shared.formerly_generated import FormerlyGenerated
from exactmetrics.wrappers._shared.generated import exact_class
from tests.helpers import assert_close

generator = torch.Generator().manual_seed(0)
PREDS, TARGET = torch.randn(2, 11, 8, generator=generator, dtype=torch.float64)
WEIGHTS = torch.rand(11, generator=generator, dtype=torch.float64)


def ratios(preds, target):
    return torchmetrics.functional.audio.signal_noise_ratio(preds, target)


class SignalNoiseRatio(FormerlyGenerated):
    """Its generated class keeps sums."""

    def __init__(self, zero_mean=False, **kwargs):
        super().__init__(**kwargs)
        self.zero_mean = zero_mean

    def contribute(self, preds, target):
        return {"ratio": em.Sum(ratios(preds, target))}

    def _from_generated(self, kept):
        return {"ratio": em.Sum(kept["sum_snr"][:, 0])}, {}

    def finish(self, data):
        return data["ratio"] / data.samples


def fed(metric, rows, way, weighted):
    loader = DataLoader(rows, 2)
    for batch in em.track(loader, metric) if way == "tracked" else loader:
        keywords = {"index": batch if way == "indexed" else None, "sample_weight": WEIGHTS[batch] if weighted else None}
        metric.update(PREDS[batch], TARGET[batch], **keywords)
    return metric


def generated(**kwargs):
    return exact_class(torchmetrics.audio.SignalNoiseRatio)(**kwargs)


@pytest.mark.parametrize("way", ["anonymous", "indexed", "tracked"])
@pytest.mark.parametrize("keep_samples", [False, True])
@pytest.mark.parametrize(("replayed", "weighted"), [(False, False), (False, True), (True, False)])
def test_a_stored_state_goes_on(way, weighted, keep_samples, replayed):
    native, stored = SignalNoiseRatio(keep_samples=keep_samples), generated(keep_samples=keep_samples)
    if replayed:
        stored.reduce = False
        native._from_generated = lambda kept: (native.contribute(kept["preds"], kept["target"]), {})
    native.restore(fed(stored, range(5), way, weighted).snapshot())
    weights = WEIGHTS if weighted else torch.ones(11)
    expected = (ratios(PREDS, TARGET) * weights).sum() / weights.sum()
    assert_close(fed(native, range(5, 11), way, weighted).compute(), expected, 1e-12)
    if keep_samples and way == "indexed":
        assert_close(torch.as_tensor(em.per_sample(native)["value"]), ratios(PREDS, TARGET), 1e-12)


def test_an_unpickled_generated_metric_is_merged():
    native = fed(SignalNoiseRatio(), range(3, 11), "indexed", False)
    native.merge_state(pickle.loads(pickle.dumps(fed(generated(), range(5), "indexed", False))))
    assert_close(native.compute(), ratios(PREDS, TARGET).mean(), 1e-12)


def test_a_state_of_another_configuration_is_refused():
    with pytest.raises(em.InputError, match="zero_mean=True"):
        SignalNoiseRatio().restore(fed(generated(zero_mean=True), range(5), "indexed", False).snapshot())


@pytest.mark.parametrize("ragged", [False, True])
def test_replayed_rows_of_weight_0_may_hold_anything(ragged):
    stored = exact_class(torchmetrics.segmentation.GeneralizedDiceScore)(3, input_format="index")
    native, expected = (em.segmentation.GeneralizedDiceScore(3, input_format="index") for _ in range(2))
    for width in 4, 5 if ragged else 4:
        preds, target = torch.randint(3, (2, 3, 4, width), generator=generator)
        target[1] = 255
        for metric in stored, expected:
            metric.update(preds, target, sample_weight=[1, 0, 2])
    native.restore(stored.snapshot())
    assert native.compute() == expected.compute()


def test_the_attributes_of_the_generated_class_stay():
    metric = em.segmentation.GeneralizedDiceScore(3, chunk_size=8)
    assert (metric.reduce, metric.replay, metric.chunk_size) == (True, True, 8)
    assert [em.image.StructuralSimilarityIndexMeasure(data_range=each).reduce for each in (None, 1.0)] == [False, True]
    assert isinstance(metric.metric, torchmetrics.segmentation.GeneralizedDiceScore)
    metric.metric.weight_type = "simple"
    assert metric.weight_type == pickle.loads(pickle.dumps(metric.metric)).weight_type == "simple"
    assert not hasattr(metric.metric, "metric") and not list(metric.children())
    metric.metric = own = em.MeanMetric()
    assert metric.metric is own
