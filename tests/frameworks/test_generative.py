"""FID in Lightning, with real images that are fed once and a sanity check that comes before them."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import exactmetrics as em
from tests.frameworks.modules import Trainable, agreed, module, trainer

REAL, FAKE = torch.randn(2, 23, 3, generator=torch.Generator().manual_seed(0))
WHEN_TO_FEED = {
    "in the first epoch": lambda model: model.current_epoch == 0,
    "while there are none": lambda model: not model.had_real,
    "always": lambda model: True,
}


class Generator(Trainable):
    def on_validation_epoch_start(self):
        self.had_real = self.fid.real_features_num_samples > 0

    def validation_step(self, rows, batch_idx):
        ids = {"index": rows} if self.with_ids else {}
        if WHEN_TO_FEED[self.when](self):
            self.fid.update(REAL[rows], real=True, **ids)
        self.fid.update(FAKE[rows] + self.current_epoch, real=False, **ids)
        self.log("fid", self.fid)

    def on_train_epoch_end(self):
        self.logged.append(self.trainer.callback_metrics["fid"].item())


def fitted(when, with_ids, sanity_steps, devices=1):
    model = module(Generator, when=when, with_ids=with_ids, logged=[])
    model.fid = em.FrechetInceptionDistance(None, reset_real_features=when == "always")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", em.InexactWarning)
        fitter = trainer(devices=devices, num_sanity_val_steps=sanity_steps)
        fitter.fit(model, DataLoader(range(2)), DataLoader(range(len(REAL)), 4))
    return model.logged


def one_process(epoch):
    fid = em.FrechetInceptionDistance(None)
    fid.update(REAL, real=True)
    fid.update(FAKE + epoch, real=False)
    return fid.compute().item()


@pytest.mark.parametrize("sanity_steps", [2, -1])
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("when", WHEN_TO_FEED)
def test_the_sanity_check_leaves_no_trace(when, with_ids, sanity_steps):
    assert fitted(when, with_ids, sanity_steps) == [one_process(0), one_process(1)]


def test_on_two_ranks(pool):
    logged = agreed(pool, lambda rank: fitted("in the first epoch", with_ids=False, sanity_steps=2, devices=2))
    assert logged == [one_process(0), one_process(1)]
