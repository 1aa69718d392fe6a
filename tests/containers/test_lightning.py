"""Containers under the callback, logged as metrics, on real processes."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import exactmetrics as em
from tests.frameworks.modules import Trainable, agreed, module, trainer

PREDS, TARGET = torch.rand(2, 11, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PREDS[:8] = TARGET[:8]  # so the sanity check meets no error
TARGET[0, 1] = torch.nan
ERRORS = (PREDS - TARGET).abs()


class Logging(Trainable):
    def __init__(self):
        super().__init__()
        self.loss = em.RunningMean(2)
        self.scalars = torch.nn.ModuleDict(
            {
                "running": em.Running(em.MeanAbsoluteError(), 9),
                "doubled": em.LambdaInputTransformer(em.MeanAbsoluteError(), torch.neg, torch.neg) * 2,
                "transformed": em.MetricInputTransformer(em.MeanAbsoluteError()),
                "least": em.MinMaxMetric(em.MeanAbsoluteError())["min"],
                "std": em.BootStrapper(em.MeanAbsoluteError())["std"],
            }
        )
        self.second = em.MultioutputWrapper(em.MeanAbsoluteError(), 2)[1]
        self.tasks = em.MultitaskWrapper({"task": em.MeanAbsoluteError()})["task"]
        self.errors, self.tracker = em.CatMetric(), em.MetricTracker(em.MeanAbsoluteError())

    def training_step(self, batch, batch_idx):
        self.loss(float(batch_idx))
        self.log("loss", self.loss, on_step=True, on_epoch=True)
        return self.weight * 1

    def on_validation_epoch_start(self):
        self.tracker.increment()
        self.errors.reset()

    def validation_step(self, batch, batch_idx):
        preds, target = (each[:, 0] for each in batch)
        for metric in (*self.scalars.values(), self.tracker):
            metric(preds, target)
        self.second(*batch)
        self.tasks({"task": preds}, {"task": target})
        self.errors.update((preds - target).abs())
        self.log_dict({**self.scalars, "second": self.second, "task": self.tasks})


def fit(rank):
    model, data = module(Logging), TensorDataset(PREDS, TARGET)
    (fitting := trainer()).fit(model, DataLoader(range(8)), DataLoader(data, 2))
    logged = {name: value.item() for name, value in fitting.callback_metrics.items()}
    return logged, model.errors.compute().tolist(), model.tracker.compute().item()


def test_logged_containers_have_the_values_of_one_process(pool):
    logged, errors, tracked = agreed(pool, fit)
    error = em.MeanAbsoluteError()(PREDS[:, 0], TARGET[:, 0]).item()
    assert error == pytest.approx(ERRORS[:, 0].mean().item())
    assert logged == {
        **dict.fromkeys(["running", "transformed", "least", "task"], error),
        "doubled": 2 * error,
        "std": em.BootStrapper(em.MeanAbsoluteError())(PREDS[:, 0], TARGET[:, 0])["std"].item(),
        "second": pytest.approx(ERRORS[1:, 1].mean().item()),
        "loss": 2.5,
        "loss_epoch": 2.5,
        "loss_step": 3,
    }
    assert (errors, tracked) == (ERRORS[:, 0].tolist(), error)
