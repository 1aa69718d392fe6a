"""Ranks that log different metrics, or the same ones in another order, all get the values of one process."""

import importlib

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader

import exactmetrics as em
from tests.frameworks.modules import Trainable, agreed, both_packages, module, trainer

# Rows of (domain, score, label). Rank 0 meets a, b, c and rank 1 meets b, a, d; its last row is padding.
ROWS = [("a", 0.9, 1), ("b", 0.9, 0), ("b", 0.2, 1), ("a", 0.1, 0), ("c", 0.8, 1), ("d", 0.7, 1), ("c", 0.6, 0)]
RIGHT = {"a": 1.0, "b": 0.0, "c": 0.5, "d": 1.0}


def rows(size=7):
    return DataLoader(ROWS[:size], 1)


def logged(fitter):
    return {name: value.item() for name, value in fitter.callback_metrics.items()}


class Domains(Trainable):
    def __init__(self):
        super().__init__()
        self.metrics = self.make()

    def make(self):
        return torch.nn.ModuleDict({domain: em.BinaryAccuracy() for domain in RIGHT})

    def metric(self, domain):
        return self.metrics[domain]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        (domain,), scores, labels = batch
        self.metric(domain).update(scores, labels)
        self.log(domain, self.metric(domain), prog_bar=True, on_step=False, on_epoch=True)

    test_step = validation_step


def made_late(self, domain):
    if domain not in self.metrics:
        self.metrics[domain] = em.BinaryAccuracy()
    return self.metrics[domain]


def as_attribute(self, domain):
    if not hasattr(self, domain):
        setattr(self, domain, em.BinaryAccuracy())
    return getattr(self, domain)


HOLDERS = {
    "ModuleDict": {},
    "made late": {"make": lambda self: torch.nn.ModuleDict(), "metric": made_late},
    "attributes made late": {"make": lambda self: None, "metric": as_attribute},
}


@both_packages
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_domain_is_logged_when_it_appears(pool, package, holder):
    def run(rank):
        model, fitter = module(Domains, package, **HOLDERS[holder]), trainer(package, enable_progress_bar=True)
        (validated,) = fitter.validate(model, rows(), verbose=False)
        fitter.fit(model, rows(), rows())
        return validated, logged(fitter), *fitter.test(model, rows(), verbose=False)

    assert agreed(pool, run) == (RIGHT,) * 3


def test_collections_wrappers_and_synced_tensors(pool):
    def make(self):
        def collection(domain):
            members = {"acc": em.BinaryAccuracy(), "recall": em.BinaryRecall(), "error": 1 - em.BinaryAccuracy()}
            return torchmetrics.MetricCollection(members, prefix=f"{domain}/")

        return torch.nn.ModuleDict({domain: collection(domain) for domain in RIGHT})

    def validation_step(self, batch, batch_idx):
        (domain,), scores, labels = batch
        self.metrics[domain].update(scores, labels)
        self.log_dict(self.metrics[domain])
        self.log("rank", float(self.global_rank), sync_dist=True, batch_size=1)

    def run(rank):
        return trainer().validate(module(Domains, make=make, validation_step=validation_step), rows(), verbose=False)

    expected = {f"{domain}/acc": value for domain, value in RIGHT.items()}
    expected |= {f"{domain}/error": 1 - value for domain, value in RIGHT.items()}
    expected |= {"a/recall": 1, "b/recall": 0, "c/recall": 1, "d/recall": 1, "rank": 0.5}
    assert agreed(pool, run) == [expected]


def test_several_loaders_with_metrics_of_their_own(pool):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        (domain,), scores, labels = batch
        made_late(self, f"{domain}{dataloader_idx}").update(scores, labels)
        self.log(domain, self.metrics[f"{domain}{dataloader_idx}"])

    def run(rank):
        model = module(Domains, make=lambda self: torch.nn.ModuleDict(), validation_step=validation_step)
        (fitter := trainer()).fit(model, rows(), [rows(), rows(5)])
        return logged(fitter)

    expected = {f"{domain}/dataloader_idx_0": value for domain, value in RIGHT.items()}
    assert agreed(pool, run) == expected | {f"{d}/dataloader_idx_1": v for d, v in {"a": 1, "b": 0, "c": 1}.items()}


@pytest.mark.parametrize("bar", [False, True])
@pytest.mark.parametrize("holder", ["ModuleDict", "made late"])
def test_in_training_with_a_checkpoint_that_monitors_one_ranks_metric(pool, tmp_path, bar, holder):
    def training_step(self, batch, batch_idx):
        (domain,), scores, labels = batch
        self.metric(domain)(scores, labels)
        self.log(domain, self.metric(domain), on_step=True, on_epoch=True, prog_bar=True)
        self.total.update(labels)
        return self.weight * 1

    def on_train_epoch_end(self):  # after the progress bar has read the values, on rank 0 alone
        self.log("positives", self.total.compute(), sync_dist=True)
        self.total.reset()

    def run(rank):
        best = importlib.import_module("lightning.pytorch.callbacks").ModelCheckpoint(tmp_path, monitor="d")
        model = module(Domains, training_step=training_step, on_train_epoch_end=on_train_epoch_end, **HOLDERS[holder])
        model.total = em.SumMetric()
        fitter = trainer(callbacks=[best], enable_checkpointing=True, enable_progress_bar=bar)
        fitter.fit(model, rows(6))
        values = logged(fitter)
        return {domain: values[f"{domain}_epoch"] for domain in RIGHT}, values["positives"], best.best_model_score

    assert agreed(pool, run) == (RIGHT | {"c": 1.0}, 4, 1)


