"""Where the callback finds metrics, and which ends of a loop it notices."""

import importlib

import pytest
import torch
from torchmetrics import MetricCollection

import exactmetrics as em
from exactmetrics.lightning import ExactEvaluation
from exactmetrics.lightning.holders import find_metrics
from tests.frameworks.modules import Rows, Trainable, agreed, both_packages, module, trainer
from tests.loaders.support import Seen, numbers, seen

ALL = list(range(11))


def hold(holder):
    """Gives `holder` metrics in every kind of place, and returns them."""
    holder.one, holder.collection = Seen(), MetricCollection({"seen": Seen()})
    holder.modules_, holder.listed = torch.nn.ModuleList([Seen()]), ["name", Seen()]
    holder.nested = {"name": "x", 3: [(Seen(),)]}
    return [holder.one, holder.collection["seen"], holder.modules_[0], holder.listed[1], holder.nested[3][0][0]]


@both_packages
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("hook", ["on_validation_batch_start", "on_validation_batch_end"])
def test_metrics_of_a_callback_in_either_order_and_of_the_module(pool, package, first, hook):
    def run(rank):
        def update(self, trainer, pl_module, *args):
            if not hasattr(self, "late"):
                self.late = Seen()
            for metric in [*metrics, self.late]:
                metric.update(args[-2], args[-2])

        callback = type("Holder", (importlib.import_module(package).Callback,), {hook: update})()
        model = module(Trainable, package, validation_step=lambda self, batch, batch_idx: None)
        metrics = hold(callback) + hold(model)
        callbacks = [callback, ExactEvaluation()]
        trainer(package, callbacks=callbacks if first else callbacks[::-1], exact=False).validate(model, numbers(11))
        return [seen(metric) for metric in [*metrics, callback.late]]

    assert agreed(pool, run) == [ALL] * 11


def test_paths_do_not_depend_on_other_callbacks_or_on_addresses():
    class Holder:
        def __init__(self):
            self.metrics = {object(): Seen(), ("a", 1): Seen()}

    model = module(Trainable)
    model.alias, model.many, model.data = [metric := Seen()], [Seen() for _ in range(40)], [[0.5] * 1000] * 1000
    model.metric = metric
    found = find_metrics(model, [ExactEvaluation(), Holder(), Holder()])
    callbacks = [f"{name}.metrics.{key}" for name in ("Holder", "Holder#2") for key in (0, ("a", 1))]
    assert list(found) == ["metric", *callbacks, *(f"many.{place}" for place in range(40))]


def leaving(ranks, step):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.rows.update(batch, batch)
        if self.global_rank in ranks and batch_idx == step:
            raise StopIteration

    return module(Rows, validation_step=validation_step)


def test_a_rank_that_leaves_early_is_noticed(pool):
    def run(rank):
        for loaders in (numbers(11, 2), [numbers(11, 2), numbers(3)]):
            with pytest.warns(em.InexactWarning, match="Rank 1 left the loop early") as caught:
                trainer().validate(leaving([1], 1), loaders)
            assert any("after 2 batches" in str(each.message) for each in caught)
        trainer().validate(together := leaving([0, 1], 0), numbers(11, 2))
        trainer().validate(at_the_end := leaving([1], 2), numbers(11, 2))
        return together.counted + at_the_end.counted

    assert agreed(pool, run) == [ALL[:4], ALL]


@pytest.mark.parametrize(
    "options",
    [
        {"limit_val_batches": 0.5, "limit_train_batches": 1},
        {"overfit_batches": 1},
        {"fast_dev_run": 2},
        {"val_check_interval": 1, "max_steps": 3},
        {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 1},
    ],
)
def test_limits_and_metrics_that_a_loader_does_not_feed_are_silent(pool, options):
    def training_step(self, batch, batch_idx):
        self.sums[2].update(batch)
        self.log("train", self.sums[2], on_step=False, on_epoch=True)
        return self.weight * 1

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.sums[dataloader_idx].update(batch)

    def on_validation_epoch_end(self):
        self.log_dict({"first": self.sums[0], "second": self.sums[1]})

    def run(rank):
        steps = {"training_step": training_step, "validation_step": validation_step}
        model = module(Trainable, on_validation_epoch_end=on_validation_epoch_end, **steps)
        model.sums = torch.nn.ModuleList(em.SumMetric() for _ in range(3))
        (fitter := trainer(**options)).fit(model, numbers(9, 2), [numbers(23, 2), numbers(7, 2)])
        return sorted(fitter.callback_metrics)

    assert agreed(pool, run) == ["first", "second", "train"]
