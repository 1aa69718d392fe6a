"""Slices and intervals are logged and monitored with the bits of one process, as tensors or through `Statistic`."""

import copy
import importlib
import io
import math
import pickle
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from sklearn.metrics import accuracy_score
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MetricCollection
from torchmetrics.wrappers import ClasswiseWrapper

import exactmetrics as em
from exactmetrics.analysis import bootstrap
from tests.frameworks.modules import Trainable, agreed, both_packages, module, trainer
from tests.helpers import needs_torchscript

# Rows of (score, label, weight, site, patient). 61 rows are padded on 2 and on 3 ranks. The site "rare" lies on one
# rank alone, and beyond the sanity check.
SITES = ["rare" if row in (43, 49, 55) else "ab"[row % 5 < 2] for row in range(61)]
ROWS = [((row * 37 % 61) / 61, row * 7 % 11 % 2, 0.1 + row % 4, SITES[row], f"p{row % 47}") for row in range(61)]
SHIFTS = [0.0, 0.3, -0.2, 0.1]  # of the scores, in each epoch
FEW = {"replicates": 30, "seed": 3}


def loader():
    return DataLoader(ROWS, 4)


def make_scores(**options):
    return MetricCollection(
        {name: getattr(em, f"Binary{name}")(**options) for name in ("Accuracy", "MatthewsCorrCoef")}
    )


def feed(metric, batch, epoch=0):
    scores, labels, weights, sites, patients = batch
    scores = (scores + SHIFTS[epoch]).clamp(0, 1)
    metric.update(scores, labels, sample_weight=weights, slices={"site": sites, "label": labels}, cluster=patients)


def numbers(scores):
    sites, estimate = em.by_slice(scores, "site")["Accuracy"], em.interval(scores["MatthewsCorrCoef"], **FEW)
    return {"a": sites["a"], "worst": sites.worst, "macro": sites.macro, "low": estimate.low, "high": estimate.high}


def one_process(epoch=0):
    feed(scores := make_scores(sync_on_compute=False), default_collate(ROWS), epoch)
    values = numbers(scores) | scores.compute() | em.by_slice(scores["Accuracy"], "site")
    values["label_low"] = em.by_slice(scores["Accuracy"], "label", interval=True, **FEW)[1].low
    for site in set(SITES):
        rows = [row for row in ROWS if row[3] == site]
        labels, decisions = [row[1] for row in rows], [row[0] + SHIFTS[epoch] > 0.5 for row in rows]
        reference = accuracy_score(labels, decisions, sample_weight=[row[2] for row in rows])
        assert values[site].item() == pytest.approx(reference, abs=1e-12)
    return {name: value.item() for name, value in values.items()}


def expected(names, epoch=0):
    values = one_process(epoch)
    return {name: values[name] for name in names}


@contextmanager
def complaints(package="lightning.pytorch"):
    """Collects our warnings, and Lightning's advice to sync, which it gives only once in a process."""
    importlib.import_module(f"{package}.trainer.connectors.logger_connector.result").warning_cache.clear()
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    texts = [str(each.message) for each in caught]
    found.extend(text for text in texts if text.startswith("Binary") or "sync_dist" in text or "``compute``" in text)


def on(pool, ranks, run):
    return run(0) if ranks == 1 else agreed(pool, run, ranks)


class Scored(Trainable):
    def __init__(self):
        super().__init__()
        self.scores, self.history = make_scores(), []

    def validation_step(self, batch, batch_idx):
        feed(self.scores, batch, self.current_epoch)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})


class InTheHook(Scored):
    sync_dist = False

    def validation_step(self, batch, batch_idx):
        feed(self.scores, batch, self.current_epoch)
        self.log("Accuracy", self.scores["Accuracy"])

    def on_validation_epoch_end(self):
        self.log_dict(numbers(self.scores), sync_dist=self.sync_dist)
        self.scores.reset()


