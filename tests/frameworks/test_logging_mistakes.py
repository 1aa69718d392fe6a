"""The usual mistakes in logging are loud, their fixes give the right value, and programs like them are silent."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.wrappers import ClasswiseWrapper

import exactmetrics as em
from tests.frameworks.modules import Trainable, agreed, module, trainer

LABELS = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1])  # in batches of two, perfect predictions have a mean F1 of 0.25
PERFECT, WRONG = TensorDataset(LABELS.float(), LABELS), TensorDataset(1 - LABELS[3:].float(), LABELS[3:])


class Model(Trainable):
    def __init__(self):
        super().__init__()
        self.f1 = em.BinaryF1Score()
        self.collection = MetricCollection({"f1": em.BinaryF1Score(), "recall": em.BinaryRecall()})
        self.accuracies = torch.nn.ModuleList([em.BinaryAccuracy(), em.BinaryAccuracy()])
        self.classwise = ClasswiseWrapper(em.MulticlassRecall(2, average=None))


def stepping(step, **hooks):
    def method(self, batch, batch_idx, dataloader_idx=0):
        self.batch_idx, self.number = batch_idx, dataloader_idx
        step(self, *batch)

    return module(Model, validation_step=method, test_step=method, **hooks)


def validate(step, loaders=None, call="validate", devices=1, **hooks):
    loaders = DataLoader(PERFECT, 2) if loaders is None else [DataLoader(data, 2) for data in loaders]
    return getattr(trainer(devices=devices), call)(stepping(step, **hooks), loaders, verbose=False)


AVERAGED = {
    "forward": lambda m, p, y: m.log("f1", m.f1(p, y)),
    "also on the step": lambda m, p, y: m.log("f1", m.f1(p, y), on_step=True, on_epoch=True, sync_dist=True),
    "a number": lambda m, p, y: m.log("f1", m.f1(p, y).item()),
    "a percentage": lambda m, p, y: m.log("f1", 100 * m.f1(p, y).float()),
    "a collection": lambda m, p, y: m.log_dict(m.collection(p, y)),
    "a wrapper": lambda m, p, y: m.log_dict(m.classwise(p.long(), y)),
    "compute": lambda m, p, y: (m.f1.update(p, y), m.log("f1", m.f1.compute())),
    "compute and reset": lambda m, p, y: (m.f1.update(p, y), m.log("f1", m.f1.compute().item()), m.f1.reset()),
    "a collection's compute": lambda m, p, y: (m.collection.update(p, y), m.log_dict(m.collection.compute())),
}


@pytest.mark.parametrize("call", ["validate", "test"])
@pytest.mark.parametrize("mistake", AVERAGED)
def test_batch_values_that_lightning_averages(mistake, call):
    with pytest.warns(em.InexactWarning, match=r"mean of those numbers.*Log the metric itself"):
        validate(AVERAGED[mistake], call=call)


def test_they_are_found_when_a_later_hook_logs_them_and_in_a_compiled_step():
    hooks = {"on_validation_batch_end": lambda m, *_: m.log("f1", m.value)}
    with pytest.warns(em.InexactWarning, match=r"self.log\('f1', ...\) was given each batch's own value"):
        validate(lambda m, p, y: setattr(m, "value", m.f1(p, y)), **hooks)
    with pytest.warns(em.InexactWarning, match="each batch's own value"):
        validate(torch.compile(AVERAGED["forward"], backend="eager"))


def at_the_last_step(m, p, y):
    m.f1.update(p, y)
    if m.batch_idx == 3:
        m.log("f1", m.f1.compute())


CORRECT = {
    "update": lambda m, p, y: (m.f1.update(p, y), m.log("f1", m.f1)),
    "forward": lambda m, p, y: (m.f1(p, y), m.log("f1", m.f1)),
    "a collection": lambda m, p, y: (m.collection(p, y), m.log_dict(m.collection)),
    "steps only": lambda m, p, y: (m.log("step", m.f1(p, y), on_step=True, on_epoch=False), m.log("f1", m.f1)),
    "a loss that is equal by chance": lambda m, p, y: (m.f1(p, y), m.log("f1", m.f1), m.log("loss", p.mean())),
    "the worst batch": lambda m, p, y: (m.log("worst", m.f1(p, y), reduce_fx="min"), m.log("f1", m.f1)),
    "compute at the last step": at_the_last_step,
}


@pytest.mark.parametrize("program", CORRECT)
def test_correct_programs_are_silent(program):
    assert validate(CORRECT[program])[0]["f1"] == 1


def test_batch_values_may_be_logged_in_training():
    def training_step(self, batch, batch_idx):
        self.log("step", self.f1(*batch))
        self.log("mean", self.accuracies[0](*batch), on_epoch=True)
        return self.weight * 1

    (fitter := trainer(devices=1)).fit(module(Model, training_step=training_step), DataLoader(PERFECT, 2))
    assert fitter.callback_metrics["mean"] == 1


@pytest.mark.parametrize("ids", [False, True])
def test_one_metric_logged_over_two_loaders(ids):
    def step(m, p, y, shared=True):
        accuracy = m.accuracies[0 if shared else m.number]
        accuracy.update(p, y, index=[f"{m.number} {m.batch_idx} {row}" for row in range(len(p))] if ids else None)
        m.log("accuracy", accuracy)

    def resetting(m, p, y):
        if not m.batch_idx:
            m.accuracies[0].reset()
        step(m, p, y)

    with pytest.warns(em.InexactWarning, match=r"logged for loaders 0 and 1.*a metric for each loader"):
        validate(step, [PERFECT, WRONG])
    right = [{"accuracy/dataloader_idx_0": 1}, {"accuracy/dataloader_idx_1": 0}]
    assert validate(lambda *args: step(*args, shared=False), [PERFECT, WRONG]) == right
    assert validate(resetting, [PERFECT, WRONG]) == right


def test_one_value_over_two_loaders():
    def update(m, p, y):
        m.accuracies[0].update(p, y)

    def log(m):
        m.log("accuracy", m.accuracies[0], add_dataloader_idx=False)

    assert validate(update, [PERFECT, WRONG], on_validation_epoch_end=log)[1] == {"accuracy": 8 / 13}
    assert (
        validate(lambda m, *batch: (update(m, *batch), m.number and log(m)), [PERFECT, WRONG])[1]["accuracy"] == 8 / 13
    )


def test_both_mistakes_are_loud_on_two_ranks(pool):
    def run(rank):
        with pytest.warns(em.InexactWarning, match="mean of those numbers"):
            validate(AVERAGED["forward"], devices=2)
        with pytest.warns(em.InexactWarning, match="logged for loaders 0 and 1"):
            validate(CORRECT["a collection"], [PERFECT, WRONG], devices=2)
        return validate(CORRECT["forward"], devices=2)

    assert agreed(pool, run) == [{"f1": 1}]


def unlogged(reset=False, ids=False):
    def step(m, p, y):
        m.f1.update(p, y, index=[f"{m.global_rank} {m.batch_idx} {row}" for row in range(2)] if ids else None)

    def end(m):
        if not m.trainer.sanity_checking:
            m.log("f1", m.f1.compute())
        if reset:
            m.f1.reset()

    return stepping(step, on_validation_epoch_end=end, on_test_epoch_end=end)


@pytest.mark.parametrize("second", ["validate", "test"])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_second_call_on_the_same_data_without_a_reset(second, rebuilt):
    def twice(model):
        trainer(devices=1).validate(model, DataLoader(PERFECT, 2), verbose=False)
        data = TensorDataset(*PERFECT[:]) if rebuilt else PERFECT
        return getattr(trainer(devices=1), second)(model, DataLoader(data, 3), verbose=False)

    with pytest.warns(em.InexactWarning, match=r"second pass.*reset\(\)"):
        twice(unlogged())
    assert twice(unlogged(reset=True)) == [{"f1": 1}]


def test_a_second_call_on_other_data_of_the_same_length_is_silent():
    model = unlogged()
    for data in (PERFECT, TensorDataset(torch.ones(8), 1 - LABELS)):
        (logged,) = trainer(devices=1).validate(model, DataLoader(data, 2), verbose=False)
    assert logged == {"f1": 16 / 18}


@pytest.mark.parametrize(("ids", "cause"), [(False, "second pass"), (True, "repeat an id")])
@pytest.mark.parametrize("reload", [0, 1])
def test_rows_of_the_sanity_check_that_stay_in_the_metric(pool, ids, cause, reload):
    def val_dataloader():  # as the scores of a model in training, these differ from the sanity check's
        return DataLoader(TensorDataset((LABELS - 0.1 * torch.rand(8)).abs(), LABELS), 2)

    def fit(model):
        model.val_dataloader = val_dataloader
        fitter = trainer(max_epochs=1, num_sanity_val_steps=1, reload_dataloaders_every_n_epochs=reload)
        fitter.fit(model, DataLoader(PERFECT, 8))
        return fitter.callback_metrics["f1"]

    def run(rank):
        with pytest.warns(em.InexactWarning, match=rf"{cause}.*reset\(\)"):
            fit(unlogged(ids=ids))
        return fit(unlogged(reset=True, ids=ids))

    assert agreed(pool, run) == 1
