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


def inner_sampler(sampler: Any) -> Any:
    """The sampler inside one of Lightning's distributed wrappers, or None."""
    dataset: Any = getattr(sampler, "dataset", None)
    return dataset._sampler if is_a(dataset, "_DatasetSamplerWrapper") else None


def _sockets(loader: DataLoader[Any]) -> list[tuple[Any, str]]:
    """Every attribute from which the loader's iterator takes its indices."""
    if is_a(loader.batch_sampler, "_IndexBatchSamplerWrapper"):  # Lightning's, in predict
        return [(loader.batch_sampler, "_batch_sampler")]
    own = (loader, "sampler" if loader.batch_sampler is None else "batch_sampler")
    workers = getattr(loader, "_iterator", None)  # persistent ones outlive a pass
    return [own] if workers is None else [own, (workers, "_index_sampler")]


def index_source(loader: DataLoader[Any]) -> Any:
    owner, name = _sockets(loader)[0]
    return vars(owner)[name]


def set_index_source(loader: DataLoader[Any], source: Any) -> None:
    for owner, name in _sockets(loader):
        vars(owner)[name] = source


def lightning_loaders(trainer: Any) -> tuple[list[Any], bool]:
    """The loaders of the running loop, and whether it hands over their batches one by one."""
    loop = trainer._active_loop
    stepwise = loop._combined_loader._mode == "sequential"
    return loop._combined_loader.flattened, stepwise and not is_a(loop._data_fetcher, "_DataLoaderIterDataFetcher")


def lightning_restart(trainer: Any) -> None:
    """Has the running loop, which has taken no batch yet, open its first loader anew."""
    fetcher = trainer._active_loop._data_fetcher
    resumed = fetcher.fetched - len(getattr(fetcher, "batches", ()))
    iter(fetcher)
    fetcher.fetched += resumed