class Viewed(Scored):
    """The metrics themselves are not logged, and the two share one state."""

    def __init__(self):
        super().__init__()
        accuracy, correlation = self.scores["Accuracy"], self.scores["MatthewsCorrCoef"]
        views = {
            "a": em.Statistic(accuracy, where={"site": "a"}),
            "rare": em.Statistic(accuracy, where={"site": "rare"}),
            "label_low": em.Statistic(accuracy, where={"label": 1}, bound="low", **FEW),
            "worst": em.Statistic(accuracy, worst="site"),
            "macro": em.Statistic(accuracy, macro="site"),
            "low": em.Statistic(correlation, bound="low", **FEW),
            "high": em.Statistic(correlation, bound="high", **FEW),
        }
        self.views = torch.nn.ModuleDict(views)

    def validation_step(self, batch, batch_idx):
        feed(self.scores, batch, self.current_epoch)
        self.log_dict(dict(self.views))


HOOK_NAMES = ["Accuracy", "a", "worst", "macro", "low", "high"]
VIEW_NAMES = ["a", "rare", "label_low", "worst", "macro", "low", "high"]


@pytest.mark.parametrize(
    ("steps", "names", "ranks", "trim", "package"),
    [
        (InTheHook, HOOK_NAMES, 1, False, "lightning.pytorch"),
        (InTheHook, HOOK_NAMES, 2, True, "lightning.pytorch"),
        (Viewed, VIEW_NAMES, 1, True, "lightning.pytorch"),
        (Viewed, VIEW_NAMES, 2, False, "pytorch_lightning"),
    ],
)
def test_logged_monitored_and_resumed(pool, tmp_path, steps, names, ranks, trim, package):
    def run(rank):
        from exactmetrics.lightning import ExactEvaluation

        def fit(epochs, resume=None):
            hooks = importlib.import_module(f"{package}.callbacks")
            best = hooks.ModelCheckpoint(tmp_path, monitor="low", mode="max", save_last=True)
            stop = hooks.EarlyStopping("worst", mode="max", patience=9)
            callbacks = [ExactEvaluation(trim=trim), best, stop]
            fitter = trainer(package, ranks, callbacks, exact=False, max_epochs=epochs, enable_checkpointing=True)
            fitter.fit(model := module(steps, package), DataLoader(range(3)), loader(), ckpt_path=resume)
            fitter.save_checkpoint(tmp_path / "end")
            return model.history, best.best_model_score.item(), stop.best_score.item()

        with complaints(package) as found:
            first, (second, *best) = fit(2)[0], fit(3, tmp_path / "end")
        return first + second, best, found

    history = [expected(names, epoch) for epoch in range(3)]
    assert on(pool, ranks, run) == (history, [max(each[name] for each in history) for name in ("low", "worst")], [])


@both_packages
def test_a_sync_that_is_not_needed_changes_no_bit_and_one_that_is_needed_stays(pool, package):
    def on_validation_epoch_end(self):
        InTheHook.on_validation_epoch_end(self)
        self.log("same", torch.tensor(0.1, dtype=torch.float64), sync_dist=True)
        self.log("summed", 1.0, sync_dist=True, reduce_fx="sum")
        self.log("mean", float(self.global_rank), sync_dist=True)
        self.log("own", float(self.global_rank))

    def run(rank):
        model = module(InTheHook, package, sync_dist=True, on_validation_epoch_end=on_validation_epoch_end)
        with complaints(package) as found:
            (logged,) = trainer(package, 3).validate(model, loader(), verbose=False)
        assert logged.pop("own") == rank
        assert [text.split("'")[1] for text in found] == ["own"] * (rank == 0)
        return logged

    assert (0.1 + 0.1 + 0.1) / 3 != 0.1
    assert agreed(pool, run, 3) == expected(HOOK_NAMES) | {"same": 0.1, "summed": 3, "mean": 1}


def test_a_forgotten_reset_is_noticed():
    model = module(Scored, on_validation_epoch_end=lambda self: self.log("a", numbers(self.scores)["a"]))
    with pytest.warns(em.InexactWarning, match="a second pass over the same loader"):
        trainer(devices=1, max_epochs=1).fit(model, DataLoader(range(3)), loader())


def test_a_call_on_one_rank_is_an_error_on_all(pool):
    def run(rank):
        model = module(Scored, on_validation_epoch_end=lambda self: rank or em.by_slice(self.scores, "site"))
        with pytest.raises(em.SyncError, match=r"rank 0 is in .*by_slice"):
            trainer().validate(model, loader(), verbose=False)

    pool.run(2, run)


