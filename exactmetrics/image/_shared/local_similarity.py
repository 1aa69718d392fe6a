"""The SSIM index of each pixel, and its mean over each image, in float64.

A convolution picks its order of additions by the batch, the layout, the threads and the device. So the window is
applied here one axis at a time, by adding shifted views. Every step is one rounded operation on each element, which
gives the same bits everywhere. The sizes of the pieces change only speed and memory.

The index is written in the sum s and the difference d of two images, which takes four filtered maps in place of five:

    luminance            (mean(s)^2 - mean(d)^2 + 2 c1) / (mean(s)^2 + mean(d)^2 + 2 c1)
    contrast, structure  (var(s) - var(d) + 2 c2) / (var(s) + var(d) + 2 c2)
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.dispatch import can_read, tuned
from ...kernels.powers import divided
from ...kernels.row_sums import row_sums
from ...kernels.threads import each_on_one_thread
from .inputs import DataRange, width

# In pixels. A piece is whole channels, at least one. A tile is the part of a piece that is filtered at a time.
_HOST_PIECE, _HOST_TILE = 2**16, 2**14  # a tile stays in the processor's cache
_WORTH_THREADS = 2**17  # below this, starting threads costs more than they save
_LARGE_CHANNEL = 2**20  # above this the threads share a piece, since one for each would take too much memory
_ACCELERATOR_PIECE, _ACCELERATOR_TILE = 2**22, 2**23


class Axis(NamedTuple):
    """The window along one axis of an image."""

    radius: int
    sigma: float  # infinite for a uniform window
    padding: int  # the pixels that are reflected at each end

    @property
    def least_size(self) -> int:
        """The smallest image that can be padded by reflection, and then holds one window."""
        return max(self.padding + 1, 2 * (self.radius - self.padding) + 1)

    def weight(self, offset: int) -> float:
        """Relative to the window's centre."""
        return math.exp(-((offset / self.sigma) ** 2) / 2)


Window = list[Axis]


def unpadded(window: Window) -> Window:
    return [axis._replace(padding=0) for axis in window]


