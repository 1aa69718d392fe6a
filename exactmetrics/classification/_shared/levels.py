"""Exact curves as counts with a row for each sample, so that one sort serves every weight and every replicate.

The thresholds of a class are the distinct scores of its positives, or all its distinct scores. With T of them, it
has 3T + 1 cells: its positives at each threshold, its negatives at each, and its negatives below each and above the
last. The classes' cells lie end to end in one `Count`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...core import Count, Job
from ...core.state import columns
from ...core.state.columns import Chunk
from ...distributed.gather import common_dtype
from ...kernels.arrays import host
from .kept_scores import ClassScores, LabelScores
from .options import Task
from .threshold_counts import ThresholdCounts, at_positives, blocks


def padded(rows: Chunk, task: Task) -> dict[str, Any]:
    """The columns "scores" and "target" as tensors. Samples of different sizes are filled up with ignored entries."""

    def stacked(column: Any, by_class: bool, filler: int) -> Tensor:
        if isinstance(column, Tensor):
            return column
        dtype = common_dtype({row.dtype for row in column})
        entries = [(row.reshape(len(row), -1).T if by_class else row.reshape(-1)).to(dtype) for row in column]
        return pad_sequence(entries, True, filler).movedim(1, -1)

    return {
        "scores": stacked(rows["scores"], task != "binary", 0),
        "target": stacked(rows["target"], task == "multilabel", -1),
    }


def counted(
    kept: ClassScores | LabelScores, target: Tensor, pooled: bool, every_score: bool, joins_runs: bool
) -> tuple[Count, list[np.ndarray]]:
    """The cell of every score, and the thresholds of each class.

    Args:
        kept: the scores of one chunk.
        target: that chunk's targets.
        pooled: whether all classes count as one.
        every_score: whether the negatives' scores are thresholds too.
        joins_runs: whether positives with no negative between them may share a threshold.
    """
    cells = np.empty((kept.columns, kept.rows), np.int32 if 3 * (kept.rows + 1) * kept.columns < 2**31 else np.int64)
    thresholds, size = [], 0
    for block in [range(kept.columns)] if pooled else blocks(kept.rows, kept.columns):
        arrays = (*kept.ranked(block), cells[block.start : block.stop])
        for scores, side, into in [[each.reshape(-1) for each in arrays]] if pooled else zip(*arrays, strict=True):
            at = np.unique(scores[side >= 0 if every_score else side == 1])
            below = at.searchsorted(scores)
            tied = at.take(below, mode="clip") == scores if len(at) else np.zeros(len(scores), bool)
            if joins_runs:
                at, below = _runs_joined(at, below, tied, side == 0)
            into[:] = np.where(side < 0, -1, size + below + len(at) * np.where(side == 1, 0, 2 - tied))
            thresholds.append(at)
            size += 3 * len(at) + 1
    cells[cells < 0] = size
    by_entry = cells.T
    if isinstance(kept, ClassScores) and kept.rows < target.numel():  # it has dropped the ignored entries
        by_entry = np.full((target.numel(), kept.columns), size, cells.dtype)
        by_entry[host(target).ravel() >= 0] = cells.T
    return Count(torch.from_numpy(np.ascontiguousarray(by_entry)).view(len(target), -1), size), thresholds


def weighted_at_positives(kept: Any, job: Job, joins_runs: bool) -> list[ThresholdCounts]:
    """Collective. What `counted` and `threshold_counts` give with the job's weights, from scores that stay in place.

    `kept` is the `DeviceScores` of the job's chunks, if this rank has any.
    """
    thresholds = [_run_starts(each) if joins_runs else each.thresholds for each in at_positives(kept, job)]
    own = {}
    if chunks := job.chunks():
        samples = [columns.length(chunk) for chunk in chunks]
        rows = [len(matrix) // max(count, 1) for matrix, count in zip(kept.matrices, samples, strict=True)]
        weights = np.concatenate([*map(columns.weights, chunks)]).repeat(np.repeat(rows, samples))
        own = kept.weighted_cells(thresholds, weights)
    empty = np.zeros(sum(3 * len(at) + 1 for at in thresholds), np.int64)
    totals = {place: job.sum(own.get(place, empty).copy()) for place in sorted(set().union(*job.gather([*own])))}
    return threshold_counts(job._as_counts(totals), thresholds, every_score=False)


def _run_starts(counts: ThresholdCounts) -> np.ndarray:
    """The thresholds that `_runs_joined` keeps: the first, and each with a negative from the one before up to it."""
    assert counts.tied is not None
    begins = np.ones(len(counts.fp), bool)
    begins[1:] = counts.fp[:-1] - counts.fp[1:] + counts.tied[1:] > 0
    return counts.thresholds[begins]


def _runs_joined(at: np.ndarray, below: np.ndarray, tied: np.ndarray, negative: np.ndarray) -> tuple[Any, Any]:
    """Only the thresholds that begin a run of positives, and each score's place among those."""
    begins = np.zeros(len(at) + 1, bool)
    begins[[0, -1]] = begins[below[negative]] = begins[below[negative & tied] + 1] = True
    return at[begins[:-1]], (begins.cumsum() - 1)[below]


def threshold_counts(cells: np.ndarray, thresholds: list[np.ndarray], every_score: bool) -> list[ThresholdCounts]:
    """Each class's counts from the total of `counted`, without the thresholds that no sample is left at."""
    classes, start = [], 0
    for at in thresholds:
        size = len(at)
        gained, tied, below = (cells[start + n * size : start + (n + 1) * size + (n == 2)] for n in range(3))
        start += 3 * size + 1
        fp = (tied + below[1:])[::-1].cumsum()[::-1]
        negatives = (below[0] + (fp[0] if size else 0)).item()
        used = np.flatnonzero(gained + tied > 0 if every_score else gained > 0)
        tp = gained.take(used)[::-1].cumsum()[::-1]
        positives = tp[0].item() if len(used) else 0
        ties = None if every_score else tied.take(used)
        classes.append(ThresholdCounts(at.take(used), tp, fp.take(used), ties, positives, negatives))
    return classes