def test_views_that_only_some_ranks_make_read_the_rows_of_all(pool):
    class Late(Trainable):
        def __init__(self):
            super().__init__()
            self.views = torch.nn.ModuleDict()
            self.accuracy = em.BinaryAccuracy()

        def validation_step(self, batch, batch_idx):
            feed(self.accuracy, batch, self.current_epoch)
            for site in batch[3]:
                if site not in self.views:
                    self.views[site] = em.Statistic(self.accuracy, where={"site": site})
                    if site == "rare":
                        self.views["Accuracy"] = 1 * self.accuracy
                        self.views["worst"] = em.Statistic(self.accuracy, worst="site")
            self.log_dict(dict(self.views))

    def run(rank):
        (fitter := trainer()).fit(model := module(Late), DataLoader(range(3)), loader())
        assert ("rare" in model.views) == (rank == 1)
        return {name: value.item() for name, value in fitter.callback_metrics.items()}

    assert agreed(pool, run) == expected(["a", "b", "rare", "worst", "Accuracy"], epoch=1)


def test_views_within_the_collection_of_their_metric(pool):
    class Together(Trainable):
        def __init__(self):
            super().__init__()
            accuracy = em.BinaryAccuracy()
            members = {"a": em.Statistic(accuracy, where={"site": "a"}), "Accuracy": accuracy}
            self.scores = MetricCollection(members | {"worst": em.Statistic(accuracy, worst="site")}).clone()

        def training_step(self, batch, batch_idx):
            self.scores.update(batch[0], batch[1], sample_weight=batch[2], slices={"site": batch[3]}, index=batch[5])
            self.log_dict(self.scores, on_step=False, on_epoch=True)
            return self.weight * 1

    def run(rank):
        rows = DataLoader([(*row, index) for index, row in enumerate(ROWS)], 4)
        (fitter := trainer()).fit(module(Together), rows)
        return {name: value.item() for name, value in fitter.callback_metrics.items()}

    assert agreed(pool, run) == expected(["a", "Accuracy", "worst"])


def test_each_epoch_has_one_bootstrap_for_both_bounds_and_one_reset():
    def validation_step(self, batch, batch_idx):
        feed(self.scores, batch)
        self.log_dict({name: self.views[name] for name in ("low", "high")})

    model = module(Viewed, validation_step=validation_step)
    source = model.scores["MatthewsCorrCoef"]
    with (
        mock.patch.object(bootstrap, "replicate_values", wraps=bootstrap.replicate_values) as bootstraps,
        mock.patch.object(source, "reset", wraps=source.reset) as resets,
    ):
        trainer(devices=1, num_sanity_val_steps=0).fit(model, DataLoader(range(3)), loader())
    assert (bootstraps.call_count, resets.call_count) == (2, 2)
    assert model.history == [expected(["low", "high"])] * 2


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.accuracy = em.BinaryAccuracy()
        self.worst = em.Statistic(self.accuracy, worst="site")

    def forward(self, x):
        return x + 1


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_module_views_its_own_metric(copied):
    feed((model := Plain()).accuracy, default_collate(ROWS[:9]))
    before = model.worst.compute()
    feed((twin := copied(model).half()).accuracy, default_collate(ROWS[9:]))
    assert twin.worst.compute().item() == one_process()["worst"] != before == model.worst.compute()
    assert not twin.state_dict()


@needs_torchscript
def test_a_module_with_a_view_can_be_scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert torch.jit.script(Plain())(torch.ones(1)) == 2


def test_a_module_that_has_been_validated_can_be_saved_whole():
    trainer(devices=1).validate(model := module(Viewed), loader(), verbose=False)
    torch.save(model._metric_attributes, saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=False) is None
    assert trainer(devices=1).validate(copy.deepcopy(model), loader(), verbose=False) == [expected(VIEW_NAMES)]


def test_new_rows_on_one_rank_reach_every_view_on_all(pool):
    def run(rank):
        accuracy = em.BinaryAccuracy()
        views = [em.Statistic(accuracy, macro="site"), em.Statistic(accuracy, macro="site", bound="low")]
        accuracy.update([1], [1], slices={"site": ["a"]}, index=[rank])
        before = [view.compute().item() for view in views]
        if rank:
            accuracy.update([0], [1], slices={"site": ["b"]}, index=[2])
        after = [view.compute().item() for view in views]
        return before[0], after[0], after[1] == em.by_slice(accuracy, interval=True).macro.low.item() != before[1]

    assert agreed(pool, run) == (1, 0.5, True)


