import lightning
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.lightning import ExactEvaluation

DATA = torch.tensor([1e8, 1.0, -1e8, 5.0, 4.0])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.loss, self.best, self.outputs = em.MeanMetric(), em.MinMetric(), em.Collect()
        self.error = em.Exact(torchmetrics.MeanAbsoluteError())

    def validation_step(self, batch):
        self.loss.update(batch)
        self.error.update(batch.sign(), torch.ones_like(batch))
        self.outputs.update(value=batch)
        self.log_dict({"loss": self.loss, "error": self.error})

    def on_validation_epoch_end(self):
        self.best.update(2.0)  # after the loop a number is no batch's value


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_an_exact_loss_and_the_wrappers_in_a_validation_loop():
    model = Model()
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=[ExactEvaluation()], devices=1, precision="bf16-mixed", **options)
    (logged,) = trainer.validate(model, DataLoader(DATA, 3, sampler=DistributedSampler(DATA, 1, 0)), verbose=False)
    assert logged == {"loss": 2, "error": torch.tensor(0.4).item()}
    assert torch.equal(model.outputs.compute()["value"], DATA)
    assert model.best.compute() == 2
