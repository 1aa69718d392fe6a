"""Points of the ROC curve of all pairs, and its area, from a few passes in bounded memory.

Each is a *task*: a generator that yields the window for its next pass, reads the window afterwards, and returns its
result. Tasks share the passes. All ranks take the same steps, since every choice is made from pooled counts.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...distributed import Peers
from ...kernels.threads import sort
from ...search import Space
from ...search.pairs import ranges
from ...search.windows import Batch, Window, scan
from .all_pairs import GENUINE, IMPOSTOR, AllPairs

T = TypeVar("T")
Task = Generator[Window, None, T]

_BINS = 1024
_ERRORS = 4.0  # standard errors of the sample, to each side of a first guess


class Point(NamedTuple):
    """A threshold, and how many pairs have a key up to it. The key is minus infinity where none is accepted."""

    key: float
    impostors: int
    genuine: int


class Roc:
    """The curve of some pairs, which must be of both kinds. Everything here is collective."""

    def __init__(self, pairs: AllPairs) -> None:
        self.pairs, self.peers, self.totals = pairs, pairs.peers, pairs.totals
        self.sample = pairs.sample()
        self.levels = np.unique(np.concatenate(self.sample)) if any(map(len, self.sample)) else np.zeros(1)
        # For each kind, the share of its sample up to each level.
        self.shares = np.stack([each.searchsorted(self.levels, "right") / max(len(each), 1) for each in self.sample])
        self.passes = 1  # how many are expected, for the progress bar

    def solve(self, rates: Sequence[Fraction], eer: bool, auc: bool) -> tuple[list[Point], float | None]:
        """The point for each false accept rate, then that of the equal error rate; and the area."""
        memory = self.pairs.placement.memory  # the windows get half, and the tiles the rest; in float64 a little less
        room = memory // (8 if auc else 2) // max(len(rates) + eer, 1)
        points = [self._at_most(rate, room) for rate in rates] + [self._equal_errors(room)] * eer
        halves = self._halves(memory * 3 // 8) if auc else []
        results = self._run([*points, *halves], memory * (3 if auc else 4) // 8)
        return results[: len(points)], self._area(*results[len(points) :]) if auc else None

    def _run(self, tasks: list[Task[Any]], memory: int) -> list[Any]:
        results: list[Any] = [None] * len(tasks)
        windows: dict[int, Window] = {}
        served, done = list(range(len(tasks))), 0
        while True:
            for number in served:
                windows.pop(number, None)
                try:
                    windows[number] = next(tasks[number])
                except StopIteration as stop:
                    results[number] = stop.value
            if not windows:
                return results
            # Windows whose pairs are at hand go first, so that the next pass serves as many as it can.
            at_hand = {number: each for number, each in windows.items() if isinstance(each, _Histogram) and each.source}
            for space, kinds in self.pairs.spaces(memory):
                for histogram in at_hand.values():
                    histogram.replay(space)
                if not at_hand:
                    scan(space, kinds, list(windows.values()), (done < self.passes) / self.passes)
            served, done = list(at_hand or windows), done + (not at_hand)

    # Points.

    def _at_most(self, rate: Fraction, room: int) -> Task[Point]:
        """The loosest threshold that accepts at most this share of the impostor pairs."""
        allowed, total = math.floor(rate * self.totals[IMPOSTOR]), sum(self.totals)
        guess = functools.partial(self._guess, (1, 0), float(rate))
        crossing = functools.partial(self._crossing, lambda i, g: i > allowed or i + g == total, guess, room)
        floor, most, sampled = -math.inf, math.inf, self.sample[GENUINE]
        # With large classes, finding the threshold among the impostors first spares handling most genuine pairs.
        if rate < 1 and np.ptp(sampled.searchsorted(guess(_ERRORS))) * self.totals[GENUINE] > len(sampled) * total / 32:
            self.passes = max(self.passes, 2)
            (floor, *_), (most, *_) = yield from crossing([IMPOSTOR])
        before, at = yield from crossing(floor=floor, most=most)
        return at if at.impostors <= allowed else before

    def _equal_errors(self, room: int) -> Task[Point]:
        """Where the two error rates are closest. Of two such points it takes the one that `BinaryEER` takes."""
        impostors, genuine = self.totals

        def gap(i: int, g: int) -> int:
            return i * genuine - (genuine - g) * impostors

        def closeness(point: Point) -> tuple[int, float]:
            rounded = np.float32(point.impostors / impostors) - (np.float32(1) - np.float32(point.genuine / genuine))
            return abs(gap(point.impostors, point.genuine)), abs(float(rounded))

        guess = functools.partial(self._guess, (1, 1), 1.0)
        return min((yield from self._crossing(lambda i, g: gap(i, g) >= 0, guess, room)), key=closeness)

    def _crossing(
        self,
        reached: Callable[[int, int], bool],
        guess: Callable[[float], tuple[float, float]],
        room: int,
        kinds: Sequence[int] = (IMPOSTOR, GENUINE),
        floor: float = -math.inf,
        most: float = math.inf,
    ) -> Task[tuple[Point, Point]]:
        """The first point whose counts of impostor and genuine pairs have `reached` something, after the previous one.

        The first window is a `guess`. Each pass then narrows three proven bounds: the key sought lies from `least` to
        `most`, and the previous key is at least `floor`. Once few pairs are left between them, or estimates get no
        further, true keys decide.
        """
        least, errors, exact, window = floor, _ERRORS, False, None
        while True:
            low, high = guess(errors)
            low, high = low if floor == -math.inf else floor, high if most == math.inf else most
            first, last = (end if math.isfinite(end) else self.levels[-(end > 0)] for end in (max(low, least), high))
            window = _Histogram((low, high), (float(first), float(last)), kinds, exact, window, room)
            yield window
            lows, highs, lowest, highest, floors, is_exact = window.pooled(self.peers)
            start, end = (bisect.bisect_left(each, True, key=lambda pair: reached(*pair)) - 1 for each in (lows, highs))
            if 0 <= start < len(lowest):
                nothing_below, previous = not any(lows[0]), float(floors[:start].max(initial=-math.inf))
                if is_exact and lowest[start] == highest[start] and (previous > -math.inf or nothing_below):
                    return Point(previous, *lows[start]), Point(float(lowest[start]), *lows[start + 1])
                least, most = max(least, float(lowest[start])), min(most, float(highest[end]))
                floor = max(floor, previous, float(lowest.min()) if nothing_below else -math.inf)
            if floor == -math.inf:  # the guess was wrong
                errors *= 8
                continue
            left = sum(lows[end + 1]) - sum(highs[int(window.bins(np.array([floor]))[0])])
            stalled = window.refine and 2 * left > sum(lows[-1]) - sum(lows[0])
            exact = exact or stalled or left <= 1024 + sum(self.totals) / 256

    def _guess(self, weights: tuple[int, int], target: float, errors: float) -> tuple[float, float]:
        """A window that reaches so many standard errors to each side of where the sample crosses."""
        curve = np.dot(weights, self.shares)
        shares = self.shares[:, min(curve.searchsorted(target), len(curve) - 1)]
        sizes = np.maximum([len(each) for each in self.sample], 1)
        reach = errors * math.sqrt(np.dot(weights, (shares * (1 - shares) + 1 / sizes) / sizes))
        levels = np.concatenate([[-math.inf], self.levels, [math.inf]])
        return float(levels[curve.searchsorted(target - reach)]), float(levels[curve.searchsorted(target + reach) + 1])

    # The area.

    def _halves(self, room: int) -> list[Task[tuple[int, int]]]:
        """The area needs the true keys of one kind of pair, among which it places all pairs of the other kind.

        Impostors are rare among near pairs, and genuine pairs among far ones. So it takes the impostors up to a split
        and the genuine pairs beyond it, with the split where that makes the fewest.
        """
        shares = np.concatenate([[[0], [0]], self.shares, [[1], [1]]], 1)
        sizes = np.stack([shares[IMPOSTOR], 1 - shares[GENUINE]])
        sizes[IMPOSTOR, 1:] += 2 / max(len(self.sample[IMPOSTOR]), 1)  # those that the sample may have missed
        sizes[GENUINE, :-1] += 2 / max(len(self.sample[GENUINE]), 1)
        sizes *= np.array(self.totals, float)[:, None]
        best = int(sizes.sum(0).argmin())
        split = float([-math.inf, *self.levels, math.inf][best])
        keys = room // 8 // (1 if self.peers.size == 1 else 2)  # gathering them takes a copy
        self.passes = 2 * math.ceil(sizes[:, best].sum() / (0.9 * keys))
        near, far = (int(keys * size / sizes[:, best].sum()) for size in sizes[:, best])
        return [
            self._placed(IMPOSTOR, -math.inf, split, near),
            self._placed(GENUINE, math.nextafter(split, math.inf), math.inf, far),
        ]

    def _area(self, near: tuple[int, int], far: tuple[int, int]) -> float:
        impostors, genuine = self.totals
        (near_impostors, losses), (far_genuine, wins) = near, far
        wins += 2 * near_impostors * genuine - losses + 2 * (genuine - far_genuine) * (impostors - near_impostors)
        return wins / (2 * impostors * genuine)

    def _placed(self, kind: int, low: float, high: float, room: int) -> Task[tuple[int, int]]:
        """How many pairs of a kind have keys from `low` to `high`, and their score against all of the other kind.

        A pair scores 2 for each that is farther, and 1 for each tie. The keys are held `room` at a time.
        """
        values, repeats = np.unique(self.sample[kind], return_counts=True)
        stands_for = self.totals[kind] / max(len(self.sample[kind]), 1)
        count = score = 0
        while low <= high and low < math.inf and high > -math.inf:
            fitting = values[(repeats == 1) & (values >= low)][int(0.9 * room / stands_for) :]
            size = min(max(room // self.peers.size, 64), self.totals[kind] + 1)
            store = _Store(kind, low, min(high, fitting.min(initial=math.inf)), size, values[repeats > 1])
            yield store
            end, scorer = store.pooled(self.peers)
            del store
            if scorer.held:
                yield scorer
                count, score = count + scorer.held, score + scorer.pooled(self.peers, self.totals[1 - kind])
            low = math.nextafter(end, math.inf)
            del scorer
        return count, score


class _Histogram(Window):
    """Counts the lower and the upper bounds of the keys, in bins over a `span` and beyond each end of it.

    It also keeps the pairs, if they fit into `room` bytes. A narrower window then takes them from this `earlier` one,
    and needs no products.
    """

    def __init__(
        self,
        ends: tuple[float, float],
        span: tuple[float, float],
        kinds: Sequence[int],
        exact: bool,
        earlier: "_Histogram | None",
        room: int,
    ) -> None:
        super().__init__(*ends)
        # The span may be empty or reversed, and the least float is 0 if subnormal numbers are flushed.
        self.first, self.width = span[0], max(span[1] - span[0], 5e-324) or 2.0**-1022
        self.kinds, self.exact, self.refine, self.room, self.is_exact = kinds, exact, earlier is not None, room, True
        self.counts = np.zeros((2, 2, _BINS + 3), np.int64)  # by bound, kind and bin
        # By bin: minus its least lower bound, its greatest upper bound, and the greatest lower bound that goes with
        # one of its upper bounds.
        self.extremes = np.full((3, _BINS + 3), -math.inf)
        self.kept: list[list[Batch]] | None = []  # for each space
        self.source: Iterator[list[Batch]] | None = None
        if earlier is not None:
            if earlier.kept is not None and earlier.low <= self.low and self.high <= earlier.high:
                self.source, self.below = iter(earlier.kept), earlier.below.copy()
            earlier.kept = None

    def begin(self) -> None:
        if self.kept is not None:
            self.kept.append([])

    def replay(self, space: Space) -> None:
        """In place of a pass over the next space."""
        assert self.source is not None
        self.begin()
        batches = next(self.source)
        while batches:
            self.offer(batches.pop(), space)

    def bins(self, keys: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return ((keys - self.first) / self.width * _BINS + 1).clip(0, _BINS + 2).astype(np.intp)

    def add(self, batch: Batch, space: Space) -> None:
        low = batch.low[:1] if batch.low.min() == batch.low.max() else batch.low  # as from a collapsed model
        high = np.maximum(low + batch.slack, self.low)
        low_bins = self.bins(low)
        high_bins = self.bins(high) if batch.slack else low_bins
        for counts, bins in zip(self.counts, (low_bins, high_bins), strict=True):
            counts[batch.kind] += np.bincount(bins, minlength=_BINS + 3) * (len(batch.low) // len(low))
        for extremes, bins, keys in zip(
            self.extremes, (low_bins, high_bins, high_bins), (-low, high, low), strict=True
        ):
            np.maximum.at(extremes, bins, keys)
        self.is_exact &= not batch.slack
        self.room -= batch.low.nbytes + batch.places.nbytes + 512
        if self.room < 0:
            self.kept = None
        elif self.kept is not None:
            self.kept[-1].append(batch)

    def pooled(self, peers: Peers) -> tuple[Any, ...]:
        """Over all ranks: the running counts of both bounds, the three extremes, and whether all keys were true.

        Entry b of the running counts has the pairs of each kind before bin b, with those below the window.
        """
        below = np.broadcast_to(self.below[:, None], (2, 2, 1))
        lows, highs = peers.reduce(np.concatenate([below, self.counts], 2)).cumsum(2).transpose(0, 2, 1).tolist()
        extremes, exact, lost = zip(*peers.gather([self.extremes, self.is_exact, self.kept is None]), strict=True)
        self.kept = None if any(lost) else self.kept
        lowest, highest, floors = np.max(extremes, 0)
        return lows, highs, -lowest, highest, floors, all(exact)


class _Store(Window):
    """Holds the true keys of one kind, and lowers `high` whenever it is full. The `common` keys are only counted."""

    exact = refine = True

    def __init__(self, kind: int, low: float, high: float, size: int, common: np.ndarray) -> None:
        super().__init__(low, high)
        self.kinds, self.keys, self.size = [kind], np.empty(size), 0
        self.common = np.append(common[(common >= low) & (common <= high)], math.inf)
        self.counts = np.zeros(len(self.common), np.int64)

    def add(self, batch: Batch, space: Space) -> None:
        keys = batch.low
        while len(keys):
            places = self.common.searchsorted(keys)
            is_common = self.common[places] == keys
            self.counts += np.bincount(places[is_common], minlength=len(self.counts))
            taken, keys = np.split(keys[~is_common], [len(self.keys) - self.size])
            self.keys[self.size : self.size + len(taken)] = taken
            self.size += len(taken)
            if self.size == len(self.keys):
                self.high = float(sort(self.keys)[self.size * 7 // 8])
                self.size, end = (int(self.keys.searchsorted(self.high, side)) for side in ("left", "right"))
                place = self.common.searchsorted(self.high)
                self.common = np.insert(self.common, place, self.high)
                self.counts = np.insert(self.counts, place, end - self.size)
                keys = keys[keys <= self.high]

    def pooled(self, peers: Peers) -> tuple[float, "_Scorer"]:
        """The key up to which all ranks have held every key, and the window that scores those keys."""
        end, keys = min(peers.gather(float(self.high))), sort(self.keys[: self.size])
        used = (self.common <= end) & (self.counts > 0)
        own = [keys[: keys.searchsorted(end, "right")], self.common[used], self.counts[used]]
        keys, common, counts = own if peers.size == 1 else map(np.concatenate, zip(*peers.gather(own), strict=True))
        order = np.argsort(common)
        return end, _Scorer(1 - self.kinds[0], keys if peers.size == 1 else sort(keys), common[order], counts[order])


class _Scorer(Window):
    """Places the pairs of one kind among the sorted keys of the other: `keys` once each, `common` `counts` times."""

    refine = needs_float64 = True

    def __init__(self, kind: int, keys: np.ndarray, common: np.ndarray, counts: np.ndarray) -> None:
        ends = [float(end) for each in (keys, common) for end in (*each[:1], *each[-1:])]
        super().__init__(min(ends, default=0.0), max(ends, default=0.0))
        self.kinds, self.keys, self.common, self.counts = [kind], keys, common, counts
        self.held, self.seen = len(keys) + int(counts.sum()), 0
        self.score, self.common_scores = 0, np.zeros(len(common), np.int64)

    def add(self, batch: Batch, space: Space) -> None:
        values = sort(batch.low.copy())
        self.seen += len(values)
        self._score(values, 1)
        if batch.slack:
            close = np.concatenate([_just_below(keys, values, batch.slack) for keys in (self.keys, self.common)])
            if len(close):
                doubtful = batch.take(_perhaps_among(batch.low, close))
                self._score(np.sort(doubtful.low), -1)
                self._score(np.sort(doubtful.true_keys(space)), 1)

    def _score(self, values: np.ndarray, sign: int) -> None:
        if len(values) < len(self.keys):
            self.score += sign * int(_twice_below(self.keys, values).sum())
        else:
            self.score += sign * int((2 * len(values) - _twice_below(values, self.keys)).sum())
        self.common_scores += sign * (2 * len(values) - _twice_below(values, self.common))

    def pooled(self, peers: Peers, total: int) -> int:
        """The score of the held keys against all the `total` pairs. It can exceed an int64."""
        score = self.score + sum(
            itertools.starmap(int.__mul__, np.stack([self.common_scores, self.counts], 1).tolist())
        )
        score -= 2 * self.held * (self.seen + int(self.below.sum()))  # all other pairs are beyond every key
        return sum(map(int, peers.gather(str(score)))) + 2 * self.held * total


def _twice_below(ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, twice the number of lower entries, plus the number of equal ones."""
    lower = ascending.searchsorted(values)
    tied = np.flatnonzero(ascending.take(lower, mode="clip") == values) if len(ascending) else lower[:0]
    counts = 2 * lower
    counts[tied] = lower[tied] + ascending.searchsorted(values[tied], "right")
    return counts


def _just_below(keys: np.ndarray, values: np.ndarray, slack: float) -> np.ndarray:
    """The values that equal a key, or are below one by at most the slack. Both arrays are ascending."""
    if len(values) < len(keys):
        return values[abs(keys.take(keys.searchsorted(values), mode="clip") - values) <= slack]
    ends = values.searchsorted(keys, "right")
    close = np.flatnonzero(abs(keys - values.take(ends - 1, mode="clip")) <= slack)
    ends = ends[close]
    starts = np.maximum(values.searchsorted(keys[close] - slack), np.append(0, ends[:-1]))
    return values[ranges(starts, ends - starts)[1]]


def _perhaps_among(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The places of all values that are wanted, and of a few others. Hashing is many times faster than `np.isin`."""
    bits = (4 * len(values)).bit_length()

    def slots(floats: np.ndarray) -> np.ndarray:
        return (floats.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)).view(np.int64)

    marked = np.zeros(2**bits, bool)
    marked[slots(wanted)] = True
    return np.flatnonzero(marked.take(slots(values)))