def test_crossed_slices_losses_and_values_that_are_dicts():
    slices = {"site": ["a", "a", "b", "b"], "age": [0, 1, 0, 0]}
    (loss := em.MeanMetric()).update([1.0, 2.0, 4.0, 8.0], slices=slices)
    assert em.Statistic(loss, where={"site": "a", "age": 1}).compute() == 2
    assert em.Statistic(loss, macro=["site", "age"]).compute() == 3
    assert em.Statistic(loss, worst="age", higher_is_better=False).compute() == 13 / 3
    classwise = ClasswiseWrapper(em.MulticlassRecall(2, average=None), prefix="class ")
    classwise.update(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1]), slices=slices)
    assert em.Statistic(classwise, where={"site": "a"}).compute() == {"class 0": 1, "class 1": 0}


def test_a_slice_without_samples_is_nan_with_a_warning():
    feed(accuracy := em.BinaryAccuracy(), default_collate(ROWS))
    with pytest.warns(UserWarning, match="no sample lies in the slice 'A'.*'a', 'b', 'rare'"):
        assert math.isnan(em.Statistic(accuracy, where={"site": "A"}).compute())
    assert em.Statistic(accuracy, where={"site": "a"}).compute().item() == one_process()["a"]
    accuracy.reset()
    for options in ({"worst": "site"}, {"where": {"site": "a"}, "bound": "low"}, {"bound": "high"}):
        with pytest.warns(em.InexactWarning, match="no sample has arrived"):
            assert math.isnan(em.Statistic(accuracy, **options).compute())


def test_updating_the_view_alone_is_refused():
    feed(view := em.Statistic(accuracy := em.BinaryAccuracy(), worst="site"), default_collate(ROWS))
    with pytest.raises(em.InputError, match="call update on the metric itself"):
        view.compute()
    feed(accuracy, default_collate(ROWS))
    assert view.compute().item() == one_process()["worst"]


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        (em.BinaryAccuracy(), {}, "use the metric itself"),
        (em.BinaryAccuracy(), {"worst": "site", "macro": "site"}, "got macro and worst"),
        (em.BinaryAccuracy(), {"where": "a"}, "`where` takes names"),
        (em.BinaryAccuracy(), {"where": {"site": ["a", "b"]}}, "`where` takes names"),
        (em.BinaryAccuracy(), {"worst": True}, "`worst` takes a name"),
        (em.BinaryAccuracy(), {"bound": "lower"}, "bound"),
        (em.BinaryAccuracy(), {"bound": "low", "level": 95}, "`level` must lie between"),
        (em.MeanMetric(), {"worst": "site"}, "higher_is_better=True or False"),
        (make_scores(), {"worst": "site"}, r"collection\['Accuracy'\]"),
        (torch.ones(()), {"worst": "site"}, "Pass the metric itself"),
    ],
)
def test_bad_arguments_are_refused_at_once(metric, options, message):
    with pytest.raises(em.InputError, match=message):
        em.Statistic(metric, **options)


def test_a_key_that_the_sanity_check_does_not_meet():
    seen = []

    def on_validation_epoch_end(self):
        sites = em.by_slice(self.scores["Accuracy"], "site")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the few clusters
            seen.append((sites["rare"], em.by_slice(self.scores["Accuracy"], "site", interval=True, **FEW)["rare"].low))
        if not self.trainer.sanity_checking:
            with pytest.raises(KeyError):
                sites["misspelt"]
        self.scores.reset()

    model = module(Scored, on_validation_epoch_end=on_validation_epoch_end)
    trainer(devices=1, max_epochs=1).fit(model, DataLoader(range(3)), loader())
    assert all(map(math.isnan, seen[0]))
    assert seen[1][0].item() == one_process()["rare"]


@pytest.mark.parametrize("name", ["macro", "low"])
def test_a_result_that_every_step_logs_is_noticed(name):
    def validation_step(self, batch, batch_idx):
        feed(self.scores, batch)
        self.log(name, numbers(self.scores)[name], batch_size=1)

    with pytest.warns(em.InexactWarning, match="in every step, so Lightning reports the mean.*em.Statistic"):
        trainer(devices=1).validate(module(Scored, validation_step=validation_step), loader(), verbose=False)
