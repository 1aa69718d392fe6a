"""Finds out whether a custom collate function keeps each sample in its row."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..core.hashing import digest
from .indexed import fetch

_SAMPLES = 17


def collate_fault(loader: DataLoader[Any]) -> str | None:
    """What the collate function does to rows, if it is seen to reorder or drop them.

    It collates a few samples in two orders. If it keeps rows in place, its output is shuffled just as its
    input was. If the same rows come out in another arrangement, it reorders. Anything else proves nothing.
    """
    if loader.collate_fn is default_collate or loader.batch_sampler is None or loader.batch_size == 1:
        return None
    try:
        size = len(loader.dataset)  # type: ignore[arg-type]
        count = min(size, _SAMPLES)
        shuffle = np.random.RandomState(1).permutation(count)
        with untouched_random_state():
            samples = fetch(loader.dataset, np.linspace(0, size - 1, count).astype(int).tolist())
        fields = []
        for order in (range(count), shuffle):
            with untouched_random_state():
                fields.append(list(_fields(loader.collate_fn([copy.deepcopy(samples[i]) for i in order]))))
        pairs = [(_rows(a, count), _rows(b, count)) for a, b in zip(*fields, strict=True)]
    except Exception:  # code that runs only in a worker, say; the row count of each update is still checked
        return None
    if count < 3:
        return None
    whole = [(first, second) for first, second in pairs if first is not None and second is not None]
    if not whole and any(0 < len(field) < count for field in fields[0] if isinstance(field, Tensor)):
        return f"drops rows ({count} samples went in, fewer came out)"
    telling = [(a, b) for a, b in whole if len(set(a.tolist())) > 1 and np.array_equal(np.sort(a), np.sort(b))]
    if telling and not any(np.array_equal(first[shuffle], second) for first, second in telling):
        return "reorders the rows of a batch"
    return None


def _fields(batch: Any) -> Iterator[Any]:
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        batch = torch.from_numpy(batch.copy())
    if isinstance(batch, Tensor) and batch.ndim:
        yield batch
    elif (isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], (str, int, float))) or (
        isinstance(batch, (list, tuple)) and len(batch) == _SAMPLES
    ):
        yield list(batch)
    elif isinstance(batch, (Mapping, list, tuple)):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _fields(item)


def _rows(field: Any, count: int) -> np.ndarray | None:
    """A digest of each sample's row, if the field has one for each, along its first or second axis."""
    if len(field) != count and isinstance(field, Tensor) and field.shape[1:2] == (count,):
        field = field.transpose(0, 1)
    return digest(field).cpu().numpy() if len(field) == count else None


@contextmanager
def untouched_random_state() -> Iterator[None]:
    """What runs inside draws the same random numbers as what comes after it."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
