"""Finds out whether a custom collate function keeps each sample in its row, by collating a few in several orders."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from .._nested import Path, map_leaves
from ..core.random_state import seeded_random_state
from .datasets import fetch, length
from .fields import fields, signature, size_in_bytes
from .randomness import untouched_random_state

_MOST_SAMPLES = 23  # at a time. A prime, which no other axis of a batch is likely to have
_FEWEST_SAMPLES = 8  # in all
_SPARE_BYTES = 2**21  # samples may take this much, even if a batch takes less
_LARGE_BYTES = 2**16
_CONFIRMATIONS = 16  # a random field can look reordered once, but not this often

Axis = tuple[Path, int]  # a field of the batch, and one of its first two axes
Rows = dict[Axis, list[int]]  # the signature of each row

_found: "weakref.WeakKeyDictionary[Any, tuple[int, str | None]]" = weakref.WeakKeyDictionary()


def collate_fault(loader: Any) -> str | None:
    """What a DataLoader's collate function does to rows, if it is seen to reorder or drop them."""
    if not isinstance(loader, DataLoader) or loader.collate_fn is default_collate:
        return None
    if loader.batch_sampler is None or loader.batch_size == 1 or length(loader.dataset) < 2:
        return None
    if (known := _found.get(loader)) is None or known[0] != id(loader.collate_fn):
        _found[loader] = known = id(loader.collate_fn), _probe(loader)
    return known[1]


