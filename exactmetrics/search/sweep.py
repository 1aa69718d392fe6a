"""The loop over the tiles of a search: their order and size, and which can be skipped."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels.dispatch import tuned
from .estimates import Estimator, Operand
from .space import Space
from .tiles import STRIP, Tile
from .vectors import spans

_SIDE = 1536  # on a CPU: large enough for the product's full speed, small enough for the cache


class Visitor(Protocol):
    def open(self, queries: np.ndarray) -> np.ndarray:
        """The places, among these queries, of those whose answer is not yet settled."""

    def visit(self, tile: Tile) -> None: ...


def sweep(estimator: Estimator, visitor: Visitor, fraction: float = 1.0) -> None:
    """Passes the visitor tiles that, over all parts, cover each pair of an unsettled query once.

    If a set is searched against itself, each tile is also used transposed, which halves the products.
    `fraction` is the fraction of the whole search that this sweep is, for the progress bar.
    """
    space = estimator.space
    symmetric = space.queries is space.gallery
    side = tile_side(space)
    queries = np.arange(len(space.queries)) if symmetric else space.own_queries()
    if not len(queries) or not len(space.gallery):
        return
    # Few queries leave room for wider tiles.
    width = side if symmetric else side * min(4, max(1, side // len(queries)))
    blocks = [queries[span] for span in spans(len(queries), side)]
    buffer = torch.empty(len(blocks[0]) * min(width, len(space.gallery)), dtype=estimator.dtype, device=space.device)
    columns = list(spans(len(space.gallery), width))
    tiles = len(blocks) * (len(blocks) + 1) / 2 if symmetric else len(blocks) * len(columns)
    # A panel of query blocks stays prepared while the gallery streams past it.
    for panel in spans(len(blocks), max(1, space.memory // (16 * side * estimator.width))):
        lefts = {i: estimator.operand("queries", blocks[i], estimator.dtype) for i in panel.tolist()}
        for j, column in enumerate(columns):
            right = None
            for i, left in lefts.items():
                if symmetric and i > j:
                    break
                space.advance(fraction / tiles)
                if symmetric and not is_own_tile(space, i, j):
                    continue
                own = visitor.open(left.numbers)
                mirrored = visitor.open(column) if symmetric and i != j else column[:0]
                if len(own) or len(mirrored):
                    if right is None:
                        prepared = symmetric and j in lefts
                        right = (
                            estimator.as_gallery(lefts[j])
                            if prepared
                            else estimator.operand("gallery", column, estimator.dtype)
                        )
                    for tile in _products(left, right, own, mirrored, buffer):
                        visitor.visit(tile)


def is_own_tile(space: Space, i: int, j: int) -> bool:
    """Whether this part takes a tile of a set against itself. Only (i, j) may decide: the parts' panels may differ."""
    return (j * (j + 1) // 2 + i) % space.part[1] == space.part[0]


def _products(left: Operand, right: Operand, own: np.ndarray, mirrored: np.ndarray, buffer: Tensor) -> Iterator[Tile]:
    if len(own) / len(left.numbers) + len(mirrored) / len(right.numbers) > 0.9:
        tile = Tile.of(left, right, buffer)
        yield from [tile] * bool(len(own)) + [tile.transposed()] * bool(len(mirrored))
        return
    if len(own):
        yield Tile.of(left.take(own), right, buffer)
    if len(mirrored):
        yield Tile.of(right.take(mirrored), left, buffer)


def tile_side(space: Space) -> int:
    """The rows of a square tile. Handling one takes up to 64 bytes per pair, and preparing it 32 per element."""
    side = min(math.isqrt(space.memory // 96), space.memory // (64 * (space.dim + 2)))
    return max(STRIP, min(side, tuned(space.tuned_for, host=_SIDE, accelerator=16384)) // STRIP * STRIP)
