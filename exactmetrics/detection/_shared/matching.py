"""Ranks the detections of all images, and matches them with the objects by COCO's rules.

A *group* is the detections and objects of one class in one image. Within it, each detection in turn, best score first,
takes the free object with the highest IoU that reaches the threshold; of equal IoUs, the last. Crowds, and objects
outside the area range, are *ignored*: a detection takes one only if it finds no other, and then counts neither way.
A crowd stays free.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.state.columns import Chunk
from ...search.pairs import places, ranges
from . import images
from .images import CROWD, HEIGHT, LABEL, SCORE, WIDTH, X, Y

AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # inclusive

_PAIRS_AT_ONCE = 2**15
_THRESHOLDS_AT_ONCE = 64 // len(AREA_RANGES)  # a word has a bit for each area range and threshold


class Table:
    """The detections or the objects of all images: `rows`, each row's `image`, and each image's `first` row."""

    def __init__(self, tables: Any) -> None:
        counts = np.fromiter(map(len, tables), np.int64, len(tables))
        self.rows: np.ndarray = np.concatenate(tables)
        self.image, self.first = np.repeat(np.arange(len(tables)), counts), counts.cumsum() - counts


class Dataset:
    """The columns that `images.Reader` made, joined over the images."""

    def __init__(self, kept: Chunk, iou_type: tuple[str, ...]) -> None:
        self.size = len(kept["objects"])
        self.detections, self.objects = Table(kept["detections"]), Table(kept["objects"])
        self.is_crowd = self.objects.rows[:, CROWD] != 0
        self.object_areas = images.areas(self.objects.rows, "segm" in iou_type)
        if "segm" in iou_type:
            overlaps = Table(kept["overlaps"])
            detection, target, pixels = overlaps.rows.T
            keys = self._pair_keys(
                detection + self.detections.first[overlaps.image], target + self.objects.first[overlaps.image]
            )
            self._overlapping, self._shared = np.append(keys, np.iinfo(np.int64).max), np.append(pixels, 0)

    def labels(self) -> np.ndarray:
        """Those that occur, in ascending order."""
        return np.union1d(self.detections.rows[:, LABEL], self.objects.rows[:, LABEL]).astype(np.int64)

    def ious(self, kind: str, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Of pairs of rows, with the roundings of pycocotools. With a crowd, the union is the detection itself."""
        found, true = self.detections.rows.take(detections, 0), self.objects.rows.take(objects, 0)
        if kind == "segm":
            keys = self._pair_keys(detections, objects)
            nearest = self._overlapping.searchsorted(keys)
            shared = np.where(self._overlapping[nearest] == keys, self._shared[nearest], 0)
        else:
            shared = _shared_length(found, true, X, WIDTH) * _shared_length(found, true, Y, HEIGHT)
        own, other = (images.measured_areas(rows, kind == "segm") for rows in (found, true))
        union = np.where(self.is_crowd[objects], own, own + other - shared)
        return np.divide(shared, union, out=np.zeros(len(union)), where=shared > 0)

    def _pair_keys(self, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        return detections * len(self.objects.rows) + objects


class Matches(NamedTuple):
    """Arrays for the ranked detections: by class, then best score first, then by image and position.

    Classes are numbered from 0. A *candidate* is a detection that reaches the lowest threshold with some object.
    """

    images: int
    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    place: np.ndarray  # within its group, from 0
    in_range: np.ndarray  # (area ranges, detections)
    candidates: np.ndarray  # their positions in the ranking, ascending
    hit: np.ndarray  # (area ranges, thresholds, candidates): whether it took an object that counts
    ignored: np.ndarray  # likewise, whether it took an ignored one
    object_image: np.ndarray  # the objects are sorted by class
    object_label: np.ndarray
    counted: np.ndarray  # (area ranges, objects): whether an object is not ignored


class Ranking:
    """The best `limit` detections of each group. Without `classes`, all labels count as one class.

    Attributes:
        is_cut: whether some group has more detections than that.
    """

    def __init__(self, dataset: Dataset, classes: np.ndarray | None, limit: int) -> None:
        self.dataset, self.classes = dataset, np.zeros(1, np.int64) if classes is None else classes
        found, true = dataset.detections, dataset.objects
        self._label, self._object_label = (
            np.zeros(len(each.rows), np.int64) if classes is None else classes.searchsorted(each.rows[:, LABEL])
            for each in (found, true)
        )
        ranked = _sorted_by(self._label, np.argsort(-found.rows[:, SCORE], kind="stable"))
        grouped = _sorted_by(found.image, ranked)
        groups = (found.image * len(self.classes) + self._label)[grouped]
        self._place = np.empty_like(grouped)
        self._place[grouped] = place = places(groups)
        self.is_cut = bool(place.max(initial=0) >= limit)
        self._ranked = ranked[self._place[ranked] < limit]
        self._grouped, self._groups = grouped[place < limit], groups[place < limit]
        object_groups = true.image * len(self.classes) + self._object_label
        self._objects = np.argsort(object_groups, kind="stable")
        self._object_groups = object_groups[self._objects]

    def matches(self, kind: str, thresholds: list[float]) -> Matches:
        dataset, ranked = self.dataset, self._ranked
        least = np.minimum(thresholds, 1 - 1e-10)  # equal boxes may miss an IoU of 1 by rounding
        turn, objects, ious = self._pairs(kind, least.min())
        counted = _in_ranges(dataset.object_areas) & ~dataset.is_crowd
        position = np.empty_like(self._place)
        position[ranked] = np.arange(len(ranked))
        candidates, detections = np.unique(position[self._grouped[turn]], return_inverse=True)
        steps = _Steps(self._groups[turn], turn, objects, ious)
        outcomes = [
            steps.run(
                detections, len(candidates), least[start : start + _THRESHOLDS_AT_ONCE], counted, dataset.is_crowd
            )
            for start in range(0, len(least), _THRESHOLDS_AT_ONCE)
        ]
        hit, ignored = np.concatenate(outcomes, 2)
        found, by_class = dataset.detections, _sorted_by(self._object_label, self._objects)
        return Matches(
            dataset.size,
            found.image[ranked],
            self._label[ranked],
            found.rows[ranked, SCORE],
            self._place[ranked],
            _in_ranges(images.areas(found.rows, kind == "segm")[ranked]),
            candidates,
            hit,
            ignored,
            dataset.objects.image[by_class],
            self._object_label[by_class],
            counted[:, by_class],
        )

    def iou_matrices(self, kind: str) -> dict[tuple[int, int], Any]:
        """By (image, label), a row for each detection, best first, and a column for each object; else an empty list."""
        turn, _, ious = self._pairs(kind, 0.0)
        keys = list(itertools.product(range(self.dataset.size), self.classes.tolist()))
        matrices: dict[tuple[int, int], Any] = {key: [] for key in keys}
        groups, starts, sizes = np.unique(self._groups[turn], return_index=True, return_counts=True)
        for group, start, end in zip(groups, starts, starts + sizes, strict=True):
            matrices[keys[group]] = ious[start:end].reshape(turn[end - 1] - turn[start] + 1, -1)
        return matrices

    def _pairs(self, kind: str, least: float) -> list[np.ndarray]:
        """The pairs within groups whose IoU reaches `least`: positions in `_grouped`, objects and IoUs."""
        pieces = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
        for turn, objects in self._all_pairs():
            ious = self.dataset.ious(kind, self._grouped[turn], objects)
            close = np.flatnonzero(ious >= least)
            pieces.append((turn[close], objects[close], ious[close]))
        return [np.concatenate(each) for each in zip(*pieces, strict=True)]

    def _all_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        starts = self._object_groups.searchsorted(self._groups)
        counts = self._object_groups.searchsorted(self._groups, "right") - starts
        cuts = np.flatnonzero(np.diff(counts.cumsum() // _PAIRS_AT_ONCE, prepend=-1))
        for first, end in itertools.pairwise([*cuts.tolist(), len(counts)]):
            turn, objects = ranges(starts[first:end], counts[first:end])
            yield first + turn, self._objects[objects]


class _Steps:
    """The greedy matching as steps, in each of which a detection takes one given object if both are still free.

    A detection tries its objects twice, best first: where they count, then where they are ignored. The groups are
    independent, so each round takes one step in all of them. A bit stands for each area range and threshold.
    """

    def __init__(self, groups: np.ndarray, turn: np.ndarray, objects: np.ndarray, ious: np.ndarray) -> None:
        by_preference = np.lexsort((-objects, -ious, turn))
        tries = np.argsort(np.tile(turn, 2), kind="stable")
        rounds = places(np.tile(groups, 2)[tries])
        self.is_second_try, pair = np.divmod(tries[_sorted_by(rounds, np.arange(len(rounds)))], max(1, len(turn)))
        self.pair = by_preference[pair]
        self.objects, self.ious = objects[self.pair], ious[self.pair]
        self.ends = [0, *np.bincount(rounds).cumsum().tolist()]

    def run(
        self, detections: np.ndarray, count: int, thresholds: np.ndarray, counted: np.ndarray, is_crowd: np.ndarray
    ) -> np.ndarray:
        """`Matches.hit` and `Matches.ignored`, stacked. `detections` numbers each pair's detection, below `count`."""
        bits = (1 << np.arange(64, dtype=np.uint64)).reshape(len(AREA_RANGES), -1)[:, : len(thresholds)]
        reached = sum((self.ious >= least) * bit for least, bit in zip(thresholds, bits.sum(0), strict=True))
        counts_in = (counted * bits.sum(1)[:, None]).sum(0)[self.objects]
        allowed = reached & np.where(self.is_second_try, ~counts_in, counts_in)
        detections, uses_up = detections[self.pair], ~is_crowd[self.objects]
        matched, taken = np.zeros(count, np.uint64), np.zeros(len(is_crowd), np.uint64)
        hit = np.zeros_like(matched)
        for step in itertools.starmap(slice, itertools.pairwise(self.ends)):
            detection, target = detections[step], self.objects[step]
            won = allowed[step] & ~(matched[detection] | taken[target])
            matched[detection] |= won
            hit[detection] |= won & counts_in[step]
            taken[target] |= won * uses_up[step]
        return np.array([[[(words & bit) != 0 for bit in row] for row in bits] for words in (hit, matched & ~hit)])


def _sorted_by(keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`order`, stably sorted by the keys of its entries. NumPy sorts narrow integers in linear time."""
    narrow = keys.astype(np.min_scalar_type(keys.max(initial=0)))
    return order[np.argsort(narrow[order], kind="stable")]


def _shared_length(first: np.ndarray, second: np.ndarray, corner: int, size: int) -> np.ndarray:
    end = np.minimum(first[:, corner] + first[:, size], second[:, corner] + second[:, size])
    return np.maximum(end - np.maximum(first[:, corner], second[:, corner]), 0)


def _in_ranges(areas: np.ndarray) -> np.ndarray:
    return np.array([(low <= areas) & (areas <= high) for low, high in AREA_RANGES.values()])
