"""The scores that one rank keeps for an exact curve, rearranged by class.

A chunk has "scores" as they came, and "target" with -1 for ignored entries. Chunks may differ in dtype and in
their trailing shape.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.state.columns import Chunk
from ...errors import InputError
from ...kernels.arrays import host, native, tensor, winners
from ...kernels.sorted_counts import Labelled, positive_scores
from ...kernels.sorting import sort_scores
from . import logit_rules
from .threshold_counts import HostScores

_TILE = 2**17  # scores that stay in cache together


def nan_scores() -> InputError:
    return InputError("Some scores are NaN. With validate_args=True, update() names their row.")


def outside_classes(label: int, classes: int) -> InputError:
    return InputError(f"`target` held the label {label}, but there are only {classes} classes.")


class _ScoreMatrices(HostScores):
    """Chunks as matrices with a column per class, and a row per sample, pixel or token."""

    def __init__(self, columns: int) -> None:
        self.columns = columns
        self.scores = [np.empty((0, columns), np.float32)]
        self.low, self.high = np.inf, -np.inf
        self.counted = 0  # scores whose target is not ignored

    @property
    def rows(self) -> int:
        return sum(map(len, self.scores))

    @property
    def any_outside(self) -> bool:
        return self.low < logit_rules.LOWEST or self.high > logit_rules.HIGHEST

    def count_outside(self) -> tuple[int, int]:
        """How many of the scores that count cannot be probabilities, and how many scores count."""
        if not self.any_outside:
            return 0, self.counted
        return sum(int(np.count_nonzero(mask)) for mask in self._outside_masks()), self.counted

    def _outside_masks(self) -> Iterator[np.ndarray]:
        return map(logit_rules.outside, self.scores[1:])

    def _matrix(self, column: Any) -> np.ndarray:
        values = host(column)
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        return (np.moveaxis(values, 1, -1) if self.columns > 1 else values).reshape(-1, self.columns)

    def _note_range(self, scores: np.ndarray) -> bool:
        """Widens `low` and `high` to hold these scores. Returns False, and does not, if one is NaN."""
        if scores.size:
            low, high = map(float, torch.from_numpy(scores).aminmax())
            if low != low:
                return False
            self.low, self.high = min(self.low, low), max(self.high, high)
        return True

    def ranked(self, columns: range) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the int8 labels of these columns, with a row for each."""
        raise NotImplementedError

    def labelled(self, columns: range) -> list[Labelled]:
        return [[piece] for piece in zip(*self.ranked(columns), strict=True)]

    def _transposed(self, matrices: list[np.ndarray], columns: range, dtype: Any = None) -> np.ndarray:
        """The given columns of the stacked matrices, transposed so that each class is contiguous."""
        block = np.empty((len(columns), self.rows), dtype or np.result_type(*{matrix.dtype for matrix in matrices}))
        start, step = 0, max(_TILE // 8 // len(columns), 64)
        for matrix in matrices:
            for first in range(0, len(matrix), step):
                tile = matrix[first : first + step, columns.start : columns.stop]
                block[:, start : start + len(tile)] = tile.T
                start += len(tile)
        return block


class LabelScores(_ScoreMatrices):
    """Binary and multilabel scores. A sigmoid keeps their order, so logits are ranked as they are."""

    def __init__(self, chunks: list[Chunk], columns: int) -> None:
        super().__init__(columns)
        self.targets = [np.empty((0, columns), np.int8)]
        for chunk in chunks:
            scores, target = self._matrix(chunk["scores"]), self._matrix(chunk["target"])
            # Picking out the scores that count is slow. Ignored ones do no harm in the range, unless they are NaN.
            if not (self._note_range(scores) or self._note_range(scores[target >= 0])):
                raise nan_scores()
            self.counted += target.size if target.min(initial=0) == 0 else int(np.count_nonzero(target >= 0))
            self.scores.append(scores)
            self.targets.append(target)

    def _outside_masks(self) -> Iterator[np.ndarray]:
        return (mask & (target >= 0) for mask, target in zip(super()._outside_masks(), self.targets[1:], strict=True))

    def positives(self) -> list[np.ndarray]:
        if self.columns == 1:
            return [positive_scores(self.labelled(range(1))[0])]
        places = [np.flatnonzero(target == 1) for target in self.targets]
        values = np.concatenate([scores.take(place) for scores, place in zip(self.scores, places, strict=True)])
        return _by_column(values, np.concatenate(places) % self.columns, self.columns)

    def labelled(self, columns: range) -> list[Labelled]:
        if self.columns > 1:
            return super().labelled(columns)
        return [[(scores.ravel(), target.ravel()) for scores, target in zip(self.scores, self.targets, strict=True)]]

    def ranked(self, columns: range) -> tuple[np.ndarray, np.ndarray]:
        return self._transposed(self.scores, columns), self._transposed(self.targets, columns)

    @staticmethod
    def probabilities(logits: np.ndarray) -> np.ndarray:
        return logit_rules.sigmoid(torch.from_numpy(logits)).numpy()


class ClassScores(_ScoreMatrices):
    """Multiclass scores.

    Logits are ranked by a key that grows with the softmax and saturates at neither end: the logarithm of
    the probability up to one half, and the logarithm of the odds beyond.
    """

    def __init__(self, chunks: list[Chunk], columns: int) -> None:
        super().__init__(columns)
        targets = [np.empty(0, np.int64)]
        for chunk in chunks:
            scores, target = self._matrix(chunk["scores"]), host(chunk["target"]).ravel()
            if target.min(initial=0) < 0:
                scores, target = scores[target >= 0], target[target >= 0]
            if target.max(initial=0) >= columns:
                raise outside_classes(target.max(), columns)
            if not self._note_range(scores):
                raise nan_scores()
            self.counted += scores.size
            self.scores.append(scores)
            targets.append(target)
        self.targets, self.target = targets, np.concatenate(targets)
        self.keys: _Keys | None = None

    def read_as_logits(self) -> None:
        if max(-self.low, self.high) > logit_rules.HUGE:
            self.scores = [
                scores.astype(np.float64).clip(-logit_rules.HUGE, logit_rules.HUGE) for scores in self.scores
            ]
        self.keys = _Keys(self.scores)

    def positives(self) -> list[np.ndarray]:
        pairs = zip(self.scores, self.targets, strict=True)
        values = np.concatenate([scores[np.arange(len(target)), target] for scores, target in pairs])
        if (keys := self.keys) is not None:
            values = np.where(keys.winner == self.target, keys.peak, values - keys.top - keys.norm)
        return _by_column(values, self.target, self.columns)

    def ranked(self, columns: range) -> tuple[np.ndarray, np.ndarray]:
        """The entries that are ignored have been left out."""
        labels = np.zeros((len(columns), self.rows), np.int8)
        labels[_within(self.target, columns)] = 1
        return self._ranking_keys(columns), labels

    def _ranking_keys(self, columns: range) -> np.ndarray:
        block = self._transposed(self.scores, columns, None if self.keys is None else np.float64)
        if (keys := self.keys) is not None:
            block -= keys.top
            block -= keys.norm
            winners = _within(keys.winner, columns)
            block[winners] = keys.peak[winners[1]]
        return block

    def negatives(self, columns: range) -> list[np.ndarray]:
        block = self._ranking_keys(columns)
        # Sorting moves the positives to the front, where they are cut off without a copy.
        positives = _within(self.target, columns)
        block[positives] = -np.inf
        cuts = np.bincount(positives[0], minlength=len(columns))
        return [sort_scores(row)[cut:] for row, cut in zip(block, cuts, strict=True)]

    @staticmethod
    def probabilities(keys: np.ndarray) -> np.ndarray:
        return np.where(keys > 0, LabelScores.probabilities(keys), np.exp(np.minimum(keys, 0)))


class _Keys:
    """The `softmax_keys` of all rows."""

    def __init__(self, matrices: list[np.ndarray]) -> None:
        step = max(_TILE // matrices[0].shape[1], 1)
        tiles = (matrix[start : start + step] for matrix in matrices for start in range(0, len(matrix) or 1, step))
        columns = zip(*(softmax_keys(torch.from_numpy(tile)) for tile in tiles), strict=True)
        self.winner, self.top, self.norm, self.peak = (torch.cat(column).numpy().ravel() for column in columns)


def softmax_keys(logits: Tensor) -> tuple[Tensor, ...]:
    """Each row's winner, top, norm and peak: a logit x has the key `x - top - norm`, but the winner has `peak`."""
    winner, wide = tensor(winners(native(logits)))[:, None], logit_rules.widened(logits)
    top = wide.gather(1, winner)
    # Sum the other classes relative to the second largest logit, so that a large lead loses no precision.
    second = wide.scatter_(1, winner, -np.inf).amax(1, keepdim=True)
    losers = logit_rules.class_sums(wide.sub_(second).exp_())
    norm, odds = (losers * (second - top).exp()).log1p(), top - second - losers.log()
    return winner, top, norm, torch.where(odds > 0, odds, -norm)


class Pooled(HostScores):
    """All classes as one, for a micro average."""

    columns = 1

    def __init__(self, scores: ClassScores) -> None:
        self.scores = scores

    @property
    def rows(self) -> int:
        return self.scores.rows * self.scores.columns

    def positives(self) -> list[np.ndarray]:
        return [np.concatenate(self.scores.positives())]

    def labelled(self, columns: range) -> list[Labelled]:
        scores, labels = self.scores.ranked(range(self.scores.columns))
        return [[(scores.ravel(), labels.ravel())]]


def _by_column(values: np.ndarray, column: np.ndarray, columns: int) -> list[np.ndarray]:
    order = np.argsort(column.astype(np.min_scalar_type(columns)), kind="stable")  # a radix sort, when narrow
    return np.split(values[order], np.cumsum(np.bincount(column, minlength=columns))[:-1])


def _within(column: np.ndarray, columns: range) -> tuple[np.ndarray, np.ndarray]:
    """Where, in a transposed block of these columns, the entry of each row's own `column` lies."""
    rows = np.flatnonzero((column >= columns.start) & (column < columns.stop))
    return column[rows] - columns.start, rows
