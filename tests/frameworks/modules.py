"""Lightning modules for either package, and the values that one process would log."""

import importlib

import pytest
import torch
from sklearn.metrics import accuracy_score, average_precision_score
from torch.utils.data import TensorDataset
from torchmetrics import MetricCollection

import exactmetrics as em
from tests.loaders.support import Seen, generator, seen

both_packages = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])


def agreed(pool, run, ranks=2):
    results = pool.run(ranks, run)
    assert results == results[:1] * ranks
    return results[0]


def samples(size, seed=0):
    labels = torch.arange(size) % 3
    return TensorDataset(torch.randn(size, 3, generator=generator(seed)) + torch.eye(3)[labels], labels)


def scores(**options):
    arguments = {"task": "multiclass", "num_classes": 3, **options}
    return MetricCollection({"acc": em.Accuracy(**arguments), "ap": em.AveragePrecision(**arguments)})


def one_process(module, dataset, rows=slice(None), bf16=False):
    """What one process gets from one batch, checked against scikit-learn."""
    x, y = dataset[rows]
    with torch.no_grad(), torch.autocast("cpu", enabled=bf16):
        logits = module(x)
    values = {name: value.item() for name, value in scores(sync_on_compute=False)(logits, y).items()}
    assert values["acc"] == pytest.approx(accuracy_score(y, logits.float().argmax(1)), abs=1e-12)
    assert values["ap"] == pytest.approx(
        average_precision_score(torch.eye(3)[y], logits.double().softmax(1)), abs=1e-12
    )
    return values


def trainer(package="lightning.pytorch", devices=2, callbacks=(), exact=True, **options):
    from exactmetrics.lightning import ExactEvaluation

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [*callbacks, ExactEvaluation()] if exact else list(callbacks)
    options = {"accelerator": "cpu", "max_epochs": 2, **quiet, **options}
    return importlib.import_module(package).Trainer(devices=devices, callbacks=callbacks, **options)


def module(steps, package="lightning.pytorch", **overrides):
    """A LightningModule of the package, with the methods of the class `steps` and any given by name."""
    return type(steps.__name__, (steps, importlib.import_module(package).LightningModule), overrides)()


class Classifier:
    """Its logits do not depend on the batch: each is one product."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.3, 2.0, 1.0]))
        self.train_acc = em.Accuracy(task="multiclass", num_classes=3)
        self.scores = torch.nn.ModuleList([scores(), scores()])

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.diag())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.train_acc(logits, batch[1])
        self.log("train", self.train_acc, on_step=True, on_epoch=True, prog_bar=True)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.scores[dataloader_idx].update(self(batch[0]), batch[1])
        self.log_dict(self.scores[dataloader_idx], prog_bar=True)

    test_step = validation_step


class Trainable:
    """The least that `fit` takes."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, batch_idx):
        return self.weight * 1


class Rows(Trainable):
    """Notes, for each evaluation of batches of numbers, which rows counted."""

    def __init__(self):
        super().__init__()
        self.rows, self.counted, self.batches = Seen(), [], []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch.tolist())
        return self.weight * 1

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append(batch.tolist())
        self.rows.update(batch, batch)
        return batch

    def on_validation_epoch_end(self):
        self.counted.append(seen(self.rows))
        self.rows.reset()

    predict_step, on_predict_epoch_end = validation_step, on_validation_epoch_end
