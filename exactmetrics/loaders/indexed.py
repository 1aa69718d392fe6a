"""`Indexed`, which makes a dataset yield each sample's index along with the sample."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from ..errors import InputError
from .datasets import fetch


class Indexed(Dataset[tuple[int, Any]]):
    """A map-style dataset whose items are `(index, item)`, to pass on as `update(..., index=index)`.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> next(iter(DataLoader(Indexed(["a", "b", "c"]), batch_size=2)))
        [tensor([0, 1]), ('a', 'b')]
    """

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise InputError(
                f"Indexed needs a map-style dataset, got a {type(dataset).__name__}. Have an iterable dataset "
                "yield an id with each sample, and pass that as index=."
            )
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return self._id(index), self.dataset[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[int, Any]]:
        return list(zip(map(self._id, indices), fetch(self.dataset, indices), strict=True))

    def _id(self, index: int) -> int:
        return index + len(self) if isinstance(index, int) and index < 0 else index
