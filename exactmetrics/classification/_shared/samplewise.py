"""Each sample's counts by class, for `multidim_average="samplewise"` in a multiclass task.

A sample keeps a row of "targets" and a row of "predictions". The shape of a row says which of three forms it has, so
one state may mix them:

| Form | "targets" | "predictions" | Used for |
|---|---|---|---|
| counts by class | (2 * classes,) | (classes,) | few classes, or more entries than classes |
| counts of all classes together | (2,) | (1,) | a micro average over many classes |
| the bin of each entry | (1, entries) | (1, entries) | the rest, such as a sentence over a vocabulary |
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...core import Count, Data
from ...core.state.columns import Column
from ...kernels.arrays import host
from ...kernels.histograms import check_bins

_BLOCK = 2**15  # samples times classes whose counts are worked on at a time


def as_counts(term: Count) -> Tensor:
    """The counts of each sample, along a first axis."""
    return term.spec.visible(term.per_sample().movedim(0, -1)).movedim(-1, 0)


def as_bins(term: Count) -> Tensor:
    """The bins of each sample's entries, of shape (samples, 1, entries)."""
    bins = term.elements
    check_bins(bins, term.spec.size or 1)
    return bins.reshape(len(bins), 1, bins.shape[1:].numel()).int()


def count_blocks(data: Data, classes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The counts "targets" and "predictions" of a few samples at a time, in id order."""
    columns = data.ordered("targets", "predictions")
    for targets, predictions in zip(*map(_runs_of_one_shape, columns.values()), strict=True):
        step = max(_BLOCK // (classes if predictions.ndim == 3 else predictions.shape[1]), 1)
        for start in range(0, len(targets), step):
            rows = slice(start, start + step)
            yield _counted(targets[rows], 2 * classes), _counted(predictions[rows], classes)


def _runs_of_one_shape(column: Column) -> Iterator[Tensor]:
    if isinstance(column, Tensor):
        return iter([column])
    return (torch.stack(list(run)) for _, run in itertools.groupby(column, lambda row: row.shape))


def _counted(rows: Tensor, size: int) -> np.ndarray:
    return host(as_counts(Count(rows, size)) if rows.ndim == 3 else rows)
