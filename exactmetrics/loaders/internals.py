"""The one place that reaches into private parts of DataLoader, Lightning and Accelerate.

tests/loaders/ and tests/frameworks/ run each of these against the real library.
"""

from typing import Any

from torch.utils.data import DataLoader


def is_a(value: Any, name: str) -> bool:
    """`isinstance` by name, for classes of libraries that are not to be imported."""
    return any(base.__name__ == name for base in type(value).__mro__)


def plain_loader(loader: Any) -> Any:
    """The DataLoader inside Fabric's and Accelerate's wrappers."""
    if is_a(loader, "_FabricDataLoader"):
        return plain_loader(loader._dataloader)
    return loader.base_dataloader if is_a(loader, "DataLoaderShard") else loader


def skips_batches(loader: Any) -> bool:
    """Whether Accelerate's `skip_first_batches`, or a stateful loader's checkpoint, has been applied."""
    plain = plain_loader(loader)
    skipping = any(is_a(sampler, "SkipBatchSampler") for sampler in (plain.sampler, plain.batch_sampler))
    return skipping or bool(getattr(loader, "skip_batches", 0) or getattr(plain, "next_iter_state", None))


def wrapped_draw(sampler: Any) -> list[Any] | None:
    """If this is one of Lightning's distributed wrappers, what the sampler inside it gave last."""
    dataset: Any = getattr(sampler, "dataset", None)
    return dataset._sampler_list if is_a(dataset, "_DatasetSamplerWrapper") else None


def _sockets(loader: DataLoader[Any]) -> list[tuple[Any, str]]:
    """Every attribute from which the loader's iterator takes its indices."""
    if is_a(loader.batch_sampler, "_IndexBatchSamplerWrapper"):  # Lightning's, in predict
        return [(loader.batch_sampler, "_batch_sampler")]
    own = (loader, "sampler" if loader.batch_sampler is None else "batch_sampler")
    workers = getattr(loader, "_iterator", None)  # persistent ones outlive a pass
    return [own] if workers is None else [own, (workers, "_index_sampler")]


def index_source(loader: DataLoader[Any]) -> Any:
    return getattr(*_sockets(loader)[0])


def set_index_source(loader: DataLoader[Any], source: Any) -> None:
    for owner, name in _sockets(loader):
        vars(owner)[name] = source
