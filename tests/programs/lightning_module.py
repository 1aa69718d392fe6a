"""A Lightning project as it is written for stock TorchMetrics. test_lightning_module.py changes only its import."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, Accuracy, F1Score, MaxMetric, MeanMetric, MetricCollection, MinMaxMetric

CLASSES = {"task": "multiclass", "num_classes": 3}


def samples(size, seed):
    labels = torch.arange(size) % 3
    noise = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(noise + 2 * torch.eye(3)[labels], labels)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor([2.0, 0.0, -2.0]))
        scores = MetricCollection({"f1": F1Score(**CLASSES, average="macro"), "auroc": AUROC(**CLASSES)})
        self.train_scores = scores.clone(prefix="train/")
        self.val_scores = scores.clone(prefix="val/")
        self.val_loss = MeanMetric()
        self.val_acc = Accuracy(**CLASSES)
        self.val_acc_best = MaxMetric()
        self.val_f1_range = MinMaxMetric(F1Score(**CLASSES, average="macro"))
        self.history = []

    def forward(self, x):
        return x + self.bias

    def configure_optimizers(self):
        # Rprop reads only the gradient's sign, so any number of ranks trains the same model.
        return torch.optim.Rprop(self.parameters(), lr=1.0)

    def on_train_start(self):
        self.val_acc_best.reset()  # of the sanity check's value

    def training_step(self, batch, batch_idx):
        x, labels = batch
        logits = self(x)
        self.train_scores.update(logits, labels)
        self.log_dict(self.train_scores, on_step=False, on_epoch=True)
        return torch.nn.functional.cross_entropy(logits, labels)

    def validation_step(self, batch, batch_idx):
        x, labels = batch
        logits = self(x)
        self.val_loss(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
        self.val_acc(logits, labels)
        self.val_scores.update(logits, labels)
        self.val_f1_range.update(logits, labels)
        self.log("val/loss", self.val_loss)
        self.log("val/acc", self.val_acc, prog_bar=True)
        self.log_dict(self.val_scores)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True, prog_bar=True)
        if not self.trainer.sanity_checking:  # `reset` would not take its value out of the extremes
            self.log("val/f1_best", self.val_f1_range.compute()["max"], sync_dist=True)
        self.val_f1_range.reset()

    def on_train_epoch_end(self):
        self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})


def main(devices):
    """Trains, and returns what was logged in each epoch."""
    model = Classifier()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=4,
        callbacks=[],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(samples(24, seed=0), 24), DataLoader(samples(47, seed=1), 8))
    return model.history
