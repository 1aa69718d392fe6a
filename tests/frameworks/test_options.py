"""`trim=True` and `presharded=True` under Lightning, on real processes."""

import copy
import importlib
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import exactmetrics as em
from exactmetrics.lightning import ExactEvaluation
from tests.frameworks.modules import Trainable, agreed, both_packages, module, trainer
from tests.loaders.support import numbers


def with_options(package="lightning.pytorch", trim=False, presharded=False, callbacks=(), **options):
    callbacks = [*callbacks, ExactEvaluation(trim=trim, presharded=presharded)]
    return trainer(package, callbacks=callbacks, exact=False, **options)


class Filtering(Trainable):
    """Sums the samples that 3 does not divide, in an order of its own. Its forward pass holds a collective."""

    def __init__(self):
        super().__init__()
        self.sums = torch.nn.ModuleList(em.SumMetric() for _ in range(3))
        self.trained, self.values = [], []

    def forward(self, batch):
        dist.all_reduce(torch.ones(1))
        return batch.flip(0)[batch.flip(0) % 3 > 0] + 1

    def training_step(self, batch, batch_idx):
        self.trained += batch.tolist()
        return self.weight * 1

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.sums[dataloader_idx].update(self(batch))
        self.log("sum", self.sums[dataloader_idx])

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.values.append([value.item() for _, value in sorted(self.trainer.callback_metrics.items())])

    test_step, on_test_end = validation_step, on_validation_end


def total(samples):
    return sum(sample + 1 for sample in samples if sample % 3)


@both_packages
def test_trim_lets_a_step_filter_and_reorder_its_rows(pool, package):
    def run(rank):
        model, loader = module(Filtering, package), DataLoader(range(1, 12), 4)
        with pytest.raises(em.InputError, match=r"trim=True"):
            with_options(package).validate(module(Filtering, package), loader)
        with_options(package, trim=True).validate(model, loader)
        with_options(package, trim=True).test(model, loader)
        with_options(package, trim=True, val_check_interval=1, max_epochs=1).fit(model, loader, loader)
        return model.values, len(model.trained)

    assert agreed(pool, run) == ([[total(range(1, 12))]] * 4, 6)


def test_trim_with_workers_a_wrapped_sampler_and_a_batch_of_padding_alone(pool):
    def run(rank):
        loaders = [
            DataLoader(range(1, 12), 4, num_workers=1, persistent_workers=True),
            numbers(9, 2, sampler=[8, 8, 1, 5, 7, 3, 2]),
            DataLoader(range(1, 6), 2),
        ]
        with_options(trim=True).fit(model := module(Filtering), numbers(4), loaders)
        return model.values

    assert agreed(pool, run) == [[total(range(1, 12)), total([8, 8, 1, 5, 7, 3, 2]), total(range(1, 6))]] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_trim_leaves_a_training_loader_alone_that_also_validates(pool, workers):
    def run(rank):
        sampler = DistributedSampler(range(11), shuffle=False)
        loader = DataLoader(range(1, 12), 4, sampler=sampler, num_workers=workers)
        with_options(trim=True, val_check_interval=1).fit(model := module(Filtering), loader, loader)
        return model.values, len(model.trained)

    assert agreed(pool, run) == ([[total(range(1, 12))]] * 4, 12)


@both_packages
@pytest.mark.parametrize("own_sampler", [False, True])
def test_trimmed_predictions_match_their_batch_indices(pool, package, own_sampler):
    def predict_step(self, batch, batch_idx):
        self.sums[0].update(batch[batch % 3 > 0] + 1)
        return batch - 1

    def run(rank):
        class Writer(importlib.import_module(package).callbacks.BasePredictionWriter):
            def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
                self.indices = batch_indices[0]

        model, writer = module(Filtering, package, predict_step=predict_step), Writer("epoch")
        sampler = DistributedSampler(range(11), shuffle=False) if own_sampler else None
        predictor = with_options(package, trim=True, callbacks=[writer])
        predictions = predictor.predict(model, DataLoader(range(1, 12), 4, sampler=sampler))
        assert [batch.tolist() for batch in predictions] == writer.indices
        assert torch.cat(predictions).tolist() == list(range(rank, 11, 2))
        return model.sums[0].compute().item()

    assert agreed(pool, run) == total(range(1, 12))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def without_collective(self, batch):
    return batch[batch % 3 > 0] + 1


@both_packages
def test_presharded_streams_and_lists_of_different_lengths(pool, package):
    def run(rank):
        own = range(1, 12) if rank else range(20, 23)
        loaders = [DataLoader(Stream(own), 2), DataLoader(own, 2, shuffle=True), DataLoader(Stream(own), num_workers=1)]
        model = module(Filtering, package, forward=without_collective)
        fitter = with_options(package, presharded=True, use_distributed_sampler=False, max_epochs=1)
        fitter.fit(model, numbers(4), loaders)
        fitter.test(model, loaders, verbose=False)
        return model.values

    assert agreed(pool, run) == [[total(range(1, 12)) + total(range(20, 23))] * 3] * 2


@pytest.mark.parametrize("empty", [[0], [1], [2], [0, 1], [0, 1, 2]])
def test_a_rank_whose_stream_is_empty(pool, empty):
    def run(rank):
        shards = [[] if rank and number in empty else [1 + 3 * number + rank] for number in range(3)]
        model = module(Filtering, forward=without_collective)
        return with_options(presharded=True).validate(model, [DataLoader(Stream(s)) for s in shards], verbose=False)

    sums = [total([1 + 3 * number] if number in empty else [1 + 3 * number, 2 + 3 * number]) for number in range(3)]
    assert agreed(pool, run) == [{f"sum/dataloader_idx_{number}": value} for number, value in enumerate(sums)]


def test_presharded_predictions(pool):
    def run(rank):
        model = module(Filtering, predict_step=lambda self, batch, batch_idx: self.sums[0].update(batch) or batch)
        with_options(presharded=True).predict(model, DataLoader(Stream(range(rank, 11, 2)), 4))
        return model.sums[0].compute().item()

    assert agreed(pool, run) == sum(range(11))


def test_presharded_data_that_lightning_shards_again_is_refused(pool):
    def run(rank):
        model, loader = module(Filtering), DataLoader(range(1 + rank, 17, 2), 2)
        with pytest.raises(em.InputError, match="use_distributed_sampler=False"):
            with_options(presharded=True).validate(model, loader)
        with_options(presharded=True, use_distributed_sampler=False).validate(model, loader)
        with_options(presharded=True).validate(
            model, DataLoader(range(1, 17), 2, sampler=DistributedSampler(range(16)))
        )
        return model.values

    assert agreed(pool, run) == [[total(range(1, 17))]] * 2


def test_the_options_are_checked_and_survive_a_copy():
    callback = ExactEvaluation(trim=True, presharded=True)
    for twin in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert (twin.trim, twin.presharded, twin.state_key) == (True, True, "ExactEvaluation")
    with pytest.raises(em.InputError, match="`trim` must be True or False"):
        ExactEvaluation(trim="yes")
    with pytest.raises(em.InputError, match="different options"):
        trainer(devices=1, callbacks=[callback]).validate(module(Filtering), numbers(2))