@pytest.mark.parametrize("readers", [(), (0,), (0, 1)])
def test_logged_in_the_hook_at_the_end_and_read_there_by_some_ranks(pool, readers):
    def validation_step(self, batch, batch_idx):
        self.metrics[batch[0][0]].update(*batch[1:])
        self.met[batch[0][0]] = True

    def on_validation_epoch_end(self):
        self.log("one", 1.0, sync_dist=True)
        for domain in self.met:
            self.log(domain, self.metrics[domain])
        if self.global_rank in readers:
            assert logged(self.trainer) == {"one": 1, "a": 1, "b": 0}  # what every rank has logged

    def run(rank):
        hooks = {"validation_step": validation_step, "on_validation_epoch_end": on_validation_epoch_end}
        return trainer().validate(module(Domains, met={}, **hooks), rows(), verbose=False)

    assert agreed(pool, run) == [RIGHT | {"one": 1}]


def test_a_metric_that_is_reset_in_the_first_step_and_fed_on_one_rank(pool):
    def on_validation_batch_start(self, batch, batch_idx):
        for metric in () if batch_idx else self.metrics.values():
            metric.reset()

    def run(rank):
        model = module(Domains, on_validation_batch_start=on_validation_batch_start)
        return trainer().validate(model, DataLoader(ROWS[4:6], 1), verbose=False)

    assert agreed(pool, run) == [{"c": 1, "d": 1}]


@pytest.mark.parametrize("own", ["sync_on_compute", "process_group"])
def test_a_metric_that_its_rank_computes_alone_is_not_logged_on_others(pool, own):
    def run(rank):
        groups = [dist.new_group([each]) for each in range(2)]
        options = {"sync_on_compute": False} if own == "sync_on_compute" else {"process_group": groups[rank]}
        model = module(Domains, make=lambda self: torch.nn.ModuleDict({d: em.BinaryAccuracy(**options) for d in "cd"}))
        return trainer(limit_val_batches=1).validate(model, DataLoader(ROWS[4:], 1), verbose=False)

    assert pool.run(2, run) == [[{"c": 1}], [{"d": 1}]]


def test_a_process_group_of_some_ranks(pool):
    def run(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2])][rank // 2]
        metrics = torch.nn.ModuleDict({domain: em.BinaryAccuracy(process_group=group) for domain in RIGHT})
        model = module(Domains, make=lambda self: metrics)
        return trainer(devices=3, limit_val_batches=1).validate(model, DataLoader(ROWS[3:], 1), verbose=False)

    assert pool.run(3, run) == [[{"a": 1, "c": 1}], [{"a": 1, "c": 1}], [{"d": 1}]]


def test_two_metrics_under_one_name_are_not_merged(pool):
    def validation_step(self, batch, batch_idx):
        self.metrics[batch[0][0]].update(*batch[1:])
        self.log("accuracy", self.metrics[batch[0][0]])

    def run(rank):
        with pytest.raises(em.SyncError, match=r"'metrics.a', but rank 1 logged 'metrics.b'.*name of its own"):
            trainer().validate(module(Domains, validation_step=validation_step), rows(2))

    pool.run(2, run)


@pytest.mark.parametrize(("domains", "message"), [(("ab", "ba"), "'metrics.a'.*'metrics.b'"), (("a", ""), "disagree")])
def test_computing_by_hand_in_another_order_is_an_error_on_every_rank(pool, domains, message):
    def run(rank):
        hooks = {
            "validation_step": lambda self, batch, batch_idx: self.metrics[batch[0][0]].update(*batch[1:]),
            "on_validation_epoch_end": lambda self: [self.metrics[domain].compute() for domain in domains[rank]],
        }
        with pytest.raises(em.SyncError, match=message):
            trainer().validate(module(Domains, **hooks), rows())

    pool.run(2, run)


def test_a_metric_that_other_ranks_can_neither_find_nor_copy(pool):
    class Local(em.BinaryAccuracy):
        pass

    def uncopyable(self, domain):
        self.metrics.update({} if domain in self.metrics else {domain: Local()})
        return self.metrics[domain]

    def unheld(self, batch, batch_idx):
        self.metrics[batch[0][0]].update(*batch[1:])
        self.log(batch[0][0], 1 - self.metrics[batch[0][0]], metric_attribute="error")

    def run(rank):
        with pytest.raises(em.SyncError, match=r"'metrics.[cd]'.*Make it on every rank"):
            trainer().validate(module(Domains, make=lambda self: torch.nn.ModuleDict(), metric=uncopyable), rows())
        with pytest.raises(em.SyncError, match=r"Only some ranks logged 'c'.*attribute"):
            trainer().validate(module(Domains, validation_step=unheld), rows())
        model = module(Domains, make=lambda self: torch.nn.ModuleDict({domain: Local() for domain in RIGHT}))
        return trainer().validate(model, rows(), verbose=False)

    assert agreed(pool, run) == [RIGHT]


def test_a_metrics_timeout_holds_for_a_rank_that_never_ends_its_loader(pool):
    def run(rank):
        def stall(self, *_):
            if rank:
                dist.barrier()  # until rank 0 has given up
                raise KeyError

        metrics = torch.nn.ModuleDict({"a": em.BinaryAccuracy(timeout=0.2)})
        model = module(Domains, make=lambda self: metrics, on_validation_batch_end=stall)
        with pytest.raises(KeyError if rank else em.SyncError, match=None if rank else "Only 1 of 2 ranks came"):
            trainer().validate(model, rows(1))
        if not rank:
            dist.barrier()

    pool.run(2, run)
