"""COCO's precision and recall from ranked matches, for any weights of the images.

There is a curve for each area range, IoU threshold and class. Its interpolated precision depends only on its *points*,
the true positives, with the number of true positives and of all detections up to each. Those numbers are sums of image
weights over windows of fixed lists. So a bootstrap replicate needs neither a sort nor a matching.
"""

from typing import NamedTuple

import numpy as np

from ...kernels import weights as real_weights
from ...search.pairs import ranges
from .matching import Matches

_LARGEST_WHOLE = 2**40  # total weight; times the detections of an image, it must fit int64
_TINY = np.finfo(np.float64).tiny


class Weights:
    """The weights of the images as integer digits, so that all sums are exact.

    Attributes:
        digits: of shape (places, images).
        copies: as how many samples each image counts. A whole weight stands for so many copies.
    """

    def __init__(self, size: int, drawn: np.ndarray, weights: np.ndarray | None, are_whole: bool) -> None:
        """`drawn` lists the images that count, each as often as it does, and `weights` has an entry for each."""
        self.are_whole = weights is None or (are_whole and weights.sum() < _LARGEST_WHOLE)
        by_place = {0: weights} if weights is None or self.are_whole else real_weights.digits(weights)
        self._places = list(by_place)
        self.digits = np.array([np.bincount(drawn, digit, size) for digit in by_place.values()]).astype(np.int64)
        self.copies = self.digits[0] if self.are_whole else np.bincount(drawn, minlength=size)

    def joined(self, sums: np.ndarray) -> np.ndarray:
        """The floats that sums of digits stand for."""
        if self.are_whole:
            return sums[0].astype(np.float64)
        return real_weights.joined(dict(zip(self._places, sums, strict=True)))

    def ratio(self, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """A recall. That of real weights is rounded: weights of 0.1 must reach a threshold where weights of 1 do."""
        ratio = part / np.maximum(whole, _TINY)
        return ratio if self.are_whole else ratio.round(12)


class _WindowSums(NamedTuple):
    """Sums over windows of a list, whose items are each a small integer times the weight of an image."""

    images: np.ndarray
    factors: np.ndarray | None  # None if all are 1
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(
        cls, matrix: np.ndarray, image: np.ndarray, row: np.ndarray, start: np.ndarray, end: np.ndarray
    ) -> "_WindowSums":
        """Of the windows `matrix[row, start:end]`. `image` says to which image each column belongs."""
        width, items = matrix.shape[-1], np.flatnonzero(matrix.astype(bool, copy=False))
        factors = None if matrix.dtype == bool else matrix.ravel()[items]
        bounds = (items.searchsorted(row * width + column) for column in (start, end))
        return cls(image[items % max(1, width)], factors, *bounds)

    def take(self, windows: np.ndarray) -> "_WindowSums":
        return self._replace(starts=self.starts[windows], ends=self.ends[windows])

    def __call__(self, digits: np.ndarray) -> np.ndarray:
        """With a first axis for the places of the weights' digits."""
        running, terms = np.zeros((len(digits), len(self.images) + 1), np.int64), digits.take(self.images, 1)
        np.cumsum(terms if self.factors is None else terms * self.factors, 1, out=running[:, 1:])
        return running.take(self.ends, 1) - running.take(self.starts, 1)


class Result(NamedTuple):
    """NaN where a class has no object that counts. The axes are area ranges, IoU thresholds and classes."""

    average_precision: np.ndarray
    recall: np.ndarray
    recall_by_limit: np.ndarray  # (limits, classes): over all areas, and averaged over the IoU thresholds
    precision: np.ndarray | None  # with a last axis of recall thresholds
    scores: np.ndarray | None  # likewise: the score at which the recall is reached, or 0


class _Points(NamedTuple):
    """Of all curves. The counts are sums of digits."""

    origin: np.ndarray | slice  # which of the true positives each stands for
    true: np.ndarray
    seen: np.ndarray


class Curves:
    """The curves of the best `limits[-1]` detections of each class and image.

    With `in_full`, a result also has the precision and the score at each recall threshold.
    """

    def __init__(
        self, matches: Matches, classes: int, recall_thresholds: list[float], limits: list[int], in_full: bool
    ) -> None:
        self._matches, self._shape, self._in_full = matches, (*matches.hit.shape[:2], classes), in_full
        self._thresholds, self._threshold_places = np.unique(recall_thresholds, return_inverse=True)
        candidates, is_kept = matches.candidates, matches.place < limits[-1]
        hit, ignored = matches.hit & is_kept[candidates], matches.ignored & is_kept[candidates]
        image, in_range = matches.image[candidates], matches.in_range & is_kept
        class_starts = matches.label.searchsorted(np.arange(classes + 1))
        earlier_candidates = np.bincount(candidates + 1, minlength=len(is_kept) + 1).cumsum()

        row, column = np.divmod(np.flatnonzero(hit), max(1, len(candidates)))
        detection = candidates[column]
        label, (tie_start, tie_end) = matches.label[detection], _ties(matches, detection)
        curves, is_tied = row * classes + label, tie_end - tie_start > 1

        # A window runs from the start of its class to a point; for a point within a tie, also to both ends of the tie.
        point = np.concatenate([np.arange(len(row)), *[np.flatnonzero(is_tied)] * 2])
        row, start = row[point], class_starts[label[point]]
        end = np.concatenate([detection + 1, tie_start[is_tied], tie_end[is_tied]])
        among_candidates = image, row, earlier_candidates[start], earlier_candidates[end]
        # A detection without a match counts if its own area is in the range. One with a match may need a correction.
        corrections = hit.view(np.int8) - ((hit | ignored) & in_range[:, None, candidates])
        sums = [
            _WindowSums.of(hit, *among_candidates),
            _WindowSums.of(in_range, matches.image, row // self._shape[1], start, end),
            _WindowSums.of(corrections, *among_candidates),
        ]

        # A point is outdone by the next one if no false positive lies between them. Only its score can be of use.
        ones = np.ones((1, matches.images), np.int64)
        seen = (sums[1](ones) + sums[2](ones))[0, : len(curves)]
        is_needed = (np.diff(seen, append=0) != 1) | (np.diff(curves, append=-1) != 0) | is_tied | in_full
        self._true, self._in_range, self._corrections = (each.take(is_needed[point]) for each in sums)
        self._detection, self._tied = detection[is_needed], np.flatnonzero(is_tied[is_needed])
        curves = curves[is_needed]
        self._last_points = np.flatnonzero(np.diff(curves, append=-1))
        self._curves = curves[self._last_points]  # those that have points
        self._curve = np.repeat(np.arange(len(self._curves)), np.diff(self._last_points, prepend=-1))

        object_starts = matches.object_label.searchsorted(np.arange(classes + 1))
        self._objects = _sums_by_class(matches.counted, matches.object_image, object_starts)
        hits_by_limit = hit[0].sum(0) * (matches.place[candidates] < np.array(limits)[:, None])
        self._hits_by_limit = _sums_by_class(hits_by_limit, image, earlier_candidates[class_starts])

    def result(self, weights: Weights) -> Result:
        objects = weights.joined(self._objects(weights.digits))
        is_absent = np.broadcast_to(objects[:, None] == 0, self._shape)
        of_curves = np.broadcast_to(objects[:, None], self._shape).ravel()[self._curves]
        needed = of_curves[self._curve]

        def on_all_curves(values: np.ndarray) -> np.ndarray:
            table = np.zeros((is_absent.size, *values.shape[1:]))
            table[self._curves] = values
            table[is_absent.ravel()] = np.nan
            return table.reshape(*self._shape, *values.shape[1:])

        all_points = self._points(weights, needed)
        found = weights.joined(all_points[0].true[:, self._last_points])
        cells, precisions = [], []
        for points in all_points:
            true = weights.joined(points.true)
            reached = self._thresholds.searchsorted(weights.ratio(true, needed[points.origin]), "right")
            cells.append(self._curve[points.origin] * (len(self._thresholds) + 1) + reached)
            precisions.append(true / np.maximum(weights.joined(points.seen), _TINY))
        precision, scores = self._largest_from_each_threshold(cells, precisions, 0.0), None
        if self._in_full:
            of_points = [self._matches.score[self._detection[points.origin]] for points in all_points]
            scores = on_all_curves(self._largest_from_each_threshold(cells, of_points, -np.inf))
            scores[scores == -np.inf] = 0
            scores[..., self._thresholds[self._threshold_places] == 0] = np.where(
                is_absent, np.nan, self._best_scores(weights)
            )[..., None]
        hits = weights.joined(self._hits_by_limit(weights.digits))
        return Result(
            on_all_curves(precision.sum(1) / precision.shape[1]),
            on_all_curves(found / np.maximum(of_curves, _TINY)),
            hits / np.where(objects[0] > 0, objects[0] * self._shape[1], np.nan),
            on_all_curves(precision) if self._in_full else None,
            scores,
        )

    def _points(self, weights: Weights, needed: np.ndarray) -> list[_Points]:
        """One for each true positive, then those that the copies of an image add.

        Where an image has equal scores in a class, its copies take turns: true, false, true, false. The precision of
        a true positive then changes steadily from copy to copy. So it is enough to visit the last copy, the first, and
        the first to reach each recall threshold. `needed` is the weight of the objects of each point's curve.
        """
        count, tied = len(self._detection), self._tied
        sums = self._true(weights.digits), self._in_range(weights.digits) + self._corrections(weights.digits)
        points = _Points(slice(None), *(each[:, :count] for each in sums))
        copies = weights.copies[self._matches.image[self._detection[tied]]]
        if not len(repeated := np.flatnonzero(copies > 1)):
            return [points]
        origin, copies, firsts, steps = tied[repeated], copies[repeated], [], []
        for each in sums:
            before, after = each[:, count + repeated], each[:, count + len(tied) + repeated]
            firsts.append(before + (each[:, origin] - before) // copies)
            steps.append((after - before) // copies)
            each[:, origin] = firsts[-1] + (copies - 1) * steps[-1]
        first, step, last = (weights.joined(each) for each in (firsts[0], steps[0], sums[0][:, origin]))
        low, high = (self._thresholds.searchsorted(weights.ratio(x, needed[origin]), "right") for x in (first, last))
        which, threshold = ranges(low, high - low)
        short = (self._thresholds[threshold] * needed[origin[which]] - first[which]) / step[which]  # in copies
        copy = np.concatenate([np.zeros(len(origin)), short, short + 1]).astype(np.int64)
        which = np.concatenate([np.arange(len(origin)), which, which])
        copy = copy.clip(0, copies[which] - 1)
        counts = (start[:, which] + copy * each[:, which] for start, each in zip(firsts, steps, strict=True))
        return [points, _Points(origin[which], *counts)]

    def _largest_from_each_threshold(
        self, cells: list[np.ndarray], values: list[np.ndarray], none: float
    ) -> np.ndarray:
        """For each curve and recall threshold, the largest value among the points that reach the threshold."""
        table = np.full((len(self._curves), len(self._thresholds) + 1), none)
        for some_cells, some_values in zip(cells, values, strict=True):
            np.maximum.at(table.reshape(-1), some_cells, some_values)
        descending = np.maximum.accumulate(table[:, :0:-1], 1)
        return descending.take(len(self._thresholds) - 1 - self._threshold_places, 1)

    def _best_scores(self, weights: Weights) -> np.ndarray:
        """For each class. Its first detection reaches a recall of 0, whether it is right or wrong."""
        counts = np.flatnonzero(weights.copies[self._matches.image])
        labels, firsts = np.unique(self._matches.label[counts], return_index=True)
        return np.bincount(labels, self._matches.score[counts[firsts]], self._shape[2])


def _sums_by_class(matrix: np.ndarray, image: np.ndarray, class_starts: np.ndarray) -> _WindowSums:
    """Of shape (rows, classes), for a matrix whose columns are sorted by class."""
    return _WindowSums.of(matrix, image, np.arange(len(matrix))[:, None], class_starts[:-1], class_starts[1:])


def _ties(matches: Matches, detections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For these detections, where the run with their class, score and image starts and ends in the ranking."""
    is_start = np.ones(len(matches.score) + 1, bool)
    is_start[1:-1] = np.any([each[1:] != each[:-1] for each in (matches.label, matches.score, matches.image)], 0)
    starts, run = np.flatnonzero(is_start), is_start.cumsum()[detections]
    return starts[run - 1], starts[run]
