"""Real Lightning DDP logs the values of one process. In the pool, an InexactWarning is an error."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.utils.data import DataLoader, Subset, TensorDataset

import exactmetrics as em
from tests.frameworks.modules import Classifier, Rows, agreed, both_packages, module, one_process, samples, trainer
from tests.frameworks.recipes import run_recipe
from tests.loaders.support import Buckets, numbers

TRAIN, VAL, OTHER = samples(25, seed=1), samples(23), samples(7, seed=2)


def recording(history, **options):
    """A hook that notes the logged values beside those of one process with the same weights."""

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            logged = {name: self.trainer.callback_metrics[name].item() for name in ("acc", "ap")}
            history.append((logged, one_process(self, VAL, **options)))

    return on_validation_end


@both_packages
def test_five_samples_on_two_ranks(pool, package):
    class Binary:
        def __init__(self):
            super().__init__()
            self.acc, self.ap = em.Accuracy(task="binary"), em.AveragePrecision(task="binary")

        def validation_step(self, batch, batch_idx):
            for name in ("acc", "ap"):
                getattr(self, name).update(*batch)
                self.log(name, getattr(self, name))

    def run(rank):
        data = TensorDataset(torch.tensor([0.9, 0.8, 0.3, 0.7, 0.2]), torch.tensor([0, 1, 0, 1, 0]))
        with pytest.warns(em.InexactWarning, match="ExactEvaluation"):
            padded = trainer(package, exact=False).validate(module(Binary, package), DataLoader(data, 2), verbose=False)
        return padded + trainer(package).validate(module(Binary, package), DataLoader(data, 2), verbose=False)

    padded, exact = agreed(pool, run)
    assert padded["acc"] == 4 / 6
    assert exact == {"acc": 0.8, "ap": pytest.approx(7 / 12, abs=1e-15)}


@both_packages
def test_fit_keeps_the_best_checkpoint_and_stops_early(pool, package, tmp_path):
    def run(rank):
        callbacks, history = importlib.import_module(package).callbacks, []
        best = callbacks.ModelCheckpoint(tmp_path, monitor="ap", mode="max")
        stop = callbacks.EarlyStopping("ap", mode="max", patience=1, min_delta=1)
        options = {"max_epochs": 5, "enable_checkpointing": True, "enable_progress_bar": True}
        fitter = trainer(package, callbacks=[best, stop], **options)
        model = module(Classifier, package, on_validation_end=recording(history))
        fitter.fit(model, DataLoader(TRAIN, 4, shuffle=True), DataLoader(VAL, 4))
        assert model.train_acc.coverage().samples == 26  # in training the padding counts
        (tested,) = fitter.test(model, DataLoader(VAL, 5), ckpt_path="best", verbose=False)
        return history, best.best_model_score.item(), stop.best_score.item(), tested, best.best_model_path

    history, best_score, first_score, tested, path = agreed(pool, run)
    logged, expected = zip(*history, strict=True)
    assert logged == expected
    assert len(logged) == 2
    assert logged[0] != logged[1]
    assert tested == max(expected, key=lambda values: values["ap"])
    assert (best_score, first_score) == (tested["ap"], expected[0]["ap"])
    assert list(torch.load(path, weights_only=True)["state_dict"]) == ["weight"]


@both_packages
@pytest.mark.parametrize(
    ("options", "seen", "validations"),
    [
        ({"precision": "bf16-mixed"}, {"bf16": True}, 3),
        ({"limit_val_batches": 2}, {"rows": slice(16)}, 3),
        ({"val_check_interval": 2}, {}, 5),
        ({"num_sanity_val_steps": -1, "reload_dataloaders_every_n_epochs": 1}, {}, 3),
        ({"fast_dev_run": True}, {"rows": slice(8)}, 2),
    ],
)
def test_validate_and_then_fit(pool, package, options, seen, validations):
    def run(rank):
        history, fitter = [], trainer(package, **options)
        model = module(Classifier, package, on_validation_end=recording(history, **seen))
        fitter.validate(model, DataLoader(VAL, 4), verbose=False)
        fitter.fit(model, DataLoader(TRAIN, 4), DataLoader(VAL, 4))
        return history

    logged, expected = zip(*agreed(pool, run), strict=True)
    assert logged == expected
    assert len(logged) == validations


@both_packages
@pytest.mark.parametrize("call", ["validate", "test"])
def test_two_loaders(pool, package, call):
    def run(rank):
        loaders = [DataLoader(VAL, 4), DataLoader(OTHER, 2, shuffle=True)]
        return getattr(trainer(package), call)(module(Classifier, package), loaders, verbose=False)

    assert agreed(pool, run) == [
        {f"{name}/dataloader_idx_{number}": value for name, value in one_process(module(Classifier), data).items()}
        for number, data in enumerate([VAL, OTHER])
    ]


def test_three_ranks_with_workers_and_fewer_samples_than_ranks(pool):
    def run(rank):
        model, fitter = module(Rows), trainer(devices=3)
        fitter.fit(model, numbers(6), numbers(23, 2, shuffle=True, num_workers=1, persistent_workers=True))
        fitter.validate(model, numbers(2), verbose=False)
        return model.counted

    sanity, *whole = agreed(pool, run, 3)
    assert len(set(sanity)) == 12
    assert whole == [list(range(23)), list(range(23)), [0, 1]]


@pytest.mark.parametrize("call", ["validate", "predict"])
def test_samplers_that_lightning_wraps_or_leaves_alone(pool, call):
    def run(rank):
        model = module(Rows)
        getattr(trainer(), call)(model, numbers(9, 2, sampler=[8, 8, 1, 5, 8]))
        getattr(trainer(use_distributed_sampler=False), call)(model, numbers(9, 2, shuffle=True))
        shard = torch.utils.data.DistributedSampler(range(9))
        trainer(use_distributed_sampler=False).validate(model, DataLoader(range(9), batch_sampler=Buckets(shard, 2)))
        return model.counted

    assert agreed(pool, run) == [[1, 5, 8, 8, 8], list(range(9)), list(range(9))]


@both_packages
def test_predict_collects_in_dataset_order(pool, package):
    class Predictor:
        def __init__(self):
            super().__init__()
            self.outputs = em.Collect()

        def predict_step(self, batch, batch_idx):
            self.outputs.update(name=list(batch[0]), double=batch[1] * 2)
            return batch[1]

    def run(rank):
        model = module(Predictor, package)
        trainer(package).predict(model, DataLoader([(f"{n}.png", n) for n in range(11)], 4))
        outputs = model.outputs.compute()
        return outputs["name"], outputs["double"].tolist()

    assert agreed(pool, run) == ([f"{n}.png" for n in range(11)], list(range(0, 22, 2)))


def test_logging_compute_without_reset_warns(pool):
    def on_validation_epoch_end(self):
        self.log("total", self.rows.compute().double().sum())

    def run(rank):
        with pytest.warns(em.InexactWarning, match=r"second pass.*metric.compute\(\)"):
            trainer(max_epochs=1).fit(
                module(Rows, on_validation_epoch_end=on_validation_epoch_end), numbers(4), numbers(23)
            )

    pool.run(2, run)


def test_drop_last_warns_but_a_limit_does_not(pool):
    def run(rank):
        trainer(limit_val_batches=1).validate(module(Rows), numbers(21, drop_last=True))
        with pytest.warns(em.InexactWarning, match="16 of the sampler's 21"):
            trainer().validate(module(Rows), [numbers(21, drop_last=True), numbers(5)])

    pool.run(2, run)


def test_updates_with_ids_are_left_alone(pool):
    def validation_step(self, batch, batch_idx):
        self.rows.update(batch, batch, index=batch)

    def run(rank):
        model = module(Rows, validation_step=validation_step)
        trainer().validate(model, numbers(11, collate_fn=lambda rows: torch.tensor(rows[::-1])))
        return model.counted

    assert agreed(pool, run) == [list(range(11))]


def test_a_snapshot_in_a_checkpoint_holds_the_rows_of_every_rank(pool, tmp_path):
    def validation_step(self, batch, batch_idx):
        self.train_accuracy.update(*batch)

    def run(rank):
        manual = run_recipe("lightning", "What a checkpoint holds")
        model = type("Unlogged", (manual["Resumable"],), {"validation_step": validation_step})()
        manual["trainer"].validate(model, DataLoader(manual["dataset"], 2))
        manual["trainer"].save_checkpoint(tmp_path / "saved.ckpt")

    pool.run(2, run)
    resumable = run_recipe("lightning", "What a checkpoint holds")["Resumable"]
    accuracy = resumable.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=True).train_accuracy
    assert (accuracy.compute().item(), accuracy.coverage().samples) == (0.8, 5)


def test_a_fit_resumed_in_the_middle_of_an_epoch(pool, tmp_path):
    def run(rank):
        from lightning.pytorch.callbacks import ModelCheckpoint

        history, options = [], {"val_check_interval": 2, "enable_checkpointing": True}
        for resume, steps in ((None, 2), (tmp_path / "last.ckpt", 6)):
            fitter = trainer(callbacks=[ModelCheckpoint(tmp_path, save_last=True)], max_steps=steps, **options)
            model = module(Classifier, on_validation_end=recording(history))
            fitter.fit(model, DataLoader(TRAIN, 4), DataLoader(VAL, 4), ckpt_path=resume)
        return history

    logged, expected = zip(*agreed(pool, run), strict=True)
    assert logged == expected
    assert len(logged) >= 3


@pytest.mark.parametrize(
    "heading",
    [
        "Steps that filter their rows",
        "Data that is sharded already",
        "Conditional logging",
        "A loop of your own",
        "Several loaders",
        "Queries and a gallery",
        "Predictions in dataset order",
    ],
)
def test_recipe(pool, heading):
    assert agreed(pool, lambda rank: run_recipe("lightning", heading)["trainer"].world_size) == 2


class Embedder(Rows):
    def __init__(self):
        super().__init__()
        self.retrieval = em.RetrievalMetrics(["recall@1", "recall@3"])

    def training_step(self, batch, batch_idx):
        return self.weight * 1

    def on_validation_epoch_end(self):
        pass

    def on_validation_end(self):
        self.counted.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})


def recalls(gallery, queries=None):
    search = NearestNeighbors(n_neighbors=3, algorithm="kd_tree").fit(gallery[:][0].double())
    nearest = search.kneighbors(None if queries is None else queries[:][0].double(), return_distance=False)
    hits = gallery[:][1][nearest] == (gallery if queries is None else queries)[:][1][:, None]
    return {f"recall@{k}": hits[:, :k].any(1).sum().item() / len(hits) for k in (1, 3)}


@both_packages
def test_log_dict_of_retrieval_metrics(pool, package):
    def validation_step(self, batch, batch_idx):
        self.retrieval.update(*batch)
        self.log_dict(self.retrieval)

    def run(rank):
        model = module(Embedder, package, validation_step=validation_step)
        trainer(package).fit(model, numbers(4), DataLoader(VAL, 4))
        return model.counted

    assert agreed(pool, run) == [recalls(Subset(VAL, range(16))), recalls(VAL), recalls(VAL)]


def test_log_dict_of_verification_metrics(pool):
    names = ["tar@0.1", "eer"]

    def validation_step(self, batch, batch_idx):
        self.retrieval.update(*batch)
        self.log_dict(self.retrieval)

    def run(rank):
        model = module(Embedder, validation_step=validation_step)
        model.retrieval = em.VerificationMetrics(names)
        trainer().fit(model, numbers(4), DataLoader(VAL, 4))
        return model.counted[1:]

    expected = {name: value.item() for name, value in em.VerificationMetrics(names)(*VAL[:]).items()}
    assert agreed(pool, run) == [expected] * 2


def test_a_query_loader_and_a_gallery_loader(pool):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.retrieval.update(*batch, is_query=dataloader_idx == 0)

    def too_soon(self, batch, batch_idx, dataloader_idx):
        validation_step(self, batch, batch_idx, dataloader_idx)
        self.log_dict(self.retrieval)

    def run(rank):
        loaders = [DataLoader(OTHER, 2), DataLoader(VAL, 4)]
        with pytest.raises(em.InputError, match="on_validation_epoch_end"):
            trainer().validate(module(Embedder, validation_step=too_soon), loaders)
        hooks = {"validation_step": validation_step, "on_validation_epoch_end": lambda m: m.log_dict(m.retrieval)}
        model = module(Embedder, **hooks)
        trainer().fit(model, numbers(4), loaders)
        return model.counted[1:]

    assert agreed(pool, run) == [recalls(VAL, OTHER)] * 2


SPAWNING = """
import lightning
from torch.utils.data import DataLoader
from exactmetrics.lightning import ExactEvaluation
from tests.frameworks.modules import Classifier, one_process, samples, trainer

class Model(Classifier, lightning.LightningModule):
    def validation_step(self, batch, batch_idx):
        for piece in zip(batch[0].split(3), batch[1].split(3)):  # refused unless trim=True has reached the ranks
            super().validation_step(piece, batch_idx)

if __name__ == "__main__":
    model = Model()
    fitter = trainer(strategy="ddp_spawn", max_epochs=1, callbacks=[ExactEvaluation(trim=True)], exact=False)
    fitter.fit(model, DataLoader(samples(25, seed=1), 4), DataLoader(samples(23), 4))
    print({name: fitter.callback_metrics[name].item() for name in ("acc", "ap")})
    print(one_process(model, samples(23)))
"""


def test_ddp_spawn(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(SPAWNING)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "InexactWarning" not in done.stderr
    logged, expected = done.stdout.splitlines()[-2:]
    assert logged == expected