def _probe(loader: DataLoader[Any]) -> str | None:
    size = length(loader.dataset)
    indices = np.random.default_rng(0).choice(size, min(size, _MOST_SAMPLES), replace=False).tolist()
    batch_size = getattr(loader.batch_sampler, "batch_size", None) or 2
    # A function that cannot be probed is accepted. The row count of each update is still checked.
    with suppress(Exception), warnings.catch_warnings(), untouched_random_state(loader.dataset, loader.collate_fn):
        warnings.simplefilter("ignore")
        # A dataset that is read in workers is probed in one, so that it opens no file here for them to share.
        (fault,) = DataLoader(
            loader.dataset,
            batch_sampler=[indices[:1]],
            collate_fn=_Probe(loader.dataset, copy.copy(loader.collate_fn), indices[1:], batch_size),
            num_workers=min(loader.num_workers, 1),
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return fault
    return None


class _Probe:
    """Takes the place of the collate function, gets the first sample from the loader, and returns the fault.

    It holds about one batch of samples and one collated batch at a time.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], indices: list[int], batch_size: int) -> None:
        self._dataset, self._collate, self._indices, self._batch_size = dataset, collate, indices, batch_size
        self._copies_large = True

    def __call__(self, samples: list[Any]) -> str | None:
        if not isinstance(samples, list) or len(samples) != 1:  # the dataset collates for itself
            return None
        with seeded_random_state(0, torch.device("cpu")):  # so that all ranks find the same
            for group in self._groups(samples):
                if (fault := self._fault(group)) is not None:
                    return fault
        return None

    def _groups(self, group: list[Any]) -> Iterator[list[Any]]:
        """Groups of at least two samples, in one list that is refilled."""
        collated_bytes = 0
        with suppress(Exception):
            collated_bytes = self._measure(group[0])
        held = max(size_in_bytes(group[0]), collated_bytes)
        for count, index in enumerate(self._indices, 2):
            group += fetch(self._dataset, [index])
            held += max(size_in_bytes(group[-1]), collated_bytes)
            if len(group) >= max(self._batch_size, 2) and held > _SPARE_BYTES:
                yield group
                group.clear()
                held = 0
                if count >= _FEWEST_SAMPLES:
                    return
        if len(group) > 1:
            yield group

    def _measure(self, sample: Any) -> int:
        """The size of one collated sample. Large arrays are no longer copied if the function does not write to them."""
        own = self._copy(sample)
        collated_bytes = size_in_bytes(self._collate([own]))
        self._copies_large = signature(own) != signature(sample)
        return collated_bytes

    def _fault(self, samples: list[Any]) -> str | None:
        samples = samples if len(samples) > 2 else [*samples, samples[1]]  # two cannot show a reversal
        count = len(samples)
        example, axes = self._sample_axes(samples)
        first = self._rows(samples, axes)
        whole = {axis: rows for axis, rows in first.items() if len(rows) == count}
        if not whole and any(len(rows) < count for rows in first.values()):
            return f"its collate_fn drops rows ({count} samples went in, fewer came out)"

        # `telling`: fields with varied rows that a shuffle only permutes. `in_place`: those that follow the shuffle.
        telling = {axis for axis, rows in whole.items() if len(set(rows)) > 1}
        in_place, generator = set(telling), np.random.default_rng(1)
        for trial in range(_CONFIRMATIONS):
            order = generator.permutation(count) if trial or count > 4 else np.roll(np.arange(count), 1)
            again = self._rows([samples[i] for i in order], telling) if telling else {}
            telling = {axis for axis in telling if sorted(again.get(axis, [])) == sorted(first[axis])}
            if trial and telling:
                telling &= _uniform(self._rows([example] * count, telling), count)
            in_place = {axis for axis in in_place & telling if again[axis] == [first[axis][i] for i in order]}
            # A field may come a second time in another order, as the labels do in mixup.
            copies = [sorted(first[axis]) for axis in in_place]
            if all(sorted(first[axis]) in copies for axis in telling):
                return None
        return f"its collate_fn reorders the rows of {'some fields of ' if in_place else ''}a batch"

    def _sample_axes(self, samples: list[Any]) -> tuple[Any, set[Axis]]:
        """A sample that is not dropped, and the axes that have one row for each copy of it, all equal.

        Random masks, offsets and row numbers are not among them.
        """
        count = len(samples)
        for sample in samples:
            with suppress(Exception):
                batch = self._collate([self._copy(sample) for _ in samples])
                axes = {(path, axis) for path, shape in _shapes(batch).items() for axis in _where(shape, count)}
                if axes:
                    axes, shapes = _uniform(_rows(batch, axes), count), _shapes(batch)
                    del batch
                    return sample, self._shrinking(sample, axes, shapes)
        return None, set()

    def _shrinking(self, sample: Any, axes: set[Axis], shapes: dict[Path, tuple[int, ...]]) -> set[Axis]:
        """The axes that have one row, or are squeezed away, if the sample is collated alone. Others fit by chance."""
        try:
            alone = _shapes(self._collate([self._copy(sample)]))
        except Exception:
            return axes
        return {
            (path, axis)
            for path, axis in axes
            if (path in alone and (len(alone[path]) < len(shapes[path]) or alone[path][axis] == 1))
            or (path not in alone and len(shapes[path]) == 1 and not any(isinstance(key, int) for key in path[1:]))
        }

    def _rows(self, samples: list[Any], axes: set[Axis]) -> Rows:
        return _rows(self._collate([self._copy(sample) for sample in samples]), axes)

    def _copy(self, sample: Any) -> Any:
        """A copy that the collate function may write to. For a view, only its own elements are copied."""

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, (int, float, str)):
                return leaf
            arrays = {id(each): each for _, each in fields(leaf) if isinstance(each, (Tensor, np.ndarray))}
            return copy.deepcopy(leaf, {key: self._copy_array(array) for key, array in arrays.items()})

        return map_leaves(copied, sample, is_leaf=lambda value: type(value) not in (dict, list, tuple))

    def _copy_array(self, array: Any) -> Any:
        if not self._copies_large and size_in_bytes(array) > _LARGE_BYTES:
            return array
        return array.clone() if isinstance(array, Tensor) else array.copy()


def _shapes(batch: Any) -> dict[Path, tuple[int, ...]]:
    return {path: tuple(getattr(field, "shape", [len(field)])) for path, field in fields(batch)}


def _where(shape: tuple[int, ...], count: int) -> list[int]:
    """Samples lie along the first axis, or along the second if time comes first."""
    return [axis for axis, size in enumerate(shape[:2]) if size == count]


def _rows(batch: Any, axes: set[Axis]) -> Rows:
    found, rows = dict(fields(batch)), {}
    for path, axis in axes:
        with suppress(Exception):  # the field is missing, or cannot be read by rows
            field = found[path].swapaxes(0, 1) if axis else found[path]
            rows[path, axis] = [signature(row) for row in field[: _MOST_SAMPLES + 1]]
    return rows


def _uniform(rows: Rows, count: int) -> set[Axis]:
    return {axis for axis, each in rows.items() if len(each) == count and len(set(each)) == 1}
