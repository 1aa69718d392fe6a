"""The one place that reaches into private parts of DataLoader, torchdata, Lightning's samplers and Accelerate.

tests/loaders/ and tests/frameworks/ run each of these against the real library.
"""

from typing import Any

from torch.utils.data import DataLoader

from ..distributed.transport import world_size
from .randomness import untouched_random_state


def is_a(value: Any, name: str) -> bool:
    """`isinstance` by name, for classes of libraries that are not to be imported."""
    return any(base.__name__ == name for base in type(value).__mro__)


def plain_loader(loader: Any) -> Any:
    """The DataLoader inside Fabric's and Accelerate's wrappers."""
    if is_a(loader, "_FabricDataLoader"):
        return plain_loader(loader._dataloader)
    return loader.base_dataloader if is_a(loader, "DataLoaderShard") or is_a(loader, "SkipDataLoader") else loader


def accelerate_pads_stream(loader: Any) -> bool:
    """Whether Accelerate shards an iterable dataset, or dispatches batches, and fills up the last with repeats."""
    if is_a(loader, "DataLoaderDispatcher"):
        return world_size() > 1 and not loader._drop_last
    dataset: Any = getattr(loader, "dataset", None)
    return is_a(dataset, "IterableDatasetShard") and not dataset.drop_last


def inside_wrapper(sampler: Any) -> tuple[Any, Any]:
    """The sampler inside one of Lightning's distributed wrappers, and what it gave last. Two Nones for any other."""
    dataset: Any = getattr(sampler, "dataset", None)
    return (dataset._sampler, dataset._sampler_list) if is_a(dataset, "_DatasetSamplerWrapper") else (None, None)


def resumes_by_itself(sampler: Any) -> bool:
    """Whether a state has been loaded into a `StatefulDistributedSampler`, whose next pass will start from there."""
    return is_a(sampler, "StatefulDistributedSampler") and bool(sampler.next_yielded)


def forget_checkpoint(sampler: Any) -> None:
    if resumes_by_itself(sampler):
        sampler.next_yielded = None


def resume_point(loader: Any) -> tuple[int, int]:
    """The batch at which the next pass's sampler is restored, and the first batch that the loader will yield."""
    skipped = loader.skip_batches if is_a(loader, "DataLoaderAdapter") and hasattr(loader, "skip_batches") else 0
    plain = plain_loader(loader)
    state = plain.next_iter_state if is_a(plain, "StatefulDataLoader") else None
    if not state or state.get("_iterator_finished"):
        return 0, skipped
    # With workers, the state is that of the last snapshot, and the loader loads and discards the batches since then.
    restored = (state["_snapshot"]["_main_snapshot"] if "_snapshot" in state else state)["_sampler_iter_yielded"]
    return restored, restored + state.get("_steps_since_snapshot", 0) + skipped


def remake_waiting_iterator(loader: Any) -> None:
    """Rebuilds, from its own state, the iterator that a `StatefulDataLoader` has made ahead of its next pass.

    It makes one if asked for its state before the pass, as Accelerate does. That one bypasses our recorder.
    """
    plain = plain_loader(loader)
    if not (is_a(plain, "StatefulDataLoader") and plain._initial_iter_for_state_dict):
        return
    if is_a(loader, "DataLoaderShard"):
        loader.set_epoch(loader.iteration)  # as it does itself before each pass
    with untouched_random_state(plain.generator, plain.sampler, plain.batch_sampler):
        plain.load_state_dict(plain.state_dict())
        plain.state_dict()


def _sampler_slot(loader: DataLoader[Any]) -> tuple[Any, str]:
    """The object and attribute from which a new iterator of the loader takes its sampler."""
    if is_a(loader.batch_sampler, "_IndexBatchSamplerWrapper"):  # Lightning's, in predict
        return loader.batch_sampler, "_batch_sampler"
    return loader, "sampler" if loader.batch_sampler is None else "batch_sampler"


def index_source(loader: DataLoader[Any]) -> Any:
    return getattr(*_sampler_slot(loader))


def set_index_source(loader: DataLoader[Any], source: Any) -> None:
    owner, name = _sampler_slot(loader)
    replaced, vars(owner)[name] = vars(owner)[name], source
    iterator = getattr(loader, "_iterator", None)
    # Persistent workers keep their iterator. It goes on saving a stateful sampler's state through our stand-in.
    stays = hasattr(source, "state_dict") and getattr(replaced, "original", None) is source
    if owner is loader and iterator is not None and loader.persistent_workers and not stays:
        iterator._index_sampler = source
