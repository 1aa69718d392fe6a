"""The scores that one rank keeps on an accelerator. They are sorted there: only positives and counts go to the host."""

import math

import numpy as np
import torch
from torch import Tensor

from ...core import Count
from ...core.state.columns import Chunk, on_host
from ...distributed.gather import common_dtype
from ...kernels.arrays import beside, host
from ...kernels.dispatch import has_float64, is_host
from . import logit_rules
from .kept_scores import nan_scores, outside_classes, softmax_keys
from .threshold_counts import blocks

_BLOCK = 2**24  # scores that are sorted at a time, unless one class has more


class DeviceScores:
    """As `LabelScores` and `ClassScores` of `kept_scores.py`, for counts at the positives' scores.

    It holds the chunks as they are, and copies a block of classes at a time.
    """

    def __init__(self, chunks: list[Chunk], columns: int, multiclass: bool) -> None:
        self.columns, self.multiclass = columns, multiclass
        kept: list[tuple[Tensor, Tensor]] = [(chunk["scores"], chunk["target"]) for chunk in chunks]  # type: ignore[misc]
        self.dtype = common_dtype({torch.float32, *(scores.dtype for scores, _ in kept)})
        self.matrices = [_matrix(scores, columns) for scores, _ in kept]
        self.target = torch.cat([_matrix(target, 1 if multiclass else columns) for _, target in kept])
        self.rows, self.device = len(self.target), self.target.device
        self.blocks = blocks(self.rows, columns, _BLOCK)
        self.keys: list[Tensor] | None = None
        nans, self.outside, self.counted, highest = self._survey()
        if nans:
            raise nan_scores()
        if multiclass and highest >= columns:
            raise outside_classes(highest, columns)

    @staticmethod
    def serves(chunks: list[Chunk]) -> bool:
        devices = {chunk[name].device for chunk in chunks for name in ("scores", "target")}  # type: ignore[union-attr]
        return len(devices) == 1 and not is_host(device := devices.pop()) and has_float64(device)

    def _survey(self) -> list[int]:
        """Of the scores that count, how many are NaN and outside [0, 1], and how many there are; and the top label."""
        counts = []
        for block in self.blocks:
            scores = self._scores(block)
            counted = (self._targets(block) >= 0).expand_as(scores)
            masks = scores.isnan() & counted, logit_rules.outside(scores) & counted, counted
            counts.append(torch.stack([mask.sum() for mask in masks]))
        highest = self.target.max() if self.rows else self.target.new_zeros(())
        return torch.cat([torch.stack(counts).sum(0), highest[None]]).tolist()

    def count_outside(self) -> tuple[int, int]:
        return self.outside, self.counted

    def read_as_logits(self) -> None:
        step = max(1, _BLOCK // 2 // self.columns)
        pieces = [piece for matrix in self.matrices for piece in matrix.split(step)]
        runs = np.cumsum([*map(len, pieces)]) // step  # small batches go together
        joined = (torch.cat([pieces[each] for each in np.flatnonzero(runs == run)]) for run in np.unique(runs))
        parts = (softmax_keys(self._clamped(logits)) for logits in joined)
        self.keys = [torch.cat(column).view(1, -1) for column in zip(*parts, strict=True)]

    def positives(self) -> list[np.ndarray]:
        found = []
        for block in self.blocks:
            positive = self._positive(block)
            values = host(self._ranked(block).masked_select(positive))
            found += np.split(values, host(positive.sum(1)).cumsum()[:-1])
        return found

    def count_negatives(self, thresholds: list[np.ndarray]) -> list[np.ndarray]:
        return [counts for block in self.blocks for counts in self._counts(block, thresholds[block.start : block.stop])]

    def _counts(self, block: range, thresholds: list[np.ndarray]) -> list[np.ndarray]:
        others = self._positive(block) | (self._targets(block) < 0)
        # Sorting moves the other entries to the front, where they lie below every threshold but minus infinity.
        scores = self._ranked(block).masked_fill_(others, -math.inf).sort().values
        padded, places = _padded(thresholds, scores)
        skipped = others.sum(1, keepdim=True)
        below, within = (each.maximum(skipped).view(-1)[places] for each in _places(scores.to(padded.dtype), padded))
        counts = torch.cat([self.rows - below, within - below, self.rows - skipped[:, 0]])
        found = host(counts.int() if self.rows < 2**31 else counts).astype(np.int64)
        ends = np.cumsum([*map(len, thresholds)])[:-1]
        reaching, tied = (np.split(each, ends) for each in np.split(found[: 2 * len(places)], 2))
        return [np.concatenate(each) for each in zip(reaching, tied, found[2 * len(places) :, None], strict=True)]

    def weighted_cells(self, thresholds: list[np.ndarray], weights: np.ndarray) -> dict[int, np.ndarray]:
        """The weight in each cell of `levels.py`, by the places of the weights' digits. Each row has a weight."""
        totals = []
        for block in self.blocks:
            cells = self._cells(block, thresholds[block.start : block.stop])
            totals.append(on_host(cells.weighted_by(torch.from_numpy(weights)).total()))
        return {place: np.concatenate([total[place][0, :-1] for total in totals]) for place in totals[0]}

    def _cells(self, block: range, thresholds: list[np.ndarray]) -> Count:
        scores, sizes = self._ranked(block), np.array([[len(at)] for at in thresholds])
        padded, _ = _padded(thresholds, scores)
        ends = np.cumsum(3 * sizes + 1, 0)
        size, start = beside(sizes, scores), beside(ends - 3 * sizes - 1, scores)
        below, reached = (each.minimum(size) for each in _places(padded, scores.to(padded.dtype)))
        cells = torch.where(self._positive(block), reached - 1, below + size * torch.where(reached > below, 1, 2))
        return Count(cells.add_(start).T, int(ends.max()), where=self._targets(block).T >= 0)

    # These give a row for each class of the block, or one row that serves all.

    def _scores(self, block: range) -> Tensor:
        """Always a copy."""
        return torch.cat([matrix[:, block.start : block.stop].T for matrix in self.matrices], 1).to(self.dtype)

    def _targets(self, block: range) -> Tensor:
        return self.target.T if self.multiclass else self.target.T[block.start : block.stop]

    def _classes(self, block: range) -> Tensor:
        return torch.arange(block.start, block.stop, device=self.device)[:, None]

    def _positive(self, block: range) -> Tensor:
        return self._targets(block) == (self._classes(block) if self.multiclass else 1)

    def _ranked(self, block: range) -> Tensor:
        if self.keys is None:
            return self._scores(block)
        winner, top, norm, peak = self.keys
        keys = self._clamped(self._scores(block)).sub_(top).sub_(norm)
        return torch.where(winner == self._classes(block), peak, keys)

    def _clamped(self, logits: Tensor) -> Tensor:
        return logit_rules.widened(logits).clamp_(-logit_rules.HUGE, logit_rules.HUGE)


def _padded(thresholds: list[np.ndarray], scores: Tensor) -> tuple[Tensor, Tensor]:
    """A row of thresholds for each class, filled up with infinity, and the places of the real ones when flattened.

    It is beside the `scores`, in a dtype that holds those too.
    """
    sizes = np.array([*map(len, thresholds)])
    flat, starts = beside(np.concatenate(thresholds), scores), beside(np.cumsum(sizes) - sizes, scores)
    numbers = torch.arange(len(flat), device=flat.device)
    row = torch.searchsorted(starts, numbers, right=True) - 1
    places = row * int(sizes.max()) + numbers - starts[row]
    padded = flat.new_full((len(sizes), int(sizes.max())), math.inf)
    padded.view(-1).index_copy_(0, places, flat)
    return padded.to(torch.promote_types(scores.dtype, flat.dtype)), places


def _places(ascending: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For each value, how many entries of its row of `ascending` lie below it, and how many do not exceed it."""
    return torch.searchsorted(ascending, values), torch.searchsorted(ascending, values, right=True)


def _matrix(column: Tensor, columns: int) -> Tensor:
    return (column.movedim(1, -1) if columns > 1 else column).reshape(-1, columns)
