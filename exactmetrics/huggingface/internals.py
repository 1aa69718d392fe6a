"""The one place that relies on private parts of the Trainer and of Accelerate's loaders.

tests/huggingface/test_trainer.py runs each of these against the real libraries.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..core.patching import replaced
from ..loaders.internals import is_a, plain_loader

_WORKER_OPTIONS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


@contextmanager
def loop_hooks(trainer: Any, step: Callable[..., Any], gather: Callable[[Any], Any]) -> Iterator[None]:
    """Has `Trainer.evaluation_loop` call `step` for each batch, and `gather` on each thing that the step returns.

    The loop gathers the losses first. `step` must apply `preprocess_logits_for_metrics` itself. The loss that the model
    returns is that of its own batch, and is not scaled by the other ranks' numbers of tokens.
    """
    with (
        replaced(trainer, prediction_step=step, gather_function=gather, preprocess_logits_for_metrics=None),
        replaced(trainer.args, average_tokens_across_devices=False),
    ):
        yield


def is_causal(trainer: Any) -> bool | None:
    """Whether the model's class is that of a causal language model; None for a class that transformers has not made."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside a PEFT adapter
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    known = [base for base in type(model).__mro__ if base.__module__.startswith("transformers.models.")]
    if getattr(trainer, "_loss_shifts_labels", False) or any(
        base.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for base in known
    ):
        return True
    return False if isinstance(model, PreTrainedModel) and type(model) in known else None


def unknown_to_model(trainer: Any, columns: Sequence[str]) -> list[str]:
    """Those of the dataset's columns that the model's `forward` does not name."""
    if not columns:
        return []
    trainer._set_signature_columns_if_needed()
    return [name for name in columns if name not in trainer._signature_columns]


@contextmanager
def keeping_columns(trainer: Any, columns: Sequence[str]) -> Iterator[None]:
    """The loaders that the trainer makes meanwhile have these columns in their batches."""
    if not (extra := unknown_to_model(trainer, columns)):
        yield
        return
    collator = _WithColumns(trainer.data_collator, extra)
    with replaced(trainer, _signature_columns=trainer._signature_columns + extra, data_collator=collator):
        yield


class _WithColumns:
    """Collates these columns itself, since the collator may drop or refuse them. Non-scalars become lists."""

    def __init__(self, collator: Callable[[Any], Any], columns: list[str]) -> None:
        self.collator, self.columns = collator, columns

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping):
            return self.collator(samples)
        batch = self.collator([{key: each[key] for key in each if key not in self.columns} for each in samples])
        for name in self.columns:
            if name in samples[0]:
                values = [each[name] for each in samples]
                scalars = all(isinstance(each, (int, float)) or getattr(each, "ndim", 1) == 0 for each in values)
                one_type = len(set(map(type, values))) == 1
                batch[name] = default_collate(values) if scalars and one_type else values
        return batch


def unsharded(loader: Any) -> tuple[DataLoader[Any], int, int] | None:
    """For a loader that Accelerate dispatches, or whose stream it shards: a loader of all the batches of every rank.

    With it come this rank's shard and the number of shards. Tensor-parallel ranks have the same shard.
    """
    if is_a(loader, "DataLoaderDispatcher"):
        base, state = loader.base_dataloader, loader.state
        shard, shards = (0, 1) if loader.submesh_tp else (state.process_index, state.num_processes)
        if not loader.split_batches:
            return base, shard, shards
        size = getattr(base.batch_sampler, "batch_size", base.batch_size)
        return _like(base, base.dataset, max(1, size // shards)), shard, shards
    if is_a(dataset := getattr(loader, "dataset", None), "IterableDatasetShard"):
        base = plain_loader(loader)
        return _like(base, dataset.dataset, base.batch_size), dataset.process_index, dataset.num_processes  # type: ignore[union-attr]
    return None


def _like(loader: Any, dataset: Any, batch_size: int) -> DataLoader[Any]:
    sampler = None if isinstance(dataset, IterableDataset) else loader.batch_sampler.sampler
    return DataLoader(dataset, batch_size, sampler=sampler, **{name: getattr(loader, name) for name in _WORKER_OPTIONS})
