"""Estimates of many keys from one matrix product, with a proven bound on their error."""

import copy
import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.arrays import Array, allocate
from ..kernels.dispatch import matmul_settings, tuned
from ..kernels.sorting import kth_smallest
from .distances import ROUNDING
from .space import Space
from .vectors import CACHE, on, spans

Side = Literal["queries", "gallery"]

SKEW = 2.0**-30  # a generous bound on how far a sketch's axes are from orthonormal, and on rounding in projections


class Operand(NamedTuple):
    """Centred points in the form in which one matrix product estimates their keys.

    A query is `[p, a, 1]` and a gallery row `[-2 r, 1, b]`, so their product is `a + b - 2 p·r`.
    """

    numbers: np.ndarray
    matrix: Tensor
    slack: np.ndarray  # the product is at most the key, and short of it by at most the two rows' slacks

    def take(self, places: np.ndarray) -> "Operand":
        matrix = self.matrix.index_select(0, on(self.matrix.device, places))
        return Operand(self.numbers[places], matrix, self.slack[places])


class Estimator:
    """Prepares rows for estimating. It centres the points first, since rounding errors grow with their lengths."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.axes: Tensor | None = None
        self.dtype = torch.float32  # of the operands in a sweep
        sides, distance = (space.queries, space.gallery), space.distance
        samples = [distance.points(side.take(side.sample(256))) for side in sides]
        centres = [kth_smallest(sample.T, (len(sample) + 1) // 2) for sample in samples]  # medians
        if distance.euclidean:
            centres[0] = centres[1]
        self.centres = dict(zip(("queries", "gallery"), centres, strict=True))
        self.shift = 0.0 if distance.euclidean else -2 * float(centres[0] @ centres[1])  # what centring removes
        self.centre_squares = 0.0 if distance.euclidean else float(torch.cat(centres).square().sum())
        # A power of two brings the points to about 1, and none beyond 2**50: its square must fit float32.
        away = torch.cat([sample.sub_(centre) for sample, centre in zip(samples, centres, strict=True)]).abs_()
        self.deviations, radius = away.mean(0), float(away.max())
        largest = distance.element_bound(max(abs(end) for side in sides for end in side.extent) / distance.unit)
        self.zoom = 2.0 ** -math.frexp(max(radius, largest * 2.0**-48, 2.0**-400))[1]

    @property
    def width(self) -> int:
        """The number of columns of an operand in a sweep."""
        return self.space.dim + 2 if self.axes is None else self.axes.shape[1] + 3

    def sketched(self, axes: Tensor) -> "Estimator":
        """A cheaper and looser estimator in float32, which sees only coordinates along some orthonormal axes."""
        sketch = copy.copy(self)
        sketch.axes = axes
        return sketch

    def coarse(self) -> "Estimator":
        """A looser estimator in bfloat16, for a CPU that multiplies those faster."""
        coarse = copy.copy(self)
        coarse.dtype = torch.bfloat16
        return coarse

    def estimated(self, keys: np.ndarray) -> np.ndarray:
        """True keys in the units of the estimates."""
        return (keys - self.shift) * self.zoom**2

    def centred(self, side: Side, numbers: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """The centred and scaled points, and what the distance adds to their squared lengths."""
        points = self.space.distance.points(getattr(self.space, side).take(numbers))
        length_offset = self.space.distance.length_offset(points)
        return points.sub_(self.centres[side]).mul_(self.zoom), length_offset

    def other_centre(self, side: Side) -> Tensor:
        return self.centres["gallery" if side == "queries" else "queries"]

    def error(self, squares: Array, offset: Array, roundoff: float, tiny: float) -> Array:
        """Each row's share of the error, for a product with this relative error and this smallest normal number."""
        dim, distance, weight = self.space.dim, self.space.distance, squares + abs(offset)
        error_of_key = distance.error(dim)
        error = (2 * error_of_key * weight).clip(max=distance.largest_error(dim) * self.zoom**2)
        error += (roundoff + 2 * (dim + 8) * ROUNDING) * weight
        if not distance.euclidean:  # the key's rounding ignores centring
            error += 8 * error_of_key * (squares + self.zoom**2 * self.centre_squares)
        return error + (dim + 8) * (4 * tiny + 2.0**-1022 * self.zoom**2)

    def operand(self, side: Side, numbers: np.ndarray, dtype: torch.dtype) -> Operand:
        """The given rows, ready for the product.

        The bound. Let p and r be centred points, and give each the weight w = |p|² + |a|. The product sums d + 2
        terms whose sizes add up to at most w_p + w_r, since 2|p||r| <= |p|² + |r|². In any order of summation,
        with the rounding of its inputs, it is off by at most (d + 8) u (w_p + w_r), u being the unit roundoff.
        Added to that are the float64 arithmetic here, the true key's own rounding, and underflow. Each row takes
        its share e of the error off its a, which makes the product a lower bound that is short by at most 2e each.

        In bfloat16 the sum is still taken in float32, but the operands and the result are rounded, each by a
        fraction v = 2**-8 at most. That adds 2v |p|² and v |a| for a row's own entries, and v w for the result.

        A sketch puts the length t of what its axes miss in place of those coordinates. That part of p·r lies
        between -t_p t_r and t_p t_r, so the product is still a lower bound, short by at most 2 t² more each.
        """
        space, zoom, is_query = self.space, self.zoom, side == "queries"
        dim, axes = space.dim, self.axes if dtype == torch.float32 else None
        roundoff = _roundoff(dtype, space.device, dim + 1) + (0 if axes is None else 4 * SKEW)
        matrix = allocate((len(numbers), dim + 2 if axes is None else self.width), dtype, space.device)
        slack = matrix.new_empty(len(numbers), dtype=torch.float64)
        elements = min(tuned(space.tuned_for, host=4 * CACHE, accelerator=2**26), space.memory // 256)
        for span in spans(len(numbers), max(1, elements // dim)):
            points, length_offset = self.centred(side, numbers[span])
            squares = torch.linalg.vector_norm(points, dim=1).square_()
            if space.distance.euclidean:
                offset = squares if length_offset is None else squares + length_offset * zoom**2
            else:  # q·g = p·r + p·(g's centre) + r·(q's centre) + a constant
                offset = -2 * zoom * (points @ self.other_centre(side))
            error = self.error(squares, offset, roundoff, torch.finfo(dtype).tiny)
            if dtype == torch.bfloat16:
                error += 2.0**-8 * (3.1 * squares + 2.1 * offset.abs())
            short = 2 * error
            if axes is not None:
                seen = points @ axes
                missed = (squares * (1 + SKEW) - seen.square().sum(1)).clamp_(min=0)
                points, short = torch.cat([seen, missed.sqrt()[:, None]], 1), short + 2 * missed
            block = matrix[span[0] : span[-1] + 1]
            block[:, :-2] = points if is_query else points.mul_(-2)
            block[:, -2], block[:, -1] = (offset - error, 1) if is_query else (1, offset - error)
            slack[span[0] : span[-1] + 1] = short
        return Operand(numbers, matrix, slack.cpu().numpy())

    def as_gallery(self, queries: Operand) -> Operand:
        """In a set searched against itself, turns an operand of queries into the gallery operand of the same rows."""
        matrix = queries.matrix * -2
        matrix[:, -2], matrix[:, -1] = 1, queries.matrix[:, -2]
        return queries._replace(matrix=matrix)


def _roundoff(dtype: torch.dtype, device: torch.device, dim: int) -> float:
    """The relative error of a product's entry. Torch may be allowed to round float32 inputs to TF32 or bfloat16."""
    if dtype == torch.float64:
        return (dim + 8) * ROUNDING
    if dtype == torch.bfloat16:
        return (dim + 8) * 2.0**-22  # however the hardware rounds its sums
    precision = getattr(matmul_settings(device), "fp32_precision", None) or torch.get_float32_matmul_precision()
    cut = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}.get(precision, 0.0)
    plain = (dim + 8) * 2.0**-24 * (2 if cut else 1)  # such hardware truncates its sums too
    return plain * (1 + 4 * plain) + 2.1 * cut
