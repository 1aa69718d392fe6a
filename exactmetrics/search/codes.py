"""Rows as int8 codes, from whose exact products follow proven bounds on their keys."""

import math

import numpy as np

from ..kernels import extension
from ..kernels.neighbors import LARGEST_CODE, MOST_OUTLYING, Coded, Rounding, Rows, quantize
from ..kernels.threads import in_threads
from .distances import ROUNDING, Cosine
from .estimates import Estimator, Side


class Coder:
    """Rounds the centred points of an `Estimator` on the host.

    The bound. A few outlying dimensions, if there are any, stay in float32. Let p be the rest of a point. Rounding
    turns it into p' = s c, for a step s of its own and integers c. Let e >= |p - p'|, which is measured for each row,
    and n = |p| + e >= |p'|. Since p·r - p'·r' = (p - p')·r + p'·(r - r'), the Cauchy-Schwarz inequality gives

        |2 p·r - 2 p'·r'| <= 2 (e_p n_r + n_p e_r), the *spread*.

    That holds for rows of any length and shape. With the offsets a of `Estimator.operand` and the outlying elements o,
    the key is thus within the spread of a_p + a_r - 2 s_p s_r c_p·c_r - 2 o_p·o_r.

    The lower bound subtracts the spread, in float32. Let w = |a| + n² + |o|². The sizes of the terms add up to at most
    3 w for each row, and none is rounded over 16 times, so each row takes 64 u w off its a, besides the errors that
    `operand` lists for float64. The upper bound adds twice the spread and four times each row's share: twice to undo
    it, and twice for its own five roundings.

    Under cosine, a unit vector here and that of `Distance.points` lie at most t = (d + 8) 2**-53 apart. That moves a
    key by at most 2 t (|P| + |R| + t) for each of the two whole points P and R, so each row's share grows by
    4 t (|P| + t).
    """

    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.space, self.top = estimator, estimator.space, LARGEST_CODE[extension.level or ""]
        sizes = estimator.deviations.numpy()
        largest = np.argsort(sizes)[-MOST_OUTLYING:]
        self.outlying = largest[sizes[largest] > 2.5 * np.quantile(sizes, 0.9, method="lower")]

    def blocks(self, side: Side, start: int, stop: int, size: int) -> list[Coded]:
        """The rows from `start` to `stop`, `size` at a time."""
        space, estimator = self.space, self.estimator
        axis = None if space.distance.euclidean else estimator.other_centre(side).contiguous().numpy()
        centre, normalize = estimator.centres[side].contiguous().numpy(), isinstance(space.distance, Cosine)
        rounding = Rounding(normalize, centre, estimator.zoom, axis, self.top, self.outlying)
        blocks, step = [], size * max(1, space.memory // (64 * size * space.dim))
        for at in range(start, stop, step):  # rows that have to be copied are fetched a few blocks at a time
            firsts = range(at, min(at + step, stop), size)
            jobs = [(first, self._rows(side, np.arange(first, min(first + size, stop)))) for first in firsts]
            blocks += in_threads(lambda job: self._coded(job[0], job[1], rounding), jobs)
        return blocks

    def _rows(self, side: Side, numbers: np.ndarray) -> Rows:
        vectors = getattr(self.space, side)
        if self.space.reads_stored_rows:
            return vectors.stored(numbers)
        return self.space.distance.points(vectors.take(numbers)).contiguous().numpy(), np.arange(len(numbers))

    def _coded(self, first: int, rows: Rows, rounding: Rounding) -> Coded:
        codes, sizes = quantize(*rows, rounding)
        (step, rounded, lost, along, is_zero), outlying, zoom = sizes.T[:5], sizes[:, 5:], rounding.zoom
        error, outside = np.sqrt(lost), np.square(outlying).sum(1)
        length = np.sqrt(rounded) + error
        offset = rounded + outside + is_zero * zoom**2 if rounding.axis is None else -2 * zoom * along
        moved = rounding.normalize * (self.space.dim + 8) * ROUNDING * zoom
        share = self.estimator.error(length**2 + outside, offset, 2.0**-18, 2.0**-126)
        share += 4 * moved * (np.sqrt(rounded + outside) + moved)
        terms = [offset - share, math.sqrt(2) * step, 2 * error, length, 4 * share, *(math.sqrt(2) * outlying.T)]
        return Coded(codes, np.stack(terms, 1, dtype=np.float32), first)