class Index(NamedTuple):
    """What is computed for each pixel. Without `k1` that is the contrast sensitivity: SSIM without its luminance."""

    window: Window
    data_range: DataRange
    k1: float | None
    k2: float

    def means(self, preds: Tensor, target: Tensor, maps: list[Tensor] | None = None) -> Tensor:
        """The mean index of each image. A list given as `maps` gets each pixel's index, some channels at a time."""
        pixels = preds.shape[2:].numel()
        step = max(1, tuned(preds.device, host=_HOST_PIECE, accelerator=_ACCELERATOR_PIECE) // pixels)

        def of_piece(channels: tuple[Tensor, Tensor]) -> tuple[Tensor, int, Any]:
            """Each channel's sum, the number of its scored pixels, and its map if that is wanted."""
            values = self._map(self._moments(*channels))
            kept = None if maps is None else values.clone(memory_format=torch.contiguous_format)
            return row_sums(values.flatten(1)).clone(), values.shape[1:].numel(), kept

        pieces = list(zip(preds.flatten(0, 1).split(step), target.flatten(0, 1).split(step), strict=True))
        results = _each(of_piece, pieces, preds, target) if pixels <= _LARGE_CHANNEL else map(of_piece, pieces)
        sums, scored, kept = zip(*results, strict=True)
        if maps is not None:
            maps.extend(kept)
        return divided(row_sums(torch.cat(sums).view(preds.shape[:2])), preds.shape[1] * scored[0])

    def _moments(self, preds: Tensor, target: Tensor) -> Tensor:
        """s, d and their squares, padded: shape (4, channels, ...)."""
        preds, target = preds.double(), target.double()
        if isinstance(self.data_range, tuple):
            preds, target = preds.clamp(*self.data_range), target.clamp(*self.data_range)
        linear = torch.stack([preds + target, preds - target])
        if any(padding := [axis.padding for axis in reversed(self.window) for _ in range(2)]):
            linear = pad(linear, padding, mode="reflect")
        return torch.cat([linear, linear * linear])

    def _map(self, moments: Tensor) -> Tensor:
        """The index wherever the whole window fits.

        The channels are laid end to end, so that a step along any axis is a shift of one long row. Windows that wrap
        around an edge are computed too, and left out of the result.
        """
        rows, (channels, *sizes) = moments.flatten(1), moments.shape[1:]
        strides = [math.prod(sizes[axis:]) for axis in range(len(sizes) + 1)]
        reach = sum(2 * axis.radius * stride for axis, stride in zip(self.window, strides[1:], strict=True))
        is_short = rows.shape[1] < _WORTH_THREADS  # then torch's own threads share each step
        on_host = _HOST_TILE * (torch.get_num_threads() if is_short else 1)
        tile = tuned(rows.device, host=on_host, accelerator=_ACCELERATOR_TILE)
        if rows.requires_grad:  # the gradient of each tile would be as large as all of them
            tile = rows.shape[1]
        tiles = [rows[:, start : start + tile + reach] for start in range(0, rows.shape[1] - reach, tile)]
        of_tile = functools.partial(self._of_tile, strides=strides[1:])
        values = torch.cat(list(map(of_tile, tiles)) if is_short else _each(of_tile, tiles, rows))
        fitting = [size - 2 * axis.radius for size, axis in zip(sizes, self.window, strict=True)]
        return values.as_strided([channels, *fitting], strides)

    def _of_tile(self, rows: Tensor, strides: list[int]) -> Tensor:
        total_weight = 1.0
        for axis, stride in zip(self.window, strides, strict=True):
            rows = _filtered(rows, axis, stride)
            total_weight *= math.fsum(map(axis.weight, range(-axis.radius, axis.radius + 1)))
        means, mean_squares = (rows * (1 / total_weight)).chunk(2)
        squared_means = means * means
        contrast = self._factor((mean_squares - squared_means).clamp_(min=0), self.k2)
        return contrast if self.k1 is None else contrast * self._factor(squared_means, self.k1)

    def _factor(self, statistic: Tensor, k: float) -> Tensor:
        of_sum, of_difference = statistic
        root = k * width(self.data_range)
        of_sum = of_sum + 2 * root * root
        return (of_sum - of_difference) / (of_sum + of_difference)


def _each(function: Callable[[Any], Any], jobs: list[Any], *inputs: Tensor) -> list[Any]:
    """`list(map(function, jobs))`. On the host each thread takes whole jobs, unless the inputs need a gradient.

    Left to torch, the threads would share each of a job's many short steps, and on a busy machine mostly wait.
    """
    if len(jobs) > 1 and torch.get_num_threads() > 1 and all(can_read(x) and not x.requires_grad for x in inputs):
        return each_on_one_thread(function, jobs)
    return list(map(function, jobs))


def _filtered(rows: Tensor, axis: Axis, stride: int) -> Tensor:
    """Weighted sums of neighbours that lie `stride` apart. Horner's rule, from the outside in, needs one buffer."""
    if not axis.radius:
        return rows
    length = rows.shape[1] - 2 * axis.radius * stride

    def shifted(offset: int) -> Tensor:
        return rows.narrow(1, (axis.radius + offset) * stride, length)

    total = shifted(-axis.radius) + shifted(axis.radius)
    for offset in reversed(range(axis.radius)):
        if (ratio := axis.weight(offset + 1) / axis.weight(offset)) != 1:
            total.mul_(ratio)
        total.add_(shifted(offset))
        if offset:
            total.add_(shifted(-offset))
    return total


def halved(images: Tensor, keep_odd: bool) -> Tensor:
    """The float64 means of blocks of two pixels a side. An odd last row is dropped, or else is a block by itself."""
    for axis in range(2, images.ndim):
        size = images.shape[axis]
        if size % 2 and keep_odd:
            images, size = torch.cat([images, images.narrow(axis, -1, 1)], axis), size + 1
        even, odd = images.narrow(axis, 0, size - size % 2).unflatten(axis, (size // 2, 2)).unbind(axis + 1)
        images = even.double() + odd
    return images.mul_(0.5 ** (images.ndim - 2))
