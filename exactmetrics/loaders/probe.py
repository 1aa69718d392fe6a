"""Finds out whether a custom collate function keeps each sample in its row."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..core.identity.hashing import digest
from .indexed import length
from .internals import plain_loader
from .randomness import untouched_random_state

_SAMPLES = 23  # a prime, which no other axis of a batch is likely to have
_DEPTH = 4

Path = tuple[Any, ...]


def collate_fault(loader: Any) -> str | None:
    """What the loader's collate function does to rows, if it is seen to reorder or drop them."""
    loader = plain_loader(loader)
    size = length(loader.dataset)
    if loader.collate_fn is default_collate or loader.batch_sampler is None or loader.batch_size == 1 or size < 2:
        return None
    indices = np.random.default_rng(0).choice(size, min(size, _SAMPLES), replace=False).tolist()
    # What cannot be probed is let through: the row count of each update is still checked.
    with suppress(Exception), warnings.catch_warnings(), untouched_random_state(loader.dataset, loader.collate_fn):
        warnings.simplefilter("ignore")
        # A dataset that is read in workers is probed in one, lest it open a file here that they would share.
        (fault,) = DataLoader(
            loader.dataset,
            batch_sampler=[indices],
            collate_fn=_Probe(copy.copy(loader.collate_fn)),
            num_workers=min(loader.num_workers, 1),
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return fault
    return None


class _Probe:
    """Collates the samples in two orders. A function that keeps rows in place shuffles its output alike.

    Only fields that follow the samples can tell: those whose rows are all equal when the samples are.
    Random masks, offsets and row numbers are not among them.
    """

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self.collate = collate

    def __call__(self, samples: list[Any]) -> str | None:
        count = len(samples)
        shuffle = np.random.default_rng(1).permutation(count) if count > 4 else np.roll(np.arange(count), 1)
        first, second = self._fields(samples), self._fields([samples[i] for i in shuffle])
        following = self._following(samples)
        pairs = [(_rows(first.get(path), count), _rows(second.get(path), count)) for path in following]
        whole = [(a, b) for a, b in pairs if a is not None and b is not None]
        if not whole and any(len(first[path]) < count for path in following if path in first):
            return f"its collate_fn drops rows ({count} samples went in, fewer came out)"
        telling = [(a, b) for a, b in whole if len(set(a)) > 1 and sorted(a) == sorted(b)]
        if telling and not any(np.array_equal(a[shuffle], b) for a, b in telling):
            return "its collate_fn reorders the rows of a batch"
        return None

    def _following(self, samples: list[Any]) -> list[Path]:
        for sample in samples:  # until one is not dropped
            with suppress(Exception):
                fields = self._fields([sample] * len(samples))
                rows = {path: _rows(field, len(samples)) for path, field in fields.items()}
                if any(each is not None for each in rows.values()):
                    return [path for path, each in rows.items() if each is not None and len(set(each)) == 1]
        return []

    def _fields(self, samples: list[Any]) -> dict[Path, Any]:
        return dict(_fields(self.collate([_own(sample) for sample in samples]), ()))


def _own(sample: Any) -> Any:
    """A copy, which the collate function may write to. That of a view leaves the rest of its storage behind."""
    if isinstance(sample, Tensor):
        return sample.clone()
    if type(sample) is dict:
        return {key: _own(item) for key, item in sample.items()}
    return type(sample)(map(_own, sample)) if type(sample) in (list, tuple) else copy.deepcopy(sample)


def _fields(batch: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Every tensor and sequence in a batch, by where it lies."""
    if isinstance(batch, np.ndarray) and batch.ndim:
        batch = torch.from_numpy(batch.copy()) if batch.dtype.kind in "biuf" else batch.tolist()
    if isinstance(batch, Tensor):
        if batch.ndim:
            yield path, batch
        return
    if isinstance(batch, (list, tuple)):
        yield path, list(batch)
        members = dict(enumerate(batch)) if len(batch) < _SAMPLES else {}
    elif isinstance(batch, Mapping):
        members = dict(batch)
    else:
        names = [*getattr(batch, "__dict__", ()), *getattr(batch, "__slots__", ())]
        members = {name: getattr(batch, name, None) for name in names}
    for key, member in members.items() if len(path) < _DEPTH else ():
        yield from _fields(member, (*path, key))


def _rows(field: Any, count: int) -> np.ndarray | None:
    """A digest of each sample's row, if the field has one for each, along its first or second axis."""
    with suppress(Exception):  # a missing field, or one of objects that have no digest
        if isinstance(field, Tensor) and len(field) != count and field.shape[1:2] == (count,):
            field = field.transpose(0, 1)
        if len(field) == count:
            return digest(field).cpu().numpy()
    return None
