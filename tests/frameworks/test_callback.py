"""ExactEvaluation on one device: what it leaves alone, and what it refuses."""

import copy
import pickle

import lightning
import pytest
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, WeightedRandomSampler

import exactmetrics as em
from exactmetrics.lightning import ExactEvaluation
from tests.frameworks.modules import Rows, module, trainer
from tests.loaders.support import Seen, feed, generator, numbers, random_numbers, seed_all, seen

ALL = list(range(11))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": generator()},
        lambda: {"shuffle": True, "num_workers": 1},
        lambda: {"sampler": WeightedRandomSampler([1.0] * 11, 14), "num_workers": 1, "persistent_workers": True},
    ],
)
def test_shuffled_loaders_give_the_batches_that_they_give_without_the_callback(options):
    def run(exact):
        seed_all(0)
        model, loader, fitter = module(Rows), numbers(11, **options()), trainer(devices=1, exact=exact)
        original = loader.batch_sampler
        fitter.fit(model, numbers(8, shuffle=True), loader)
        fitter.predict(model, loader)
        assert loader.batch_sampler is original
        return model.counted, model.batches, random_numbers()

    (tracked, *ours), (in_arrival_order, *theirs) = run(True), run(False)
    assert ours == theirs
    assert tracked == [sorted(rows) for rows in in_arrival_order] != in_arrival_order


def test_one_loader_given_twice_and_peeked_at():
    loader = numbers(11, shuffle=True)
    peek = {name: lambda *_: next(iter(loader)) for name in ("on_validation_start", "on_validation_batch_end")}
    model = module(Rows, **peek)
    with pytest.warns(em.InexactWarning, match="second pass"):
        trainer(devices=1).validate(model, [loader, loader])
    assert model.counted == [sorted(ALL * 2)]
    assert type(loader.batch_sampler) is BatchSampler


def test_a_peek_at_a_loader_whose_workers_have_begun():
    loader = numbers(11, shuffle=True, num_workers=1)
    model = module(Rows, on_validation_start=lambda self: next(iter(loader)))
    trainer(devices=1).validate(model, loader)
    assert model.counted == [ALL]


def test_a_batch_stays_current_until_the_next_starts():
    model = module(
        Rows,
        validation_step=lambda self, batch, batch_idx: batch,
        on_validation_batch_end=lambda self, rows, *_: self.rows.update(rows, rows),
    )
    trainer(devices=1).validate(model, numbers(11, shuffle=True))
    assert model.counted == [ALL]


def test_a_metric_that_is_made_late_is_tracked():
    model = module(Rows, on_validation_epoch_start=lambda self: setattr(self, "rows", Seen()))
    del model.rows
    trainer(devices=1).validate(model, numbers(11, shuffle=True))
    assert model.counted == [ALL]


def test_a_hook_may_track_a_loader_of_its_own():
    loader = numbers(11, shuffle=True)
    model = module(Rows, on_validation_epoch_start=lambda self: self.counted.append(seen(feed(loader))))
    trainer(devices=1).validate(model, loader)
    assert model.counted == [ALL, ALL]


def test_separate_calls_may_feed_one_metric_other_data_but_not_the_same():
    model, predictor = module(Rows, on_predict_epoch_end=lambda self: None), trainer(devices=1)
    for size in (11, 3):
        predictor.predict(model, numbers(size))
    assert sorted(seen(model.rows)) == sorted(ALL + ALL[:3])
    predictor.predict(model, numbers(3))
    with pytest.warns(em.InexactWarning, match="second pass"):
        model.rows.compute()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ALL)


def combined(mode):
    from lightning.pytorch.utilities import CombinedLoader

    return CombinedLoader(numbers(11), mode)


@pytest.mark.parametrize(
    ("make_loader", "cause"),
    [
        (lambda: DataLoader(Stream(), 4), "iterable"),
        (lambda: combined("min_size"), "combines it"),
        (lambda: iter(numbers(11)), "not a DataLoader"),
    ],
)
def test_a_loader_that_cannot_be_placed_matters_only_to_an_update_without_ids(make_loader, cause):
    model = module(Rows)
    with pytest.raises(em.InputError, match=f"{cause}.*index="):
        trainer(devices=1).validate(model, make_loader())
    model = module(Rows, validation_step=lambda self, batch, batch_idx: self.rows.update(batch, batch, index=batch))
    trainer(devices=1).validate(model, make_loader())
    assert model.counted == [ALL]


