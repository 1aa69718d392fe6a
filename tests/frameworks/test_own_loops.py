"""A loop of one's own within `fit` does not pass for training rows, and ordinary training metrics stay silent."""

from contextlib import nullcontext

import pytest
import torch

import exactmetrics as em
from tests.frameworks.modules import Trainable, agreed, module, trainer
from tests.loaders.support import numbers


class Model(Trainable):
    def __init__(self):
        super().__init__()
        self.network, self.teacher, self.total, self.values = torch.nn.Identity(), torch.nn.Identity(), Total(), []

    def evaluate(self, tracked, switch=None, join=False):
        """Every rank runs through all 23 samples, so untracked they count twice."""
        batches = em.track(numbers(23, 5), self.total) if tracked else numbers(23, 5)
        if switch is not None:
            switch.eval()
        with torch.no_grad():
            for rows in [torch.cat(list(batches))] if join else batches:
                self.total.update(rows, rows)
        if switch is not None:
            switch.train()
        self.values.append(self.total.compute().item())
        self.total.reset()


class Total(em.ExactMetric):
    def contribute(self, preds, target):
        return {"total": em.Sum(preds)}

    def finish(self, data):
        return data["total"]


def fit(hook, action, **options):
    def method(self, *args):
        action(self, *args)
        return self.weight * 1 if hook == "training_step" else None

    model = module(Model, **{"validation_step": lambda self, batch, batch_idx: None, hook: method})
    trainer(**{"max_epochs": 1, **options}).fit(model, numbers(16), numbers(4))
    return model


OUTSIDE = ["on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end", "on_train_end"]
INSIDE = ["on_train_batch_start", "training_step", "on_before_optimizer_step", "on_train_batch_end"]
INSIDE += ["on_validation_batch_end"]


@pytest.mark.parametrize("hook", OUTSIDE + INSIDE)
def test_a_loop_in_any_hook_is_loud_until_it_is_tracked(pool, hook):
    def run(rank):
        with pytest.warns(em.InexactWarning) as caught:
            fit(hook, lambda self, *_: self.evaluate(False))
        assert any("em.track(loader, metric)" in str(each.message) for each in caught)
        return set(fit(hook, lambda self, *_: self.evaluate(True, self)).values)

    assert agreed(pool, run) == {sum(range(23))}


@pytest.mark.parametrize("join", [False, True])
@pytest.mark.parametrize("switch", [lambda self: self, lambda self: self.network])
def test_a_loop_under_eval_in_the_training_step(pool, switch, join):
    def run(rank):
        with pytest.warns(em.InexactWarning, match="23 rows that seem to come from an evaluation loop"):
            fit("training_step", lambda self, *_: self.evaluate(False, switch(self), join))

    pool.run(2, run)


@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end"])
def test_a_loop_that_is_computed_later_and_rows_that_follow_training_rows(pool, hook):
    def loop(self, *_):
        self.train(hook != "training_step")
        for rows in numbers(23, 5):
            self.total.update(rows, rows)

    def run(rank):
        with pytest.warns(em.InexactWarning, match="evaluation loop"):
            fit(hook, loop)
        model = fit("training_step", lambda self, batch, _: self.total.update(batch, batch))
        model.total.update([1], [1])
        with pytest.warns(em.InexactWarning, match="nothing to say who they are"):
            model.total.compute()

    pool.run(2, run)


def plain(self, batch):
    self.total.update(batch, batch)


def frozen_teacher(self, batch):
    self.teacher.eval()
    for _ in range(3):
        plain(self, batch)


def pseudo_labels(self, batch):
    self.eval()
    plain(self, batch)
    self.train()


def running(feed):
    return lambda self, batch: (feed(self, batch), self.total.compute())


ORDINARY = {
    "one update": (running(plain), 1),
    "a frozen teacher and three views": (frozen_teacher, 3),
    "the batch itself under eval": (running(pseudo_labels), 1),
    "two views": (running(lambda self, batch: [plain(self, batch), plain(self, batch)]), 2),
    "some samples, one by one": (
        lambda self, batch: [plain(self, rows.repeat(2)) for rows in (batch[:2], batch[2:3], batch[3:])],
        2,
    ),
    "tokens": (running(lambda self, batch: plain(self, batch.repeat(3))), 3),
    "sample by sample": (running(lambda self, batch: [plain(self, row.repeat(5)) for row in batch]), 5),
}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end"])
def test_ordinary_training_metrics_are_silent(pool, kind, hook):
    feed, times = ORDINARY[kind]

    def action(self, *args):
        with torch.no_grad() if hook == "training_step" else nullcontext():
            feed(self, args[-2])

    def run(rank):
        return fit(hook, action, val_check_interval=1).total.compute().item()

    assert agreed(pool, run) == times * sum(range(16))


def test_a_tracked_loop_that_spans_training_steps(pool):
    def step(self, batch, batch_idx):
        if not batch_idx:
            self.batches = iter(em.track(numbers(7), self.total))
        plain(self, next(self.batches))

    assert agreed(pool, lambda rank: fit("training_step", step).total.compute().item()) == sum(range(7))
