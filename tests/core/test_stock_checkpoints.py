"""A checkpoint of a module with persistent TorchMetrics metrics loads strictly into one with ours."""

import inspect
import pickle

import pytest
import torch
import torchmetrics as tm
from torch.nn import Linear, ModuleDict

import exactmetrics as em
from exactmetrics.core.compat.twins import stock_class
from tests.helpers import OneFeature, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Metric `.*` will save all")

PREDS, TARGET = torch.tensor([0.9, 0.2, 0.6, 0.4]), torch.tensor([1, 0, 0, 1])
LEFT_OUT = "the checkpoint held what a TorchMetrics metric had accumulated"


def holder(metric):
    return ModuleDict({"net": Linear(1, 1), "metric": metric})


def checkpoint(module):
    for each in module.modules():
        if isinstance(each, tm.Metric):
            each.persistent(True)
    return module.state_dict()


def pair(make):
    return lambda: make(em), lambda: make(tm)


def exact(make):
    return lambda: em.Exact(make()), make


def collection(lib):
    return tm.MetricCollection([lib.Accuracy(task="binary"), lib.F1Score(task="binary"), lib.MeanSquaredError()])


CASES = {
    "counts": pair(lambda lib: lib.Accuracy(task="binary")),
    "lists": pair(lambda lib: lib.AUROC(task="binary")),
    "grid": pair(lambda lib: lib.AUROC(task="binary", thresholds=[0.1, 0.5, 0.7])),
    "collection": pair(collection),
    "composition": pair(lambda lib: 1 - lib.MeanAbsoluteError()),
    "classwise": pair(lambda lib: tm.ClasswiseWrapper(lib.classification.BinaryStatScores())),
    "exact": exact(tm.classification.BinaryHingeLoss),
    "exact collection": exact(lambda: collection(tm)),
    "exact wrapper": exact(lambda: tm.ClasswiseWrapper(tm.classification.BinaryStatScores())),
}
every_case = pytest.mark.parametrize(("ours", "stock"), CASES.values(), ids=CASES)


@every_case
def test_default_states_load_silently_and_replace_ours(ours, stock):
    source, module, expected = holder(stock()), holder(ours()), ours()
    saved = checkpoint(source)
    keys = list(saved)
    module.metric.update(1 - PREDS, TARGET)
    module.load_state_dict(saved)
    assert len(keys) > 2 and list(saved) == keys and module.net.weight == source.net.weight
    for metric in module.metric, expected:
        metric.update(PREDS, TARGET)
    assert module.metric.compute() == expected.compute()


@every_case
def test_accumulated_states_warn_until_a_reset(ours, stock):
    source, module = holder(stock()), holder(ours())
    source.metric.update(PREDS, TARGET)
    module.load_state_dict(checkpoint(source))
    module.metric.update(PREDS, TARGET)
    with pytest.warns(em.InexactWarning, match=LEFT_OUT):
        module.metric.compute()
    module.metric.reset()
    module.metric.update(PREDS, TARGET)
    assert_close(module.metric.compute(), source.metric.compute(), 1e-6)


@every_case
@pytest.mark.parametrize("key", ["metric.unknown", "metric.max_value", "other.tp"])
def test_unknown_keys_still_fail(ours, stock, key):
    with pytest.raises(RuntimeError, match=f'Unexpected key.*: "{key}". '):
        holder(ours()).load_state_dict({**checkpoint(holder(stock())), key: torch.zeros(1)})


REQUIRED = {"num_classes": 3, "num_labels": 3, "beta": 2.0, "p": 3.0, "threshold": 0.5, "num_groups": 2}
REQUIRED |= dict.fromkeys(["min_precision", "min_recall", "min_sensitivity", "min_specificity", "data_range"], 0.5)
REQUIRED |= {"feature": OneFeature()}  # in place of Inception, whose weights are a download


def test_every_native_class(monkeypatch):
    monkeypatch.setattr("torchmetrics.detection.mean_ap._TORCHVISION_AVAILABLE", True)  # only its `update` uses it
    found = [getattr(em, name) for name in em.__all__]
    natives = [cls for cls in found if isinstance(cls, type) and issubclass(cls, em.ExactMetric)]
    natives = [cls for cls in natives if not issubclass(cls, em.Exact) and "wrappers" not in cls.__module__]
    natives = [cls for cls in natives if stock_class(cls) is not None]
    assert len(natives) > 70
    for cls in natives:
        stock = stock_class(cls)
        options = {name: REQUIRED[name] for name in inspect.signature(stock.__init__).parameters if name in REQUIRED}
        metric = cls(**options)
        metric.load_state_dict(checkpoint(stock(**options)))
        assert not metric._stock_left_out, cls


def test_the_warning_follows_the_state_and_tells_the_lost_value():
    stock, best, merged = tm.MaxMetric(), em.MaxMetric(), em.MaxMetric()
    stock.update(0.75)
    best.update(0.25)
    earlier = best.snapshot()
    best.load_state_dict(checkpoint(stock))
    best.update(0.5)
    merged.merge_state(best)
    for call in pickle.loads(pickle.dumps(best)).compute, merged.compute, best.snapshot, lambda: checkpoint(best):
        with pytest.warns(em.InexactWarning, match=r"max_value=0\.75"):
            call()
    best.restore(earlier)
    assert best.compute() == 0.25


class Calibrated(tm.MeanMetric):
    """Keeps a state through `reset`, as FID can."""

    def reset(self):
        weight = self.weight
        super().reset()
        self.weight = weight


def test_states_that_a_reset_would_have_kept_warn_at_once():
    stock = Calibrated()
    stock.update(PREDS)
    saved = checkpoint(stock)
    with pytest.warns(em.InexactWarning, match=LEFT_OUT):
        em.Exact(Calibrated()).load_state_dict(saved)
    assert saved["weight"] == 4


def test_lightning(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, lib):
            super().__init__()
            self.net, self.metrics = Linear(1, 1), collection(lib)

    source = Model(tm)
    source.metrics.update(PREDS, TARGET)
    stored = {"state_dict": checkpoint(source), "pytorch-lightning_version": lightning.__version__}
    torch.save(stored, tmp_path / "stock.ckpt")
    model = Model.load_from_checkpoint(tmp_path / "stock.ckpt", lib=em)
    assert model.net.weight == source.net.weight
    model.metrics.update(PREDS, TARGET)
    with pytest.warns(em.InexactWarning, match=LEFT_OUT):
        model.metrics.compute()