def test_a_step_that_takes_the_iterator_needs_ids():
    def validation_step(self, dataloader_iter):
        rows = next(dataloader_iter)[0]
        self.rows.update(rows, rows, index=rows if self.with_ids else None)

    model = module(Rows, validation_step=validation_step, with_ids=True)
    trainer(devices=1).validate(model, numbers(11))
    assert model.counted == [ALL]
    with pytest.raises(em.InputError, match=r"iterator.*index="):
        trainer(devices=1).validate(module(Rows, validation_step=validation_step, with_ids=False), numbers(11))


def test_a_map_style_loader_is_tracked_beside_a_stream_that_lightning_reads_ahead():
    def validation_step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx:
            self.rows.update(batch, batch)

    model = module(Rows, validation_step=validation_step)
    trainer(devices=1).validate(model, [DataLoader(Stream(), 20), numbers(11, shuffle=True)])
    assert model.counted == [ALL]


def test_a_loader_that_is_tracked_already_is_refused():
    model = module(Rows)
    with pytest.raises(em.InputError, match="tracks the loaders itself"):
        trainer(devices=1).validate(model, em.track(numbers(11), model))


def test_an_exception_leaves_the_metric_the_loader_and_the_trainer_as_they_were():
    model, loader, validator = module(Rows, on_validation_batch_end=lambda *_: 1 / 0), numbers(11), trainer(devices=1)
    with pytest.raises(ZeroDivisionError):
        validator.validate(model, loader)
    assert type(loader.batch_sampler) is BatchSampler
    assert "reset" not in vars(validator.validate_loop)
    model.rows.reset()
    model.rows.update([5], [5])
    assert seen(model.rows) == [5]


def test_the_callback_may_be_given_twice_copied_and_pickled():
    (callback,) = trainer(devices=1).callbacks
    model = module(Rows)
    twins = [copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))]
    trainer(devices=1, callbacks=twins, exact=False).fit(model, numbers(4), numbers(11, 6, shuffle=True))
    assert model.counted == [ALL] * 3


def test_the_tuner_runs_loops_of_its_own(tmp_path):
    from lightning.pytorch.callbacks import BatchSizeFinder

    model = module(Rows, batch_size=2, val_dataloader=lambda self: numbers(11, self.batch_size, shuffle=True))
    trainer(devices=1, callbacks=[BatchSizeFinder(max_trials=1)], default_root_dir=tmp_path).validate(model)
    assert model.counted[-1] == ALL


def test_a_pickle_of_the_first_release_loads_and_checkpoints_keep_their_key():
    callback = pickle.loads(b"cexactmetrics.lightning\nExactEvaluation\n)R.")
    assert callback.state_key == "ExactEvaluation"


def test_copies_that_are_made_during_fit_are_not_tied_to_the_callback():
    copies = []
    model = module(Rows, on_train_epoch_end=lambda self: copies.append(copy.deepcopy(self.trainer.validate_loop)))
    (fitter := trainer(devices=1, max_epochs=1)).fit(model, numbers(4), numbers(11))
    assert copies[0].reset.func.__self__ is copies[0]
    assert "on_train_epoch_end" not in vars(model)
    assert "advance" not in vars(fitter.fit_loop.epoch_loop)


@pytest.mark.parametrize("resets", [False, True])
def test_validation_rows_that_are_still_there_in_a_test_of_other_data(resets, recwarn):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.total = em.SumMetric()

        def validation_step(self, batch):
            self.total.update(batch)

        def on_validation_epoch_end(self):
            self.value = self.total.compute()
            if resets:
                self.total.reset()

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    module = Module()
    trainer = lightning.Trainer(
        callbacks=[ExactEvaluation()], logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    trainer.validate(module, DataLoader(range(6), 2), verbose=False)
    trainer.test(module, DataLoader(range(10, 13), 2), verbose=False)
    doubts = [str(each.message) for each in recwarn if each.category is em.InexactWarning]
    assert (module.value, ["earlier validate or test" in each for each in doubts]) == (
        (33, []) if resets else (48, [True])
    )
