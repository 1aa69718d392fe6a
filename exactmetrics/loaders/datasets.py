"""Reads any dataset or loader: its length, and its items."""

from typing import Any


def length(data: Any) -> int:
    """`len`, or -1 for a dataset or loader without one."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return -1


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    """One item per index, read in one go where the dataset offers that."""
    batched = getattr(dataset, "__getitems__", None)
    items = batched(indices) if batched else None
    if isinstance(items, list) and len(items) == len(indices):  # else it has collated them already
        return items
    return [dataset[index] for index in indices]
